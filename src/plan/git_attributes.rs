//! Writes git's patterns, and makes our attributes outrank a repository's own where they must.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use ignore::gitignore::GitignoreBuilder;

use super::grants::Grants;
use crate::{
    jail::spec::view::{Node, View},
    policy::files::Access,
    sys::read::{paths_in, read_real},
    text::{escaped, quoted},
    workspace::objects::{Repository, Tracked},
};

const MAX_FILE: u64 = 1 << 20;

/// Matches this path of a work tree, in a file of attributes or of ignore rules.
pub(super) fn pattern(path: &Path) -> String {
    let mut pattern = String::from("/");
    for chunk in path.as_os_str().as_encoded_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '*' | '?' | '[' | '\\' => pattern.extend(['\\', character]),
                ' ' => pattern.push_str("[[:space:]]"),
                _ if character.is_ascii_control() => pattern.push('?'),
                _ => pattern.push(character),
            }
        }
        pattern.extend(chunk.invalid().iter().map(|_| '?'));
    }
    pattern
}

/// A filter that the repository names for one of `files`, such as git-lfs or git-crypt, would
/// replace ours. Only `info/attributes` ranks higher. That may not exist to be mounted over, so the
/// jail then gets its own `info` directory, with the real entries mounted in it.
pub(super) fn outrank(
    view: &mut View,
    grants: &mut Grants,
    repository: &Repository,
    files: &BTreeMap<PathBuf, Tracked>,
    attributes: &str,
) {
    let info = repository.common_dir.join("info");
    let own = info.join("attributes");
    let dirs = BTreeSet::from_iter(files.keys().flat_map(|file| file.ancestors().skip(1)));
    let sources =
        dirs.into_iter().map(|dir| (dir, repository.top.join(dir).join(".gitattributes")));
    let mut sources = sources.chain([(Path::new(""), own.clone())]);
    let competes = |(dir, source): (&Path, PathBuf)| {
        let below = files.keys().filter_map(|file| file.strip_prefix(dir).ok());
        read_real(&source, MAX_FILE).is_ok_and(|text| names_filter(&text, below))
    };
    if files.is_empty() || !sources.any(competes) {
        return;
    }
    let is_open =
        |path: &Path| grants.rules.decide(path).is_some_and(|rule| rule.access == Access::Write);
    if !is_open(&info) || !info.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        grants.warnings.push(format!(
            "a filter of {} applies to a hidden, masked or protected file, so a commit made inside could damage it; to prevent that, run: mkdir {}",
            escaped(&repository.top),
            quoted(&info)
        ));
        return;
    }
    // Another work tree of this repository may have been here first.
    let earlier = match view.get(&own) {
        Some(Node::Generated(earlier)) => earlier.clone(),
        _ => read_real(&own, MAX_FILE).ok().filter(|_| is_open(&own)).unwrap_or_default(),
    };
    view.put(&info, Node::Skeleton);
    for source in paths_in(&info).filter(|path| is_open(path) && !path.is_symlink()) {
        view.put(source.clone(), Node::Host { source, access: Access::Write });
    }
    view.put(own, Node::Generated([&earlier, &b"\n"[..], attributes.as_bytes()].concat()));
}

/// Whether these attributes may give one of `files` a filter.
pub(super) fn names_filter<'a>(
    attributes: &[u8],
    files: impl IntoIterator<Item = &'a Path>,
) -> bool {
    let text = String::from_utf8_lossy(attributes);
    let mut builder = GitignoreBuilder::new(".");
    for line in text.lines().filter(|line| line.contains("filter") && !line.starts_with('#')) {
        let pattern = line.split_whitespace().next().unwrap_or_default();
        // A macro, a quoted pattern or a character class could match anything.
        if pattern.contains(['[', '"']) || builder.add_line(None, pattern).is_err() {
            return true;
        }
    }
    let mut files = files.into_iter();
    builder.build().map_or(true, |matcher| files.any(|it| matcher.matched(it, false).is_ignore()))
}
