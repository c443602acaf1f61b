//! The two checkpoints that an account or a diff compares, and what is needed to read git's objects.

use std::path::{Path, PathBuf};

use crate::workspace::{
    changes::{
        checkpoint::{Checkpoint, Version},
        store::Store,
    },
    objects::ObjectReader,
};

#[derive(Clone, Copy)]
pub struct Sides<'a> {
    pub store: &'a Store,
    pub before: &'a Checkpoint,
    pub after: &'a Checkpoint,
}

impl Sides<'_> {
    /// The content of a regular file, if it is kept and has at most `limit` bytes.
    pub fn content(&self, side: &Checkpoint, path: &Path, limit: u64) -> Option<Vec<u8>> {
        match side.get(path)?.version {
            Version::File { size, content, .. } if size <= limit => self.store.read(content).ok(),
            _ => None,
        }
    }
}

pub struct GitAccess<'a> {
    pub reader: &'a ObjectReader,
    /// The project's own path.
    pub project: &'a Path,
    /// For a draft: where in it objects are borrowed, and the directory that holds them.
    pub borrowed: &'a [(PathBuf, PathBuf)],
    /// Whether a jail may read a real path. No other objects are read.
    pub is_shown: &'a dyn Fn(&Path) -> bool,
}
