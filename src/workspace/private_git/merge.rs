//! The three-way merge of a real settings file, the jail's copy, and what the jail was last given.

use std::{collections::BTreeSet, path::Path};

use super::{
    addresses::Places,
    keys::{Repository, Verdict, parts},
    stand_ins::StandIns,
    table::{Table, apply, changes, values},
};
use crate::host::packages::without_logins;

/// What the user's changes mean for the copy.
#[derive(Default)]
pub(super) struct Incoming {
    pub changes: Table,
    /// The keys that both sides changed. The user's value wins.
    pub conflicts: Vec<String>,
}

/// `shown` is what the jail may see of the real file now, and `base` what it was at the last merge.
pub(super) fn incoming(base: &Table, shown: &Table, copy: &Table) -> Incoming {
    let mut incoming = Incoming::default();
    for (key, mut new) in changes(base, shown) {
        let (old, own) = (values(base, &key), values(copy, &key));
        if own == new {
            continue;
        }
        let is_list = [old, own, &new].iter().any(|values| values.len() > 1);
        if own != old && is_list {
            let (old, kept) = (BTreeSet::from_iter(old), BTreeSet::from_iter(own));
            new.retain(|value| kept.contains(value) || !old.contains(value));
            let present = BTreeSet::from_iter(new.clone());
            new.extend(
                own.iter().filter(|it| !old.contains(it) && !present.contains(*it)).cloned(),
            );
        } else if own != old {
            incoming.conflicts.push(key.clone());
        }
        incoming.changes.insert(key, new);
    }
    incoming
}

/// The jail's changes, sorted by what becomes of them.
#[derive(Default)]
pub(super) struct Outgoing {
    pub carried: Table,
    /// Those of the carried keys that are addresses.
    pub addresses: Vec<String>,
    pub private: Table,
}

/// `real` is the real file with its secrets, and `shown` is the same without them.
/// No more than `max_removals` remotes are removed.
pub(super) fn outgoing(
    git_dir: &Path,
    places: &Places,
    real: &Table,
    shown: &Table,
    copy: &Table,
    stand_ins: &StandIns,
    max_removals: usize,
) -> Outgoing {
    let mut wanted = changes(shown, copy);
    wanted.retain(|key, new| values(real, key) != new);
    // Other keys are judged by which remotes have an address, so those come first.
    let (remotes, others): (Table, Table) =
        wanted.into_iter().partition(|(key, _)| remote_of(key).is_some());
    let (mut outgoing, mut settings) = (Outgoing::default(), real.clone());
    let mut removals = 0;
    for group in [remotes, others] {
        let repository = Repository { git_dir, settings: &settings, places };
        for (key, new) in group {
            let has_secret = real.get(&key) != shown.get(&key);
            let is_replaceable = new.is_empty()
                && remote_of(&key).is_some_and(|remote| {
                    removals += 1;
                    removals > max_removals || stand_ins.has_one_for(remote)
                });
            let verdict = repository.judge(&key, &new);
            if verdict == Verdict::Private || has_secret || is_replaceable {
                outgoing.private.insert(key, new);
                continue;
            }
            if verdict == Verdict::Address {
                outgoing.addresses.push(key.clone());
            }
            let new = if remote_of(&key).is_some() { with_logins(real, new) } else { new };
            outgoing.carried.insert(key, new);
        }
        apply(&mut settings, &outgoing.carried);
    }
    outgoing
}

/// The remote whose address this key is.
pub(super) fn remote_of(key: &str) -> Option<&str> {
    match parts(key) {
        ("remote", remote, "url") => remote,
        _ => None,
    }
}

/// Gives back the login that the real file has for the same address, as when a remote is renamed.
fn with_logins(real: &Table, addresses: Vec<String>) -> Vec<String> {
    let remotes = real.iter().filter(|(key, _)| remote_of(key).is_some());
    let known = remotes.flat_map(|(_, addresses)| addresses).filter(|it| it.contains('@'));
    let original = |address: String| {
        known.clone().find(|it| without_logins(it) == address).cloned().unwrap_or(address)
    };
    addresses.into_iter().map(original).collect()
}
