//! The differences between two checkpoints.

use std::{cmp::Ordering, path::Path};

use super::{
    entry::{Entry, order},
    listing::Checkpoint,
};

/// A path that differs. It is absent on a side that has no entry.
#[derive(Clone, Copy, Debug)]
pub struct Change<'a> {
    pub path: &'a Path,
    pub before: Option<&'a Entry>,
    pub after: Option<&'a Entry>,
}

/// In the order of the paths. What one side does not cover is unknown there, and is no change.
pub fn compare<'a>(before: &'a Checkpoint, after: &'a Checkpoint) -> Vec<Change<'a>> {
    let (mut old, mut new) = (before.entries.iter().peekable(), after.entries.iter().peekable());
    let mut changes = Vec::new();
    loop {
        let first = match (old.peek(), new.peek()) {
            (Some(old), Some(new)) => order(&old.path, &new.path),
            (Some(_), None) => Ordering::Less,
            (None, _) => Ordering::Greater,
        };
        let (old, new) = (old.next_if(|_| first.is_le()), new.next_if(|_| first.is_ge()));
        let (path, differs) = match (old, new) {
            (Some(old), Some(new)) => (&old.path, !old.is_same(new)),
            (Some(old), None) => (&old.path, after.is_absent(&old.path)),
            (None, Some(new)) => (&new.path, before.is_absent(&new.path)),
            (None, None) => return changes,
        };
        if differs {
            changes.push(Change { path, before: old, after: new });
        }
    }
}
