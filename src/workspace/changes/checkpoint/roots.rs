//! Opens what a capture reads, by paths in which no link is followed.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use rustix::io::Errno;

use super::{entry::Why, source::Source};
use crate::{
    sys::{
        dir::{Dir, Owner},
        modes::open_own_file,
    },
    workspace::changes::{closed::OpenedDirs, store::StoreError},
};

const MAX_IGNORE_FILE: u64 = 256 << 10;

/// The directories that are captured. Every path is opened from one of them.
pub struct Roots<'a> {
    pub source: &'a Source,
    pub root: Dir,
    pub common_git: Option<(&'a Path, Dir)>,
    /// `None` while a jail is at work, which could notice a mode that changes.
    opened: Option<OpenedDirs>,
}

impl<'a> Roots<'a> {
    pub fn open(source: &'a Source, opens_up: bool) -> Result<Self, StoreError> {
        let open =
            |path: &Path| Dir::real(path).map_err(|error| StoreError::Unusable(path.into(), error));
        let common_git = source.common_git.as_deref().map(|path| open(path).map(|dir| (path, dir)));
        let opened = opens_up.then(OpenedDirs::default);
        Ok(Self { source, root: open(&source.root)?, common_git: common_git.transpose()?, opened })
    }

    /// What is made through it then belongs to `owner`, whom root works for.
    pub fn creating_for(self, owner: Option<Owner>) -> Self {
        let common_git = self.common_git.map(|(path, dir)| (path, dir.creating_for(owner)));
        Self { root: self.root.creating_for(owner), common_git, ..self }
    }

    /// The directory from which an entry's path is opened, and the rest of the path.
    pub fn locate<'p>(&self, path: &'p Path) -> (&Dir, &'p Path) {
        let outside = self.common_git.as_ref().filter(|_| path.is_absolute());
        let outside = outside.and_then(|(top, dir)| Some((dir, path.strip_prefix(top).ok()?)));
        outside.unwrap_or((&self.root, path))
    }

    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let (dir, rest) = self.locate(path);
        if self.opened.is_some() { open_own_file(dir, rest) } else { dir.file(rest) }
    }

    pub fn open_up(&self, path: &Path, mode: u32) {
        if let Some(opened) = &self.opened {
            opened.open_up(|| PathBuf::from_iter(self.source.root.join(path).iter()), mode);
        }
    }

    pub fn read_text(&self, path: &Path) -> String {
        let mut bytes = Vec::new();
        if let Ok(file) = self.open_file(path) {
            file.take(MAX_IGNORE_FILE).read_to_end(&mut bytes).ok();
        }
        String::from_utf8_lossy(&bytes).into()
    }
}

/// Why something that was just listed cannot be opened.
pub fn why_not(error: &io::Error) -> Why {
    match Errno::from_io_error(error) {
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::STALE | Errno::INVAL) | None => {
            Why::Unsteady
        }
        Some(_) => Why::Unreadable,
    }
}
