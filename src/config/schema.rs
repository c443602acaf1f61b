//! The shape of a configuration file. Profiles and every layer share it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::loose::{List, TextOr, Word};
use crate::policy::{
    Backend, Layer as KernelLayer,
    agent::{Approvals, StateScope},
    credentials::Login,
    files::Home,
    network::Mode,
    seed::Seed,
    slurm::{JobNetwork, SlurmScope},
};

type Scalar<T> = Option<Spanned<T>>;
pub type Items<T> = Option<Spanned<List<T>>>;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Layer {
    #[schemars(with = "i64")]
    pub version: Scalar<i64>,
    pub description: Option<String>,
    #[schemars(with = "List<String>")]
    pub extends: Items<String>,
    /// Where private homes and records are kept.
    #[schemars(with = "String")]
    pub state_dir: Scalar<String>,
    #[schemars(with = "Backend")]
    pub backend: Scalar<Backend>,
    pub files: Files,
    pub env: Env,
    pub network: Network,
    #[schemars(with = "BTreeMap<String, List<String>>")]
    pub presets: BTreeMap<String, Items<String>>,
    #[schemars(with = "BTreeMap<String, Secret>")]
    pub secrets: BTreeMap<String, Spanned<Secret>>,
    pub git: Git,
    pub syscalls: Syscalls,
    /// How much of the machine a jail may use.
    pub limits: Limits,
    pub slurm: Slurm,
    pub agent: Agent,
    /// In the user's file: settings for the projects at or below a path.
    #[schemars(with = "BTreeMap<String, Layer>")]
    pub projects: BTreeMap<String, Spanned<Layer>>,
    /// In the site's file: what no later layer can lift.
    #[schemars(with = "Enforce")]
    pub enforce: Scalar<Enforce>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    #[schemars(with = "List<TextOr<Grant>>")]
    pub read: Items<TextOr<Grant>>,
    #[schemars(with = "List<TextOr<Grant>>")]
    pub write: Items<TextOr<Grant>>,
    #[schemars(with = "List<TextOr<PathTable>>")]
    pub hide: Items<TextOr<PathTable>>,
    #[schemars(with = "List<TextOr<PathTable>>")]
    pub protect: Items<TextOr<PathTable>>,
    #[schemars(with = "List<TextOr<PathTable>>")]
    pub sockets: Items<TextOr<PathTable>>,
    #[schemars(with = "List<TextOr<PathTable>>")]
    pub devices: Items<TextOr<PathTable>>,
    #[schemars(with = "Home")]
    pub home: Scalar<Home>,
    /// Whether the host's GPUs are shown.
    #[schemars(with = "bool")]
    pub gpus: Scalar<bool>,
}

/// A path rule in its long form. `hide` and `protect` also take a pattern.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PathTable {
    pub path: String,
    /// Whether the path may be missing.
    pub optional: Option<bool>,
}

/// A grant in its long form: `path`, or `from` and `at` for one that the jail sees elsewhere.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("oneOf" = [{ "required": ["path"] }, { "required": ["from", "at"] }]))]
pub struct Grant {
    pub path: Option<String>,
    pub from: Option<String>,
    pub at: Option<String>,
    /// Whether the path may be missing.
    pub optional: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Env {
    #[schemars(with = "List<String>")]
    pub pass: Items<String>,
    #[schemars(with = "List<String>")]
    pub block: Items<String>,
    #[schemars(with = "BTreeMap<String, Word>")]
    pub set: BTreeMap<String, Spanned<Word>>,
    #[schemars(with = "bool")]
    pub clean: Scalar<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    #[schemars(with = "Mode")]
    pub mode: Scalar<Mode>,
    #[schemars(with = "List<String>")]
    pub allow: Items<String>,
    #[schemars(with = "List<String>")]
    pub deny: Items<String>,
    #[schemars(with = "List<Word>")]
    pub publish: Items<Word>,
    #[schemars(with = "List<Word>")]
    pub host_ports: Items<Word>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Secret {
    #[schemars(with = "List<String>")]
    pub hosts: Items<String>,
    #[schemars(with = "List<String>")]
    pub variable: Items<String>,
    #[schemars(with = "String")]
    pub file: Scalar<String>,
    #[schemars(with = "List<String>")]
    pub command: Scalar<List<String>>,
    #[schemars(with = "List<String>")]
    pub base_url: Items<String>,
    #[schemars(with = "List<String>")]
    pub headers: Items<String>,
    pub exclusive: Option<bool>,
    pub optional: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Git {
    /// Pairs of a key and a value, for git inside the jail.
    pub settings: Vec<(String, String)>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Syscalls {
    /// "default", "strict", or a file in Docker's seccomp format.
    #[schemars(with = "String")]
    pub filter: Scalar<String>,
    #[schemars(with = "bool")]
    pub nested: Scalar<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub commands: Vec<String>,
    #[schemars(with = "StateScope")]
    pub state: Scalar<StateScope>,
    pub host_state: Vec<String>,
    pub directories: Vec<String>,
    pub links: BTreeMap<String, String>,
    pub files: BTreeMap<String, String>,
    pub arguments: Vec<String>,
    pub subcommands: Vec<String>,
    #[schemars(with = "Vec<serde_json::Value>")]
    pub seed: Vec<Seed>,
    pub login: Option<Login>,
    #[schemars(with = "serde_json::Value")]
    pub approvals: Option<Approvals>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[schemars(with = "Word")]
    pub memory: Scalar<Word>,
    #[schemars(with = "Word")]
    pub cpus: Scalar<Word>,
    #[schemars(with = "Word")]
    pub processes: Scalar<Word>,
    #[schemars(with = "Word")]
    pub tmp: Scalar<Word>,
    #[schemars(with = "Word")]
    pub timeout: Scalar<Word>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Slurm {
    #[schemars(with = "bool")]
    pub enabled: Scalar<bool>,
    #[schemars(with = "SlurmScope")]
    pub scope: Scalar<SlurmScope>,
    #[schemars(with = "JobNetwork")]
    pub job_network: Scalar<JobNetwork>,
    /// In the site's file: further options, such as SPANK's. A final `=` means that one takes a value.
    #[schemars(with = "List<String>")]
    pub options: Items<String>,
    /// What Slurm's own commands need to read beside the system's directories.
    #[schemars(with = "List<String>")]
    pub client_paths: Items<String>,
    /// In the site's file: the path of agent-sandbox on every node.
    #[schemars(with = "String")]
    pub binary: Scalar<String>,
    /// Your own addresses, which `--mail-user` may name.
    #[schemars(with = "List<String>")]
    pub mail: Items<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Enforce {
    #[schemars(with = "List<TextOr<PathTable>>")]
    pub hide: Items<TextOr<PathTable>>,
    /// Never writable.
    #[schemars(with = "List<TextOr<PathTable>>")]
    pub protect: Items<TextOr<PathTable>>,
    #[schemars(with = "List<String>")]
    pub block: Items<String>,
    #[schemars(with = "List<String>")]
    pub deny: Items<String>,
    #[schemars(with = "List<String>")]
    pub deny_devices: Items<String>,
    /// The only sockets that may be granted.
    #[schemars(with = "List<String>")]
    pub sockets: Items<String>,
    #[schemars(with = "List<String>")]
    pub project_parents: Items<String>,
    /// The loosest mode.
    #[schemars(with = "Mode")]
    pub network: Scalar<Mode>,
    #[schemars(with = "JobNetwork")]
    pub job_network: Scalar<JobNetwork>,
    #[schemars(with = "SlurmScope")]
    pub slurm_scope: Scalar<SlurmScope>,
    #[schemars(with = "bool")]
    pub nested: Scalar<bool>,
    #[schemars(with = "bool")]
    pub learn: Scalar<bool>,
    #[schemars(with = "Backend")]
    pub backend: Scalar<Backend>,
    /// Ceilings, which are the defaults too.
    pub limits: Limits,
    #[schemars(with = "List<KernelLayer>")]
    pub require: Items<KernelLayer>,
    pub syslog: bool,
}
