//! A copy that is still being written. It gets its name only when it is whole.

use std::{
    fs::{File, Metadata},
    io,
    path::Path,
};

use crate::{
    sys::{dir::Dir, random},
    text::hex,
};

/// Partial copies lie at the top of the private state, under names that start with this.
const PREFIX: &str = ".seeding-";

/// It is removed when dropped.
pub struct PartialCopy<'a> {
    state: &'a Dir,
    name: String,
    pub file: File,
}

impl<'a> PartialCopy<'a> {
    pub fn create(state: &'a Dir, mode: u32) -> io::Result<Self> {
        let name = format!("{PREFIX}{}", hex(&random::<8>()?));
        Ok(Self { state, file: state.create_new(name.as_ref(), mode)?, name })
    }

    /// Opens it for reading.
    pub fn reopen(&self) -> io::Result<File> {
        self.state.file(self.name.as_ref())
    }

    /// Replaces `path` in one step, creating its directories.
    pub fn put_at(self, path: &str) -> io::Result<Metadata> {
        let path = Path::new(path);
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        rustix::fs::renameat(self.state, &self.name, self.state.make_dir(parent)?, name)?;
        self.file.metadata()
    }
}

impl Drop for PartialCopy<'_> {
    fn drop(&mut self) {
        // After `put_at` there is nothing to remove.
        self.state.remove(self.name.as_ref()).ok();
    }
}

/// Removes what a launch left that was killed while it copied.
pub fn remove_leftovers(state: &Dir) {
    for (name, _) in state.entries().into_iter().flatten().flatten() {
        if name.as_encoded_bytes().starts_with(PREFIX.as_bytes()) {
            state.remove(name.as_ref()).ok();
        }
    }
}
