//! Remembers which nested repositories each index names, so that a large one is read only when it
//! has changed, and never at a launch but the first.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

use super::fields::Fields;
use crate::{
    host::git::{config, index},
    sys::{dir::Dir, read::read_real},
};

const MAX_INDEX: u64 = 1 << 30;
/// An index that names more counts as one that cannot be read.
const MAX_NESTED: usize = 20_000;

/// Differs after every change to the entry itself. No jail can set the time of a change.
pub fn change_stamp(path: &Path) -> Option<OsString> {
    let stat = rustix::fs::lstat(path).ok()?;
    Some(
        format!("{} {} {}.{} ", stat.st_ino, stat.st_size, stat.st_ctime, stat.st_ctime_nsec)
            .into(),
    )
}

#[derive(Clone, Default)]
pub struct StagedCache {
    /// By git directory: the index's stamp, and the repositories.
    known: BTreeMap<PathBuf, (OsString, Vec<PathBuf>)>,
    has_changed: bool,
    /// Files that git failed to write, of those that [`Self::current`] was asked about.
    pub unwritten: Vec<PathBuf>,
    /// Indexes that we cannot read, although git might.
    pub unreadable: Vec<PathBuf>,
}

impl StagedCache {
    pub fn load(file: &Path) -> Self {
        let (mut cache, fields) =
            (Self::default(), Fields(std::fs::read(file).unwrap_or_default()));
        let mut dir = Path::new("");
        for (kind, value) in fields.iter() {
            dir = if kind == b'g' { value } else { dir };
            let (stamp, nested) = cache.known.entry(dir.into()).or_default();
            match kind {
                b's' => *stamp = value.into(),
                b'n' => nested.push(value.into()),
                _ => {}
            }
        }
        cache
    }

    pub fn save(&self, state: &Dir, file: &Path) -> io::Result<()> {
        let mut fields = Fields::default();
        for (dir, (stamp, nested)) in self.known.iter().filter(|_| self.has_changed) {
            fields.push(b'g', dir);
            fields.push(b's', stamp);
            nested.iter().for_each(|path| fields.push(b'n', path));
        }
        if self.has_changed { state.write(file, &fields.0, 0o600) } else { Ok(()) }
    }

    /// As of the last exit, if there was one.
    pub fn remembered(&mut self, git_dir: &Path, top: &Path) -> Vec<PathBuf> {
        match self.known.get(git_dir) {
            Some((_, nested)) => nested.clone(),
            None => self.current(git_dir, top, &[]),
        }
    }

    pub fn current(&mut self, git_dir: &Path, top: &Path, asked: &[&Path]) -> Vec<PathBuf> {
        let file = git_dir.join("index");
        let Some(mut stamp) = change_stamp(&file) else { return Vec::new() };
        // Git opens a shared part by its name, even where the directory cannot be listed.
        let listing =
            std::fs::read_dir(git_dir).inspect_err(|_| self.unreadable.push(file.clone()));
        let shared: Vec<_> = (listing.into_iter().flatten().flatten())
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"sharedindex."))
            .map(|entry| entry.path())
            .collect();
        stamp.extend(shared.iter().filter_map(|part| change_stamp(part)));
        if let Some((_, nested)) = self.known.get(git_dir).filter(|(known, _)| *known == stamp) {
            return nested.clone();
        }
        let asked: Vec<_> = asked.iter().filter_map(|path| path.strip_prefix(top).ok()).collect();
        let common = crate::host::git::pointed_to(&git_dir.join("commondir"), "")
            .and_then(|path| path.canonicalize().ok());
        let settings =
            config::read(&common.as_deref().unwrap_or(git_dir).join("config")).unwrap_or_default();
        let is_long = settings
            .iter()
            .any(|setting| setting.key == "extensions.objectformat" && setting.value == "sha256");
        let (mut nested, mut has_nameless) = (Vec::new(), false);
        for part in [file].into_iter().chain(shared) {
            let each = |entry: index::Entry| {
                // In a split index a nameless entry replaces one of the shared part, which may be any.
                has_nameless |= entry.is_repository && entry.path.as_os_str().is_empty();
                if nested.len() + self.unwritten.len() > MAX_NESTED {
                    return;
                }
                if entry.is_repository
                    || (has_nameless
                        && top.join(entry.path).join(".git").symlink_metadata().is_ok())
                {
                    nested.push(entry.path.to_owned());
                } else if entry.is_unwritten
                    && asked.iter().any(|path| entry.path.starts_with(path))
                {
                    self.unwritten.push(top.join(entry.path));
                }
            };
            let read = read_real(&part, MAX_INDEX)
                .ok()
                .and_then(|bytes| index::visit(&bytes, if is_long { 32 } else { 20 }, each));
            if read.is_none() || nested.len() + self.unwritten.len() > MAX_NESTED {
                self.unreadable.push(part);
            }
        }
        nested.retain(|path| !path.as_os_str().is_empty());
        self.has_changed = true;
        self.known.insert(git_dir.into(), (stamp, nested.clone()));
        nested
    }
}
