//! The guarded files as they were at the start of a run.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use super::{
    git_index::change_stamp, inputs::GuardInputs, pattern_search::Exposure, place::Commits,
    rule_check::Restrictions, scan::Scope, version::Version,
};
use crate::sys::dir::Owner;

#[derive(Clone)]
pub struct Baseline {
    pub scope: Scope,
    /// The guarded paths that the jail cannot write.
    pub files: BTreeSet<PathBuf>,
    /// Those of them in a work tree that git does not track.
    pub untracked: BTreeSet<PathBuf>,
    /// The guarded files and directories that the jail may write.
    pub judged: BTreeSet<PathBuf>,
    /// What the files in them held.
    pub earlier: BTreeMap<PathBuf, Version>,
    pub commits: Commits,
    /// Each link's path and its text.
    pub links: BTreeMap<PathBuf, PathBuf>,
    pub exempt: Vec<PathBuf>,
    /// Paths that a concurrent run may have made, each with its change stamp. That run's check
    /// deals with them. The pointers of removable work trees are here too. If one changes, this
    /// run counts it as new.
    pub from_other_runs: BTreeMap<PathBuf, OsString>,
    /// Paths that a rule hides or protects. They are never moved, as the rule would not cover the
    /// new name.
    pub fixed: Vec<PathBuf>,
    pub restrictions: Restrictions,
    /// Who owns what the jail makes. A note of release 0.1.0 does not say.
    pub owner: Option<Owner>,
    /// The inode of each writable tree.
    pub inodes: BTreeMap<PathBuf, u64>,
    /// In milliseconds since 1970.
    pub began: i64,
    pub is_job: bool,
}

impl Baseline {
    /// `others` are those of the runs whose check is still to come, the oldest first.
    pub fn of(inputs: &GuardInputs, others: &[Self], is_job: bool) -> Self {
        let (guarded, scan) = (inputs.guarded, &inputs.guarded.scan);
        let work_files = guarded.work_files.clone();
        let of_git = scan.found.iter().filter(|it| it.is_exposed && !scan.is_in_work_tree(it));
        let links = scan.found.iter().flat_map(|found| &found.links);
        let inode = |root: &PathBuf| Some((root.clone(), root.symlink_metadata().ok()?.ino()));
        let stamp = |path: PathBuf| Some((path.clone(), change_stamp(&path)?));
        let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut own = Self {
            scope: guarded.scope.clone(),
            files: of_git.map(|found| found.path.clone()).collect(),
            untracked: work_files.untracked,
            judged: work_files.judged,
            earlier: work_files.earlier,
            commits: Commits::read(&guarded.places),
            links: links.map(|link| (link.path.clone(), link.target.clone())).collect(),
            exempt: guarded.exempt.clone(),
            from_other_runs: work_files.from_other_runs.into_iter().filter_map(stamp).collect(),
            fixed: inputs.fixed.clone(),
            restrictions: guarded.restrictions.clone(),
            owner: Some(inputs.owner),
            inodes: guarded.scope.roots.iter().filter_map(inode).collect(),
            // The kernel's clock for files lags by up to a tick.
            began: since_1970.as_millis() as i64 - 10,
            is_job,
        };
        own.doubt_what_others_made(others);
        own.files.extend(work_files.read_only);
        // These have no mount, so one that changes is checked like a new one.
        own.from_other_runs.extend(guarded.pointers.keys().cloned().filter_map(stamp));
        // A rule or a mask keeps the jail from writing these, although git tracks them.
        let is_mounted = |path: &&PathBuf| {
            inputs.mounted.contains(path) || inputs.fixed.iter().any(|dir| path.starts_with(dir))
        };
        for path in Vec::from_iter(own.earlier.keys().filter(is_mounted).cloned()) {
            own.earlier.remove(&path);
            own.files.insert(path);
        }
        own
    }

    fn doubt_what_others_made(&mut self, others: &[Self]) {
        for path in self.files.iter().chain(self.links.keys()) {
            let is_new = |other: &Self| {
                other.scope.holds(path)
                    && (!other.knows(path)
                        || other.from_other_runs.contains_key(path)
                        || other.links.get(path) != self.links.get(path))
            };
            // A path that is gone by now was moved aside by a run that has just ended.
            match change_stamp(path) {
                Some(_) if !others.iter().any(is_new) => {}
                stamp => {
                    self.from_other_runs.insert(path.clone(), stamp.unwrap_or_default());
                }
            }
        }
        // Another run will move these aside when it ends, which takes our mount off them.
        for (path, _) in self.restrictions.area.places.iter().filter(|(path, exposure)| {
            **exposure == Exposure::None
                && others.iter().any(|other| other.restrictions.protects_new(path).is_some())
        }) {
            self.from_other_runs.insert(path.into(), change_stamp(path).unwrap_or_default());
            self.fixed.retain(|fixed| fixed != path);
        }
        // The commits of a live run are not yet remembered as a jail's, so go by what it started from.
        for other in others.iter().rev().filter(|other| !other.is_from_release()) {
            let (own, theirs) = (&mut self.commits, &other.commits);
            for (own, theirs) in [(&mut own.tips, &theirs.tips), (&mut own.heads, &theirs.heads)] {
                for (dir, tips) in own.iter_mut().filter(|(dir, _)| other.scope.holds(dir)) {
                    *tips = theirs.get(dir).cloned().unwrap_or_default();
                }
            }
        }
    }

    /// Whether release 0.1.0 wrote this baseline.
    pub fn is_from_release(&self) -> bool {
        self.owner.is_none()
    }

    /// Whether an entry has been neither changed nor renamed since the run began.
    pub fn is_older(&self, path: &Path) -> bool {
        let about = path.symlink_metadata();
        about.is_ok_and(|it| it.ctime() * 1000 + it.ctime_nsec() / 1_000_000 < self.began)
    }

    pub fn knows(&self, path: &Path) -> bool {
        self.files.contains(path)
            || self.links.contains_key(path)
            || self.exempt.iter().any(|exempt| exempt == path)
    }

    /// Whether the jail cannot write at this path.
    pub fn covers(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.files.contains(above))
    }

    /// Whether the user granted the path by name, or the directory of hooks that it is in.
    pub fn is_exempt(&self, path: &Path) -> bool {
        self.exempt.iter().any(|exempt| {
            path == exempt || (path.parent() == Some(exempt) && exempt.ends_with("hooks"))
        })
    }

    /// Whether the path was guarded at the start, be it only as a hook or the target of a link.
    pub fn guards(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.judged.contains(above) || self.files.contains(above))
    }

    /// What a guarded path in a work tree held at the start.
    pub fn at_start(&self, path: &Path) -> Version {
        if self.covers(path) || self.is_exempt(path) {
            return Version::read(path);
        }
        let link = || self.links.get(path).cloned().map(Version::Link);
        self.earlier.get(path).cloned().or_else(link).unwrap_or(Version::Absent)
    }

    /// A writable tree at whose path there is another directory by now.
    pub fn replaced_root(&self) -> Option<&Path> {
        let is_replaced = |(root, inode): &(&PathBuf, &u64)| {
            root.symlink_metadata().is_ok_and(|about| about.ino() != **inode)
        };
        self.inodes.iter().find(is_replaced).map(|(root, _)| root.as_path())
    }

    /// This baseline, without the paths from other runs that have changed since the start.
    pub fn without_changed(&self) -> Self {
        let mut sure = self.clone();
        for (path, _) in self
            .from_other_runs
            .iter()
            .filter(|(path, stamp)| change_stamp(path).as_ref() != Some(stamp))
        {
            sure.files.remove(path);
            sure.links.remove(path);
            sure.restrictions.area.places.remove(path);
        }
        sure
    }
}
