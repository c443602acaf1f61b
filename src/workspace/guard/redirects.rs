//! The files that tell git where a repository's settings and hooks are. One that a jail makes or
//! changes is moved aside at once, as a shell's prompt outside may run git at any moment.

use std::{
    collections::BTreeMap,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use super::{
    baseline::Baseline,
    roots::Renames,
    scan::{Scan, Scope},
    version::Version,
};
use crate::{
    host::{
        git::{config, pointed_to},
        paths::Resolver,
    },
    sys::{modes::make_readable, read::open_real},
    workspace::private_git::keys::reads_work_tree_settings,
};

const WORK_TREE_SETTINGS: &str = "config.worktree";

/// The pointers of the linked work trees and submodules inside a writable tree, with their content.
/// They are watched and not mounted over, so that git can remove or move them.
pub fn removable_pointers(scope: &Scope, scan: &Scan) -> BTreeMap<PathBuf, Version> {
    let is_granted = |top: &Path| scope.roots.iter().any(|root| root.starts_with(top));
    let pointers_of = |git_dir: &PathBuf| {
        git_dir.parent().filter(|dir| dir.ends_with("worktrees"))?;
        let marker = Resolver::default().resolve(&pointed_to(&git_dir.join("gitdir"), "")?).path;
        let top = marker.parent().filter(|top| scan.work_trees.contains(*top))?;
        (marker.ends_with(".git") && !is_granted(top))
            .then(|| [marker.clone(), git_dir.join("commondir")])
    };
    let of_submodule = |top: &PathBuf| {
        let marker = top.join(".git");
        let is_submodule = pointed_to(&marker, "gitdir: ")?.iter().any(|part| part == "modules");
        (is_submodule && !is_granted(top)).then_some(marker)
    };
    let paths = scan.git_dirs.iter().filter_map(pointers_of).flatten();
    let paths = paths.chain(scan.work_trees.iter().filter_map(of_submodule));
    let versions = paths.map(|path| (path.clone(), Version::read(&path)));
    versions.filter(|(_, version)| matches!(version, Version::File { .. })).collect()
}

/// A place at which git can be redirected.
pub struct Redirect {
    pub path: PathBuf,
    /// What belongs there.
    pub earlier: Version,
}

impl Redirect {
    pub fn all(
        scan: &Scan,
        pointers: &BTreeMap<PathBuf, Version>,
        baseline: &Baseline,
        renames: &Renames,
    ) -> Vec<Self> {
        let names = scan.git_dirs.iter().flat_map(|dir| {
            ["commondir", WORK_TREE_SETTINGS, "config", "hooks"].map(|name| dir.join(name))
        });
        let absent = names.filter(|path| !baseline.knows(path)).map(|path| (path, Version::Absent));
        let present = pointers.clone().into_iter().filter(|(path, _)| !baseline.is_exempt(path));
        absent
            .chain(present)
            .map(|(path, earlier)| Self { path: renames.apply(&path), earlier })
            .collect()
    }

    /// Whether what is there now has to go.
    pub fn is_active(&self, scope: &Scope) -> bool {
        if self.path.symlink_metadata().is_err() {
            return false;
        }
        // Later scans must be able to read a pointer.
        make_readable(&self.path);
        if open_real(&self.path).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            return true;
        }
        match (Version::read(&self.path), &self.earlier) {
            // `git sparse-checkout` makes this file, with settings that run nothing. Until git
            // outside reads it, any other can wait for the check at exit.
            (Version::File { .. }, _) if self.path.ends_with(WORK_TREE_SETTINGS) => {
                let dir = self.path.parent().unwrap_or(&self.path);
                let settings = config::read(&self.path);
                reads_work_tree_settings(dir)
                    && !settings.is_some_and(|it| scope.is_harmless(dir, &it))
            }
            (_, Version::Absent) => true,
            // Git creates a pointer before it writes it.
            (Version::File { content, .. }, _) if content.is_empty() => false,
            (now, earlier) => !now.is_same(earlier),
        }
    }

    /// What to move: the file, or a link that has replaced a directory above it.
    pub fn culprit(&self) -> &Path {
        self.path.ancestors().filter(|path| path.is_symlink()).last().unwrap_or(&self.path)
    }

    /// The path, and for a pointer the directories above it too, as those can be replaced.
    pub fn watched(&self) -> impl Iterator<Item = &Path> {
        let count = if self.earlier == Version::Absent { 1 } else { 3 };
        self.path.ancestors().take(count)
    }
}
