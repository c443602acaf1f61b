//! Reads the user's own files and directories whose modes forbid it, as after `chmod -R 000`.
//!
//! A jail can open these up, so a checkpoint must cover them. Each gets its mode back afterwards.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
    sync::Mutex,
};

use rustix::{
    fs::{FileType, Mode, Stat, chmod, fstat},
    process::geteuid,
};

use crate::sys::{self, dir::Dir};

/// By the handle, so that a link that takes the file's place is not followed.
fn set_mode(handle: impl AsFd, mode: u32) -> io::Result<()> {
    let path = format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd());
    Ok(chmod(path, Mode::from_raw_mode(mode))?)
}

/// Opens a regular file for reading, whatever its mode, if the user owns it.
pub fn open_own_file(dir: &Dir, path: &Path) -> io::Result<File> {
    let error = match dir.file(path) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => error,
        opened => return opened,
    };
    let handle = dir.handle(path)?;
    let stat = fstat(&handle)?;
    if !is_own(&stat, FileType::RegularFile) {
        return Err(error);
    }
    set_mode(&handle, stat.st_mode | 0o400)?;
    let file = File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()));
    set_mode(&handle, stat.st_mode)?;
    file
}

fn is_own(stat: &Stat, kind: FileType) -> bool {
    FileType::from_raw_mode(stat.st_mode) == kind && stat.st_uid == geteuid().as_raw()
}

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
