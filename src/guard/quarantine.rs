//! Moves a file out of harm's way, and never deletes it.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, renameat},
    io::Errno,
};

use crate::{
    state::Storage,
    sys::{dir::Dir, random},
    text::hex,
};

pub struct Quarantine(PathBuf);

impl Quarantine {
    pub fn new(state_dir: &Path, storage: &Storage, id: &str) -> Self {
        Self(state_dir.join(&storage.project).join("quarantine").join(id))
    }

    /// Returns where the file is now: in our own storage, or if that is on another disk, beside its
    /// old place under a name that nothing reads.
    pub fn take(&self, path: &Path) -> io::Result<PathBuf> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let dir = Dir::real(parent)?;
        let mut new_name = name.to_owned();
        new_name.push(format!(".quarantined-{}", hex(&random::<3>()?)));
        if Dir::create(&self.0).is_ok_and(|store| renameat(&dir, name, &store, &new_name).is_ok()) {
            return Ok(self.0.join(new_name));
        }
        // The jail may have made the directory read-only, to keep the file in it.
        if renameat(&dir, name, &dir, &new_name).is_err() {
            let mode = Mode::from_raw_mode(rustix::fs::fstat(&dir)?.st_mode) | Mode::RWXU;
            rustix::fs::chmod(format!("/proc/self/fd/{}", dir.as_fd().as_raw_fd()), mode)?;
            renameat(&dir, name, &dir, &new_name)?;
        }
        Ok(parent.join(new_name))
    }
}
