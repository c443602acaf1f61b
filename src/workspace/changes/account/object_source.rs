//! Finds a repository's objects as they were at two checkpoints, even if the run removed them.
//!
//! Each object is checked against its id, so it does not matter where it comes from. The project's
//! own directory costs nothing, and copies from the store are made only if that lacks something.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::sides::{GitAccess, Sides};
use crate::{
    records::new_id,
    state::scratch::Scratch,
    sys::dir::{Dir, Owner},
    workspace::{
        changes::checkpoint::Version,
        objects::{Hash, Objects, Repository},
    },
};

pub struct ObjectSource<'a> {
    pub sides: Sides<'a>,
    pub access: &'a GitAccess<'a>,
    /// As the checkpoints name it.
    pub git_dir: &'a Path,
    pub hash: Hash,
}

impl ObjectSource<'_> {
    /// Asks only the objects that the repository has now.
    pub fn ask_present<T>(
        &self,
        question: impl Fn(&mut Objects) -> io::Result<T>,
    ) -> io::Result<T> {
        self.ask_in(&self.present(), None, &question)
    }

    fn present(&self) -> Vec<PathBuf> {
        let objects = self.git_dir.join("objects");
        let root = &self.sides.after.header.root;
        let mut present = vec![root.join(&objects), self.access.project.join(&objects)];
        present.dedup();
        let borrowed = self.access.borrowed.iter().filter(|(at, _)| at.starts_with(self.git_dir));
        present.extend(borrowed.map(|(_, dir)| dir.clone()));
        present
    }

    pub fn ask<T>(&self, question: impl Fn(&mut Objects) -> io::Result<T>) -> io::Result<T> {
        match self.ask_present(&question) {
            Err(error) if error.kind() != io::ErrorKind::TimedOut => {}
            answer => return answer,
        }
        let path = Scratch::path_in(&Path::new("/tmp").canonicalize()?, &new_id()?);
        let owner = self.owner()?;
        let _scratch = Scratch::create(&path, owner)?;
        self.copy_objects(&Dir::open(&path)?.creating_for(owner))?;
        let copies = path.join("objects");
        // A file that the run overwrote would stand in the way of its copy.
        self.ask_in(std::slice::from_ref(&copies), Some(&path), &question).or_else(|_| {
            self.ask_in(&[vec![copies], self.present()].concat(), Some(&path), &question)
        })
    }

    fn ask_in<T>(
        &self,
        dirs: &[PathBuf],
        scratch: Option<&Path>,
        question: &impl Fn(&mut Objects) -> io::Result<T>,
    ) -> io::Result<T> {
        let is_shown = |path: &Path| {
            scratch.is_some_and(|top| path.starts_with(top)) || (self.access.is_shown)(path)
        };
        let top = scratch.unwrap_or(self.access.project);
        let repository = Repository::of_objects(top, dirs, self.hash, &is_shown);
        question(&mut self.access.reader.open(&repository.ok_or(io::ErrorKind::NotFound)?)?)
    }

    /// Whom root reads the objects as.
    fn owner(&self) -> io::Result<Option<Owner>> {
        let project = self.access.project.metadata()?;
        let is_root = rustix::process::geteuid().is_root();
        Ok(is_root.then(|| Owner { uid: project.uid(), gid: project.gid() }))
    }

    /// Of two versions of a file, the earlier one counts.
    fn copy_objects(&self, to: &Dir) -> io::Result<()> {
        let objects = self.git_dir.join("objects");
        for entry in
            self.sides.before.below(&objects).iter().chain(self.sides.after.below(&objects))
        {
            let path = entry.path.strip_prefix(self.git_dir).map_err(io::Error::other)?;
            if let Version::File { content, .. } = entry.version
                && let Some((parent, name)) = path.parent().zip(path.file_name())
                && to.stat(path).is_err()
            {
                let mut copy = to.make_dir(parent)?.create_new(name, 0o600)?;
                // If the question needs this file, its answer says which commit is missing.
                if self.sides.store.copy_to(content, &mut copy).is_err() {
                    to.remove(path)?;
                }
            }
        }
        Ok(())
    }
}
