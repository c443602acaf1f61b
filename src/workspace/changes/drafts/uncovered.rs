//! Finds a draft's work in the places that checkpoints leave out, and that applying does not bring over.

use std::{
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use rustix::fs::FileType;

use super::{draft::Draft, survey::list};
use crate::{
    sys::dir::Dir,
    workspace::changes::checkpoint::{Checkpoint, Why},
};

/// The big ignored files and trees in which something was written since the draft was made. What a
/// tool can rebuild does not count.
pub fn uncovered_work(draft: &Draft, base: &Checkpoint, now: &Checkpoint) -> Vec<PathBuf> {
    let Ok(files) = Dir::real(&draft.files()) else { return Vec::new() };
    let since = base.header.time.duration_since(UNIX_EPOCH).unwrap_or_default();
    let since = (since.as_secs() as i64, i64::from(since.subsec_nanos()));
    let has_work = |&(path, why): &(&Path, Why)| {
        matches!(why, Why::Ignored | Why::Borrowed)
            && !draft.borrowed.iter().any(|borrowed| borrowed == path)
            && has_newer_file(&files, path, since)
    };
    now.uncovered().filter(has_work).map(|(path, _)| path.to_owned()).collect()
}

/// A directory that cannot be listed may hold one.
fn has_newer_file(files: &Dir, top: &Path, since: (i64, i64)) -> bool {
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        let Ok(stat) = files.stat(&path) else { return true };
        if FileType::from_raw_mode(stat.st_mode) == FileType::Directory {
            let Ok((_, entries)) = list(files, &path) else { return true };
            pending.extend(entries.into_iter().map(|(name, _)| path.join(name)));
        } else if (stat.st_ctime, stat.st_ctime_nsec as i64) > since {
            return true;
        }
    }
    false
}
