//! Finds out whether git stopped halfway through a checkout, merge, rebase or pull, because the jail
//! cannot write one of the files. git then leaves the others updated, and `HEAD` where it was.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet, VecDeque},
    ffi::OsString,
    io,
    os::unix::{ffi::OsStringExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use crate::{
    sys::{dir::Dir, read::read_real},
    workspace::objects::{ObjectId, Objects, Repository},
};

/// The file in the git directory in which the jail's filter names the path that stopped a checkout.
pub const STOP_NOTE: &str = "AGENT_SANDBOX_STOPPED";

const MAX_TIPS: usize = 200;
const MAX_TREES: usize = 5000;
const MAX_COMMITS: usize = 500;
const MAX_FILE: u64 = 64 << 20;

pub(super) struct Search<'a> {
    pub repository: &'a Repository,
    /// Those that the jail cannot write, relative to the work tree.
    pub paths: &'a [PathBuf],
    /// In seconds since 1970.
    pub started: i64,
    pub objects: Objects,
}

pub(super) fn take_stop_note(repository: &Repository) -> Option<PathBuf> {
    let dir = Dir::real(&repository.git_dir).ok()?;
    let path = dir.read(STOP_NOTE.as_ref(), libc::PATH_MAX as u64).ok()?;
    dir.remove(STOP_NOTE.as_ref()).ok()?;
    Some(OsString::from_vec(path).into())
}

impl<'a> Search<'a> {
    /// A path that differs in the fetched commit, if a merge of that began and `HEAD` stayed.
    pub fn blocks_pull(&mut self, head: ObjectId) -> io::Result<Option<&'a Path>> {
        let fetched = self.first_id_in("FETCH_HEAD");
        let Some(fetched) = fetched.filter(|_| self.first_id_in("ORIG_HEAD") == Some(head)) else {
            return Ok(None);
        };
        let path = self.first_difference(head, fetched)?;
        Ok(if path.is_some() && self.descends(head, fetched)? { None } else { path })
    }

    /// A path that differs in a branch or tag from which this run wrote a file without staging it.
    pub fn blocks_update(&mut self, head: ObjectId) -> io::Result<Option<&'a Path>> {
        let Some(ours) = self.objects.commit(head)? else { return Ok(None) };
        let tips = self.first_id_in("FETCH_HEAD").into_iter().chain(self.repository.tips().0);
        let mut commits = Vec::new();
        for tip in tips.take(MAX_TIPS) {
            commits.extend(self.objects.commit(tip)?);
        }
        commits.sort_by_key(|commit| Reverse(commit.time));
        let mut compared = HashSet::new();
        for commit in commits {
            if let Some(path) = self.first_difference(head, commit.id)?
                && self.has_unstaged_file(ours.tree, commit.tree, &mut compared)?
            {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    fn first_id_in(&self, name: &str) -> Option<ObjectId> {
        let text = read_real(&self.repository.git_dir.join(name), 16 << 20).ok()?;
        ObjectId::from_hex(text.split(u8::is_ascii_whitespace).next()?)
    }

    fn first_difference(&mut self, one: ObjectId, other: ObjectId) -> io::Result<Option<&'a Path>> {
        for path in self.paths {
            if self.objects.id_at(one, path)? != self.objects.id_at(other, path)? {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    /// Whether this run gave a file the content that it has in `theirs`, and not in `ours` or the index.
    fn has_unstaged_file(
        &mut self,
        ours: ObjectId,
        theirs: ObjectId,
        compared: &mut HashSet<(PathBuf, ObjectId)>,
    ) -> io::Result<bool> {
        let (mut pending, mut written) = (vec![(PathBuf::new(), Some(ours), theirs)], Vec::new());
        while let Some((dir, ours, theirs)) = pending.pop().filter(|_| compared.len() < MAX_TREES) {
            if !compared.insert((dir.clone(), theirs)) {
                continue;
            }
            let ours = ours.and_then(|id| self.objects.tree(id).ok()).unwrap_or_default();
            let ours = BTreeMap::from_iter(ours.into_iter().map(|entry| (entry.name, entry.id)));
            for entry in self.objects.tree(theirs).unwrap_or_default() {
                let (path, own) = (dir.join(&entry.name), ours.get(&entry.name).copied());
                if own == Some(entry.id) || self.paths.contains(&path) {
                    continue;
                } else if entry.is_tree() {
                    pending.push((path, own, entry.id));
                } else if self.was_written_as(&path, entry.id) {
                    written.push((path, entry.id));
                }
            }
        }
        if written.is_empty() {
            return Ok(false);
        }
        let paths = Vec::from_iter(written.iter().map(|(path, _)| path.as_path()));
        let staged = self.repository.staged(&paths)?;
        Ok(written.iter().any(|(path, id)| staged.get(path) != Some(id)))
    }

    fn was_written_as(&self, path: &Path, id: ObjectId) -> bool {
        let real = self.repository.top.join(path);
        // A file's time may lag behind the clock's.
        real.symlink_metadata().is_ok_and(|found| found.ctime() >= self.started - 1)
            && read_real(&real, MAX_FILE).is_ok_and(|content| id.is_blob_of(&content))
    }

    fn descends(&mut self, from: ObjectId, ancestor: ObjectId) -> io::Result<bool> {
        let (mut pending, mut seen) = (VecDeque::from([from]), HashSet::new());
        while let Some(id) = pending.pop_front().filter(|_| seen.len() < MAX_COMMITS) {
            if id == ancestor {
                return Ok(true);
            }
            if seen.insert(id) {
                pending.extend(self.objects.commit(id)?.into_iter().flat_map(|it| it.parents));
            }
        }
        Ok(false)
    }
}
