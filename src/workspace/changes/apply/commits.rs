//! Brings the commits, branches and tags of one of a draft's repositories into the project's.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{
    conflicts::Conflicts,
    import::{Import, Workshop},
};
use crate::{
    text::escaped,
    workspace::{
        changes::{
            checkpoint::{Checkpoint, Version},
            drafts::Draft,
            write::{
                Edits, Left,
                git_files::{content, git_dirs, staged},
                refs::{self, Head, Refs},
                version_at,
            },
        },
        objects::{ObjectId, Repository},
    },
};

/// While one of these exists, git is in the middle of something.
const IN_PROGRESS: [&str; 4] = ["MERGE_HEAD", "rebase-merge", "rebase-apply", "CHERRY_PICK_HEAD"];

/// One repository of a draft.
pub(super) struct Source<'a> {
    pub draft: &'a Draft,
    pub base: &'a Checkpoint,
    pub work: &'a Checkpoint,
    /// Its git directory, relative to the draft.
    pub dir: &'a Path,
}

/// A repository's refs and its `HEAD`, at one time.
struct State {
    refs: Refs,
    head: Head,
}

impl State {
    fn read(edits: &Edits, side: &Checkpoint, common: &Path, git_dir: &Path) -> io::Result<Self> {
        let refs = refs::read(edits.store, side, common).map_err(io::Error::other)?;
        Ok(Self { refs, head: Head::read(edits.store, side, git_dir).map_err(io::Error::other)? })
    }

    fn id(&self, name: &Path) -> Option<ObjectId> {
        ObjectId::from_hex(self.refs.get(name)?)
    }

    fn commit(&self) -> Option<ObjectId> {
        ObjectId::from_hex(self.head.commit(&self.refs)?)
    }
}

/// The project's repository, with its directories as a checkpoint spells them.
struct Target<'a> {
    common: &'a Path,
    git_dir: &'a Path,
    state: State,
}

impl Source<'_> {
    pub fn bring(
        &self,
        repository: Option<&Repository>,
        workshop: Workshop,
        edits: &mut Edits,
        conflicts: &mut Conflicts,
    ) -> io::Result<()> {
        let tables = self.dir.join("reftable/tables.list");
        if self.work.get(&self.dir.join("HEAD")).is_none() {
            return Ok(());
        } else if version_at(self.base, &tables) != version_at(self.work, &tables) {
            let remedy = format!("fetch from {} by hand", escaped(&self.draft.files()));
            let words = format!("commits cannot be applied where refs are in a reftable; {remedy}");
            conflicts.insert(self.dir.into(), words);
            return Ok(());
        }
        let base = State::read(edits, self.base, self.dir, self.dir)?;
        let work = State::read(edits, self.work, self.dir, self.dir)?;
        let moved = self.moved_refs(&base, &work, edits);
        if moved.is_empty() && base.head == work.head {
            return Ok(());
        }
        let spelled = |path| Path::strip_prefix(path, &self.draft.project).unwrap_or(path);
        let Some((repository, common, git_dir)) = repository
            .map(|it| (it, spelled(&it.common_dir), spelled(&it.git_dir)))
            .filter(|(_, _, git_dir)| edits.now.get(&git_dir.join("HEAD")).is_some())
        else {
            let words = "the draft has commits, and no checkpoint covers a repository for them";
            conflicts.insert(self.dir.into(), words.into());
            return Ok(());
        };
        let state = State::read(edits, edits.now, common, git_dir)?;
        let target = Target { common, git_dir, state };
        let import = self.fetch(repository, workshop, edits, &target, &work, &moved)?;
        let mut result = State { refs: target.state.refs.clone(), head: target.state.head.clone() };
        for (name, id) in moved {
            match self.join(&import, &name, base.id(&name), target.state.id(&name), id)? {
                Ok(id) => drop(result.refs.insert(name, id.to_string().into())),
                Err(words) => drop(conflicts.insert(name, words)),
            }
        }
        let is_unmoved = target.state.head == base.head && target.state.commit() == base.commit();
        let is_usable = match work.head.branch() {
            Some(name) => {
                name.starts_with("refs/heads")
                    && refs::is_valid_name(name)
                    && result.id(name).is_some()
            }
            None => work.commit().map_or(Ok(false), |id| import.is_commit(id))?,
        };
        if is_unmoved && is_usable {
            result.head = work.head.clone();
        } else if work.head != base.head && work.head.branch().is_none() {
            edits.leave(&self.dir.join("HEAD"), Left::ChangedSince);
        }
        target.check(edits, &result, conflicts)?;
        if conflicts.is_empty() {
            self.move_index(&import, edits, &target, &result, conflicts)?;
            target.write(&import, edits, &result)?;
        }
        Ok(())
    }

    /// The branches and tags that the draft made or moved. What else it did to refs is named.
    fn moved_refs(
        &self,
        base: &State,
        work: &State,
        edits: &mut Edits,
    ) -> Vec<(PathBuf, ObjectId)> {
        let mut moved = Vec::new();
        let names =
            work.refs.keys().chain(base.refs.keys().filter(|it| !work.refs.contains_key(*it)));
        for name in names.filter(|name| base.refs.get(*name) != work.refs.get(*name)) {
            let is_brought = name.starts_with("refs/heads") || name.starts_with("refs/tags");
            match work.id(name) {
                Some(id) if is_brought && refs::is_valid_name(name) => {
                    moved.push((name.clone(), id))
                }
                // The next fetch brings these.
                _ if name.starts_with("refs/remotes") => {}
                _ if !work.refs.contains_key(name) => {
                    edits
                        .notes
                        .push(format!("{}: stays, though the draft removed it", escaped(name)));
                }
                _ => edits.leave(&self.dir.join(name), Left::NotApplied),
            }
        }
        moved
    }

    fn fetch<'a>(
        &self,
        repository: &'a Repository,
        workshop: Workshop<'a>,
        edits: &Edits,
        target: &Target,
        work: &State,
        moved: &[(PathBuf, ObjectId)],
    ) -> io::Result<Import<'a>> {
        let objects = self.dir.join("objects");
        let is_plain =
            |version: &Version| !matches!(version, Version::Link { .. } | Version::Special { .. });
        if let Some(odd) = self.work.below(&objects).iter().find(|it| !is_plain(&it.version)) {
            let path = self.draft.files().join(&odd.path);
            return Err(io::Error::other(format!(
                "{} is not a plain file; remove it",
                escaped(&path)
            )));
        }
        let state = &target.state;
        let known = state.refs.keys().filter_map(|name| state.id(name)).chain(state.commit());
        let import = Import::start(workshop, repository, known.collect())?;
        let shallow = content(edits.store, edits.now, &target.common.join("shallow"));
        if let Some(shallow) = shallow.map_err(io::Error::other)? {
            import.put("shallow".as_ref(), &shallow)?;
        }
        let borrowed = self.draft.object_mounts().filter(|(at, _)| at.parent() == Some(self.dir));
        let dirs = [self.draft.files().join(objects)].into_iter();
        let dirs = Vec::from_iter(dirs.chain(borrowed.map(|(_, dir)| dir)));
        let tips = Vec::from_iter(moved.iter().map(|(_, id)| *id).chain(work.commit()));
        import.fetch(&dirs, &tips)?;
        Ok(import)
    }

    /// Where a ref belongs that the draft moved from `base` to `work`, or else the conflict.
    fn join(
        &self,
        import: &Import,
        name: &Path,
        base: Option<ObjectId>,
        now: Option<ObjectId>,
        work: ObjectId,
    ) -> io::Result<Result<ObjectId, String>> {
        let is_branch = name.starts_with("refs/heads");
        if is_branch && !import.is_commit(work)? {
            return Ok(Err("in the draft it is no commit".into()));
        }
        let Some(now) = now.filter(|now| Some(*now) != base && *now != work) else {
            return Ok(Ok(work));
        };
        if !is_branch {
            return Ok(Err("both set this tag".into()));
        } else if import.is_ancestor(now, work)? {
            return Ok(Ok(work));
        } else if import.is_ancestor(work, now)? {
            return Ok(Ok(now));
        }
        let merged = import.merge(now, work, &format!("Merge draft '{}'", self.draft.name))?;
        Ok(merged.map_err(|files| {
            let files = Vec::from_iter(files.iter().map(|file| escaped(file).to_string()));
            format!("the commits of both conflict in {}", files.join(", "))
        }))
    }

    fn move_index(
        &self,
        import: &Import,
        edits: &mut Edits,
        target: &Target,
        result: &State,
        conflicts: &mut Conflicts,
    ) -> io::Result<()> {
        let (from, store, now) = (target.state.commit(), edits.store, edits.now);
        let Some(to) = result.commit().filter(|to| Some(*to) != from) else { return Ok(()) };
        import.clear_index();
        for entry in
            now.below(target.git_dir).iter().filter(|it| it.path.parent() == Some(target.git_dir))
        {
            let name = entry.path.file_name().unwrap_or_default();
            if name == "index" || name.as_encoded_bytes().starts_with(b"sharedindex.") {
                let index = content(store, now, &entry.path).map_err(io::Error::other)?;
                import.put(name, &index.unwrap_or_default())?;
            }
        }
        // What was staged when the draft began, the draft has seen and may have committed.
        let is_seen = staged(store, self.base, self.dir).map_err(io::Error::other)?
            == staged(store, now, target.git_dir).map_err(io::Error::other)?;
        let path = target.git_dir.join("index");
        match import.move_index(from, to, is_seen)? {
            Some(index) => {
                edits.set_below(target.git_dir, &path, &index).map_err(io::Error::other)?
            }
            None => {
                let words =
                    "it has staged a file that the draft's commits change; commit or unstage that";
                conflicts.insert(path, words.into());
            }
        }
        Ok(())
    }
}

impl Target<'_> {
    /// Finds what git itself would refuse.
    fn check(&self, edits: &Edits, result: &State, conflicts: &mut Conflicts) -> io::Result<()> {
        let is_moved = |name: &Path| result.refs.get(name) != self.state.refs.get(name);
        for name in result.refs.keys().filter(|name| is_moved(name)) {
            if refs::collides(&result.refs, name) {
                conflicts
                    .insert(name.clone(), "the project has a ref in the way of this name".into());
            }
        }
        for git_dir in git_dirs(edits.now, self.common).iter().filter(|dir| *dir != self.git_dir) {
            let head = Head::read(edits.store, edits.now, git_dir).map_err(io::Error::other)?;
            let is_taken =
                |name: &&Path| is_moved(name) || (result.head == head && self.state.head != head);
            // A bare repository has a `HEAD` too, and no index.
            if let Some(name) = head.branch().filter(is_taken)
                && edits.now.get(&git_dir.join("index")).is_some()
            {
                conflicts.insert(name.into(), "another work tree has it checked out".into());
            }
        }
        let mut markers = IN_PROGRESS.iter().map(|name| self.git_dir.join(name));
        if let Some(marker) = markers.find(|marker| edits.now.get(marker).is_some()) {
            conflicts
                .insert(marker, "git is in the middle of something; finish or abort it".into());
        }
        Ok(())
    }

    fn write(&self, import: &Import, edits: &mut Edits, result: &State) -> io::Result<()> {
        let (mut tips, old) = (Vec::from_iter(result.commit()), &self.state);
        for (name, id) in result.refs.iter().filter(|(name, id)| old.refs.get(*name) != Some(id)) {
            tips.extend(result.id(name));
            let from = old.refs.get(name).map(Vec::as_slice);
            edits.notes.push(refs::note(self.common, name, from, Some(id)));
            let text = [id, &b"\n"[..]].concat();
            edits
                .set_below(self.common, &self.common.join(name), &text)
                .map_err(io::Error::other)?;
        }
        if result.head != old.head {
            let (from, to) = (&old.head.text[..], &result.head.text[..]);
            edits.notes.push(refs::note(self.common, "HEAD".as_ref(), Some(from), Some(to)));
            let (path, text) = (self.git_dir.join("HEAD"), [to, b"\n"].concat());
            edits.set_below(self.git_dir, &path, &text).map_err(io::Error::other)?;
        }
        for (name, file) in import.pack(&tips)? {
            let path = self.common.join("objects/pack").join(name);
            if edits.now.get(&path).is_none() {
                let mode = edits.make_parents(self.common, &path) & 0o444;
                let size = file.metadata()?.len();
                let version = edits.file(file, size, mode).map_err(io::Error::other)?;
                edits.set(&path, Some(&version));
            }
        }
        Ok(())
    }
}
