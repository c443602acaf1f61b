//! A fresh directory on the disk of the caller's `$TMPDIR`, gone when the run ends.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use crate::sys::dir::Owner;

pub struct Scratch {
    path: PathBuf,
    /// Held while the run lasts, so that others can tell this directory from one left by a crash.
    _lock: File,
}

impl Scratch {
    /// Where a run keeps its directory in `tmpdir`.
    pub fn path_in(tmpdir: &Path, run: &str) -> PathBuf {
        tmpdir.join(prefix()).join(run)
    }

    /// Creates the directory, and removes those of runs that were killed.
    pub fn create(path: &Path, owner: Option<Owner>) -> io::Result<Self> {
        let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        let _turn = take_turn(parent)?;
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
        let lock = File::open(path)?;
        // Where nothing can be locked, nothing is taken for abandoned either.
        lock.lock().ok();
        Ok(Self { path: path.into(), _lock: lock })
    }
}

/// Locks may not reach other machines, so each machine has its own parent directory.
fn prefix() -> String {
    let uid = rustix::process::geteuid().as_raw();
    let machine = rustix::system::uname().nodename().to_string_lossy().replace('/', "-");
    format!("agent-sandbox-{uid}-{machine}")
}

/// Creates and locks the parent. While it is locked, no directory in it lacks its own lock.
fn take_turn(parent: &Path) -> io::Result<File> {
    loop {
        match DirBuilder::new().recursive(true).mode(0o700).create(parent) {
            // The last run to end removed it between the two steps of that.
            Err(error)
                if error.kind() == io::ErrorKind::AlreadyExists
                    && parent.symlink_metadata().ok().is_none_or(|found| found.is_dir()) =>
            {
                continue;
            }
            created => created?,
        }
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let turn = match File::options().read(true).custom_flags(flags).open(parent) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            opened => opened?,
        };
        turn.lock().ok();
        match turn.metadata()? {
            // The last run to end removed it meanwhile.
            found if found.nlink() == 0 => {}
            found if found.uid() == rustix::process::geteuid().as_raw() => return Ok(turn),
            _ => return Err(io::Error::other("its parent is not a directory of yours")),
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What cannot be removed now is tried again by the next run.
        remove_tree(&self.path).ok();
        if let Some(parent) = self.path.parent()
            && let Ok(_turn) = take_turn(parent)
        {
            fs::remove_dir(parent).ok();
        }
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
