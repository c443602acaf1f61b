//! git's ignore rules, less the lines that a jail may have written.
//!
//! A directory counts as ignored only if both the rules as they stand and their trusted lines say
//! so. An edit made in a jail can therefore widen a search, and never narrow it.

use std::{cell::OnceCell, collections::BTreeSet, ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::{Deserialize, Serialize};

/// After this many lines from jails, no new line of that file is trusted.
const MAX_DISTRUSTED: usize = 10_000;

/// What to make of the ignore lines that were added since the last search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewRules {
    /// No jail has run since.
    Trusted,
    Untrusted,
}

/// The rules of one directory.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct IgnoreRules {
    text: String,
    trusted: Vec<String>,
    distrusted: BTreeSet<String>,
}

impl IgnoreRules {
    /// Takes note of the rules as they stand. Returns whether they have changed.
    pub fn update(&mut self, text: String, new_rules: NewRules) -> bool {
        if text == self.text {
            return false;
        }
        let trusts = new_rules == NewRules::Trusted && self.distrusted.len() < MAX_DISTRUSTED;
        if trusts {
            // An exception stays, as it may have been a jail that removed it.
            let lines = BTreeSet::from_iter(text.lines());
            self.trusted.retain(|line| line.starts_with('!') || lines.contains(line.as_str()));
        }
        let known = BTreeSet::from_iter(self.trusted.clone());
        let is_rule = |line: &&str| !line.is_empty() && !line.starts_with('#');
        for line in text.lines().filter(is_rule).filter(|line| !known.contains(*line)) {
            if trusts && !self.distrusted.contains(line) {
                self.trusted.push(line.into());
            } else if self.distrusted.len() < MAX_DISTRUSTED {
                self.distrusted.insert(line.into());
            }
        }
        self.text = text;
        true
    }
}

#[derive(Clone, Copy)]
pub enum Lines {
    All,
    Trusted,
}

/// The rules that apply in a directory: its own, and those above it in the same repository. They
/// are compiled at their first use, which a search of an unchanged tree never reaches.
pub struct RulesInForce<'a> {
    rules: &'a IgnoreRules,
    /// The length of the path of the directory that holds them.
    base: usize,
    above: Option<&'a RulesInForce<'a>>,
    all: OnceCell<Gitignore>,
    trusted: OnceCell<Gitignore>,
}

impl<'a> RulesInForce<'a> {
    pub fn new(rules: &'a IgnoreRules, base: usize, above: Option<&'a Self>) -> Self {
        Self { rules, base, above, all: OnceCell::new(), trusted: OnceCell::new() }
    }

    /// `dir` is relative to the search's root.
    pub fn ignores(&self, dir: &[u8], lines: Lines) -> bool {
        let matcher = match lines {
            Lines::All => self.all.get_or_init(|| compile(self.rules.text.lines())),
            Lines::Trusted => {
                self.trusted.get_or_init(|| compile(self.rules.trusted.iter().map(String::as_str)))
            }
        };
        let below = &dir[self.base..];
        let below = Path::new(OsStr::from_bytes(below.strip_prefix(b"/").unwrap_or(below)));
        match matcher.matched(below, true) {
            ignore::Match::None => self.above.is_some_and(|above| above.ignores(dir, lines)),
            decided => decided.is_ignore(),
        }
    }
}

/// What cannot be compiled ignores nothing.
pub fn compile<'a>(lines: impl Iterator<Item = &'a str>) -> Gitignore {
    let mut builder = GitignoreBuilder::new(".");
    for line in lines {
        // To git a brace is an ordinary character, and to this crate it starts a choice.
        let line = line.replace('{', "[{]").replace('}', "[}]");
        if builder.add_line(None, &line).is_err() && line.starts_with('!') {
            return Gitignore::empty();
        }
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
