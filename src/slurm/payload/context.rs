//! The part of a payload that the supervisor fixes, and no jail can change.

use std::{ffi::OsStr, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    policy::{Policy, network::Mode, slurm::JobNetwork},
    slurm::variables::VariableList,
};

/// What of the launcher's environment the real commands get.
pub const BASE_VARIABLES: [&str; 7] =
    ["HOME", "USER", "LOGNAME", "LANG", "TZ", "SLURM_CONF", "SLURM_CONF_SERVER"];

/// What is fixed when a jail starts, and that each of its jobs inherits.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct JobContext {
    pub policy: Policy,
    pub project: PathBuf,
    /// The launcher's variables, less the secrets. A node plans from these.
    pub variables: VariableList,
    /// Where the real commands are.
    pub clients: PathBuf,
    /// The working directory that Slurm is given, which no jail can write. It marks a job as this
    /// jail's, and its parent as this project's.
    #[serde(rename = "mark")]
    pub job_dir: PathBuf,
}

impl JobContext {
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// The environment of a real command. Nothing in it comes from a jail.
    pub fn base(&self) -> VariableList {
        let kept = BASE_VARIABLES.iter().filter_map(|name| Some((*name, self.variable(name)?)));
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
}
