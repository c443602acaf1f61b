//! The check at exit for the `hide` and `protect` rules that no mount could keep: it finds the
//! paths that match such a rule now, and did not at the start.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use super::pattern_search::{Area, Exposure, Match, SearchResult, search};
use crate::{
    host::paths::Resolver,
    policy::{files::Access, path_pattern::PatternRule, source::Source},
    sys::dir::Dir,
    text::{escaped, quoted},
};

/// What the guard needs in order to tell, at exit, which restricted paths are new.
#[derive(Clone, Default)]
pub struct Restrictions {
    /// A literal rule is here as a pattern with an empty glob.
    pub rules: Vec<PatternRule>,
    /// Where the jail can write. Whatever a mount covers is left out, and so is not new.
    pub area: Area,
    /// The links that the rules led through at the start, each with its text.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// Those of the links that are protected themselves. No mount can keep a link in place.
    pub protected_links: BTreeSet<PathBuf>,
}

impl Restrictions {
    /// The rule under which a real path is moved aside at exit, if it exists by then.
    pub fn protects_new(&self, path: &Path) -> Option<&Source> {
        if self.area.exposure(path) != Exposure::Write {
            return None;
        }
        let paths = Resolver::default();
        let mut protecting = self.rules.iter().filter(|rule| rule.access == Access::Protect);
        let rule = protecting.find(|rule| {
            let relative = path.strip_prefix(paths.resolve(&rule.base).path);
            relative.is_ok_and(|relative| rule.matcher().covers(relative))
        });
        rule.map(|rule| &rule.source)
    }
}

#[derive(Default)]
pub struct RuleCheck {
    /// The new paths that a rule protects, each with that rule's source. They are moved aside.
    pub protected: BTreeMap<PathBuf, Source>,
    /// What the user must hear although nothing is moved.
    pub messages: Vec<String>,
}

pub fn check(restrictions: &Restrictions) -> RuleCheck {
    let Restrictions { rules, links, protected_links, .. } = restrictions;
    let (paths, findings) = search_opening_directories(restrictions);
    let mut outcome = RuleCheck::default();
    // A jail that floods one rule with matches must not keep the others from being checked.
    if findings.cut_short.is_some() && rules.len() > 1 {
        for rule in rules {
            let alone = check(&Restrictions { rules: vec![rule.clone()], ..restrictions.clone() });
            outcome.protected.extend(alone.protected);
            outcome.messages.extend(alone.messages);
        }
        return outcome;
    }
    let mut hidden = BTreeMap::new();
    for found in &findings.matches {
        let PatternRule { access, source, .. } = &rules[found.rule];
        let list = if *access == Access::Protect { &mut outcome.protected } else { &mut hidden };
        list.extend(new_path(restrictions, &paths, found).map(|path| (path, source.clone())));
    }
    // What lies in a new directory moves with it.
    let all = outcome.protected.clone();
    let is_below_another = |path: &Path| path.ancestors().skip(1).any(|dir| all.contains_key(dir));
    outcome.protected.retain(|path, _| !is_below_another(path));

    // It may be the user's own secret, so it stays.
    for (path, source) in hidden.iter().filter(|(path, _)| !all.contains_key(*path)) {
        outcome.messages.push(format!(
            "{} appeared during the run, so it was NOT hidden ({source}); the next run hides it",
            escaped(path)
        ));
    }
    for (path, target) in links.iter().filter(|(path, _)| protected_links.contains(*path)) {
        if paths.entry(path).is_err() || all.contains_key(path) {
            outcome.messages.push(format!(
                "the protected link {} was removed during the run; restore it with: ln -s {} {}",
                escaped(path),
                quoted(target),
                quoted(path)
            ));
        }
    }
    let unlisted = findings.unlisted.iter().map(|unlisted| {
        (unlisted.rule, format!("{} cannot be listed: {}", escaped(&unlisted.dir), unlisted.error))
    });
    let cut_short = findings.cut_short.map(|rule| (rule, "there are too many files".into()));
    let gaps = cut_short.into_iter().chain(unlisted).map(|(rule, cause)| {
        let (source, pattern) = (&rules[rule].source, rules[rule].text());
        format!(
            "{source}: new matches of {} may have been missed, as {cause}; look for them yourself",
            escaped(&pattern)
        )
    });
    outcome.messages.splice(..0, gaps);
    outcome
}

/// What the jail may have made to bring a match about: a link on the way, or the match itself.
fn new_path(restrictions: &Restrictions, paths: &Resolver, found: &Match) -> Option<PathBuf> {
    let is_writable = |path: &Path| restrictions.area.exposure(path) == Exposure::Write;
    let new_link = found.links.iter().find(|link| {
        is_writable(&link.path) && restrictions.links.get(&link.path) != Some(&link.target)
    });
    let is_new = is_writable(&found.target) && paths.entry(&found.target).is_ok();
    new_link.map(|link| link.path.clone()).or(is_new.then(|| found.target.clone()))
}

/// Opens the directories that the jail has closed, or it could hide a match in one.
fn search_opening_directories(restrictions: &Restrictions) -> (Resolver, SearchResult) {
    let Restrictions { rules, area, .. } = restrictions;
    let owner = rustix::process::geteuid().as_raw();
    loop {
        let paths = Resolver::default();
        let mut findings = search(&paths, area, rules);
        let is_own = |dir: &Path| paths.entry(dir).is_ok_and(|entry| entry.uid == owner);
        let unlisted = findings.unlisted.iter().map(|unlisted| unlisted.dir.clone());
        let mut closed: Vec<_> = unlisted.filter(|dir| is_own(dir)).collect();
        closed.extend(paths.closed(owner));
        closed.retain(|dir| area.exposure(dir) == Exposure::Write);
        closed.retain(|dir| Dir::real(dir).and_then(|dir| dir.open_up()).unwrap_or(false));
        if closed.is_empty() {
            // The jail could not enter another user's closed directory either.
            findings.unlisted.retain(|unlisted| {
                rustix::fs::access(&unlisted.dir, rustix::fs::Access::EXEC_OK)
                    != Err(rustix::io::Errno::ACCESS)
            });
            return (paths, findings);
        }
    }
}
