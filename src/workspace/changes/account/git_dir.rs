//! A git directory as one checkpoint has it.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::sides::Sides;
use crate::workspace::{
    changes::checkpoint::{Change, Checkpoint, Version, repositories},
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

/// Whether the path lies in a `.git`. The files of other git directories are listed like any, as a
/// jail can make each directory look like one.
pub fn is_gits(change: &Change) -> bool {
    change.before.iter().chain(&change.after).any(|entry| entry.is_git())
}

/// The git directories in which something changed.
pub fn changed_git_dirs<'a>(sides: Sides, changes: &[Change<'a>]) -> BTreeSet<&'a Path> {
    let mut all = repositories::among(&sides.before.entries);
    all.extend(repositories::among(&sides.after.entries));
    let located = changes.iter().filter_map(|change| repositories::locate(&all, change.path));
    located.filter(|(_, rest)| !rest.as_os_str().is_empty()).map(|(dir, _)| dir).collect()
}

/// The directory in `git_dir` that holds the project's `HEAD`. It is empty unless the project is a
/// linked work tree.
pub fn own_dir(sides: Sides, git_dir: &Path) -> PathBuf {
    let pointer = sides.content(sides.before, ".git".as_ref(), 4096).unwrap_or_default();
    let name = Path::new(OsStr::from_bytes(pointer.trim_ascii())).file_name();
    let name = name.filter(|_| sides.before.common_git() == Some(git_dir));
    name.map(|name| Path::new("worktrees").join(name)).unwrap_or_default()
}
