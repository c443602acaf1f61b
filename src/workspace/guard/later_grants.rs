//! Extends the guard to a tree that becomes writable during the run.
//!
//! What the jail could write before keeps its baseline from the start. The rest gets its own now,
//! before the jail can touch it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::{
    baseline::Baseline,
    inputs::GuardedFiles,
    rule_check::Restrictions,
    scan::{Scan, Scope},
    version::Version,
};
use crate::workspace::tree::Tree;

/// What planning found in the trees that were granted after the start.
#[derive(Default)]
pub(super) struct LaterGrants {
    /// Only its git directories are filled in.
    pub scan: Scan,
    pub pointers: BTreeMap<PathBuf, Version>,
    pub trees: Vec<Tree>,
}

impl LaterGrants {
    /// `guarded` is from the plan that grants `top`, and `before` is what was writable without it.
    pub fn add(&mut self, guarded: &GuardedFiles, top: &Path, before: &Scope) {
        let is_new = |path: &Path| path.starts_with(top) && !before.holds(path);
        self.scan.git_dirs.extend(guarded.scan.git_dirs.iter().filter(|it| is_new(it)).cloned());
        take_new(&mut self.pointers, guarded.pointers.clone(), is_new);
        for tree in guarded.trees.iter().filter(|tree| is_new(&tree.root)) {
            tree.save();
            self.trees.push(tree.clone());
        }
    }
}

impl Baseline {
    /// Takes from `now`, the baseline of a run that would start with `top` granted, all that lies
    /// where the jail could not write so far.
    pub(super) fn extend_to(&mut self, top: &Path, now: Self) {
        let before = self.scope.clone();
        let is_new = |path: &Path| !before.holds(path);
        let new = |paths: Vec<PathBuf>| paths.into_iter().filter(|path| is_new(path));
        self.scope.roots.extend(now.scope.roots.into_iter().filter(|root| root.starts_with(top)));
        self.files.extend(new(Vec::from_iter(now.files)));
        self.untracked.extend(new(Vec::from_iter(now.untracked)));
        self.judged.extend(new(Vec::from_iter(now.judged)));
        self.exempt.extend(new(now.exempt));
        self.fixed.extend(new(now.fixed));
        take_new(&mut self.earlier, now.earlier, is_new);
        take_new(&mut self.links, now.links, is_new);
        take_new(&mut self.from_other_runs, now.from_other_runs, is_new);
        take_new(&mut self.inodes, now.inodes, |root| root.starts_with(top) && is_new(root));
        take_new(&mut self.commits.tips, now.commits.tips, is_new);
        take_new(&mut self.commits.heads, now.commits.heads, is_new);

        let Restrictions { rules, area, links, protected_links } = now.restrictions;
        let own = &mut self.restrictions;
        let rules = Vec::from_iter(rules.into_iter().filter(|rule| !own.rules.contains(rule)));
        own.rules.extend(rules);
        for (path, &exposure) in area.places.below(top).filter(|(path, _)| is_new(path)) {
            own.area.places.insert(path.into(), exposure);
        }
        own.area.grant_links.extend(new(Vec::from_iter(area.grant_links)));
        take_new(&mut own.links, links, is_new);
        own.protected_links.extend(new(Vec::from_iter(protected_links)));
    }
}

fn take_new<T>(
    own: &mut BTreeMap<PathBuf, T>,
    now: BTreeMap<PathBuf, T>,
    is_new: impl Fn(&Path) -> bool,
) {
    own.extend(now.into_iter().filter(|(path, _)| is_new(path)));
}
