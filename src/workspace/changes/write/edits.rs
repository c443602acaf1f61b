//! Collects the wanted versions of paths, and keeps those that fit together and lose nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
    path::{Path, PathBuf},
};

use super::{
    git_files::{self, Part, part_of},
    step::{Left, Role, Step, directory_mode, new_mode, version_at},
};
use crate::workspace::changes::{
    checkpoint::{Checkpoint, Version},
    store::{Store, StoreError},
};

/// Keeps in the store all that an undo or an apply reads, until it has finished.
pub const PIN: &str = "writing";

pub struct Edits<'a> {
    pub store: &'a Store,
    /// The project as it is.
    pub now: &'a Checkpoint,
    pub wanted: BTreeMap<PathBuf, Option<Version>>,
    pub left: BTreeMap<PathBuf, Left>,
    /// What happens to refs, in lines for the user.
    pub notes: Vec<String>,
    /// What the user can do about the paths that are left.
    pub advice: Vec<String>,
    /// The git directories that the project has, or gets back.
    pub repositories: BTreeSet<PathBuf>,
}

impl<'a> Edits<'a> {
    pub fn new(store: &'a Store, now: &'a Checkpoint) -> Self {
        let (wanted, left, repositories) =
            (BTreeMap::new(), BTreeMap::new(), git_files::repositories(now));
        Self { store, now, wanted, left, notes: Vec::new(), advice: Vec::new(), repositories }
    }

    pub fn is_gits(&self, path: &Path) -> bool {
        git_files::is_gits(&self.repositories, path)
    }

    fn role(&self, path: &Path) -> Role {
        let is_object = match git_files::locate(&self.repositories, path) {
            Some((_, rest)) => part_of(rest) == Part::Object,
            None => path.iter().any(|part| part == "objects"),
        };
        match self.result(path) {
            _ if !self.is_gits(path) => Role::Other,
            Some(Version::Directory { .. }) => Role::Other,
            Some(_) if is_object => Role::NewObject,
            _ => Role::Git,
        }
    }

    /// What the path holds once the edits are made.
    pub fn result(&self, path: &Path) -> Option<&Version> {
        self.wanted.get(path).map_or_else(|| version_at(self.now, path), Option::as_ref)
    }

    pub fn set(&mut self, path: &Path, version: Option<&Version>) {
        if version_at(self.now, path) == version {
            self.wanted.remove(path);
        } else {
            self.wanted.insert(path.into(), version.cloned());
        }
    }

    pub fn leave(&mut self, path: &Path, reason: Left) {
        self.wanted.remove(path);
        self.left.insert(path.into(), reason);
    }

    /// Puts new content into the store.
    pub fn file(&self, content: impl Read, size: u64, mode: u32) -> Result<Version, StoreError> {
        Ok(Version::File { mode, size, content: self.store.keep(PIN, content)? })
    }

    /// Sets one of git's files below `top`, and makes the directories between the two. Modes follow
    /// that of `top`, so that a repository which a group shares stays shared.
    pub fn set_below(&mut self, top: &Path, path: &Path, content: &[u8]) -> Result<(), StoreError> {
        let mode = self.make_parents(top, path);
        let version = self.file(content, content.len() as u64, mode & 0o666)?;
        self.set(path, Some(&version));
        Ok(())
    }

    /// Returns the mode that new directories get.
    pub fn make_parents(&mut self, top: &Path, path: &Path) -> u32 {
        let mode = directory_mode(self.result(top)).unwrap_or(0o755) | 0o700;
        for dir in path.ancestors().skip(1).take_while(|dir| *dir != top) {
            if self.result(dir).is_none() {
                let kept = directory_mode(version_at(self.now, dir));
                self.set(dir, Some(&Version::Directory { mode: kept.unwrap_or(mode) }));
            }
        }
        mode
    }

    /// Drops each edit that would lose something, or that does not fit the others.
    pub fn settle(&mut self) {
        let paths = Vec::from_iter(self.wanted.keys().cloned());
        for path in &paths {
            if !self.is_covered(path) {
                self.leave(path, Left::NotCovered);
            }
        }
        // From the bottom up, as a directory can go only if all that is in it goes.
        for path in paths.iter().rev() {
            let is_replaced = directory_mode(version_at(self.now, path)).is_some()
                && directory_mode(self.result(path)).is_none();
            if !is_replaced {
                continue;
            }
            let mut inside = self.now.below(path).iter().skip(1);
            if self.now.gap_over(path).is_some_and(|gap| gap.path == *path) {
                self.leave(path, Left::NotCovered);
            } else if inside.any(|entry| self.result(&entry.path).is_some()) {
                self.leave(path, Left::NotEmpty);
            }
        }
        for path in &paths {
            let has_directory = |dir| {
                let is_top = Some(path.as_path()) == self.now.common_git();
                is_top || directory_mode(self.result(dir)).is_some()
            };
            let is_written = self.wanted.get(path).is_some_and(Option::is_some);
            if is_written && !path.parent().is_none_or(has_directory) {
                self.leave(path, Left::NoDirectory);
            }
        }
    }

    /// Whether the store can give back what is replaced, and is meant to have what replaces it.
    fn is_covered(&self, path: &Path) -> bool {
        let (now, wanted) = (version_at(self.now, path), self.result(path));
        let can_be_made =
            |version| !matches!(version, Some(&Version::Unsaved { .. } | &Version::Special { .. }));
        let is_kept = match now {
            Some(Version::File { content, .. }) => self.store.has(*content),
            other => can_be_made(other),
        };
        new_mode(now, wanted).is_some() || (is_kept && can_be_made(wanted))
    }

    /// The steps, with parents first. A directory whose mode would keep us out gets a step too, so
    /// that its mode is put back even after a kill.
    pub fn steps(&self) -> Vec<Step> {
        let mut all = self.wanted.clone();
        for dir in self.wanted.keys().flat_map(|path| path.ancestors().skip(1)) {
            let now = version_at(self.now, dir);
            if directory_mode(now).is_some_and(|mode| mode & 0o700 != 0o700) {
                all.entry(dir.into()).or_insert(now.cloned());
            }
        }
        let step = |(path, wanted): (PathBuf, _)| {
            let entry = self.now.get(&path);
            let expected = entry.map(|entry| entry.version.clone());
            Step {
                role: self.role(&path),
                expected,
                modified: entry.map(|entry| entry.modified()),
                path,
                wanted,
            }
        };
        all.into_iter().map(step).collect()
    }
}
