//! What a jail may do with Slurm.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::source::Sourced;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct SlurmPolicy {
    /// Unset: where it is installed, unless there is no network.
    pub enabled: Sourced<Option<bool>>,
    pub scope: Sourced<SlurmScope>,
    pub job_network: Sourced<JobNetwork>,
    /// The site's own options, and whether each takes a value.
    pub options: BTreeMap<String, bool>,
    /// What the real clients need beside the system's directories.
    pub client_paths: Vec<PathBuf>,
    /// The site's installation, which all nodes have. Without one, jobs run a copy in the state directory.
    pub binary: Option<PathBuf>,
    /// The user's own addresses.
    pub mail: Vec<String>,
}

/// Which jobs can be seen and changed, from the fewest to the most.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Deserialize,
    Serialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Scope")]
pub enum SlurmScope {
    Jail,
    #[default]
    Project,
    User,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Deserialize,
    Serialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum JobNetwork {
    /// The rules of the jail that submitted the job.
    #[default]
    Inherit,
    Host,
}
