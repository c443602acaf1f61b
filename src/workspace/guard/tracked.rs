//! Decides which guarded files in the work trees a jail may write, and keeps what they hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use super::{
    place::Place,
    scan::{Found, Kind, Scan},
    version::{Version, files_at},
};
use crate::{config::project::NAME as PROJECT_FILE, policy::guard::TrackedFiles};

/// What is kept of all files together. Those beyond it stay read-only.
const MAX_KEPT: usize = 32 << 20;

/// The guarded files of the work trees at the start of a run.
#[derive(Clone, Default)]
pub struct WorkFiles {
    pub read_only: BTreeSet<PathBuf>,
    /// Those of the read-only paths that git does not track.
    pub untracked: BTreeSet<PathBuf>,
    /// The guarded files and directories that the jail may write, present or not.
    pub judged: BTreeSet<PathBuf>,
    /// What each file in them is compared with at exit. Any other was absent.
    pub earlier: BTreeMap<PathBuf, Version>,
    /// The files that an earlier run has changed, and whose check is still to come.
    pub from_other_runs: BTreeSet<PathBuf>,
}

impl WorkFiles {
    /// `before_other_runs` gives what a path held before the runs that are still to be checked.
    pub fn sort(
        scan: &Scan,
        roots: &[PathBuf],
        exempt: &[PathBuf],
        mode: TrackedFiles,
        before_other_runs: &dyn Fn(&Path) -> Option<Version>,
    ) -> Self {
        let mut sorted = Self::default();
        let in_work_trees = scan
            .found
            .iter()
            .filter(|found| scan.is_in_work_tree(found) && !exempt.contains(&found.path));
        let (present, missing): (Vec<_>, Vec<_>) = in_work_trees.partition(|it| it.is_exposed);
        let is_writable = |path: &PathBuf| roots.iter().any(|root| path.starts_with(root));
        sorted.judged.extend(missing.iter().map(|found| found.path.clone()).filter(is_writable));
        let mut room = MAX_KEPT;
        for (place, all) in Place::group(present, roots, |found| &found.path) {
            let paths = all.iter().map(|found| found.path.as_path());
            let tracked = tracked(&place, paths);
            for found in all {
                let files = files_at(&found.path);
                let mut writable = BTreeSet::new();
                for file in &files {
                    let before = before_other_runs(file);
                    let may_write = if tracked.contains(file) {
                        // The next run reads its rules from this file, so no jail may edit it.
                        mode == TrackedFiles::Writable && !file.ends_with(PROJECT_FILE)
                    } else {
                        before == Some(Version::Absent) && is_plain(found)
                    };
                    if may_write && sorted.keep(file, before, &mut room) {
                        writable.insert(file.as_path());
                    }
                }
                for path in sorted.read_only_rest(&found.path, &files, &writable) {
                    if !tracked.iter().any(|file| file.starts_with(&path)) {
                        sorted.untracked.insert(path.clone());
                    }
                    sorted.read_only.insert(path);
                }
            }
        }
        sorted
    }

    /// Keeps the version that a file is compared with at exit. False if it is too large.
    fn keep(&mut self, file: &Path, before: Option<Version>, room: &mut usize) -> bool {
        let now = Version::read(file);
        let size = match &now {
            Version::File { content, .. } => content.len(),
            Version::Link(_) | Version::Absent => 0,
            Version::Other(_) => return false,
        };
        let Some(left) = room.checked_sub(size) else { return false };
        *room = left;
        if before.as_ref().is_some_and(|before| !before.is_same(&now)) {
            self.from_other_runs.insert(file.into());
        }
        self.earlier.insert(file.into(), before.unwrap_or(now));
        true
    }

    /// What to make read-only at `top`: for each file that is not writable, the widest directory
    /// that holds none that is.
    fn read_only_rest(
        &mut self,
        top: &Path,
        files: &[PathBuf],
        writable: &BTreeSet<&Path>,
    ) -> BTreeSet<PathBuf> {
        if writable.is_empty() {
            return [top.into()].into();
        }
        self.judged.insert(top.into());
        let open: BTreeSet<_> = writable.iter().flat_map(|file| file.ancestors()).collect();
        let widest = files.iter().filter_map(|file| {
            file.ancestors().take_while(|path| !open.contains(path)).last().map(PathBuf::from)
        });
        // No mount can keep a link in place, so it is judged.
        let (links, rest): (BTreeSet<_>, _) = widest.partition(|path| path.is_symlink());
        self.earlier.extend(links.into_iter().map(|link| (link.clone(), Version::read(&link))));
        rest
    }
}

/// Whether the file is guarded for its own name, and not as a hook or as the target of a link.
fn is_plain(found: &Found) -> bool {
    found.kind == Kind::Plain && found.links.is_empty()
}

/// The files at or below `paths` that the index tracks. If it cannot be read, none is tracked.
pub fn tracked<'a>(place: &Place, paths: impl Iterator<Item = &'a Path>) -> BTreeSet<PathBuf> {
    let paths = Vec::from_iter(paths.map(|path| place.relative(path)));
    let staged = place.repository.as_ref().and_then(|repository| repository.staged(&paths).ok());
    staged.unwrap_or_default().keys().map(|path| place.top.join(path)).collect()
}
