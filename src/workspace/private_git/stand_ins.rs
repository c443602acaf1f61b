//! Tells whether something would stand in for a remote that has no address. `git push NAME` then
//! reads files of that name in the git directory, and at last takes the name for a path.

use std::{
    cell::OnceCell,
    path::{Path, PathBuf},
};

use super::table::Table;
use crate::{
    host::git::{config, pointed_to},
    sys::read::paths_in,
};

/// Each merge looks for each removed remote in each work tree, and a jail can add to both lists.
pub(super) const MAX_REMOVED: usize = 100;
const MAX_LINKED_TREES: usize = 50;

/// Serves one merge, and lists the work trees at most once.
pub(super) struct StandIns<'a> {
    git_dir: &'a Path,
    settings: &'a Table,
    trees: OnceCell<Option<Vec<PathBuf>>>,
}

impl<'a> StandIns<'a> {
    pub fn new(git_dir: &'a Path, settings: &'a Table) -> Self {
        Self { git_dir, settings, trees: OnceCell::new() }
    }

    /// True also if that cannot be told.
    pub fn has_one_for(&self, remote: &str) -> bool {
        let Some(trees) = self.trees.get_or_init(|| self.work_trees()) else { return true };
        let exists = |path: &Path| path.symlink_metadata().is_ok();
        ["remotes", "branches"].iter().any(|dir| exists(&self.git_dir.join(dir).join(remote)))
            || trees.iter().any(|tree| {
                let path = tree.join(remote);
                path.symlink_metadata().is_ok_and(|found| {
                    !found.is_dir() || ["HEAD", ".git"].iter().any(|name| exists(&path.join(name)))
                }) || exists(&tree.join(format!("{remote}.git")))
            })
    }

    /// `None` if there are too many, or if the main one is not simply the directory around `.git`.
    /// A submodule's `core.worktree` is no guide: a jail can change it, and git still runs in the
    /// old directory.
    fn work_trees(&self) -> Option<Vec<PathBuf>> {
        let own = config::read(&self.git_dir.join("config.worktree")).unwrap_or_default();
        let mut keys = self.settings.keys().chain(own.iter().map(|setting| &setting.key));
        if !self.git_dir.ends_with(".git") || keys.any(|key| key == "core.worktree") {
            return None;
        }
        let linked = paths_in(&self.git_dir.join("worktrees")).take(MAX_LINKED_TREES + 1);
        let linked = Vec::from_iter(linked);
        (linked.len() <= MAX_LINKED_TREES).then(|| {
            let markers = linked.iter().filter_map(|dir| pointed_to(&dir.join("gitdir"), ""));
            markers.chain([self.git_dir.into()]).map(|marker| marker.with_file_name("")).collect()
        })
    }
}
