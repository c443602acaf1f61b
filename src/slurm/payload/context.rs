//! The part of a payload that the supervisor fixes, and no jail can change.

use std::{ffi::OsStr, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    policy::{Policy, network::Mode, slurm::JobNetwork},
    secrets::disclosure::SLURM_BASE,
    slurm::variables::VariableList,
};

/// What is fixed when a jail starts. Each of its jobs inherits it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct JobContext {
    #[serde(with = "super::policy")]
    pub policy: Policy,
    pub project: PathBuf,
    /// The launcher's variables, without secrets. A node plans its jail from these.
    pub variables: VariableList,
    /// The directory of Slurm's real commands.
    pub clients: PathBuf,
    /// The working directory that Slurm is given, which no jail can write. A job with this directory
    /// belongs to this jail, and a job with a sibling of it belongs to this project.
    #[serde(rename = "mark")]
    pub job_dir: PathBuf,
    /// A node that does not know this field refuses the job, so it is written only for a draft.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft: Option<JobDraft>,
}

/// The draft that a job works in, in its project's place.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct JobDraft {
    pub name: String,
    pub id: String,
    /// The real path of the copy.
    pub files: PathBuf,
}

impl JobContext {
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// The environment of a real command. Nothing in it comes from a jail.
    pub fn base(&self) -> VariableList {
        let kept = SLURM_BASE.iter().filter_map(|name| Some((*name, self.variable(name)?)));
        kept.chain([("PATH", "/usr/bin:/bin".as_ref())]).collect()
    }

    /// Whether jobs get the network of their node, unfiltered.
    pub fn has_host_network(&self) -> bool {
        self.policy.slurm.job_network.value == JobNetwork::Host
            || self.policy.network.mode.value == Mode::Host
    }
}
