//! What the guard is given by a run's plan.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::{
    git_index::Indexes,
    place::Place,
    rule_check::Restrictions,
    scan::{Scan, Scope},
    tracked::WorkFiles,
    version::Version,
};
use crate::{
    policy::files::FileRule,
    state::Storage,
    sys::dir::Owner,
    workspace::{Workspace, tree::Tree},
};

/// What planning found in the writable trees.
#[derive(Default)]
pub struct GuardedFiles {
    pub scope: Scope,
    pub scan: Scan,
    /// The search of each writable directory.
    pub trees: Vec<Tree>,
    pub indexes: Indexes,
    pub work_files: WorkFiles,
    /// The pointers of the work trees that the jail may remove.
    pub pointers: BTreeMap<PathBuf, Version>,
    /// The work trees, and the writable trees that are none.
    pub places: Vec<Place>,
    /// Paths in the writable trees that the user granted by name, which exempts them from the
    /// guard.
    pub exempt: Vec<PathBuf>,
    pub restrictions: Restrictions,
    /// The `protect` rules whose path is missing, and is moved aside if it appears.
    pub missing: Vec<FileRule>,
}

pub struct GuardInputs<'a> {
    pub guarded: &'a GuardedFiles,
    pub workspace: &'a Workspace,
    /// The real path of the state directory.
    pub state_dir: &'a Path,
    pub storage: &'a Storage,
    /// Who owns what the jail makes.
    pub owner: Owner,
    /// Whom root works for, if for another.
    pub works_for: Option<Owner>,
    /// The host's paths in the writable trees that have a mount on them in the jail.
    pub mounted: Vec<PathBuf>,
    /// Those of them that a rule hides or protects.
    pub fixed: Vec<PathBuf>,
}
