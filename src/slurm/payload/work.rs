//! The part of a payload that the submitting jail chooses.

use std::ffi::OsStr;

use serde::{Deserialize, Serialize};

use crate::{
    policy::secrets::REDACTED,
    slurm::{
        options::is_mpi_daemon,
        variables::{OsBytes, VariableList},
    },
};

/// Where a batch job's script is in its jail.
pub const BATCH_SCRIPT: &str = "/run/slurm_script";

/// What a job or a step is to do. Only code inside a jail acts on it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Work {
    /// For a batch job, the script's name and its arguments.
    pub arguments: Vec<OsBytes>,
    pub script: Option<OsBytes>,
    pub directory: String,
    pub environment: VariableList,
    /// Whether `environment` is added to a new jail's variables, as for `--export=NONE`. Otherwise
    /// it replaces them.
    pub starts_afresh: bool,
    /// Variables such as `SLURM_SUBMIT_DIR`, which Slurm would set to describe our own submission.
    /// These values replace Slurm's.
    pub restored: VariableList,
    /// Patterns for the files of the standard streams.
    pub input: Option<String>,
    pub output: Option<String>,
    pub error: Option<String>,
    pub appends: bool,
    /// Whether a missing directory of those files is an error, as it is before Slurm 23.02.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub makes_no_directory: bool,
    pub umask: u32,
}

impl Work {
    /// Its first words. A script with no name, as from `--wrap`, is given as its interpreter and its text.
    pub fn command(&self, is_secret: impl Fn(&OsStr) -> bool) -> Vec<String> {
        let script = self.script.as_ref().filter(|_| self.arguments.is_empty());
        let script = script.map(|script| script.get().to_string_lossy());
        let parts = script.as_deref().and_then(|text| text.strip_prefix("#!")?.split_once('\n'));
        let unnamed =
            parts.into_iter().flat_map(|(program, text)| [program, "-c", text.trim_end()]);
        let words = self.arguments.iter().map(OsBytes::get).chain(unnamed.map(OsStr::new));
        let shown = |word: &OsStr| match is_secret(word) {
            true => REDACTED.into(),
            false => format!("{:.1000}", word.to_string_lossy()),
        };
        words.take(50).map(shown).collect()
    }

    /// Whether `mpirun` is starting its daemon on another node.
    pub fn is_mpi_daemon(&self) -> bool {
        let program = self
            .arguments
            .first()
            .and_then(|word| std::path::Path::new(word.get()).file_name()?.to_str());
        program.is_some_and(is_mpi_daemon)
    }
}
