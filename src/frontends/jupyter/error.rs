//! What can go wrong with a kernelspec or a connection file.

use std::{io, path::PathBuf};

use crate::text::escaped;

#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error("cannot {0} {path}: {2}", path = escaped(.1))]
    File(&'static str, PathBuf, io::Error),
    #[error("{}: {}", escaped(.0), .1)]
    Unusable(PathBuf, String),
}

pub(super) fn failed(
    action: &'static str,
    path: impl Into<PathBuf>,
) -> impl FnOnce(io::Error) -> KernelError {
    move |error| KernelError::File(action, path.into(), error)
}

pub(super) fn unusable(path: impl Into<PathBuf>, problem: impl ToString) -> KernelError {
    KernelError::Unusable(path.into(), problem.to_string())
}
