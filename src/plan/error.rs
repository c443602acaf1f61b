//! Why no plan can be made.

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::{policy::source::Source, text::escaped};

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    /// A rule that cannot be kept as it is written.
    #[error("{source_of_rule}: {} {problem}", escaped(.path))]
    Rule { source_of_rule: Source, path: PathBuf, problem: String },
    #[error("{0}: {1}")]
    Unenforceable(Source, String),
    #[error("cannot read {}: {}", escaped(.0), .1)]
    Host(PathBuf, io::Error),
}

impl PlanError {
    pub(super) fn rule(source: &Source, path: &Path, problem: impl Into<String>) -> Self {
        Self::Rule { source_of_rule: source.clone(), path: path.into(), problem: problem.into() }
    }
}
