//! How a repository's refs and stash differ, as far as that shows without its objects.

use std::collections::{BTreeSet, HashSet};

use crate::{
    records::changes::{CommitLine, RefVerb},
    workspace::objects::{LogEntry, ObjectId, SavedRefs, Target},
};

const STASH: &[u8] = b"refs/stash";
/// What git writes in the log of a remote-tracking ref, in every language.
const PUSH: &[u8] = b"update by push";

pub struct Move {
    pub name: Vec<u8>,
    pub from: Option<ObjectId>,
    pub to: Option<ObjectId>,
    pub verb: RefVerb,
    /// For a remote-tracking ref, what the run added to its log.
    log: Vec<LogEntry>,
}

impl Move {
    pub fn is_remote(&self) -> bool {
        is_remote(&self.name)
    }

    pub fn pushes(&self) -> impl Iterator<Item = &LogEntry> {
        self.log.iter().filter(|entry| entry.message == PUSH)
    }

    /// The commits that came from the remote.
    pub fn fetched(&self) -> impl Iterator<Item = ObjectId> {
        let logged = self.log.iter().filter(|entry| entry.message != PUSH).map(|entry| entry.new);
        // A clone writes no log.
        logged.chain(self.to.filter(|_| self.is_remote() && self.log.is_empty()))
    }
}

pub fn is_remote(name: &[u8]) -> bool {
    name.starts_with(b"refs/remotes/")
}

/// Whether commits behind this ref are the user's own history.
pub fn is_local(name: &[u8]) -> bool {
    name.starts_with(b"refs/heads/") || name.starts_with(b"refs/tags/")
}

/// A branch that moved is `Moved` until its commits have been looked at.
pub fn moves(before: &SavedRefs, after: &SavedRefs) -> Vec<Move> {
    let names = BTreeSet::from_iter(before.refs.keys().chain(after.refs.keys()));
    let moved = |name: &Vec<u8>| {
        let (from, to) = (before.refs.get(name).copied(), after.refs.get(name).copied());
        let log = if is_remote(name) { only_in(after, before, name) } else { Vec::new() };
        let verb = match (from, to) {
            _ if log.iter().any(|entry| entry.message == PUSH) => RefVerb::Pushed,
            _ if from == to => return None,
            (_, None) => RefVerb::Deleted,
            _ if !log.is_empty() => RefVerb::Fetched,
            (None, _) => RefVerb::Created,
            _ => RefVerb::Moved,
        };
        Some(Move { name: name.clone(), from, to, verb, log })
    };
    names.into_iter().filter(|name| *name != STASH).filter_map(moved).collect()
}

fn only_in(side: &SavedRefs, other: &SavedRefs, name: &[u8]) -> Vec<LogEntry> {
    let known: HashSet<_> = other.log(name).into_iter().collect();
    side.log(name).into_iter().filter(|entry| !known.contains(entry)).collect()
}

/// The stashes that `side` has and `other` lacks, the newest first.
pub fn stashes_only_in(side: &SavedRefs, other: &SavedRefs) -> Vec<CommitLine> {
    let known: HashSet<_> = other.log(STASH).iter().map(|entry| entry.new).collect();
    let own = side.log(STASH).into_iter().rev().filter(|entry| !known.contains(&entry.new));
    let line = |entry: LogEntry| CommitLine {
        id: entry.new.to_string(),
        subject: format!("{:.200}", String::from_utf8_lossy(&entry.message)),
    };
    own.map(line).collect()
}

/// What was checked out on each side, if that differs.
pub fn switch(before: &SavedRefs, after: &SavedRefs) -> Option<[String; 2]> {
    let name = |head: &Target| match head {
        Target::Object(id) => format!("{:.10}", id.to_string()),
        Target::Ref(name) => {
            String::from_utf8_lossy(name.strip_prefix(b"refs/heads/").unwrap_or(name)).into()
        }
    };
    let (from, to) = before.head.as_ref().zip(after.head.as_ref())?;
    (from != to).then(|| [name(from), name(to)])
}
