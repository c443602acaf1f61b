//! Executions as the ordinary records describe them. The comments on what is serialized are the
//! descriptions in the published schemas.

use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    error::{ApiError, ErrorCode},
    execution_spec::LABEL,
};
use crate::{
    policy::limits::Limit,
    records::{
        event::{RunSummary, State},
        store::Store,
    },
};

pub const MAX_PAGE: usize = 1000;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Running,
    Completed,
    Failed,
    Timeout,
    Killed,
    Lost,
}

impl Status {
    pub fn word(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Execution {
    pub id: String,
    pub language: String,
    pub status: Status,
    /// RFC 3339.
    pub started_at: String,
    /// Whether the exit code is 0.
    pub success: bool,
    /// Why it is no success.
    pub error: Option<String>,
    /// 124 after the time limit, and 128 plus the number of a fatal signal.
    pub exit_code: Option<u8>,
    /// As in "1s 20ms".
    duration: String,
    pub duration_ms: u64,
    resource_usage: Usage,
    /// What was refused, and the limits that were hit.
    pub security_events: Vec<SecurityEvent>,
}

#[derive(Serialize, JsonSchema)]
struct Usage {
    cpu_time_ms: u64,
    /// Of the largest process.
    memory_peak_mb: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct SecurityEvent {
    /// `network_refused`, `limit_hit` or `file_guarded`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// The host, the limit or the path.
    subject: String,
    detail: String,
}

impl Execution {
    /// `None` for a run that the API did not start.
    pub fn of(run: &RunSummary) -> Option<Self> {
        let language = run.start.label.as_ref()?.strip_prefix(LABEL)?.into();
        let end = &run.end;
        let (status, error) = match (run.state, end.status, end.signal) {
            (State::Running, ..) => (Status::Running, None),
            (State::Lost, ..) | (_, None, _) => {
                (Status::Lost, Some("its supervisor was killed".into()))
            }
            _ if run.limits_hit.contains(&Limit::Timeout) => {
                (Status::Timeout, Some("the time limit was hit".into()))
            }
            (_, Some(0), _) => (Status::Completed, None),
            (_, _, Some(signal)) => (Status::Killed, Some(format!("killed by signal {signal}"))),
            (_, Some(code), _) => (Status::Failed, Some(format!("exit status {code}"))),
        };
        Some(Self {
            id: run.start.id.clone(),
            language,
            status,
            started_at: run.started.clone(),
            success: status == Status::Completed,
            error: end.error.clone().or(error),
            exit_code: end.status,
            duration: humantime::format_duration(Duration::from_millis(end.duration_ms))
                .to_string(),
            duration_ms: end.duration_ms,
            resource_usage: Usage {
                cpu_time_ms: end.cpu_ms,
                memory_peak_mb: end.peak_memory_bytes.div_ceil(1 << 20),
            },
            security_events: security_events(run),
        })
    }

    pub fn find(store: &Store, id: &str) -> Result<Self, ApiError> {
        let is_id = id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        let run = is_id.then(|| store.summary(id).ok()).flatten();
        run.as_ref()
            .and_then(Self::of)
            .ok_or_else(|| ErrorCode::NotFound.because("no execution has that id; see /executions"))
    }
}

fn security_events(run: &RunSummary) -> Vec<SecurityEvent> {
    let refusals = run.refused.iter().filter(|refused| !refused.quiet).map(|refused| {
        let port = refused.port.map(|port| format!(":{port}")).unwrap_or_default();
        ("network_refused", format!("{}{port}", refused.host), refused.reason.clone())
    });
    let limits = run
        .limits_hit
        .iter()
        .map(|limit| ("limit_hit", limit.to_string(), format!("the {limit} limit was hit")));
    let files = run
        .guard
        .iter()
        .map(|file| ("file_guarded", file.path.clone(), "it would act outside the jail".into()));
    let all = refusals.chain(limits).chain(files);
    all.map(|(kind, subject, detail)| SecurityEvent { kind, subject, detail }).collect()
}

#[derive(Serialize, JsonSchema)]
pub struct Page {
    /// The newest first.
    executions: Vec<Execution>,
    /// The `offset` of the next page, if there is one.
    next_offset: Option<usize>,
}

#[derive(Default)]
pub struct Query {
    pub language: Option<String>,
    status: Option<Status>,
    since: Option<SystemTime>,
    limit: usize,
    offset: usize,
}

impl Query {
    pub fn parse(text: &str) -> Result<Self, ApiError> {
        let mut query = Self { limit: 100, ..Self::default() };
        for (key, value) in form_urlencoded::parse(text.as_bytes()) {
            let wrong = |right| ErrorCode::Invalid.because(format_args!("`{key}` takes {right}"));
            match &*key {
                "language" => query.language = Some(value.into()),
                "status" => {
                    let words = "running, completed, failed, timeout, killed or lost";
                    query.status =
                        serde_json::from_value(value.into()).map_err(|_| wrong(words))?;
                }
                "since" => {
                    let time = humantime::parse_rfc3339(&value);
                    query.since =
                        Some(time.map_err(|_| wrong("a time in UTC, as in 2030-01-31T12:00:00Z"))?);
                }
                "limit" => {
                    let limit = value.parse().ok().filter(|limit| (1..=MAX_PAGE).contains(limit));
                    query.limit = limit.ok_or_else(|| wrong("a number from 1 to 1000"))?;
                }
                "offset" => query.offset = value.parse().map_err(|_| wrong("a whole number"))?,
                _ => {
                    return Err(ErrorCode::Invalid.because(format_args!(
                        "{key:?} is no filter; use language, status, since, limit or offset"
                    )));
                }
            }
        }
        Ok(query)
    }

    fn matches(&self, execution: &Execution) -> bool {
        let started = || humantime::parse_rfc3339(&execution.started_at).ok();
        self.language.as_ref().is_none_or(|language| *language == execution.language)
            && self.status.is_none_or(|status| status == execution.status)
            && self.since.is_none_or(|since| started() >= Some(since))
    }

    pub fn page(&self, store: &Store) -> Page {
        let all = store.ids().into_iter().flat_map(|id| Execution::find(store, &id));
        let mut rest = all.filter(|execution| self.matches(execution)).skip(self.offset);
        let executions = rest.by_ref().take(self.limit).collect();
        Page { executions, next_offset: rest.next().map(|_| self.offset + self.limit) }
    }
}
