//! Moves a file aside, to where nothing will run it. Nothing is ever deleted.

use std::{
    io,
    path::{Path, PathBuf},
};

use rustix::{fs::renameat, io::Errno};

use crate::{
    state::Storage,
    sys::{dir::Dir, random},
    text::hex,
};

pub struct Quarantine {
    dir: PathBuf,
    /// What must stay where it is.
    fixed: Vec<PathBuf>,
}

impl Quarantine {
    pub fn new(state_dir: &Path, storage: &Storage, id: &str, fixed: &[PathBuf]) -> Self {
        Self {
            dir: state_dir.join(&storage.project).join("quarantine").join(id),
            fixed: fixed.into(),
        }
    }

    /// Returns where the file is now: in our own storage, or if that is on another disk, beside its
    /// old place under a name that nothing reads.
    pub fn take(&self, path: &Path) -> io::Result<PathBuf> {
        if self.fixed.iter().any(|fixed| fixed.starts_with(path)) {
            return Err(io::Error::other("a rule hides or protects it"));
        }
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let dir = Dir::real(parent)?;
        let mut new_name = name.to_owned();
        new_name.push(format!(".quarantined-{}", hex(&random::<3>()?)));
        if Dir::create(&self.dir).is_ok_and(|store| renameat(&dir, name, &store, &new_name).is_ok())
        {
            return Ok(self.dir.join(new_name));
        }
        // The jail may have made the directory read-only, to keep the file in it.
        if renameat(&dir, name, &dir, &new_name).is_err() {
            dir.open_up()?;
            renameat(&dir, name, &dir, &new_name)?;
        }
        Ok(parent.join(new_name))
    }
}
