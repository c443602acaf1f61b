//! The project's files, as the host holds them and as a jail sees them.

pub mod changes;
pub mod guard;
pub mod masking;
pub mod objects;
pub mod private_git;
pub mod tree;

use std::path::{Path, PathBuf};

use crate::host::project::Project;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workspace {
    /// The real path of the files on the host: the project's, or that of a draft's copy.
    pub source: PathBuf,
    /// The project's path, at which the jail and its supervisor see those files.
    pub at: PathBuf,
    /// The draft's name, if it is one.
    pub draft: Option<String>,
}

impl Workspace {
    /// The jail works on the project itself, at its own path.
    pub fn in_place(project: &Path) -> Self {
        Self { source: project.into(), at: project.into(), draft: None }
    }

    pub fn of(project: &Project) -> Self {
        let in_place = Self::in_place(&project.path);
        match &project.draft {
            Some(draft) => {
                Self { source: draft.files.clone(), draft: Some(draft.name.clone()), ..in_place }
            }
            None => in_place,
        }
    }

    /// Whether this path lies in a draft, where nothing runs until it is applied.
    pub fn is_in_draft(&self, path: &Path) -> bool {
        self.draft.is_some() && path.starts_with(&self.at)
    }
}
