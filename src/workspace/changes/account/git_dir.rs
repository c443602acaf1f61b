//! A git directory as one checkpoint has it.

use std::{
    collections::{BTreeSet, HashSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::sides::Sides;
use crate::workspace::{
    changes::checkpoint::{Change, Checkpoint, Version},
    objects::GitFiles,
};

pub struct GitDir<'a> {
    pub sides: Sides<'a>,
    pub side: &'a Checkpoint,
    pub path: &'a Path,
}

impl GitDir<'_> {
    pub fn has(&self, name: impl AsRef<Path>) -> bool {
        self.side.get(&self.path.join(name)).is_some()
    }
}

impl GitFiles for GitDir<'_> {
    fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        self.sides.content(self.side, &self.path.join(path), limit)
    }

    fn files_below(&self, dir: &Path) -> Vec<PathBuf> {
        let entries = self.side.below(&self.path.join(dir)).iter();
        let files = entries.filter(|entry| matches!(entry.version, Version::File { .. }));
        files.filter_map(|entry| Some(entry.path.strip_prefix(self.path).ok()?.into())).collect()
    }
}

/// Whether the path is one of git's own.
pub fn is_gits(change: &Change) -> bool {
    change.before.iter().chain(&change.after).any(|entry| entry.is_git())
}

/// The git directories in which something changed.
pub fn changed_git_dirs<'a>(sides: Sides, changes: &[Change<'a>]) -> BTreeSet<&'a Path> {
    let is_git_dir = |dir: &&Path| {
        let has_all = |side: &Checkpoint| {
            ["HEAD", "objects", "refs"].iter().all(|name| side.get(&dir.join(name)).is_some())
        };
        has_all(sides.before) || has_all(sides.after)
    };
    let parents = changes.iter().filter(|it| is_gits(it)).filter_map(|it| it.path.parent());
    let parents: HashSet<_> = parents.collect();
    parents.into_iter().filter_map(|dir| dir.ancestors().find(is_git_dir)).collect()
}

/// The directory in `git_dir` that holds the project's `HEAD`. It is empty unless the project is a
/// linked work tree.
pub fn own_dir(sides: Sides, git_dir: &Path) -> PathBuf {
    let pointer = sides.content(sides.before, ".git".as_ref(), 4096).unwrap_or_default();
    let name = Path::new(OsStr::from_bytes(pointer.trim_ascii())).file_name();
    let name = name.filter(|_| sides.before.common_git() == Some(git_dir));
    name.map(|name| Path::new("worktrees").join(name)).unwrap_or_default()
}
