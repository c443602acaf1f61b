//! Patterns for paths, such as `/project/*/clinical`, and the rules that use them.
//!
//! A pattern is matched one name at a time, so that a search can leave out the directories below
//! which nothing could match.

use std::{
    ffi::{OsStr, OsString},
    path::{Component, Path, PathBuf},
};

use globset::{GlobBuilder, GlobSet};

use super::{files::Access, source::Source};

/// The longest name with wildcards. An untrusted project could otherwise nest braces without end.
const MAX_GLOB: usize = 1024;

/// A `hide` or `protect` rule for every path that matches a pattern.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PatternRule {
    pub access: Access,
    /// Where the search starts: an absolute path, taken literally.
    pub base: PathBuf,
    /// The pattern, relative to `base`. If it is empty, only `base` matches.
    pub glob: PathBuf,
    /// Whether it goes without saying when nothing matches.
    pub optional: bool,
    pub source: Source,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternError {
    #[error("`..` cannot follow a wildcard; write the path without it")]
    ParentAfterWildcard,
    #[error("a name in a pattern can have at most {MAX_GLOB} bytes")]
    TooLong,
    #[error("it is not a valid pattern ({0}); write `[[]` or `[{{]` for the character itself")]
    Syntax(globset::ErrorKind),
}

pub fn has_wildcard(text: impl AsRef<OsStr>) -> bool {
    text.as_ref().as_encoded_bytes().iter().any(|byte| b"*?[{".contains(byte))
}

/// Whether a pattern is a single name, such as `*.pem`, which matches at any depth.
pub fn is_bare(pattern: &Path) -> bool {
    has_wildcard(pattern) && pattern.components().count() == 1
}

impl PatternRule {
    /// The rule for `pattern` as the user wrote it. A relative one starts at `directory`.
    pub fn new(access: Access, directory: &Path, pattern: &Path, source: Source) -> Self {
        let mut glob = PathBuf::from(if is_bare(pattern) { "**" } else { "" });
        let mut base = directory.to_owned();
        for part in pattern.components() {
            if glob.as_os_str().is_empty() && !has_wildcard(part) {
                base.push(part);
            } else {
                glob.push(part);
            }
        }
        let base = base.components().collect();
        Self { access, base, glob, optional: source.binds(), source }
    }

    /// The whole pattern, for messages.
    pub fn text(&self) -> PathBuf {
        self.base.components().chain(self.glob.components()).collect()
    }

    /// Finds what would keep the pattern from matching anything but its own text.
    pub fn check(&self) -> Result<(), PatternError> {
        for part in self.glob.components() {
            if part == Component::ParentDir {
                return Err(PatternError::ParentAfterWildcard);
            }
            compile(part.as_os_str())?;
        }
        Ok(())
    }

    pub fn matcher(&self) -> Matcher {
        let part = |text: &OsStr| match text.to_str() {
            Some("**") => Part::AnyDepth,
            _ => Part::Name { text: text.into(), glob: compile(text).ok().flatten() },
        };
        Matcher(self.glob.iter().map(part).collect())
    }
}

/// `None` for a name without wildcards.
fn compile(name: &OsStr) -> Result<Option<GlobSet>, PatternError> {
    if !has_wildcard(name) {
        return Ok(None);
    }
    if name.len() > MAX_GLOB {
        return Err(PatternError::TooLong);
    }
    GlobBuilder::new(&name.to_string_lossy())
        .backslash_escape(false)
        .empty_alternates(true)
        .build()
        .and_then(|glob| GlobSet::new([glob]))
        .map(Some)
        .map_err(|error| PatternError::Syntax(error.kind().clone()))
}

enum Part {
    /// `**`: any number of directories. Like git, it passes over `.git`.
    AnyDepth,
    /// It also matches its own text, since `app/[id]` may well be a real path.
    Name { text: OsString, glob: Option<GlobSet> },
}

/// A compiled pattern. A position in it is the number of its parts that a path has used up.
pub struct Matcher(Vec<Part>);

/// How a position moves on with the next name of a path.
pub enum Advance {
    /// `**` took the name. A search does not follow a link for this.
    Stay,
    To(usize),
}

impl Matcher {
    /// The first part from `position` on that is not `**`, with its index.
    fn next_name(&self, position: usize) -> Option<(usize, &OsStr, Option<&GlobSet>)> {
        self.0.iter().enumerate().skip(position).find_map(|(index, part)| match part {
            Part::Name { text, glob } => Some((index, text.as_os_str(), glob.as_ref())),
            Part::AnyDepth => None,
        })
    }

    /// Whether a path that has reached `position` matches.
    pub fn is_complete(&self, position: usize) -> bool {
        self.next_name(position).is_none()
    }

    pub fn is_recursive(&self, position: usize) -> bool {
        matches!(self.0.get(position), Some(Part::AnyDepth))
    }

    /// The one name that can come next, if there is no other.
    pub fn only_name(&self, position: usize) -> Option<&OsStr> {
        match self.0.get(position)? {
            Part::Name { text, glob: None } => Some(text),
            _ => None,
        }
    }

    pub fn steps(&self, position: usize, name: &OsStr) -> impl Iterator<Item = Advance> + use<> {
        let stay = (self.is_recursive(position) && name != ".git").then_some(Advance::Stay);
        let advance = self.next_name(position).and_then(|(index, text, glob)| {
            let is_match = text == name || glob.is_some_and(|glob| glob.is_match(name));
            is_match.then_some(Advance::To(index + 1))
        });
        stay.into_iter().chain(advance)
    }

    /// Whether a path, relative to the rule's base, matches or lies below a match.
    pub fn covers(&self, relative: &Path) -> bool {
        let mut positions = vec![0];
        for name in relative {
            if positions.iter().any(|&position| self.is_complete(position)) {
                return true;
            }
            let advance = |&position: &usize| {
                self.steps(position, name).map(move |step| match step {
                    Advance::Stay => position,
                    Advance::To(next) => next,
                })
            };
            positions = positions.iter().flat_map(advance).collect();
            positions.sort_unstable();
            positions.dedup();
        }
        positions.iter().any(|&position| self.is_complete(position))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(pattern: &str) -> PatternRule {
        PatternRule::new(Access::Hide, "/p[1]".as_ref(), pattern.as_ref(), Source::default())
    }

    fn covers(pattern: &str, path: &str) -> bool {
        let rule = rule(pattern);
        let path = Path::new("/p[1]").join(path);
        path.strip_prefix(&rule.base).is_ok_and(|relative| rule.matcher().covers(relative))
    }

    #[test]
    fn a_pattern_covers_its_matches_and_what_is_below_them() {
        for (pattern, covered, spared) in [
            ("*.pem", "a/.b/c.pem", "a/c.pem.txt"),
            ("*.pem", "c.pem/inner", ".git/c.pem"),
            ("*.pem/", "a/new\nline.pem", "/p1/c.pem"),
            ("./*.pem", "c.pem", "a/c.pem"),
            ("**/*.env", ".env", "env"),
            ("a/**/b/**/c", "a/b/x/b/c", "a/c"),
            ("keys/**", "keys", "a/keys"),
            ("/data/*/clinical", "/data/lab/clinical/x", "/data/lab/sub/clinical"),
            ("*.{pem,key}", "a.key", "a.crt"),
            ("app/[id]/?.ts", "app/[id]/a.ts", "app/x/a.ts"),
            ("app/[my-app]", "app/[my-app]", "app/m"),
            ("a[*]", "a*", "ab"),
        ] {
            assert!(covers(pattern, covered), "{pattern} misses {covered}");
            assert!(!covers(pattern, spared), "{pattern} takes {spared}");
        }
    }

    #[test]
    fn a_pattern_that_could_not_work_is_found() {
        assert_eq!(rule("../*/x").check(), Ok(()));
        assert_eq!(rule("*/../x").check(), Err(PatternError::ParentAfterWildcard));
        assert_eq!(rule(&"{".repeat(5000)).check(), Err(PatternError::TooLong));
        for pattern in ["*.[ch", "[z-a]", "{a/b,c}"] {
            assert!(matches!(rule(pattern).check(), Err(PatternError::Syntax(_))), "{pattern}");
        }
    }
}
