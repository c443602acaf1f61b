//! Remembers how far a long conversation was copied, so that a launch reads only what was added.

use std::{
    fs::{File, Metadata},
    io::{self, Seek, SeekFrom},
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

use rustix::fs::{OFlags, fcntl_setfl};
use serde::{Deserialize, Serialize};

use super::{
    hash::hash,
    stamps::{Stamp, identify},
    stream::{CONTEXT, Findings, can_be_cut},
};
use crate::sys::dir::Dir;

/// A shorter file is read whole each time. That is cheap, and notices any change.
const SHORTEST: u64 = 256 << 10;

#[derive(Clone, Deserialize, Serialize)]
pub struct Progress {
    /// The length of the host's file when it was copied, and its time of modification.
    pub read: u64,
    modified: (i64, i64),
    /// Of the host's file: its identity, and both ends of what was copied.
    fingerprint: u64,
    pub findings: Findings,
    /// The copy's length and stamp, as we left it.
    pub written: u64,
    pub stamp: Stamp,
    /// Whether the copy lies [`beside`] a version of the jail's own.
    pub is_beside: bool,
}

impl Progress {
    /// `None` if the next launch should read the file whole.
    pub fn new(
        host: &File,
        metadata: &Metadata,
        copy: &Metadata,
        is_beside: bool,
        findings: Findings,
    ) -> Option<Self> {
        let read = Some(metadata.len()).filter(|&length| length >= SHORTEST)?;
        Some(Self {
            read,
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            fingerprint: fingerprint(host, metadata, read).ok()?,
            findings,
            written: copy.len(),
            stamp: identify(copy),
            is_beside,
        })
    }

    /// Whether the host's file is the same one, at most with more at its end, and no secret lies
    /// across the old end.
    pub fn is_continued_by(&self, host: &File, metadata: &Metadata) -> io::Result<bool> {
        let Some(added) = metadata.len().checked_sub(self.read) else { return Ok(false) };
        let is_rewritten = added == 0 && (metadata.mtime(), metadata.mtime_nsec()) != self.modified;
        if is_rewritten || fingerprint(host, metadata, self.read)? != self.fingerprint {
            return Ok(false);
        }
        let after = read_at(host, self.read, CONTEXT.min(added as usize))?;
        Ok(can_be_cut(&last_part(host, self.read)?, &after))
    }

    /// Opens the copy of `to` for writing at its end, if it is exactly as we left it.
    pub fn open_copy(&self, state: &Dir, to: &str) -> Option<File> {
        // If the jail has removed its own version, the host's takes that name again.
        state.stat(to.as_ref()).ok()?;
        let path = if self.is_beside { beside(to) } else { to.into() };
        let path = Path::new(&path);
        // Opening would create a file that is missing.
        state.stat(path).ok()?;
        let mut copy = state.dir(path.parent()?).ok()?.append(path.file_name()?).ok()?;
        if identify(&copy.metadata().ok()?) != self.stamp {
            return None;
        }
        // Without O_APPEND, launches that race where there are no locks write the same bytes to the
        // same place.
        fcntl_setfl(&copy, OFlags::empty()).ok()?;
        copy.seek(SeekFrom::Start(self.written)).ok()?;
        Some(copy)
    }
}

/// Where the host's version goes when both sides have changed a file.
pub fn beside(path: &str) -> String {
    format!("{path}.from-host")
}

fn fingerprint(host: &File, metadata: &Metadata, length: u64) -> io::Result<u64> {
    let identity = (metadata.ino(), metadata.created().ok(), metadata.mode());
    Ok(hash((identity, read_at(host, 0, CONTEXT)?, last_part(host, length)?)))
}

fn last_part(file: &File, end: u64) -> io::Result<Vec<u8>> {
    read_at(file, end.saturating_sub(CONTEXT as u64), CONTEXT)
}

fn read_at(file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}
