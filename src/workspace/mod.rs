//! The project's files, as the host holds them and as a jail sees them.

pub mod changes;
pub mod guard;
pub mod masking;
pub mod objects;
pub mod private_git;
pub mod tree;

use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workspace {
    /// The real path of the files on the host.
    pub source: PathBuf,
    /// The path at which the jail sees them.
    pub at: PathBuf,
}

impl Workspace {
    /// The jail works on the project itself, at its own path.
    pub fn in_place(project: &Path) -> Self {
        Self { source: project.into(), at: project.into() }
    }
}
