//! What a jail may do, as validated plain data, and how rules decide. No I/O happens here.

pub mod address;
pub mod agent;
pub mod credentials;
pub mod dotenv;
pub mod environment;
pub mod expand;
pub mod files;
pub mod hosts;
pub mod json;
pub mod network;
pub mod pattern;
pub mod secrets;
pub mod seed;
pub mod source;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use source::Sourced;

/// All layers of configuration, merged.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The profiles that were asked for, without the base and those that they extend.
    pub profiles: Vec<String>,
    /// Where the user's configuration lives. No jail may write there.
    pub config_dir: PathBuf,
    pub state_dir: PathBuf,
    pub files: Vec<files::FileRule>,
    pub home: Sourced<files::Home>,
    pub env: environment::Environment,
    pub network: network::Network,
    pub secrets: Vec<credentials::SecretRule>,
    /// Settings for git, as keys and values.
    pub git: Vec<(String, String)>,
    pub filter: Sourced<Filter>,
    pub nested: Sourced<bool>,
    pub agents: Vec<agent::Agent>,
    pub agent_state: Sourced<agent::StateScope>,
}

/// Which system calls a jail may make.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Filter {
    #[default]
    Default,
    Strict,
}
