//! Searches the host for the paths that `hide` and `protect` rules match.
//!
//! Planning runs it to find what to cover, and the guard runs it again at exit to find what is new.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use rustix::fs::FileType;

use crate::{
    host::paths::{Link, Resolver},
    policy::{
        path_pattern::{Advance, Matcher, PatternRule},
        path_tree::PathTree,
    },
};

/// How many directory entries one search reads.
pub const MAX_ENTRIES: usize = 5_000_000;
/// Each match takes a mount and a descriptor.
pub const MAX_MATCHES: usize = 10_000;

/// What a jail can do at a path of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposure {
    None,
    Read,
    Write,
}

/// The part of the host in which matches matter.
#[derive(Clone, Default)]
pub struct Area {
    /// Real paths. Each decides for what is below it, down to the next.
    pub places: PathTree<Exposure>,
    /// The links through which the user named a grant. They are the only ones that `**` follows.
    pub grant_links: BTreeSet<PathBuf>,
}

impl Area {
    pub fn exposure(&self, path: &Path) -> Exposure {
        self.places.over(path).next().map_or(Exposure::None, |(_, exposure)| *exposure)
    }

    fn is_exposed_below(&self, dir: &Path) -> bool {
        self.places.below(dir).any(|(path, exposure)| path != dir && *exposure != Exposure::None)
    }

    fn touches(&self, path: &Path) -> bool {
        self.exposure(path) != Exposure::None || self.is_exposed_below(path)
    }
}

pub struct Match {
    /// The index of the rule.
    pub rule: usize,
    /// Where the matching name is. Its parent is a real path.
    pub name: PathBuf,
    /// What the name leads to, which may be missing if it is a link.
    pub target: PathBuf,
    /// The links on the way to the target.
    pub links: Vec<Link>,
}

/// A directory in the area that could hold matches and could not be listed.
pub struct Unlisted {
    pub rule: usize,
    pub dir: PathBuf,
    pub error: io::Error,
}

#[derive(Default)]
pub struct SearchResult {
    pub matches: Vec<Match>,
    /// Every link that was followed, whether or not it led to a match.
    pub followed: BTreeMap<PathBuf, PathBuf>,
    pub unlisted: Vec<Unlisted>,
    /// The rule that was being searched for when a limit was reached.
    pub cut_short: Option<usize>,
}

/// How far a path has got in one rule's pattern.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct State {
    rule: usize,
    position: usize,
}

/// A path that the search has reached.
struct Visit {
    name: PathBuf,
    target: PathBuf,
    is_dir: bool,
    links: Vec<Link>,
    states: Vec<State>,
}

struct Search<'a> {
    paths: &'a Resolver,
    area: &'a Area,
    matchers: Vec<Matcher>,
    pending: Vec<Visit>,
    /// Where links have led, so that a loop of them ends.
    seen: BTreeSet<(PathBuf, State)>,
    entries_left: usize,
    findings: SearchResult,
}

pub fn search(paths: &Resolver, area: &Area, rules: &[PatternRule]) -> SearchResult {
    search_within(paths, area, rules, MAX_ENTRIES)
}

fn search_within(
    paths: &Resolver,
    area: &Area,
    rules: &[PatternRule],
    entries: usize,
) -> SearchResult {
    let mut search = Search {
        paths,
        area,
        matchers: rules.iter().map(PatternRule::matcher).collect(),
        pending: Vec::new(),
        seen: BTreeSet::new(),
        entries_left: entries,
        findings: SearchResult::default(),
    };
    // Rules with one base share one walk.
    let mut starts = BTreeMap::<&Path, Vec<State>>::new();
    for (index, rule) in rules.iter().enumerate() {
        starts.entry(&rule.base).or_default().push(State { rule: index, position: 0 });
    }
    for (base, states) in starts {
        search.follow(base, &[], states);
    }
    while search.findings.cut_short.is_none()
        && let Some(visit) = search.pending.pop()
    {
        search.visit(visit);
    }
    search.findings
}

impl Search<'_> {
    /// Goes on at a path that may be a link, or lead through some.
    fn follow(&mut self, path: &Path, earlier: &[Link], states: Vec<State>) {
        let real = self.paths.resolve(path);
        if real.entry.is_err() && real.links.is_empty() {
            return;
        }
        let followed = real.links.iter().map(|link| (link.path.clone(), link.target.clone()));
        self.findings.followed.extend(followed);
        let own_link = real.links.iter().find(|link| link.path.file_name() == path.file_name());
        let mut is_new = |state: &State| {
            self.matchers[state.rule].is_complete(state.position)
                || self.seen.insert((real.path.clone(), *state))
        };
        let states = states.into_iter().filter(&mut is_new).collect();
        self.pending.push(Visit {
            name: own_link.map_or(&real.path, |link| &link.path).clone(),
            is_dir: real.is(FileType::Directory),
            links: [earlier, &real.links].concat(),
            target: real.path,
            states,
        });
    }

    fn visit(&mut self, visit: Visit) {
        let Visit { name, target, is_dir, links, states } = visit;
        let (complete, mut open): (Vec<_>, Vec<_>) = states
            .into_iter()
            .partition(|state| self.matchers[state.rule].is_complete(state.position));
        let is_in_area = self.area.touches(&target);
        let matters =
            is_in_area || links.iter().any(|link| self.area.exposure(&link.path) != Exposure::None);
        for State { rule, .. } in complete.into_iter().filter(|_| matters) {
            let (name, links) = (name.clone(), links.clone());
            self.findings.matches.push(Match { rule, name, target: target.clone(), links });
            if self.findings.matches.len() > MAX_MATCHES {
                self.findings.cut_short = Some(rule);
            }
            // The match covers all that is below it, unless a deeper grant opens a part again.
            if !self.area.is_exposed_below(&target) {
                open.retain(|state| state.rule != rule);
            }
        }
        // A fixed number of levels is searched even outside the area, as a link may lead into it.
        open.retain(|state| is_in_area || !self.matchers[state.rule].is_recursive(state.position));
        if is_dir && !open.is_empty() && !target.starts_with("/proc") {
            for (name, kind) in self.candidates(&target, &open) {
                self.step(target.join(name), kind, &links, &open);
            }
        }
    }

    /// The names in `dir` that could come next, with their kinds where a listing tells them.
    fn candidates(&mut self, dir: &Path, open: &[State]) -> Vec<(OsString, Option<fs::FileType>)> {
        let only_name = |state: &State| self.matchers[state.rule].only_name(state.position);
        let mut names = BTreeMap::from_iter(
            open.iter().filter_map(only_name).map(|name| (name.to_owned(), None)),
        );
        let Some(&State { rule, .. }) = open.iter().find(|state| only_name(state).is_none()) else {
            return names.into_iter().collect();
        };
        let listed = fs::read_dir(dir).and_then(|entries| {
            for entry in entries {
                let Some(left) = self.entries_left.checked_sub(1) else {
                    self.findings.cut_short = Some(rule);
                    break;
                };
                self.entries_left = left;
                let entry = entry?;
                names.insert(entry.file_name(), entry.file_type().ok());
            }
            Ok(())
        });
        match listed {
            Ok(()) => {}
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(error) => {
                // The way to a grant is known even so.
                let places = self.area.places.below(dir).map(|(path, _)| path);
                let known = places.chain(self.area.grant_links.iter().map(PathBuf::as_path));
                let next = known.filter_map(|path| path.strip_prefix(dir).ok()?.iter().next());
                names.extend(next.map(|name| (name.to_owned(), None)));
                if self.area.exposure(dir) != Exposure::None {
                    self.findings.unlisted.push(Unlisted { rule, dir: dir.into(), error });
                }
            }
        }
        names.into_iter().collect()
    }

    fn step(&mut self, path: PathBuf, kind: Option<fs::FileType>, links: &[Link], open: &[State]) {
        let (is_dir, is_link) = match kind {
            Some(kind) => (kind.is_dir(), kind.is_symlink()),
            None => match self.paths.entry(&path) {
                Ok(entry) => (entry.kind.is_dir(), entry.kind.is_symlink()),
                Err(_) => return,
            },
        };
        let can_descend = is_dir || (is_link && self.area.grant_links.contains(&path));
        let mut states = Vec::new();
        for &state in open {
            let name = path.file_name().unwrap_or_default();
            for step in self.matchers[state.rule].steps(state.position, name) {
                match step {
                    Advance::Stay if can_descend => states.push(state),
                    Advance::Stay => {}
                    Advance::To(position) => states.push(State { position, ..state }),
                }
            }
        }
        states.sort_unstable();
        states.dedup();
        if states.is_empty() {
            return;
        }
        if is_link {
            self.follow(&path, links, states);
        } else {
            let (name, links) = (path.clone(), links.into());
            self.pending.push(Visit { name, target: path, is_dir, links, states });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{files::Access, source::Source};

    #[test]
    fn a_search_that_reaches_its_limit_says_so() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        for name in ["a.pem", "b.pem", "c.txt"] {
            fs::write(top.join(name), "").unwrap();
        }
        let mut area = Area::default();
        area.places.insert(top.clone(), Exposure::Write);
        let rules = [PatternRule::new(Access::Hide, &top, "*.pem".as_ref(), Source::default())];
        let whole = search_within(&Resolver::default(), &area, &rules, 3);
        assert_eq!((whole.matches.len(), whole.cut_short), (2, None));
        assert_eq!(search_within(&Resolver::default(), &area, &rules, 2).cut_short, Some(0));
    }
}
