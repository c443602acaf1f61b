//! Rules on paths, and the verdict that they give together.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{path_tree::PathTree, source::Source};

/// What a rule does to a path and to everything below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
    Socket,
    Device,
    /// Takes away writing, and grants nothing.
    Protect,
    Hide,
}

impl Access {
    pub fn restricts(self) -> bool {
        matches!(self, Self::Protect | Self::Hide)
    }

    /// The word for it in options and messages.
    pub fn word(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Socket => "socket",
            Self::Device => "device",
            Self::Protect => "protect",
            Self::Hide => "hide",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileRule {
    pub access: Access,
    /// Absolute, on the host.
    pub path: PathBuf,
    /// Where the jail sees it, if not at `path`.
    pub at: Option<PathBuf>,
    /// Whether the path may be missing.
    pub optional: bool,
    pub source: Source,
}

impl FileRule {
    pub fn new(access: Access, path: impl Into<PathBuf>, source: Source) -> Self {
        Self {
            access,
            path: path.into(),
            at: None,
            optional: source.is_built_in() || source.binds(),
            source,
        }
    }

    fn rank(&self) -> impl Ord + use<> {
        // Of two rules that match one path, the longer is the deeper.
        (self.source.rank(self.access.restricts(), self.path.as_os_str().len()), self.access)
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Home {
    /// The project's own, which persists.
    #[default]
    Private,
    /// Empty at each start.
    Temporary,
    /// The real one, read-only and less the credentials.
    Read,
}

/// Rules on real paths: absolute, and free of links, `.` and `..`.
#[derive(Clone, Debug, Default)]
pub struct FileRules(PathTree<Vec<FileRule>>);

impl FileRules {
    pub fn add(&mut self, rule: FileRule) {
        self.0.get_or_default(&rule.path).push(rule);
    }

    pub fn iter(&self) -> impl Iterator<Item = &FileRule> {
        self.0.iter().flat_map(|(_, rules)| rules)
    }

    /// The paths that have rules, with those, from `top` down, parents first.
    pub fn below(&self, top: &Path) -> impl Iterator<Item = (&Path, &Vec<FileRule>)> + use<'_> {
        self.0.below(top)
    }

    /// The rules on `path` and on its ancestors.
    pub fn over(&self, path: &Path) -> impl Iterator<Item = &FileRule> + use<'_> {
        self.0.over(path).flat_map(|(_, rules)| rules)
    }

    /// The rule that decides on `path`. `Protect` stands for a write grant cut down to reading.
    pub fn decide(&self, path: &Path) -> Option<&FileRule> {
        let others = self.over(path).filter(|rule| rule.access != Access::Protect);
        let winner = others.max_by_key(|rule| rule.rank())?;
        if winner.access != Access::Write {
            return Some(winner);
        }
        let protections = self.over(path).filter(|rule| rule.access == Access::Protect);
        protections.chain([winner]).max_by_key(|rule| rule.rank())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{Access::*, *};
    use crate::policy::source::Authority::{self, *};

    fn verdict(rules: &[(Access, &str, Authority)], path: &str) -> Option<Access> {
        let mut all = FileRules::default();
        for &(access, path, authority) in rules {
            all.add(FileRule::new(access, path, Source { authority, ..Source::default() }));
        }
        all.decide(path.as_ref()).map(|rule| rule.access)
    }

    #[test]
    fn the_deeper_rule_wins_and_a_restriction_wins_a_tie() {
        let rules = [(Write, "/a", User), (Hide, "/a/b", User), (Read, "/a/b/c", User)];
        assert_eq!(verdict(&rules, "/a/bc"), Some(Write));
        assert_eq!(verdict(&rules, "/a/b/x"), Some(Hide));
        assert_eq!(verdict(&rules, "/a/b/c/d"), Some(Read));
        assert_eq!(verdict(&[(Read, "/a", User), (Hide, "/a", User)], "/a"), Some(Hide));
    }

    #[test]
    fn a_built_in_restriction_yields_only_to_a_grant_of_that_very_path() {
        assert_eq!(verdict(&[(Hide, "/a/b", BuiltIn), (Read, "/a", User)], "/a/b"), Some(Hide));
        assert_eq!(verdict(&[(Hide, "/a/b", BuiltIn), (Read, "/a/b", User)], "/a/b"), Some(Read));
    }

    #[test]
    fn protecting_grants_nothing() {
        assert_eq!(verdict(&[(Protect, "/a", User)], "/a"), None);
        assert_eq!(verdict(&[(Hide, "/a", BuiltIn), (Protect, "/a", User)], "/a"), Some(Hide));
        assert_eq!(verdict(&[(Write, "/", User), (Protect, "/a", User)], "/a/b"), Some(Protect));
    }

    fn rules() -> impl Strategy<Value = Vec<(Access, &'static str, Authority)>> {
        let access = prop::sample::select(&[Read, Write, Protect, Hide][..]);
        let path = prop::sample::select(&["/", "/a", "/a/b", "/a/b/c", "/ab"][..]);
        prop::collection::vec((access, path, prop::sample::select(&[BuiltIn, User][..])), 0..8)
    }

    proptest! {
        #[test]
        fn order_changes_no_verdict(mut rules in rules()) {
            let before = verdict(&rules, "/a/b/c");
            rules.reverse();
            prop_assert_eq!(verdict(&rules, "/a/b/c"), before);
        }

        #[test]
        fn no_grant_beats_a_binding_restriction(mut rules in rules()) {
            rules.push((Protect, "/a", Binding));
            prop_assert_ne!(verdict(&rules, "/a/b/c"), Some(Write));
            rules.push((Hide, "/a", Binding));
            prop_assert_eq!(verdict(&rules, "/a/b/c"), Some(Hide));
        }
    }
}
