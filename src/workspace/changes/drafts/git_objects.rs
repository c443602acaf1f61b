//! Lends a repository's objects to a draft.
//!
//! They are hard-linked to a directory outside the copy, which jails get read-only and git takes
//! for an alternate. So they cost no space, and stay when `git gc` removes them from the project.

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, FileType, linkat},
    io::Errno,
};

use super::{copy::Copier, survey::list};
use crate::sys::dir::Dir;

/// The mount point of the borrowed objects, in the copy's git directory.
pub const BORROWED: &str = "borrowed-objects";
const ALTERNATES: &str = "info/alternates";
/// How often the packs are listed again, if a repack removes one that was listed.
const MAX_LISTINGS: usize = 20;

/// `real` is the repository's `objects`, `kept` the new directory for them, and `git_dir` the copy's.
/// Call it after the refs and the index are copied, so that all that they name is there.
pub fn lend(real: &Path, kept: &Path, git_dir: &Dir) -> io::Result<()> {
    let from = Dir::real(real)?;
    let to = Dir::open("/".as_ref())?.make_dir(kept.strip_prefix("/").unwrap_or(kept))?;
    let copier = Copier::new(&from, real, &to);
    // A repack writes its pack before it removes loose objects, so the packs come last.
    for (name, kind) in list(&from, "".as_ref())?.1 {
        if kind == FileType::Directory && name.len() == 2 {
            link_all(&copier, &from, &to, name.as_ref())?;
        }
    }
    link_packs(&copier, &from, &to)?;

    // The repository may borrow objects itself. A relative path starts at its own directory.
    let own = from.read(ALTERNATES.as_ref(), 1 << 20).unwrap_or_default();
    let own = own.split(|&byte| byte == b'\n').filter(|line| !matches!(line, [] | [b'#', ..]));
    let own = own.map(|line| real.join(OsStr::from_bytes(line)));
    let objects = git_dir.make_dir("objects".as_ref())?;
    objects.make_dir("pack".as_ref())?;
    write_alternates(&objects, [Path::new("..").join(BORROWED)].into_iter().chain(own))?;
    // In a jail the mount covers this file. Outside, it leads git to the same objects.
    write_alternates(&git_dir.make_dir(BORROWED.as_ref())?, [kept.to_owned()].into_iter())
}

fn link_packs(copier: &Copier, from: &Dir, to: &Dir) -> io::Result<()> {
    for _ in 0..MAX_LISTINGS {
        if link_all(copier, from, to, "pack".as_ref())? {
            return Ok(());
        }
    }
    Err(io::Error::other("git keeps repacking it, so try again later"))
}

/// Returns whether each listed file was still there.
fn link_all(copier: &Copier, from: &Dir, to: &Dir, path: &Path) -> io::Result<bool> {
    let (from, entries) = match list(from, path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
        listed => listed?,
    };
    let to = to.make_dir(path)?;
    let mut is_complete = true;
    for (name, kind) in entries {
        let is_temporary =
            name.as_bytes().starts_with(b"tmp_") || name.as_bytes().starts_with(b".");
        if is_temporary || !matches!(kind, FileType::RegularFile | FileType::Symlink) {
            continue;
        }
        let linked = match linkat(&from, &name, &to, &name, AtFlags::empty()) {
            // Another file system, or another user's file.
            Err(errno) if errno != Errno::EXIST => copier.copy_entry(&from, &to, &name),
            _ => Ok(()),
        };
        match linked {
            Err(error) if error.kind() == io::ErrorKind::NotFound => is_complete = false,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            linked => linked?,
        }
    }
    Ok(is_complete)
}

fn write_alternates(objects: &Dir, paths: impl Iterator<Item = PathBuf>) -> io::Result<()> {
    let lines = paths.map(|path| [path.as_os_str().as_bytes(), b"\n"].concat());
    objects.write(ALTERNATES.as_ref(), &lines.collect::<Vec<_>>().concat(), 0o644)
}
