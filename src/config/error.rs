//! Why the configuration cannot be used.

use std::{io, path::PathBuf};

use crate::{policy::source::Source, text::escaped};

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {}: {}", escaped(.0), .1)]
    Unreadable(PathBuf, io::Error),
    #[error("cannot write {}: {}", escaped(.0), .1)]
    Unwritable(PathBuf, io::Error),
    #[error("{0}: {1}")]
    Invalid(Source, String),
}

impl ConfigError {
    pub(super) fn at(source: &Source, problem: impl ToString) -> Self {
        Self::Invalid(source.clone(), problem.to_string())
    }
}
