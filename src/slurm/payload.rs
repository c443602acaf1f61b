//! What travels through Slurm to a node: the policy as it was at submission, and the work.
//!
//! A queued job outlives an upgrade, so every later release must read this version.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use super::{
    Result,
    message::{Bytes, Environment, Work},
};
use crate::{
    host::Host,
    plan::Plan,
    policy::{
        Policy,
        network::Mode,
        secrets::{is_secret_name, is_secret_value},
        slurm::JobNetwork,
    },
    sys::dir::Dir,
    text::shown,
};

const VERSION: u32 = 1;
pub const VARIABLE: &str = "AGENT_SANDBOX_PAYLOAD_";
const COMPRESSED: &str = "lz4:";
/// The kernel takes no variable of more than 128 KiB.
const PIECE: usize = 100_000;
/// What of the launcher's environment the real commands get.
const BASE: [&str; 7] =
    ["HOME", "USER", "LOGNAME", "LANG", "TZ", "SLURM_CONF", "SLURM_CONF_SERVER"];

/// What is fixed when a jail starts, and that each of its jobs inherits.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Pin {
    pub policy: Policy,
    pub project: PathBuf,
    /// The launcher's variables, less the secrets. A node plans from these.
    pub variables: Environment,
    /// Where the real commands are.
    pub clients: PathBuf,
    /// The working directory that Slurm is given, which no jail can write. It marks a job as this
    /// jail's, and its parent as this project's.
    pub mark: PathBuf,
}

/// What a broker is told by its supervisor.
#[derive(Deserialize, Serialize)]
pub struct Charge {
    pub pin: Pin,
    /// Secrets that the user passed into the jail. Slurm would store them.
    pub passed: Vec<Bytes>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Payload {
    pub version: u32,
    pub pin: Pin,
    pub work: Work,
    /// What Slurm was given, so that what it added can be told.
    pub base: Environment,
    /// Whether each rank needs a jail to itself.
    pub is_apart: bool,
}

impl Charge {
    /// `mark` is that of the job that this jail belongs to, if it does.
    pub fn new(host: &Host, policy: &Policy, plan: &Plan, id: &str, mark: Option<&Path>) -> Self {
        let is_secret = |name: &OsStr, value: &OsStr| {
            let is_brokered =
                policy.secrets.iter().any(|rule| rule.variables.iter().any(|own| **own == *name));
            is_brokered
                || is_secret_name(name.as_encoded_bytes())
                || is_secret_value(value.as_encoded_bytes())
        };
        let set = policy.env.settings().map(|(name, setting)| (name, &setting.value));
        let passed = host.variables.iter().chain(set).filter(|(name, value)| {
            is_secret(name, value) && plan.command.environment.get(*name) == Some(value)
        });
        // What the jail did not get, for whatever reason, stays out too. A proxy is the supervisor's own.
        let is_kept = |name: &OsStr| {
            plan.command.environment.contains_key(name)
                || ["XDG_", "_PROXY"]
                    .iter()
                    .any(|part| name.to_string_lossy().to_uppercase().contains(part))
        };
        let pin = Pin {
            policy: policy.clone(),
            project: plan.project.clone(),
            variables: host
                .variables
                .iter()
                .filter(|(name, value)| {
                    !is_secret(name, value)
                        && (is_kept(name) || BASE.iter().any(|base| *name == base))
                })
                .collect(),
            clients: plan.slurm.clone().unwrap_or_default(),
            mark: mark.map_or_else(
                || plan.state_dir.join(&plan.storage.project).join("slurm").join(id),
                Into::into,
            ),
        };
        Self { pin, passed: passed.map(|(_, value)| Bytes::new(value)).collect() }
    }
}

impl Pin {
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// The environment of a real command. Nothing in it comes from a jail.
    pub fn base(&self) -> Environment {
        let kept = BASE.iter().filter_map(|name| Some((*name, self.variable(name)?)));
        kept.chain([("PATH", "/usr/bin:/bin".as_ref())]).collect()
    }

    pub fn has_host_network(&self) -> bool {
        self.policy.slurm.job_network.value == JobNetwork::Host
            || self.policy.network.mode.value == Mode::Host
    }

    /// The policy on a node. Ports and limits are the login node's affair, and values that came
    /// from variables are not there.
    pub fn policy_on_node(&self) -> Policy {
        let mut policy = self.policy.clone();
        (policy.network.publish, policy.network.host_ports, policy.limits) = Default::default();
        policy.secrets.iter_mut().for_each(|rule| rule.optional = true);
        if self.has_host_network() {
            policy.network.mode.value = Mode::Host;
            policy.secrets.clear();
            policy.agents.iter_mut().for_each(|agent| agent.login = None);
        }
        // Many nodes at once would race to bring in the same files.
        policy.agents.iter_mut().for_each(|agent| agent.seeds.clear());
        policy
    }

    /// A path of this binary that nodes can reach, that no jail can write, and that outlives an upgrade.
    pub fn binary(&self) -> Result<PathBuf> {
        let (own, state_dir) = (
            fs::metadata("/proc/self/exe")?,
            self.mark.ancestors().nth(4).ok_or("the jail has no state")?,
        );
        if is_node_local(state_dir) {
            let problem = "where compute nodes cannot reach the binary and the private home; set `state_dir` to shared storage";
            return Err(format!("state is kept in {}, {problem}", shown(state_dir)).into());
        } else if let Some(path) = &self.policy.slurm.binary {
            let is_roots = fs::metadata(path).is_ok_and(|found| {
                found.uid() != rustix::process::geteuid().as_raw() && found.mode() & 0o022 == 0
            });
            return if is_roots {
                Ok(path.clone())
            } else {
                Err(format!(
                    "`slurm.binary` is {}, which is missing or writable by a jail; ask your administrator",
                    shown(path)
                )
                .into())
            };
        }
        let name = format!("{:x}", own.mtime() as u64 ^ (own.len() << 32));
        let path = state_dir.join("bin").join(&name);
        if path.as_os_str().len() > 115
            || path.as_os_str().as_encoded_bytes().iter().any(u8::is_ascii_whitespace)
        {
            return Err(format!(
                "{} cannot stand in a `#!` line; set `state_dir` to a short path without spaces",
                shown(&path)
            )
            .into());
        } else if !path.exists() {
            Dir::open(state_dir)?.write(
                &Path::new("bin").join(name),
                &fs::read("/proc/self/exe")?,
                0o700,
            )?;
        }
        rustix::fs::access(&path, rustix::fs::Access::EXEC_OK).map_err(|_| {
            format!("programs in {} cannot be run; move `state_dir`", shown(state_dir))
        })?;
        Ok(path)
    }
}

pub fn is_node_local(path: &Path) -> bool {
    ["/tmp", "/dev/shm", "/run"].iter().any(|top| path.starts_with(top))
}

impl Payload {
    fn encode(mut self) -> io::Result<Vec<u8>> {
        self.version = VERSION;
        Ok(serde_json::to_vec(&self)?)
    }

    fn decode(text: &str) -> Result<Self> {
        let json = match text.strip_prefix(COMPRESSED) {
            Some(text) => lz4_flex::decompress_size_prepended(&BASE64_STANDARD.decode(text)?)
                .map_err(|error| format!("the payload is damaged: {error}"))?,
            None => BASE64_STANDARD.decode(text.trim())?,
        };
        let payload: Self = serde_json::from_slice(&json)?;
        if payload.version != VERSION {
            return Err(
                "a newer agent-sandbox submitted this job; upgrade the one on this node".into()
            );
        }
        Ok(payload)
    }

    /// A script whose interpreter is our binary. Its one other line can hold no directive.
    pub fn into_script(self, binary: &Path) -> io::Result<Vec<u8>> {
        Ok([
            b"#!",
            binary.as_os_str().as_encoded_bytes(),
            b" __job\n",
            BASE64_STANDARD.encode(self.encode()?).as_bytes(),
            b"\n",
        ]
        .concat())
    }

    pub fn from_script(script: &str) -> Result<Self> {
        Self::decode(script.lines().nth(1).unwrap_or_default())
    }

    /// Compressed, since Slurm is slow with a large environment.
    pub fn into_variables(self) -> io::Result<Environment> {
        let packed = lz4_flex::compress_prepend_size(&self.encode()?);
        let text = format!("{COMPRESSED}{}", BASE64_STANDARD.encode(packed));
        Ok(text
            .as_bytes()
            .chunks(PIECE)
            .enumerate()
            .map(|(index, piece)| {
                (format!("{VARIABLE}{index}"), String::from_utf8_lossy(piece).into_owned())
            })
            .collect())
    }

    pub fn from_variables() -> Result<Self> {
        Self::decode(
            &(0..)
                .map_while(|index| std::env::var(format!("{VARIABLE}{index}")).ok())
                .collect::<String>(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steps_payload_is_read_with_or_without_compression() {
        let payload = || Payload { is_apart: true, ..Payload::default() };
        let pieces = payload().into_variables().unwrap();
        let packed: String = pieces.iter().filter_map(|(_, piece)| piece.to_str()).collect();
        for text in [&packed, &BASE64_STANDARD.encode(payload().encode().unwrap())] {
            assert!(Payload::decode(text).unwrap().is_apart);
        }
        assert!(Payload::decode(&packed[..40]).is_err());
    }
}
