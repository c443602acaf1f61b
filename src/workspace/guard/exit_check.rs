//! The check of the writable trees after a run, whether it has just ended or was killed.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use super::{
    baseline::Baseline,
    git_index::{Indexes, change_stamp},
    judge::{Judge, Unexplained},
    names,
    place::Place,
    rule_check::{self, RuleCheck},
    scan::{Found, Kind, Scan, hooks_in},
    version::{Version, files_at},
    waiting::Change,
};
use crate::{
    host::{
        git::{self, config},
        paths::Resolver,
    },
    policy::source::Source,
    sys::{dir::Dir, modes::make_readable},
    text::escaped,
};

pub struct ExitCheck {
    /// New parts of repositories and new protected paths, each with the rule that protects it, if
    /// one does. These are not judged by content.
    pub appeared: BTreeMap<PathBuf, Option<Source>>,
    /// The guarded paths in the work trees that may have changed.
    changes: Vec<Change>,
    places: Vec<Place>,
}

impl ExitCheck {
    pub fn make(
        baseline: &Baseline,
        deeper: &[PathBuf],
        indexes: &mut Indexes,
        judge: &mut Judge,
    ) -> Self {
        let RuleCheck { protected, messages } = rule_check::check(&baseline.restrictions);
        judge.messages.extend(messages);
        let (paths, scan) = scan(baseline, deeper, indexes);
        let mut new_parts = new_in_repositories(baseline, &paths, &scan);
        new_parts.extend(indexes.unreadable.drain(..));
        let is_free = |path: &Path| {
            !baseline.is_exempt(path) && !path.ancestors().any(|dir| protected.contains_key(dir))
        };
        new_parts.retain(|path| is_free(path) && !judge.is_anothers(path));
        let mut changes = changes(baseline, &scan);
        changes.retain(|change| is_free(&change.path) && !new_parts.contains(&change.path));
        let mut appeared = BTreeMap::from_iter(new_parts.into_iter().map(|path| (path, None)));
        appeared.extend(protected.into_iter().map(|(path, rule)| (path, Some(rule))));
        let roots = baseline.scope.root_list();
        let places = scan.work_trees.iter().map(|top| Place::at(top, &roots)).collect();
        Self { appeared, changes, places }
    }

    /// Judges the files in the work trees, and notes what the run has done to indexes and refs.
    pub fn judge(self, baseline: &Baseline, judge: &mut Judge) -> Vec<Unexplained> {
        // First, so that an old version is known as one before a new commit is found to hold it.
        let older = self.changes.iter().filter(|change| was_out_of_sight(baseline, change));
        let older = BTreeSet::from_iter(older.map(|change| change.path.clone()));
        let unexplained = judge.unexplained(self.changes).into_iter();
        let (older, unexplained): (Vec<_>, _) =
            unexplained.partition(|item| older.contains(&item.change.path));
        judge.messages.extend(older.iter().filter(|_| !baseline.is_from_release()).map(|item| {
            format!(
                "{} would act outside the jail; it stays, as it is older than the run, but its directory was renamed or is no longer ignored",
                escaped(&item.change.path)
            )
        }));
        judge.note_new_commits(baseline, &self.places);
        judge.note_newly_tracked(baseline);
        unexplained
    }
}

/// Scans again and again, restoring the permissions of each directory that the jail has closed,
/// until none is left. A closed one could hide anything.
fn scan(baseline: &Baseline, deeper: &[PathBuf], indexes: &mut Indexes) -> (Resolver, Scan) {
    let scope = &baseline.scope;
    let asked = baseline.files.iter().filter(|path| !baseline.exempt.contains(path));
    let asked: Vec<_> = asked.map(PathBuf::as_path).collect();
    loop {
        let paths = Resolver::default();
        // Follow only the settings files that existed at the start. A new one is moved aside
        // itself, and must not be able to point us at the user's files.
        let obeys = |file: &Path| baseline.knows(file);
        // What a pass cannot read does not count if another follows.
        let mut read = indexes.clone();
        let scan =
            scope.scan(&paths, deeper, &obeys, &mut |dir, top| read.nested(dir, top, &asked));
        let closed = paths.closed(rustix::process::geteuid().as_raw());
        let mut has_opened = false;
        for dir in closed.iter().filter(|dir| scope.holds(dir)) {
            has_opened |= Dir::real(dir).and_then(|dir| dir.open_up()).unwrap_or(false);
        }
        // Git's own files are judged by content too.
        for found in scan.found.iter().filter(|it| it.is_exposed && !scan.is_in_work_tree(it)) {
            let is_closable = scope.holds(&found.path) && !baseline.covers(&found.path);
            has_opened |= is_closable && make_readable(&found.path);
        }
        for dir in scan.git_dirs.iter().filter(|dir| scope.holds(dir)) {
            has_opened |= make_readable(dir);
        }
        if !has_opened {
            *indexes = read;
            return (paths, scan);
        }
    }
}

/// Whether a file that seems new was there all along, where the start did not look for it.
fn was_out_of_sight(baseline: &Baseline, change: &Change) -> bool {
    let Some(holder) = names::holder(&change.path) else { return false };
    let mut parts = change.path.ancestors().take_while(|path| *path != holder);
    change.earlier == Version::Absent
        && change.through.is_none()
        && (baseline.is_from_release() || !baseline.scope.roots.contains(holder))
        && parts.all(|part| baseline.is_older(part))
}

/// The links on the way to a guarded path that were not there at the start.
fn new_links<'a>(baseline: &'a Baseline, found: &'a Found) -> impl Iterator<Item = &'a PathBuf> {
    let new =
        found.links.iter().filter(|link| baseline.links.get(&link.path) != Some(&link.target));
    // The jail cannot write in a read-only directory, so what is new there came from outside.
    new.map(|link| &link.path).filter(|link| !link.parent().is_some_and(|dir| baseline.covers(dir)))
}

fn changes(baseline: &Baseline, scan: &Scan) -> Vec<Change> {
    // Each path, with the new link that alone makes it a guarded one.
    let mut paths = BTreeMap::new();
    let mut tops = BTreeSet::from_iter(&baseline.judged);
    for found in scan.found.iter().filter(|found| scan.is_in_work_tree(found)) {
        let mut through: Option<&PathBuf> = None;
        for link in new_links(baseline, found) {
            if through.is_none() {
                paths.insert(link.clone(), None);
            }
            paths.entry(link.clone()).or_insert(through.cloned());
            through.get_or_insert(link);
        }
        if found.is_exposed && through.is_none() {
            tops.insert(&found.path);
        } else if found.is_exposed && !baseline.covers(&found.path) {
            for file in files_at(&found.path) {
                paths.entry(file).or_insert(through.cloned());
            }
        }
    }
    tops.retain(|top| !baseline.covers(top) && !baseline.is_exempt(top));
    let files = tops.into_iter().flat_map(|top| files_at(top));
    paths.extend(files.chain(baseline.earlier.keys().cloned()).map(|file| (file, None)));
    let is_left_by_other_run = |path: &PathBuf| {
        baseline.from_other_runs.get(path).is_some_and(|it| change_stamp(path).as_ref() == Some(it))
    };
    paths.retain(|path, _| !baseline.covers(path) && !is_left_by_other_run(path));
    let change = |(path, through): (PathBuf, _)| {
        let link = baseline.links.get(&path).cloned().map(Version::Link);
        Change {
            earlier: baseline.earlier.get(&path).cloned().or(link).unwrap_or(Version::Absent),
            path,
            through,
            is_from_job: baseline.is_job,
            roots: baseline.scope.root_list(),
        }
    };
    paths.into_iter().map(change).collect()
}

/// What is new in git's own directories, and would act outside.
fn new_in_repositories(baseline: &Baseline, paths: &Resolver, scan: &Scan) -> BTreeSet<PathBuf> {
    let mut appeared = BTreeSet::new();
    for found in scan.found.iter().filter(|found| !scan.is_in_work_tree(found)) {
        if let Some(link) = new_links(baseline, found).next() {
            appeared.insert(link.clone());
        } else if found.is_exposed && !baseline.covers(&found.path) {
            appeared.extend(threats_in(baseline, paths, found));
        }
    }
    appeared
}

/// What to move aside for one new file. Repositories, work trees and submodules may stay if they
/// have no hook and only harmless settings.
fn threats_in(baseline: &Baseline, paths: &Resolver, found: &Found) -> Vec<PathBuf> {
    let (Found { path, kind, .. }, scope) = (found, &baseline.scope);
    let stays_inside = |prefix| {
        git::pointed_to(path, prefix).map(|target| paths.resolve(&target)).is_some_and(|real| {
            real.entry.is_ok()
                && real.links.iter().all(|link| !scope.holds(&link.path))
                && scope.holds(&real.path)
        })
    };
    let dir = path.parent().unwrap_or(path);
    let is_harmless = match kind {
        Kind::Plain | Kind::Unread => false,
        Kind::Pointer => stays_inside("gitdir: "),
        Kind::Redirect => {
            dir.parent().is_some_and(|dir| dir.ends_with("worktrees")) && stays_inside("")
        }
        Kind::GitConfig => {
            config::read(path).is_some_and(|settings| scope.is_harmless(dir, &settings))
        }
        Kind::Hooks => return hooks_in(path).unwrap_or_else(|| vec![path.clone()]),
    };
    Vec::from_iter((!is_harmless).then(|| path.clone()))
}
