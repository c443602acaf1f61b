//! What a client asks for. The comments here are the descriptions in the published schemas.

use std::{collections::BTreeMap, num::NonZeroU32, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::error::{ApiError, ErrorCode};
use crate::policy::{draft::DraftChoice, limits::Limit};

pub const MAX_CODE: usize = 1 << 20;
/// JSON can spell a byte of code with six.
pub const MAX_MESSAGE: usize = 7 * MAX_CODE;
/// The size of `env_vars`, as JSON.
const MAX_VARIABLES: usize = 64 << 10;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename = "Request")]
pub struct ExecuteRequest {
    /// The program, or an agent's prompt. At most 1 MiB.
    #[schemars(length(min = 1))]
    pub code: String,
    pub language: String,
    /// Seconds, or a time such as "10s".
    timeout: Option<Time>,
    /// Each may only be lower than the server's own.
    limits: Option<Limits>,
    /// Environment variables to set.
    pub env_vars: Option<BTreeMap<String, String>>,
    /// Whether the hosts that the server's operator allowed can be reached.
    allow_network: Option<bool>,
    /// Another spelling of `allow_network`.
    permissions: Option<Permissions>,
    /// A directory to work in, below one that the operator named. Changes there are kept.
    pub work_dir: Option<PathBuf>,
    /// Work on a private copy of `work_dir`, which stays as it is. True makes a new draft. A name resumes that draft, or makes it.
    draft: Option<Draft>,
    /// Whether the result carries the draft's diff.
    diff: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "`draft` takes true, false or a name")]
enum Draft {
    IsWanted(bool),
    Named(String),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "`timeout` takes seconds, or a time such as \"10s\"")]
enum Time {
    Seconds(f64),
    Spelled(String),
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Limits {
    memory_mb: Option<NonZeroU32>,
    /// Processes and threads.
    pids_limit: Option<NonZeroU32>,
    /// The size of /tmp, where the code starts, and of the home, together.
    disk_mb: Option<NonZeroU32>,
    /// 1024 to a CPU. A fraction of one needs a cgroup on the server.
    cpu_shares: Option<NonZeroU32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Permissions {
    network: Option<Network>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Network {
    enabled: Option<bool>,
}

impl ExecuteRequest {
    pub fn parse(json: &[u8]) -> Result<Self, ApiError> {
        let request: Self = serde_json::from_slice(json).map_err(|error| {
            ErrorCode::Invalid.because(format_args!("cannot read the request: {error}"))
        })?;
        let is_name = |name: &str| {
            name.starts_with(|first: char| !first.is_ascii_digit())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let mut variables = request.env_vars.iter().flatten();
        if request.code.is_empty() {
            Err(ErrorCode::Invalid.because("`code` is empty; send the program to run"))
        } else if request.code.len() > MAX_CODE {
            Err(ErrorCode::TooLarge
                .because("`code` is larger than 1 MiB; put large inputs in a `work_dir`"))
        } else if serde_json::json!(request.env_vars).to_string().len() > MAX_VARIABLES {
            Err(ErrorCode::TooLarge
                .because("`env_vars` is larger than 64 KiB; put large inputs in `code`"))
        } else if let Some((name, _)) =
            variables.find(|(name, value)| !is_name(name) || value.contains('\0'))
        {
            Err(ErrorCode::Invalid.because(format_args!(
                "`env_vars` cannot set {name:?}; a name has letters, digits and `_`, and a value no NUL"
            )))
        } else {
            Ok(request)
        }
    }

    pub fn wants_network(&self) -> Result<bool, ApiError> {
        let network =
            self.permissions.as_ref().and_then(|permissions| permissions.network.as_ref());
        match (self.allow_network, network.and_then(|network| network.enabled)) {
            (Some(one), Some(other)) if one != other => Err(ErrorCode::Invalid.because(
                "`allow_network` and `permissions.network.enabled` disagree; send one of them",
            )),
            (one, other) => Ok(one.or(other).unwrap_or(false)),
        }
    }

    /// The draft to work in, and whether the result has its diff. `forced` is the operator's `--draft`.
    pub fn draft(
        &self,
        forced: Option<&DraftChoice>,
    ) -> Result<(Option<DraftChoice>, bool), ApiError> {
        let invalid = |problem: &str| Err(ErrorCode::Invalid.because(problem));
        let asked = match &self.draft {
            Some(Draft::Named(name)) if name.is_empty() => {
                return invalid("`draft` is empty; send a name, or true");
            }
            Some(Draft::Named(name)) => {
                Some(name.parse().map_err(|problem: String| ErrorCode::Invalid.because(problem))?)
            }
            Some(Draft::IsWanted(true)) => Some(DraftChoice::New),
            Some(Draft::IsWanted(false)) | None => None,
        };
        if asked.is_some() && self.work_dir.is_none() {
            return invalid("`draft` is a copy of a `work_dir`; send one");
        }
        let choice = match (forced.filter(|_| self.work_dir.is_some()), asked) {
            (Some(_), None) if self.draft.is_some() => {
                let problem = "this server keeps all work in drafts; leave `draft` out";
                return Err(ErrorCode::Forbidden.because(problem));
            }
            (Some(own @ DraftChoice::Named(_)), Some(asked)) if *own != asked => {
                let problem = "this server's operator has chosen the draft; leave `draft` out";
                return Err(ErrorCode::Forbidden.because(problem));
            }
            (forced, asked) => asked.or(forced.cloned()),
        };
        let wants_diff = self.diff == Some(true);
        if wants_diff && choice.is_none() {
            return invalid("`diff` is that of a draft; send `work_dir` and `draft` too");
        }
        Ok((choice, wants_diff))
    }

    /// The limits that were asked for, each with the name of its field.
    pub fn limits(&self) -> Result<Vec<(&'static str, Limit, u64)>, ApiError> {
        let limits = self.limits.unwrap_or_default();
        let megabytes = |count| format!("{count}M");
        let cpus = |shares: NonZeroU32| (f64::from(shares.get()) / 1024.0).to_string();
        let time = |time: &Time| match time {
            Time::Seconds(seconds) => seconds.to_string(),
            Time::Spelled(text) => text.clone(),
        };
        let fields = [
            ("timeout", Limit::Timeout, self.timeout.as_ref().map(time)),
            ("memory_mb", Limit::Memory, limits.memory_mb.map(megabytes)),
            ("disk_mb", Limit::Tmp, limits.disk_mb.map(megabytes)),
            ("pids_limit", Limit::Processes, limits.pids_limit.map(|count| count.to_string())),
            ("cpu_shares", Limit::Cpus, limits.cpu_shares.map(cpus)),
        ];
        let parse = |(field, limit, text): (&'static str, Limit, Option<String>)| {
            let invalid =
                |problem| ErrorCode::Invalid.because(format_args!("`{field}`: {problem}"));
            Some(limit.parse(&text?).map(|amount| (field, limit, amount)).map_err(invalid))
        };
        fields.into_iter().filter_map(parse).collect()
    }
}
