//! Jailed Jupyter kernels. A jailed twin of a kernelspec starts this binary, which starts the
//! kernel's own command in a jail and gives Jupyter a way to its sockets.

pub mod companion;
pub mod connection;
pub mod specs;

use std::{io, path::PathBuf};

use crate::text::shown;

#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error("cannot {0} {path}: {2}", path = shown(.1))]
    File(&'static str, PathBuf, io::Error),
    #[error("{}: {}", shown(.0), .1)]
    Unusable(PathBuf, String),
}

fn failed(action: &'static str, path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> KernelError {
    move |error| KernelError::File(action, path.into(), error)
}

fn unusable(path: impl Into<PathBuf>, problem: impl ToString) -> KernelError {
    KernelError::Unusable(path.into(), problem.to_string())
}
