//! Finds a draft's work in the places that checkpoints leave out, and that applying does not bring over.

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustix::fs::{FileType, Stat};

use super::{draft::Draft, survey::list};
use crate::{
    sys::dir::Dir,
    workspace::changes::checkpoint::{Checkpoint, Version, Why},
};

/// The big ignored files and trees in which something was written since the draft got them. What a
/// tool can rebuild does not count.
pub fn uncovered_work(draft: &Draft, base: &Checkpoint, now: &Checkpoint) -> Vec<PathBuf> {
    let Ok(files) = Dir::real(&draft.files()) else { return Vec::new() };
    let since = |path: &Path| {
        let copies = draft
            .copied
            .iter()
            .filter(|(top, _)| path.starts_with(top) || top.parent() == Some(path));
        copies.map(|(_, time)| *time).fold(base.header.time, SystemTime::max)
    };
    let has_work = |&(path, why): &(&Path, Why)| {
        if !matches!(why, Why::Ignored | Why::Borrowed)
            || draft.borrowed.iter().any(|it| it == path)
        {
            return false;
        }
        match now.get(path).filter(|it| matches!(it.version, Version::Unsaved { .. })) {
            // A new file is applied whatever its size.
            Some(file) => base.get(path).is_some_and(|old| !old.is_same(file)),
            None => is_changed(&files, path, &since),
        }
    };
    now.uncovered().filter(has_work).map(|(path, _)| path.to_owned()).collect()
}

pub(super) fn changed_at(stat: &Stat) -> SystemTime {
    UNIX_EPOCH + Duration::new(stat.st_ctime.max(0) as u64, stat.st_ctime_nsec as u32)
}

/// A removal shows in the time of its directory. One that cannot be listed may hold anything.
fn is_changed(files: &Dir, top: &Path, since: &dyn Fn(&Path) -> SystemTime) -> bool {
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        let Ok(stat) = files.stat(&path) else { return true };
        if changed_at(&stat) > since(&path) {
            return true;
        } else if FileType::from_raw_mode(stat.st_mode) == FileType::Directory {
            let Ok((_, entries)) = list(files, &path) else { return true };
            pending.extend(entries.into_iter().map(|(name, _)| path.join(name)));
        }
    }
    false
}
