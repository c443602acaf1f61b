//! Lists the commits that lie behind some tips and not behind others.

use std::{
    collections::{BinaryHeap, HashMap, HashSet, VecDeque},
    io,
};

use super::{
    id::ObjectId,
    store::{Commit, Objects},
};

pub struct Range<'a> {
    pub new: &'a [ObjectId],
    pub old: &'a [ObjectId],
    /// The commits whose parents a shallow clone lacks.
    pub shallow: &'a [ObjectId],
    /// The walk stops at this many commits.
    pub max: usize,
    /// Whether a missing old commit is an error. Otherwise it makes the list longer.
    pub needs_old: bool,
    /// How many further old commits are read, in case one is dated before its parents.
    pub slack: usize,
}

impl<'a> Range<'a> {
    pub fn new(new: &'a [ObjectId], old: &'a [ObjectId]) -> Self {
        Self { new, old, shallow: &[], max: usize::MAX, needs_old: false, slack: 0 }
    }

    /// Walks both histories from the newest commit back, until only old commits are left. Commits
    /// with wrong dates can make it list more, but never less. A missing commit gives `NotFound`.
    pub fn commits(&self, objects: &mut Objects) -> io::Result<Vec<Commit>> {
        let mut walk = Walk { needs_old: self.needs_old, ..Walk::default() };
        self.old.iter().try_for_each(|&id| walk.reach(objects, id, Age::Old))?;
        self.new.iter().try_for_each(|&id| walk.reach(objects, id, Age::New))?;
        let mut commits = Vec::new();
        while walk.new_in_queue > 0
            && commits.len() < self.max
            && let Some((_, age, id)) = walk.queue.pop()
        {
            walk.new_in_queue -= usize::from(age == Age::New);
            let Some(commit) = walk.queued.remove(&(age, id)) else { continue };
            if age == Age::New && walk.reached.contains(&(Age::Old, id)) {
                continue;
            }
            if !self.shallow.contains(&id) {
                commit.parents.iter().try_for_each(|&parent| walk.reach(objects, parent, age))?;
            }
            if age == Age::New {
                commits.push(commit);
            }
        }
        let mut listed = HashSet::from_iter(commits.iter().map(|commit| commit.id));
        let unwalked = walk.queued.into_keys().filter(|(age, _)| *age == Age::Old);
        self.strike_old(objects, unwalked.map(|(_, id)| id).collect(), &mut listed)?;
        commits.retain(|commit| listed.contains(&commit.id));
        Ok(commits)
    }

    /// Takes out of `listed` what lies close behind the `pending` commits, whatever their dates.
    fn strike_old(
        &self,
        objects: &mut Objects,
        mut pending: VecDeque<ObjectId>,
        listed: &mut HashSet<ObjectId>,
    ) -> io::Result<()> {
        let (mut slack, mut seen) = (self.slack, HashSet::new());
        while slack > 0
            && !listed.is_empty()
            && let Some(id) = pending.pop_front()
        {
            slack -= usize::from(!listed.remove(&id));
            let parents = objects.commit(id)?.into_iter().flat_map(|commit| commit.parents);
            for parent in parents.filter(|&parent| seen.insert(parent)) {
                match listed.contains(&parent) {
                    true => pending.push_front(parent),
                    false => pending.push_back(parent),
                }
            }
        }
        Ok(())
    }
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
    needs_old: bool,
}

impl Walk {
    fn reach(&mut self, objects: &mut Objects, id: ObjectId, age: Age) -> io::Result<()> {
        if self.reached.contains(&(Age::Old, id)) || !self.reached.insert((age, id)) {
            return Ok(());
        }
        let is_missing = match objects.commit(id)? {
            Some(commit) => {
                self.reached.insert((age, commit.id));
                self.queue.push((commit.time, age, commit.id));
                self.queued.insert((age, commit.id), commit);
                self.new_in_queue += usize::from(age == Age::New);
                false
            }
            None if self.needs_old => !objects.has(id)?,
            // A jail could take a commit away for now, and put it back in a later run.
            None => age == Age::New && objects.blob(id)?.is_none(),
        };
        if is_missing {
            return Err(io::Error::new(io::ErrorKind::NotFound, format!("commit {id} is missing")));
        }
        Ok(())
    }
}
