//! Removes the mount points that earlier runs left in a private home. A later jail would take one
//! for the directory that was granted then, and find it empty.
//!
//! Removing one takes its mount from a jail that is running, so each run holds a lock on the list.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Seek, Write},
    path::Path,
};

use rustix::fs::FileType;

use super::path_list_format::Fields;
use crate::sys::{dir::Dir, read::read_bounded};

/// Adds `needed`, which are relative to `home`, to the list in `own`, and returns the lock.
/// `is_alone` says that no other run is alive, as locks may not reach the other nodes of a cluster.
pub fn claim(
    own: &Dir,
    home: &Dir,
    needed: &BTreeSet<&Path>,
    is_alone: impl FnOnce() -> bool,
) -> io::Result<File> {
    let mut list = own.append("points".as_ref())?;
    let read =
        |mut list: &File| list.rewind().and_then(|()| read_bounded(list, 64 << 20)).map(Fields);
    let has_stale = read(&list)?.all(b'p').any(|path| !needed.contains(path));
    if has_stale && list.try_lock().is_ok() && is_alone() {
        read(&list)?.all(b'p').for_each(|path| remove(home, path, needed));
        list.set_len(0)?;
    }
    list.lock_shared()?;
    let (listed, mut new) = (read(&list)?, Fields::default());
    needed.difference(&listed.all(b'p').collect()).for_each(|path| new.push(b'p', path));
    if new.iter().next().is_some() {
        // If the disk is full, the mount points are merely left behind.
        list.write_all(&new.0).ok();
    }
    Ok(list)
}

/// Whether all that lies at or below `path` could be mount points and their parents.
pub fn leads_only_to_points(home: &Dir, path: &Path) -> bool {
    const MAX_ENTRIES: usize = 100;
    let mut pending = vec![path.to_owned()];
    for _ in 0..MAX_ENTRIES {
        let Some(path) = pending.pop() else { return true };
        if !is_bare(home, &path) {
            let Ok(entries) = home.dir(&path).and_then(|dir| dir.entries()) else { return false };
            pending.extend(entries.flatten().take(MAX_ENTRIES).map(|(name, _)| path.join(name)));
        }
    }
    false
}

/// Whether it is an empty file or directory, as a mount point is.
fn is_bare(home: &Dir, path: &Path) -> bool {
    home.stat(path).is_ok_and(|stat| match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => stat.st_size == 0,
        _ => home.dir(path).and_then(|dir| dir.entries()).is_ok_and(|mut all| all.next().is_none()),
    })
}

/// Removes a mount point, and the parents that are empty afterwards.
fn remove(home: &Dir, point: &Path, needed: &BTreeSet<&Path>) {
    let is_stale = |path: &&Path| path.parent().is_some() && !needed.contains(path);
    for path in point.ancestors().take_while(is_stale).take_while(|path| is_bare(home, path)) {
        home.remove_dir(path).or_else(|_| home.remove(path)).ok();
    }
}
