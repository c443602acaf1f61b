//! What a jail may do with the files that something outside will run.

use serde::Deserialize;

/// How guarded files that git tracks are shown, from the strictest to the loosest.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum TrackedFiles {
    /// As untracked ones are. A checkout or a pull that changes one fails.
    ReadOnly,
    /// Git can replace them, and their content is judged at exit.
    #[default]
    Writable,
}
