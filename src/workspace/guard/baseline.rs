//! The guarded files as they were at the start, and what has appeared since.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    path::{Path, PathBuf},
};

use super::{
    git_index::{Indexes, change_stamp},
    inputs::GuardInputs,
    pattern_search::Exposure,
    rule_check::Restrictions,
    scan::{Found, Kind, Scan, Scope, hooks_in},
};
use crate::{
    host::{
        git::{self, config},
        paths::Resolver,
    },
    sys::dir::Dir,
};

#[derive(Clone)]
pub struct Baseline {
    pub scope: Scope,
    pub files: BTreeSet<PathBuf>,
    /// Each link's path and its text.
    pub links: BTreeMap<PathBuf, PathBuf>,
    pub exempt: Vec<PathBuf>,
    /// Paths that a concurrent run may have made, each with its change stamp. That run's check
    /// deals with them. If one changes, this run counts it as new.
    pub from_other_runs: BTreeMap<PathBuf, OsString>,
    /// Paths that a rule hides or protects. They are never moved, as the rule would not cover the
    /// new name.
    pub fixed: Vec<PathBuf>,
    pub restrictions: Restrictions,
}

impl Baseline {
    /// `others` are those of the runs whose check is still to come.
    pub fn of(inputs: &GuardInputs, others: impl Iterator<Item = Self>) -> Self {
        let (guarded, others) = (inputs.guarded, Vec::from_iter(others));
        let found = || guarded.scan.found.iter();
        let mut own = Self {
            scope: guarded.scope.clone(),
            files: found()
                .filter(|found| found.is_exposed)
                .map(|found| found.path.clone())
                .collect(),
            links: found()
                .flat_map(|found| &found.links)
                .map(|link| (link.path.clone(), link.target.clone()))
                .collect(),
            exempt: guarded.exempt.clone(),
            from_other_runs: BTreeMap::new(),
            fixed: inputs.fixed.clone(),
            restrictions: guarded.restrictions.clone(),
        };
        for path in own.files.iter().chain(own.links.keys()) {
            let is_new = |other: &Self| {
                other.scope.holds(path)
                    && (!other.knows(path)
                        || other.from_other_runs.contains_key(path)
                        || other.links.get(path) != own.links.get(path))
            };
            // A path that is gone by now was moved aside by a run that has just ended.
            match change_stamp(path) {
                Some(_) if !others.iter().any(is_new) => {}
                stamp => {
                    own.from_other_runs.insert(path.clone(), stamp.unwrap_or_default());
                }
            }
        }
        // Another run will move these aside when it ends, which takes our mount off them.
        for (path, _) in guarded.restrictions.area.places.iter().filter(|(path, exposure)| {
            **exposure == Exposure::None
                && others.iter().any(|other| other.restrictions.protects_new(path).is_some())
        }) {
            own.from_other_runs.insert(path.into(), change_stamp(path).unwrap_or_default());
            own.fixed.retain(|fixed| fixed != path);
        }
        own
    }

    pub fn knows(&self, path: &Path) -> bool {
        self.files.contains(path)
            || self.links.contains_key(path)
            || self.exempt.iter().any(|exempt| exempt == path)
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

    /// What is there now, was not before, and would act outside.
    pub fn appeared(&self, indexes: &mut Indexes) -> Vec<PathBuf> {
        let (paths, scan) = self.scan(indexes);
        self.new_in(&paths, &scan, indexes)
    }

    /// Scans again and again, restoring the permissions of each directory that the jail has closed,
    /// until none is left. A closed one could hide anything.
    fn scan(&self, indexes: &mut Indexes) -> (Resolver, Scan) {
        let asked = self.files.iter().filter(|path| !self.exempt.contains(path));
        let asked: Vec<_> = asked.map(PathBuf::as_path).collect();
        loop {
            let paths = Resolver::default();
            // Follow only the settings files that existed at the start. A new one is moved aside
            // itself, and must not be able to point us at the user's files.
            let obeys = |file: &Path| self.knows(file);
            let scan = self
                .scope
                .scan(&paths, &obeys, &mut |git_dir, top| indexes.nested(git_dir, top, &asked));
            let closed = paths.closed(rustix::process::geteuid().as_raw());
            let mut has_opened = false;
            for dir in closed.iter().filter(|dir| self.scope.holds(dir)) {
                has_opened |= Dir::real(dir).and_then(|dir| dir.open_up()).unwrap_or(false);
            }
            if !has_opened {
                return (paths, scan);
            }
        }
    }

    fn new_in(&self, paths: &Resolver, scan: &Scan, indexes: &mut Indexes) -> Vec<PathBuf> {
        let mut appeared = BTreeSet::from_iter(indexes.unreadable.drain(..));
        for found in &scan.found {
            let new_link =
                found.links.iter().find(|link| self.links.get(&link.path) != Some(&link.target));
            // The jail cannot write in a protected directory, so what is new there came from
            // outside.
            let is_protected =
                |path: &Path| path.ancestors().any(|above| self.files.contains(above));
            match new_link.filter(|link| !link.path.parent().is_some_and(is_protected)) {
                Some(link) => {
                    appeared.insert(link.path.clone());
                }
                None if found.is_exposed && !is_protected(&found.path) => {
                    appeared.extend(self.threats_in(paths, found))
                }
                None => {}
            }
        }
        let is_exempt = |path: &PathBuf| {
            self.exempt.iter().any(|exempt| {
                path == exempt || (path.parent() == Some(exempt) && exempt.ends_with("hooks"))
            })
        };
        appeared.into_iter().filter(|path| !is_exempt(path)).collect()
    }

    /// What to move aside for one new file. Repositories, work trees and submodules may stay if
    /// they have no hook and only harmless settings.
    fn threats_in(&self, paths: &Resolver, found: &Found) -> Vec<PathBuf> {
        let Found { path, kind, .. } = found;
        let stays_inside = |prefix| {
            git::pointed_to(path, prefix).map(|target| paths.resolve(&target)).is_some_and(|real| {
                real.entry.is_ok()
                    && real.links.iter().all(|link| !self.scope.holds(&link.path))
                    && self.scope.holds(&real.path)
            })
        };
        let dir = path.parent().unwrap_or(path);
        let is_harmless = match kind {
            Kind::Plain => false,
            Kind::Pointer => stays_inside("gitdir: "),
            Kind::Redirect => {
                dir.parent().is_some_and(|dir| dir.ends_with("worktrees")) && stays_inside("")
            }
            Kind::GitConfig => {
                config::read(path).is_some_and(|settings| self.scope.is_harmless(dir, &settings))
            }
            Kind::Hooks => return hooks_in(path).unwrap_or_else(|| vec![path.clone()]),
        };
        Vec::from_iter((!is_harmless).then(|| path.clone()))
    }
}
