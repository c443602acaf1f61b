//! Reads and writes the files of a hooks directory, following no link.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io,
    os::unix::{ffi::OsStringExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{FileType, readlinkat},
    io::Errno,
};
use sha2::{Digest, Sha256};

use crate::{
    sys::{
        dir::{Dir, Owner},
        read::read_bounded,
    },
    text::hex,
    workspace::objects::Repository,
};

const MAX_ENTRIES: usize = 500;
const MAX_BYTES: u64 = 16 << 20;

#[derive(PartialEq, Eq)]
pub(super) enum Hook {
    File { content: Vec<u8>, is_executable: bool },
    Link(PathBuf),
}

impl Hook {
    pub fn digest(&self) -> String {
        match self {
            Self::File { content, is_executable } => {
                format!(
                    "{}{}",
                    if *is_executable { 'x' } else { 'f' },
                    hex(&Sha256::digest(content))
                )
            }
            Self::Link(target) => {
                format!("l{}", hex(&Sha256::digest(target.as_os_str().as_encoded_bytes())))
            }
        }
    }

    pub fn write(&self, dir: &Dir, path: &Path) -> io::Result<()> {
        match self {
            Self::File { content, is_executable } => {
                dir.write(path, content, if *is_executable { 0o755 } else { 0o644 })
            }
            Self::Link(target) => {
                let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
                dir.make_dir(parent)?.make_link(name, target)
            }
        }
    }
}

/// By their paths in the directory.
pub(super) type Hooks = BTreeMap<PathBuf, Hook>;

/// git's samples never run, and reading them would slow each launch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Samples {
    Read,
    Skip,
}

/// Whether the directory at this real path is small and readable enough to be copied.
pub fn can_copy(path: &Path, works_for: Option<Owner>) -> bool {
    Dir::real(path).and_then(|dir| read(&dir, Samples::Skip, works_for)).is_ok()
}

/// Whether git tracks a file in the directory at this real path. True if that cannot be told.
/// `is_shown` says which real paths the jail may read.
pub fn is_tracked(dir: &Path, is_shown: &dyn Fn(&Path) -> bool) -> bool {
    let mut tops = dir.ancestors().take_while(|top| is_shown(top));
    let Some(top) = tops.find(|top| top.join(".git").symlink_metadata().is_ok()) else {
        return false;
    };
    let staged = Repository::at(top, is_shown).zip(dir.strip_prefix(top).ok());
    !staged.is_some_and(|(it, below)| it.staged(&[below]).is_ok_and(|files| files.is_empty()))
}

pub(super) fn read(top: &Dir, samples: Samples, works_for: Option<Owner>) -> io::Result<Hooks> {
    let (mut hooks, mut pending) = (Hooks::new(), vec![PathBuf::new()]);
    let (mut entries, mut room) = (0, MAX_BYTES);
    while let Some(parent) = pending.pop() {
        let dir = top.dir(&parent)?;
        for entry in dir.entries()? {
            let (name, mut kind) = entry?;
            entries += 1;
            if entries > MAX_ENTRIES {
                return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} files")));
            }
            if kind == FileType::Unknown {
                kind = FileType::from_raw_mode(dir.stat(name.as_ref())?.st_mode);
            }
            let is_skipped = samples == Samples::Skip
                && parent.as_os_str().is_empty()
                && name.as_encoded_bytes().ends_with(b".sample");
            match kind {
                FileType::Directory => pending.push(parent.join(name)),
                FileType::Symlink => {
                    let target = readlinkat(&dir, &name, Vec::new())?.into_bytes();
                    hooks.insert(parent.join(name), Hook::Link(OsString::from_vec(target).into()));
                }
                FileType::RegularFile if !is_skipped => {
                    let file = dir.file(name.as_ref())?;
                    let found = file.metadata()?;
                    // Root must not hand the jail what its user could not read.
                    if works_for
                        .is_some_and(|it| it.uid != found.uid() && found.mode() & 0o004 == 0)
                    {
                        return Err(Errno::ACCESS.into());
                    }
                    let content = read_bounded(file, room)?;
                    room -= content.len() as u64;
                    let is_executable = found.mode() & 0o100 != 0;
                    hooks.insert(parent.join(name), Hook::File { content, is_executable });
                }
                _ => {}
            }
        }
    }
    Ok(hooks)
}
