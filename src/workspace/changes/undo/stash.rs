//! Takes back what a run did to the stash entry by entry, for when the user has stashed since.

use std::{collections::BTreeSet, path::Path};

use super::sides::Sides;
use crate::workspace::changes::{
    checkpoint::Checkpoint,
    store::StoreError,
    write::{Edits, git_files, refs},
};

/// A line of the stash's log, less the id of the entry before it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Stashed {
    id: Vec<u8>,
    rest: Vec<u8>,
}

/// Rewrites the log. Returns what `refs/stash` must then be, or `None` if the log cannot tell.
pub(super) fn take_back(
    edits: &mut Edits,
    sides: &Sides,
    repository: &Path,
) -> Result<Option<Option<Vec<u8>>>, StoreError> {
    let (store, log) = (edits.store, repository.join("logs/refs/stash"));
    let read = |side: &Checkpoint| -> Result<_, StoreError> {
        Ok(parse(&git_files::content(store, side, &log)?.unwrap_or_default()))
    };
    let (earlier, later, present) = (read(&sides.before)?, read(&sides.after)?, read(&sides.now)?);
    let top = refs::read(store, &sides.now, repository)?.remove(Path::new("refs/stash"));
    if top.as_ref() != present.last().map(|entry| &entry.id) {
        return Ok(None);
    }
    let mut users = BTreeSet::new();
    for (start, end) in sides.users_times() {
        users.extend(&BTreeSet::from_iter(read(start)?) ^ &BTreeSet::from_iter(read(end)?));
    }
    let (earlier_set, later, present_set) =
        (BTreeSet::from_iter(&earlier), BTreeSet::from_iter(&later), BTreeSet::from_iter(&present));
    let old = earlier.iter().filter(|it| present_set.contains(it) || !users.contains(it));
    let is_users = |it: &&Stashed| users.contains(it) || !later.contains(it);
    let new = present.iter().filter(|it| !earlier_set.contains(it)).filter(is_users);
    let wanted = Vec::from_iter(old.chain(new).cloned());
    if wanted == present {
        return Ok(Some(top));
    }
    edits.notes.push(format!("the stash: from {} entries to {}", present.len(), wanted.len()));
    let Some(newest) = wanted.last() else {
        edits.set(&log, None);
        return Ok(Some(None));
    };
    let (none, mut text) = (vec![b'0'; newest.id.len()], Vec::new());
    let previous = [&none].into_iter().chain(wanted.iter().map(|entry| &entry.id));
    for (previous, Stashed { id, rest }) in previous.zip(&wanted) {
        text.extend([&previous[..], b" ", id, b" ", rest, b"\n"].concat());
    }
    edits.set_below(repository, &log, &text)?;
    Ok(Some(Some(newest.id.clone())))
}

/// The oldest first.
fn parse(log: &[u8]) -> Vec<Stashed> {
    let entry = |line: &[u8]| {
        let mut fields = line.splitn(3, |&byte| byte == b' ').skip(1);
        Some(Stashed { id: fields.next()?.into(), rest: fields.next()?.into() })
    };
    log.split(|&byte| byte == b'\n').filter_map(entry).collect()
}
