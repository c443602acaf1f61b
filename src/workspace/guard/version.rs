//! What a guarded path holds at one moment.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::fs::FileType;
use sha2::{Digest, Sha256};

use super::git_index::change_stamp;
use crate::{
    sys::{
        dir::{Dir, Owner, relative},
        modes::open_own_file,
        read::read_bounded,
    },
    text::hex,
};

/// A larger file is not compared, so it counts as changed.
const MAX_CONTENT: u64 = 4 << 20;
/// A guarded directory with more entries is treated as one item.
const MAX_ENTRIES: usize = 5000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Version {
    Absent,
    File {
        content: Vec<u8>,
        mode: u32,
    },
    Link(PathBuf),
    /// A directory, a special file, or a file that cannot be read. It holds the change stamp.
    Other(OsString),
}

impl Version {
    /// Follows no link. A path that leads through one is absent. A closed mode is no obstacle.
    pub fn read(path: &Path) -> Self {
        let Ok(root) = Dir::open("/".as_ref()) else { return Self::Other(OsString::new()) };
        let other = || Self::Other(change_stamp(path).unwrap_or_default());
        let stat = match root.stat(relative(path)) {
            Ok(stat) => stat,
            Err(error) if is_missing(&error) => return Self::Absent,
            Err(_) => return other(),
        };
        let read = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => std::fs::read_link(path).map(Self::Link),
            FileType::RegularFile => open_own_file(&root, relative(path))
                .and_then(|file| read_bounded(file, MAX_CONTENT))
                .map(|content| Self::File { content, mode: stat.st_mode & 0o777 }),
            _ => return other(),
        };
        read.unwrap_or_else(|_| other())
    }

    /// Names the content. Modes and line endings are left out, as a checkout may change them.
    pub fn digest(&self) -> String {
        let mut hash = Sha256::new();
        match self {
            Self::Absent => hash.update("absent"),
            Self::File { content, .. } => {
                hash.update("file ");
                hash.update(with_line_feeds(content));
            }
            Self::Link(target) => hash.update([b"link ", target.as_os_str().as_bytes()].concat()),
            Self::Other(stamp) => hash.update([b"other ", stamp.as_bytes()].concat()),
        }
        hex(&hash.finalize())
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self == other || self.digest() == other.digest()
    }

    /// Creates this version at a path where nothing is. `owner` is whom root works for.
    pub fn restore(&self, path: &Path, owner: Option<Owner>) -> io::Result<()> {
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let dir = || Dir::open("/".as_ref())?.creating_for(owner).make_dir(relative(parent));
        match self {
            Self::File { content, mode } => {
                let dir = dir()?;
                // The jail may have made the directory read-only.
                (dir.write(name.as_ref(), content, 0o600)).or_else(|_| {
                    dir.open_up().and_then(|_| dir.write(name.as_ref(), content, 0o600))
                })?;
                dir.file(name.as_ref())?.set_permissions(PermissionsExt::from_mode(*mode))
            }
            Self::Link(target) => dir()?.make_link(name, target),
            Self::Absent | Self::Other(_) => Ok(()),
        }
    }

    /// The stored form, which holds no NUL.
    pub fn encode(&self) -> String {
        let (kind, bytes) = match self {
            Self::Absent => ("absent".into(), &[][..]),
            Self::File { content, mode } => (format!("{mode:o}"), &content[..]),
            Self::Link(target) => ("link".into(), target.as_os_str().as_bytes()),
            Self::Other(stamp) => ("other".into(), stamp.as_bytes()),
        };
        format!("{kind} {}", BASE64_STANDARD.encode(bytes))
    }

    pub fn decode(stored: &Path) -> Option<Self> {
        let (kind, encoded) = stored.to_str()?.split_once(' ')?;
        let bytes = BASE64_STANDARD.decode(encoded).ok()?;
        Some(match kind {
            "absent" => Self::Absent,
            "link" => Self::Link(OsStr::from_bytes(&bytes).into()),
            "other" => Self::Other(OsStr::from_bytes(&bytes).into()),
            mode => Self::File { content: bytes, mode: u32::from_str_radix(mode, 8).ok()? },
        })
    }
}

/// The content with each CRLF as an LF, which is how git stores text.
pub fn with_line_feeds(content: &[u8]) -> Vec<u8> {
    let is_kept =
        |&(index, &byte): &(usize, &u8)| byte != b'\r' || content.get(index + 1) != Some(&b'\n');
    content.iter().enumerate().filter(is_kept).map(|(_, &byte)| byte).collect()
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP))
}

/// Everything but directories at or below a real path. A directory that cannot be listed is named
/// itself, and so is the top if it holds too much.
pub fn files_at(top: &Path) -> Vec<PathBuf> {
    let (mut files, mut pending, mut count) = (Vec::new(), vec![top.to_owned()], 0);
    while let Some(path) = pending.pop() {
        count += 1;
        if count > MAX_ENTRIES {
            return vec![top.into()];
        }
        let listing = Dir::real(&path)
            .and_then(|dir| dir.entries()?.take(MAX_ENTRIES).collect::<io::Result<Vec<_>>>());
        match listing {
            Ok(entries) => pending.extend(entries.iter().map(|(name, _)| path.join(name))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(_) => files.push(path),
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_survives_being_stored() {
        let file = Version::File { content: b"a\0\xff \n".into(), mode: 0o755 };
        let others = [Version::Absent, Version::Link("a b".into()), Version::Other("1 2".into())];
        for version in others.into_iter().chain([file]) {
            assert_eq!(Version::decode(version.encode().as_ref()), Some(version));
        }
    }

    #[test]
    fn only_modes_and_line_endings_are_ignored() {
        let file = |text: &str, mode| Version::File { content: text.into(), mode };
        assert!(file("a\r\nb", 0o644).is_same(&file("a\nb", 0o755)));
        assert!(!file("a\rb", 0o644).is_same(&file("ab", 0o644)));
        assert!(!file("a", 0o644).is_same(&Version::Link("a".into())));
    }
}
