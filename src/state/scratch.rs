//! A fresh directory on the disk of the caller's `$TMPDIR`, gone when the run ends.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use crate::sys::dir::Owner;

pub struct Scratch {
    path: PathBuf,
    /// Held while the run lasts, so that others can tell this directory from one left by a crash.
    _lock: Option<File>,
}

impl Scratch {
    /// Where a run keeps its directory in `tmpdir`. Locks may not reach other machines, so each
    /// machine has its own parent.
    pub fn path_in(tmpdir: &Path, run: &str) -> PathBuf {
        let uid = rustix::process::geteuid().as_raw();
        let machine = rustix::system::uname().nodename().to_string_lossy().replace('/', "-");
        tmpdir.join(format!("agent-sandbox-{uid}-{machine}")).join(run)
    }

    /// Creates the directory, and removes those of runs that were killed.
    pub fn create(path: &Path, owner: Option<Owner>) -> io::Result<Self> {
        let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
        let found = fs::symlink_metadata(parent)?;
        if !found.is_dir() || found.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other("its parent is not a directory of yours"));
        }
        let is_locked = |path: &Path| File::open(path).ok().filter(|file| file.lock().is_ok());
        // While this is held, no directory exists without its lock.
        let _turn = is_locked(parent);
        for entry in fs::read_dir(parent)?.flatten() {
            let abandoned = File::open(entry.path()).ok().filter(|file| file.try_lock().is_ok());
            if abandoned.is_some() {
                remove_tree(&entry.path()).ok();
            }
        }
        DirBuilder::new().mode(0o700).create(path)?;
        if let Some(Owner { uid, gid }) = owner {
            std::os::unix::fs::chown(path, Some(uid), Some(gid))?;
        }
        Ok(Self { path: path.into(), _lock: is_locked(path) })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What cannot be removed now is tried again by the next run.
        remove_tree(&self.path).ok();
    }
}

/// Removes a tree that no jail is using, read-only directories too, following no link.
pub fn remove_tree(top: &Path) -> io::Result<()> {
    fs::remove_dir_all(top).or_else(|_| {
        let mut pending = vec![top.to_owned()];
        while let Some(dir) = pending.pop() {
            fs::set_permissions(&dir, Permissions::from_mode(0o700))?;
            for entry in fs::read_dir(&dir)? {
                let entry = entry?;
                pending.extend(entry.file_type()?.is_dir().then(|| entry.path()));
            }
        }
        fs::remove_dir_all(top)
    })
}
