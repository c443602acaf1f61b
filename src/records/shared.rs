//! The record of an array, which all its tasks write, so that a large array needs one file.
//!
//! A task's id is the array's, a dot, and a part of its own, which each of its lines holds. It shows
//! that it is alive by a lock on one byte of the file. Byte 0 is locked while a line is added, since
//! NFS would otherwise let two nodes write at the same place.

use std::{
    fs::File,
    io::{self, Write},
    thread::sleep,
    time::Duration,
};

use sha2::{Digest, Sha256};

use crate::{sys::byte_locks, text::hex};

const SUFFIX: &str = "-array";
/// A suspended task may hold the lock. After this many tries, a line is added without it.
const TRIES: u32 = 200;

/// The id of the record, and the part that tells a task from the others in it.
pub fn split(id: &str) -> (&str, Option<&str>) {
    let of_task = id.split_once('.').filter(|(record, _)| is_array(record));
    of_task.map_or((id, None), |(record, part)| (record, Some(part)))
}

pub fn is_array(record: &str) -> bool {
    record.ends_with(SUFFIX)
}

/// An id for one more run of `job`. `array` is an id of the array's submission, or of one of its tasks.
pub fn new_id(array: &str, job: &str) -> io::Result<String> {
    let array = split(array).0.trim_end_matches(SUFFIX);
    Ok(format!("{array}{SUFFIX}.{job}.{}", hex(&crate::sys::random::<4>()?)))
}

/// NFS version 3 may cut an offset to 31 bits.
fn byte_of(part: &str) -> i64 {
    1 + Sha256::digest(part)[..4].iter().fold(0, |sum, &byte| sum << 8 | i64::from(byte)) / 4
}

/// The mark lasts as long as `file` is open.
pub(super) fn mark_alive(file: &File, part: &str) {
    // Where there are no locks, a task counts as alive until its lines have an end.
    byte_locks::set(file, libc::F_RDLCK, byte_of(part)).ok();
}

/// Whether this task is alive, or else any task. `None` where the file system has no locks.
pub(super) fn is_alive(file: &File, part: Option<&str>) -> Option<bool> {
    byte_locks::is_locked(file, part.map_or(1, byte_of), part.is_some().into()).ok()
}

pub(super) fn append(mut file: &File, line: &[u8]) -> io::Result<()> {
    for _ in 0..TRIES {
        match byte_locks::set(file, libc::F_WRLCK, 0) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                sleep(Duration::from_millis(10))
            }
            _ => break,
        }
    }
    let written = file.write_all(line);
    byte_locks::set(file, libc::F_UNLCK, 0).ok();
    written
}
