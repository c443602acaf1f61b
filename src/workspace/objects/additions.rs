//! Lists the versions of files that new commits brought.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    path::{Path, PathBuf},
};

use super::{id::ObjectId, range::Range, store::Objects, tips::Tips};

const MAX_VERSIONS: usize = 100_000;
const MAX_PATH: usize = 4096;
const GITLINK: u32 = 0o160000;

/// What the commits behind `new`, and not behind `old`, add or change at the paths to `keep`.
/// Commits with wrong dates can make it list more, but never less.
pub(super) fn list(
    objects: &mut Objects,
    new: &Tips,
    old: &Tips,
    keep: &dyn Fn(&Path) -> bool,
) -> io::Result<Vec<(PathBuf, ObjectId)>> {
    let mut found = BTreeSet::new();
    for commit in Range::new(&new.0, &old.0).commits(objects)? {
        let parent = commit.parents.first().map(|&id| objects.commit(id)).transpose()?.flatten();
        let mut pending = vec![(PathBuf::new(), commit.tree, parent.map(|parent| parent.tree))];
        while let Some((dir, tree, earlier)) = pending.pop() {
            let earlier = earlier.map(|id| objects.tree(id)).transpose()?.unwrap_or_default();
            let earlier: HashMap<_, _> = earlier.iter().map(|entry| (&entry.name, entry)).collect();
            for entry in objects.tree(tree)? {
                let before = earlier.get(&entry.name);
                if before.is_some_and(|it| (it.mode, it.id) == (entry.mode, entry.id)) {
                    continue;
                }
                let path = dir.join(&entry.name);
                if path.as_os_str().len() > MAX_PATH || found.len() + pending.len() > MAX_VERSIONS {
                    return Err(io::Error::other("its new commits are too large to compare"));
                }
                if entry.is_tree() {
                    pending.push((
                        path,
                        entry.id,
                        before.filter(|it| it.is_tree()).map(|it| it.id),
                    ));
                } else if entry.mode != GITLINK && keep(&path) {
                    found.insert((path, entry.id));
                }
            }
        }
    }
    Ok(found.into_iter().collect())
}
