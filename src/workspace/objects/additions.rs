//! Lists the versions of files that new commits brought.

use std::{
    collections::{BTreeSet, BinaryHeap, HashMap, HashSet},
    io,
    path::{Path, PathBuf},
};

use super::{
    id::ObjectId,
    store::{Commit, Objects},
    tips::Tips,
};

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
    for commit in new_commits(objects, new, old)? {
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

/// Walks both histories from the newest commit back, until only old commits are left.
fn new_commits(objects: &mut Objects, new: &Tips, old: &Tips) -> io::Result<Vec<Commit>> {
    let mut walk = Walk::default();
    old.0.iter().try_for_each(|&id| walk.reach(objects, id, Age::Old))?;
    new.0.iter().try_for_each(|&id| walk.reach(objects, id, Age::New))?;
    let mut commits = Vec::new();
    while walk.new_in_queue > 0
        && let Some((_, age, id)) = walk.queue.pop()
    {
        walk.new_in_queue -= usize::from(age == Age::New);
        let Some(commit) = walk.queued.remove(&(age, id)) else { continue };
        if age == Age::New && walk.reached.contains(&(Age::Old, id)) {
            continue;
        }
        commit.parents.iter().try_for_each(|&parent| walk.reach(objects, parent, age))?;
        if age == Age::New {
            commits.push(commit);
        }
    }
    Ok(commits)
}

/// Of two commits with one date, the old one is taken first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Age {
    New,
    Old,
}

#[derive(Default)]
struct Walk {
    queue: BinaryHeap<(i64, Age, ObjectId)>,
    queued: HashMap<(Age, ObjectId), Commit>,
    reached: HashSet<(Age, ObjectId)>,
    new_in_queue: usize,
}

impl Walk {
    fn reach(&mut self, objects: &mut Objects, id: ObjectId, age: Age) -> io::Result<()> {
        if self.reached.contains(&(Age::Old, id)) || !self.reached.insert((age, id)) {
            return Ok(());
        }
        match objects.commit(id)? {
            Some(commit) => {
                self.reached.insert((age, commit.id));
                self.queue.push((commit.time, age, commit.id));
                self.queued.insert((age, commit.id), commit);
                self.new_in_queue += usize::from(age == Age::New);
            }
            // A jail could take a commit away for now, and put it back in a later run.
            None if age == Age::New && objects.blob(id)?.is_none() => {
                return Err(io::Error::other(format!("commit {id} is missing")));
            }
            None => {}
        }
        Ok(())
    }
}
