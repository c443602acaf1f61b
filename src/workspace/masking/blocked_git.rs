//! The check at exit for work that git could not finish, because the jail cannot replace a file.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    ffi::OsString,
    io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use crate::{
    sys::{dir::Dir, read::read_real},
    text::{escaped, quoted},
    workspace::objects::{ObjectId, ObjectReader, Objects, Repository, Tips, Tracked},
};

/// The file in the git directory in which the jail's filter names the path that stopped a checkout.
pub const STOP_NOTE: &str = "AGENT_SANDBOX_STOPPED";

const MAX_NAMED: usize = 10;
const MAX_MISSING: usize = 10_000;
const MAX_FILE: u64 = 64 << 20;
/// How far back the history is read.
const MAX_COMMITS: usize = 500;

/// The paths of one work tree that a jail cannot write, and the repository's state at the start.
pub struct KeptPaths {
    repository: Repository,
    /// Relative to the work tree.
    paths: Vec<PathBuf>,
    tracked: BTreeMap<PathBuf, Tracked>,
    /// Those of `index` and `FETCH_HEAD`.
    stamps: [Option<(u64, i64, i64)>; 2],
    head: Tips,
    /// In seconds since 1970, as a commit has its time.
    started: i64,
    reader: ObjectReader,
}

impl KeptPaths {
    pub fn new(
        repository: Repository,
        paths: Vec<PathBuf>,
        reader: ObjectReader,
    ) -> io::Result<Self> {
        let (stamps, tracked) = (stamps(&repository), tracked(&repository, &paths)?);
        let (head, started) = (repository.head(), UNIX_EPOCH.elapsed().unwrap_or_default());
        let started = started.as_secs() as i64;
        Ok(Self { repository, paths, tracked, stamps, head, started, reader })
    }

    /// The index's entries at and below the paths, as they were at the start.
    pub fn tracked(&self) -> &BTreeMap<PathBuf, Tracked> {
        &self.tracked
    }

    /// What to tell the user.
    pub fn check(&self) -> Vec<String> {
        let now = stamps(&self.repository);
        let [is_staged, has_fetched] = [0, 1].map(|at| now[at] != self.stamps[at]);
        let mut messages = if is_staged { self.stale_files() } else { Vec::new() };
        messages.extend(self.deletions().unwrap_or_default());
        let stopped_at = self.take_stop_note();
        if has_fetched && let Ok(Some(path)) = self.blocks_pull() {
            messages.push(format!(
                "the fetched commit changes {}, which the jail cannot write, so a pull inside stops halfway\n\
                 if one did, finish it outside, in {}, with `git stash -u && git pull`; the stash keeps any work of yours that was not committed",
                escaped(path),
                quoted(&self.repository.top)
            ));
        } else if let Some(path) = stopped_at {
            messages.push(format!(
                "git stopped halfway, as it had to add {} where the jail cannot write; the files that it had updated by then show as your changes\n\
                 outside, in {}, run `git stash -u` and then the same command; the stash keeps any work of yours that was not committed",
                escaped(&path),
                quoted(&self.repository.top)
            ));
        }
        messages
    }

    fn take_stop_note(&self) -> Option<PathBuf> {
        let dir = Dir::real(&self.repository.git_dir).ok()?;
        let path = dir.read(STOP_NOTE.as_ref(), libc::PATH_MAX as u64).ok()?;
        dir.remove(STOP_NOTE.as_ref()).ok()?;
        Some(OsString::from_vec(path).into())
    }

    /// The files that the index has changed or dropped during the run, and the work tree has not.
    fn stale_files(&self) -> Vec<String> {
        let Ok(now) = tracked(&self.repository, &self.paths) else { return Vec::new() };
        let real = |path: &Path| self.repository.top.join(path);
        let holds = |path: &Path, id: ObjectId| {
            read_real(&real(path), MAX_FILE).is_ok_and(|content| id.is_blob_of(&content))
        };
        let unwritten = now.iter().filter(|(path, entry)| {
            self.tracked.get(*path).is_none_or(|before| before.id != entry.id)
                && entry.modified == (0, 0)
                && !entry.is_skipped
                && entry.mode & libc::S_IFMT == libc::S_IFREG
                && !holds(path, entry.id)
        });
        let unwritten = unwritten.take(MAX_NAMED).map(|(path, _)| {
            format!(
                "git could not update {0}, which the jail cannot write; outside, see the change with `git diff -R {0}` and take it with `git restore {0}`",
                quoted(&real(path))
            )
        });
        let dropped = self.tracked.keys().filter(|path| !now.contains_key(*path));
        let dropped = dropped.filter(|path| real(path).symlink_metadata().is_ok());
        let dropped = dropped.take(MAX_NAMED).map(|path| {
            format!(
                "git no longer tracks {0}, and the jail cannot remove it; if it was meant to go, run `rm {0}`",
                quoted(&real(path))
            )
        });
        unwritten.chain(dropped).collect()
    }

    /// The files that a checkout could not add to a directory, and a commit of this run then deleted.
    /// The filter that stops such a checkout does not run for a link, or beside another filter.
    fn deletions(&self) -> io::Result<Vec<String>> {
        let top = &self.repository.top;
        let dirs = Vec::from_iter(self.paths.iter().filter(|path| top.join(path).is_dir()));
        let (head, mut messages) = (self.repository.head(), Vec::new());
        let Some(&tip) = head.0.first().filter(|_| head != self.head && !dirs.is_empty()) else {
            return Ok(messages);
        };
        let mut objects = self.reader.open(&self.repository)?;
        let mut id = tip;
        for _ in 0..MAX_COMMITS {
            let commit = objects.commit(id)?.filter(|commit| commit.time >= self.started);
            let Some(parent) = commit.and_then(|it| it.parents.first().copied()) else { break };
            let mut deleted = Vec::new();
            for dir in &dirs {
                let before = id_at(&mut objects, parent, dir)?;
                let after = id_at(&mut objects, id, dir)?;
                deleted.extend(missing_files(&mut objects, dir, before, after));
            }
            // One that git had written before the run was deleted on purpose, or is still there.
            deleted.retain(|path| self.tracked.get(path).is_none_or(|it| it.modified == (0, 0)));
            for path in deleted.iter().take(MAX_NAMED - messages.len()) {
                if id_at(&mut objects, tip, path)?.is_none() {
                    messages.push(format!(
                        "commit {id} DELETES {0}, which git could not write in the jail\n\
                         undo that outside with `git checkout {parent} -- {0} && git commit -m Restore {0}`",
                        quoted(&top.join(path))
                    ));
                }
            }
            id = parent;
        }
        Ok(messages)
    }

    /// A path that differs in the fetched commit, if a merge of that began and `HEAD` stayed.
    fn blocks_pull(&self) -> io::Result<Option<&Path>> {
        let first_id = |name: &str| {
            let text = read_real(&self.repository.git_dir.join(name), 16 << 20).ok()?;
            ObjectId::from_hex(text.split(u8::is_ascii_whitespace).next()?)
        };
        let (Some(head), Some(fetched)) = (first_id("ORIG_HEAD"), first_id("FETCH_HEAD")) else {
            return Ok(None);
        };
        if head == fetched || self.repository.head().0 != [head] {
            return Ok(None);
        }
        let mut objects = self.reader.open(&self.repository)?;
        for path in &self.paths {
            if id_at(&mut objects, head, path)? != id_at(&mut objects, fetched, path)? {
                return Ok((!descends(&mut objects, head, fetched)?).then_some(path));
            }
        }
        Ok(None)
    }
}

fn tracked(repository: &Repository, paths: &[PathBuf]) -> io::Result<BTreeMap<PathBuf, Tracked>> {
    repository.tracked(&Vec::from_iter(paths.iter().map(PathBuf::as_path)))
}

fn stamps(repository: &Repository) -> [Option<(u64, i64, i64)>; 2] {
    ["index", "FETCH_HEAD"].map(|name| {
        let stat = rustix::fs::lstat(repository.git_dir.join(name)).ok()?;
        Some((stat.st_ino, stat.st_ctime, stat.st_ctime_nsec as i64))
    })
}

/// The blob or tree that a commit has at a path.
fn id_at(objects: &mut Objects, commit: ObjectId, path: &Path) -> io::Result<Option<ObjectId>> {
    let Some(commit) = objects.commit(commit)? else { return Ok(None) };
    let (mut id, mut is_tree) = (commit.tree, true);
    for name in path {
        let entries = if is_tree { objects.tree(id)? } else { Vec::new() };
        let Some(entry) = entries.iter().find(|entry| entry.name == name) else { return Ok(None) };
        (id, is_tree) = (entry.id, entry.is_tree());
    }
    Ok(Some(id))
}

/// The files that the tree `before` has, and `after` lacks. Both stand for the directory `dir`.
fn missing_files(
    objects: &mut Objects,
    dir: &Path,
    before: Option<ObjectId>,
    after: Option<ObjectId>,
) -> Vec<PathBuf> {
    let (mut pending, mut missing) = (vec![(dir.to_owned(), before, after)], Vec::new());
    while let Some((dir, before, after)) = pending.pop().filter(|_| missing.len() < MAX_MISSING) {
        let Some(before) = before.filter(|before| Some(*before) != after) else { continue };
        // A submodule's id is no tree, and has no files here.
        let mut entries = |id| objects.tree(id).unwrap_or_default();
        let kept = after.map(&mut entries).unwrap_or_default();
        let kept = BTreeMap::from_iter(kept.into_iter().map(|entry| (entry.name, entry.id)));
        for entry in entries(before) {
            let (path, now) = (dir.join(&entry.name), kept.get(&entry.name).copied());
            if entry.is_tree() {
                pending.push((path, Some(entry.id), now));
            } else if now.is_none() {
                missing.push(path);
            }
        }
    }
    missing
}

fn descends(objects: &mut Objects, from: ObjectId, ancestor: ObjectId) -> io::Result<bool> {
    let (mut pending, mut seen) = (VecDeque::from([from]), HashSet::new());
    while let Some(id) = pending.pop_front().filter(|_| seen.len() < MAX_COMMITS) {
        if id == ancestor {
            return Ok(true);
        }
        if seen.insert(id) {
            pending.extend(objects.commit(id)?.into_iter().flat_map(|commit| commit.parents));
        }
    }
    Ok(false)
}
