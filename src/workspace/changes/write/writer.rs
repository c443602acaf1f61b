//! Carries out steps, by descriptor and without following a link.
//!
//! No file is written in place, so a hard link leads nowhere else. A file is first renamed aside
//! and only then removed, if it still is the expected one, so a save at that moment is not lost.
//! Every step can be repeated, which is how the work of a killed process is finished.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs::Permissions,
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, AsRawFd},
        unix::{ffi::OsStrExt, fs::PermissionsExt},
    },
    path::{Component, Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, RenameFlags, Stat, Uid},
    io::Errno,
};

use super::step::{Left, Step, directory_mode, new_mode};
use crate::{
    sys::dir::{Dir, Owner},
    text::escaped,
    workspace::changes::{
        checkpoint::{Source, Version},
        store::{ContentId, Store, StoreError},
    },
};

/// No file gets a set-id bit from a checkpoint.
const FILE_MODE: u32 = 0o777;

pub struct Writer<'a> {
    store: &'a Store,
    project: Dir,
    /// The git directory of a linked work tree.
    common_git: Option<(PathBuf, Dir)>,
    owner: Option<Owner>,
    /// Makes the temporary names unique, and the same when the steps are repeated.
    token: &'a str,
}

impl From<io::Error> for Left {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EEXIST | libc::ELOOP | libc::ENOTDIR | libc::ENOENT) => Self::ChangedSince,
            Some(libc::ENOTEMPTY) => Self::NotEmpty,
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<Errno> for Left {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

impl<'a> Writer<'a> {
    /// `owner` is whom root works for.
    pub fn open(
        store: &'a Store,
        source: &Source,
        owner: Option<Owner>,
        token: &'a str,
    ) -> io::Result<Self> {
        let open = |path: &Path| Dir::real(path).map(|dir| dir.creating_for(owner));
        let common_git = source.common_git.as_ref();
        let common_git = common_git.map(|path| open(path).map(|dir| (path.clone(), dir)));
        let (project, common_git) = (open(&source.root)?, common_git.transpose()?);
        Ok(Self { store, project, common_git, owner, token })
    }

    /// `steps` are sorted by path. Returns the paths that were not written.
    pub fn write(&self, steps: &[Step]) -> BTreeMap<PathBuf, Left> {
        let mut left = BTreeMap::new();
        let was_directory = |step: &Step| directory_mode(step.expected.as_ref()).is_some();
        let is_directory = |step: &Step| directory_mode(step.wanted.as_ref()).is_some();
        let is_file = |step: &Step| step.wanted.is_some() && !is_directory(step);
        for step in steps.iter().filter(|step| was_directory(step)) {
            // If the directory stays closed, the steps in it say so.
            self.directory(&step.path).and_then(|dir| dir.open_up()).ok();
        }
        for (index, step) in steps.iter().enumerate().rev() {
            let removed = match (was_directory(step), is_directory(step)) {
                (true, false) => self.remove_directory(step),
                (false, _) if step.expected.is_some() && !is_file(step) => {
                    self.replace(index, step)
                }
                _ => Ok(()),
            };
            left.extend(removed.err().map(|reason| (step.path.clone(), reason)));
        }
        for step in steps.iter().filter(|step| is_directory(step) && !was_directory(step)) {
            if !left.contains_key(&step.path) {
                let made = self.make_directory(&step.path);
                left.extend(made.err().map(|reason| (step.path.clone(), reason)));
            }
        }
        // Objects come first, so that no ref leads to one that is yet to be written.
        let mut files = Vec::from_iter(steps.iter().enumerate().filter(|(_, it)| is_file(it)));
        files.sort_by_key(|(_, step)| !is_object(&step.path));
        let mut failure = None;
        for (index, step) in files {
            if !left.contains_key(&step.path) {
                let written = failure.clone().map_or_else(|| self.replace(index, step), Err);
                if is_object(&step.path) && matches!(written, Err(Left::Failed(_))) {
                    failure = written.clone().err();
                }
                left.extend(written.err().map(|reason| (step.path.clone(), reason)));
            }
        }
        for step in steps.iter().rev() {
            let version = if left.contains_key(&step.path) { &step.expected } else { &step.wanted };
            if let Some(mode) = directory_mode(version.as_ref()) {
                let set = self.directory(&step.path).and_then(|dir| set_mode(dir, mode));
                if let Err(error) = set {
                    left.entry(step.path.clone()).or_insert(error.into());
                }
            }
        }
        left
    }

    /// The tree that a path lies in, and the path within it.
    fn locate<'p>(&self, path: &'p Path) -> io::Result<(&Dir, &'p Path)> {
        let in_common = (self.common_git.as_ref())
            .and_then(|(top, dir)| Some((dir, path.strip_prefix(top).ok()?)));
        let (tree, rest) = in_common.unwrap_or((&self.project, path));
        if !rest.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(io::Error::other("it lies outside the project"));
        }
        Ok((tree, rest))
    }

    fn directory(&self, path: &Path) -> io::Result<Dir> {
        match self.locate(path)? {
            // Opening `.` would take the right to search it.
            (tree, rest) if rest.as_os_str().is_empty() => {
                Ok(tree.as_fd().try_clone_to_owned()?.into())
            }
            (tree, rest) => tree.dir(rest),
        }
    }

    fn parent<'p>(&self, path: &'p Path) -> io::Result<(Dir, &'p OsStr)> {
        let (tree, rest) = self.locate(path)?;
        let (parent, name) = rest.parent().zip(rest.file_name()).ok_or(Errno::INVAL)?;
        Ok((tree.dir(parent)?, name))
    }

    fn remove_directory(&self, step: &Step) -> Result<(), Left> {
        let removed = self.parent(&step.path).and_then(|(dir, name)| dir.remove_dir(name.as_ref()));
        match removed {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(())
            }
            removed => Ok(removed?),
        }
    }

    fn make_directory(&self, path: &Path) -> Result<(), Left> {
        let (parent, name) = self.parent(path)?;
        match fs::mkdirat(&parent, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        let dir = parent.dir(name.as_ref())?;
        self.give_away(&dir, "".as_ref())?;
        Ok(dir.open_up().map(drop)?)
    }

    /// Replaces, creates or removes a file or a link.
    fn replace(&self, index: usize, step: &Step) -> Result<(), Left> {
        let no_directory = |version: &&Version| !matches!(version, Version::Directory { .. });
        let expected = step.expected.as_ref().filter(no_directory);
        let wanted = step.wanted.as_ref().filter(no_directory);
        let (dir, name) = match self.parent(&step.path).map_err(Left::from) {
            Err(Left::ChangedSince) if wanted.is_none() => return Ok(()),
            opened => opened?,
        };
        let [new, old] = ["new", "old"].map(|ending| {
            OsString::from(format!(".agent-sandbox-{}-{index}.{ending}", self.token))
        });
        let is_expected = |name: &OsStr| holds(&dir, name, expected, Some(step));
        if stat(&dir, &new)?.is_some() {
            dir.remove(new.as_ref())?;
        }
        if stat(&dir, &old)?.is_some() {
            // A killed process had renamed the file aside.
            if stat(&dir, name)?.is_some() && is_expected(&old)? {
                dir.remove(old.as_ref())?;
            } else {
                put_back(&dir, &old, name)?;
            }
        }

        let found = stat(&dir, name)?;
        if let Some(mode) = new_mode(expected, wanted)
            && set_mode_of_lone_file(&dir, name, mode)?
        {
            return Ok(());
        }
        if !is_expected(name)? {
            let is_made = step.wanted.is_some()
                && wanted.is_none()
                && found.is_some_and(|it| kind(&it) == FileType::Directory);
            let is_done = is_made || holds(&dir, name, wanted, None)?;
            return if is_done { Ok(()) } else { Err(Left::ChangedSince) };
        }
        let swap = || {
            wanted.map_or(Ok(()), |wanted| self.create(&dir, &new, wanted))?;
            let Some(found) = found else {
                return wanted.map_or(Ok(()), |_| Ok(rename_new(&dir, &new, name)?));
            };
            fs::renameat(&dir, name, &dir, &old)?;
            let is_same = stat(&dir, &old)?.is_some_and(|it| stamp(&it) == stamp(&found));
            let placed = match wanted {
                _ if !is_same => Err(Left::ChangedSince),
                Some(_) => rename_new(&dir, &new, name).map_err(Left::from),
                None => Ok(()),
            };
            match placed {
                Ok(()) => Ok(dir.remove(old.as_ref())?),
                // A new file has the name by now, and the store has the old one.
                Err(Left::ChangedSince) if is_same => Ok(dir.remove(old.as_ref())?).and(placed),
                Err(_) => put_back(&dir, &old, name).and(placed),
            }
        };
        swap().inspect_err(|_| drop(dir.remove(new.as_ref())))
    }

    fn create(&self, dir: &Dir, name: &OsStr, version: &Version) -> Result<(), Left> {
        match version {
            Version::File { mode, content, .. } => {
                let mut file = dir.create_new(name, 0o600)?;
                self.store.copy_to(*content, &mut file).map_err(|error| match error {
                    StoreError::Missing | StoreError::Damaged => Left::Lost(error.to_string()),
                    error => Left::Failed(error.to_string()),
                })?;
                // NFS reports a full disk only once the data is sent, which setting the mode does.
                Ok(file.set_permissions(Permissions::from_mode(mode & FILE_MODE))?)
            }
            Version::Link { target } => {
                fs::symlinkat(target, dir, name)?;
                self.give_away(dir, name)
            }
            _ => Err(Left::NotCovered),
        }
    }

    fn give_away(&self, dir: &Dir, name: &OsStr) -> Result<(), Left> {
        let Some(Owner { uid, gid }) = self.owner else { return Ok(()) };
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        Ok(fs::chownat(dir, name, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)), flags)?)
    }
}

fn is_object(path: &Path) -> bool {
    let is_git = path.is_absolute() || path.iter().any(|part| part == ".git");
    is_git && path.iter().any(|part| part == "objects")
}

fn stat(dir: &Dir, name: &OsStr) -> io::Result<Option<Stat>> {
    match dir.stat(name.as_ref()) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// What a write or a save changes, and a rename does not.
fn stamp(stat: &Stat) -> impl PartialEq + use<> {
    (stat.st_ino, stat.st_size, stat.st_mtime, stat.st_mtime_nsec)
}

/// Whether `name` is this version, modes aside. `step` tells a file that cannot be read.
fn holds(
    dir: &Dir,
    name: &OsStr,
    version: Option<&Version>,
    step: Option<&Step>,
) -> io::Result<bool> {
    let Some(found) = stat(dir, name)? else { return Ok(version.is_none()) };
    match (version, kind(&found)) {
        (Some(Version::Link { target }), FileType::Symlink) => {
            Ok(fs::readlinkat(dir, name, Vec::new())?.as_bytes() == target.as_os_str().as_bytes())
        }
        (Some(Version::File { size, content, .. }), FileType::RegularFile)
            if *size == found.st_size as u64 =>
        {
            match dir.file(name.as_ref()) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    let age = Duration::new(found.st_mtime as u64, found.st_mtime_nsec as u32);
                    Ok(step.is_some_and(|step| step.modified == UNIX_EPOCH.checked_add(age)))
                }
                file => Ok(ContentId::of_reader(file?)?.0 == *content),
            }
        }
        _ => Ok(false),
    }
}

/// False for a file with a second name, which may lie outside the project.
fn set_mode_of_lone_file(dir: &Dir, name: &OsStr, mode: u32) -> io::Result<bool> {
    let handle = dir.link_handle(name.as_ref())?;
    let found = fs::fstat(&handle)?;
    let is_lone = kind(&found) == FileType::RegularFile && found.st_nlink == 1;
    if is_lone {
        set_mode(handle, mode & FILE_MODE)?;
    }
    Ok(is_lone)
}

fn set_mode(handle: impl AsFd, mode: u32) -> io::Result<()> {
    if fs::fstat(&handle)?.st_mode & 0o7777 == mode {
        return Ok(());
    }
    let path = format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd());
    Ok(fs::chmod(path, Mode::from_raw_mode(mode))?)
}

/// Renames, unless something has the new name.
fn rename_new(dir: &Dir, from: &OsStr, to: &OsStr) -> io::Result<()> {
    match fs::renameat_with(dir, from, dir, to, RenameFlags::NOREPLACE) {
        Err(Errno::INVAL | Errno::NOSYS) => {}
        renamed => return Ok(renamed?),
    }
    // NFS has no such rename, but it refuses to link to a name that is taken.
    match fs::linkat(dir, from, dir, to, AtFlags::empty()) {
        Ok(()) => dir.remove(from.as_ref()),
        Err(Errno::PERM | Errno::OPNOTSUPP) if stat(dir, to)?.is_none() => {
            Ok(fs::renameat(dir, from, dir, to)?)
        }
        Err(error) => Err(error.into()),
    }
}

fn put_back(dir: &Dir, old: &OsStr, name: &OsStr) -> Result<(), Left> {
    rename_new(dir, old, name).map_err(|error| {
        Left::Failed(format!("a version of it is beside it as {} ({error})", escaped(old)))
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_path_in_a_forged_listing_leads_out_of_the_project() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path().canonicalize().unwrap();
        let (project, outside) = (top.join("project"), top.join("outside"));
        let dir = Dir::open(&top).unwrap();
        dir.write("outside/file".as_ref(), b"mine", 0o600).unwrap();
        dir.make_dir("project/inner".as_ref()).unwrap();
        symlink("../outside", project.join("link")).unwrap();
        let store = Store::open(&top.join("state"), &project, Default::default()).unwrap();
        let file = |text: &[u8], mode| {
            Some(Version::File { mode, size: 4, content: store.keep("test", text).unwrap() })
        };
        let (mine, directory) = (file(b"mine", 0o600), |mode| Some(Version::Directory { mode }));
        let writer = Writer::open(&store, &Source::directory(&project), None, "test").unwrap();
        let write = |path: PathBuf, expected: &Option<_>, wanted| {
            writer.write(&[Step { path, expected: expected.clone(), modified: None, wanted }])
        };
        let state = || {
            let names =
                Vec::from_iter(std::fs::read_dir(&outside).unwrap().map(|it| it.unwrap().path()));
            let modes = [&outside, &names[0]].map(|it| it.metadata().unwrap().permissions());
            (std::fs::read(&names[0]).unwrap(), names, modes)
        };
        let untouched = state();
        for way in
            [&*outside, "../outside".as_ref(), "inner/../../outside".as_ref(), "link".as_ref()]
        {
            for wanted in [file(b"trap", 0o600), file(b"mine", 0o777), None] {
                write(way.join("file"), &mine, wanted);
            }
            for wanted in
                [file(b"trap", 0o600), directory(0o755), Some(Version::Link { target: "x".into() })]
            {
                assert_eq!(write(way.join("new"), &None, wanted).len(), 1);
            }
            write(way.into(), &directory(0o755), directory(0o777));
            assert_eq!(state(), untouched, "{way:?}");
        }
        assert!(write("inner/new".into(), &None, file(b"fine", 0o6755)).is_empty());
        assert_eq!(
            project.join("inner/new").metadata().unwrap().permissions().mode() & 0o7777,
            0o755
        );
    }
}
