//! Enters the user's own directories whose modes forbid it, as after `chmod -R 000`.
//!
//! A jail can open these up, so a checkpoint must cover them. Each gets its mode back afterwards.

use std::{path::PathBuf, sync::Mutex};

use rustix::{
    fs::{FileType, Stat, fstat},
    process::geteuid,
};

use crate::sys::{
    self,
    dir::Dir,
    modes::{is_own, set_mode},
};

/// Directories that were opened up. They are closed again when this is dropped.
#[derive(Default)]
pub struct OpenedDirs(Mutex<Vec<(PathBuf, Stat)>>);

impl OpenedDirs {
    /// Lets the user list and enter the directory at the real path `path`, which has this `mode`.
    pub fn open_up(&self, path: impl FnOnce() -> PathBuf, mode: u32) {
        if mode & 0o500 == 0o500 || geteuid().is_root() {
            return;
        }
        let path = path();
        if let Ok(dir) = Dir::real(&path)
            && let Ok(stat) = fstat(&dir)
            && is_own(&stat, FileType::Directory)
            && set_mode(&dir, stat.st_mode | 0o500).is_ok()
        {
            sys::lock(&self.0).push((path, stat));
        }
    }
}

impl Drop for OpenedDirs {
    fn drop(&mut self) {
        // A directory was opened before those below it, which it must outlast.
        for (path, was) in sys::lock(&self.0).iter().rev() {
            if let Ok(dir) = Dir::real(path)
                && fstat(&dir).is_ok_and(|now| (now.st_dev, now.st_ino) == (was.st_dev, was.st_ino))
            {
                set_mode(&dir, was.st_mode).ok();
            }
        }
    }
}
