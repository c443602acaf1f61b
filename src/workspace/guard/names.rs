//! The names of the guarded files, from `data/guard.toml`.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use crate::{policy::wildcard::glob_matches, sys::read::paths_in};

include!(concat!(env!("OUT_DIR"), "/guard.rs"));

/// What package managers unpack here is not the project's, and no tool is started in it.
const PACKAGE_DIRS: [&str; 2] = ["node_modules", "site-packages"];

/// The first part of each name, which is what a search of a tree looks for.
pub fn first_parts() -> Vec<&'static str> {
    let mut parts: Vec<_> = FILES.iter().filter_map(|name| name.split('/').next()).collect();
    parts.sort_unstable();
    parts.dedup();
    parts
}

/// Whether a guarded name starts with the last part of this path.
pub fn is_first_part(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    FILES.iter().filter_map(|it| it.split('/').next()).any(|part| matches(part, name))
}

/// The paths that are guarded in any directory. They need not exist.
pub fn in_directory(dir: &Path) -> Vec<PathBuf> {
    expand(dir, FILES)
}

/// The paths that a hook may read at the top of a work tree. They need not exist.
pub fn read_by_hooks(top: &Path) -> Vec<PathBuf> {
    expand(top, READ_BY_HOOKS)
}

fn expand(dir: &Path, names: &[&str]) -> Vec<PathBuf> {
    let mut listings = std::collections::BTreeMap::new();
    let mut paths = Vec::new();
    for name in names {
        let (parent, last) = name.rsplit_once('/').unwrap_or(("", name));
        if last.contains('*') {
            let listing = listings
                .entry(parent)
                .or_insert_with(|| Vec::from_iter(paths_in(&dir.join(parent))));
            let is_match = |path: &&PathBuf| path.file_name().is_some_and(|it| matches(last, it));
            paths.extend(listing.iter().filter(is_match).cloned());
        } else {
            paths.push(dir.join(name));
        }
    }
    paths
}

/// For a path that has a guarded name or lies below one: the directory in which that name starts.
pub fn holder(path: &Path) -> Option<&Path> {
    let starts_in = |dir: &&Path| {
        let rest = path.strip_prefix(dir).unwrap_or(path);
        FILES.iter().chain(READ_BY_HOOKS).any(|name| {
            let mut parts = rest.iter();
            name.split('/').all(|pattern| parts.next().is_some_and(|part| matches(pattern, part)))
        })
    };
    path.ancestors().skip(1).find(starts_in)
}

pub fn is_in_package(relative: &Path) -> bool {
    relative.iter().any(|part| PACKAGE_DIRS.iter().any(|name| part == *name))
}

fn matches(pattern: &str, name: &OsStr) -> bool {
    glob_matches(pattern.as_bytes(), name.as_encoded_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_recognised_at_any_depth() {
        let holder = |path| holder(Path::new(path)).and_then(Path::to_str);
        assert_eq!(holder("pkg/.claude/hooks/a/b.sh"), Some("pkg"));
        assert_eq!(holder("mise.dev.local.toml"), Some(""));
        assert_eq!(holder("pkg/.claude/notes.md"), None);
    }
}
