//! Decides which `.env` files of the project are masked.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use crate::{
    policy::{
        dotenv,
        files::{Access, FileRules},
    },
    sys::read::read_real,
    workspace::objects::{Answer, Depth, FileKind, ObjectReader, Repository, Version},
};

/// A larger file is masked whole.
pub(super) const MAX_SIZE: u64 = 1 << 20;

#[derive(Clone)]
pub struct EnvFile {
    /// A real path.
    pub path: PathBuf,
    /// Empty if it could not be read.
    pub content: Vec<u8>,
    /// What the jail sees in its place, if it is masked.
    pub mask: Option<Vec<u8>>,
    /// Whether git's index has this very content. It is known only of a file with secrets.
    pub is_staged: bool,
}

impl EnvFile {
    /// `name` is the one by which it was found, which may be a link's. `None` if it is no file.
    pub fn read(path: PathBuf, name: &OsStr) -> Option<Self> {
        let is_file = path.symlink_metadata().is_ok_and(|found| found.is_file());
        let read = is_file.then(|| read_real(&path, MAX_SIZE))?;
        Self::judge(path, name, read)
    }

    /// A file that cannot be read is masked whole: a jail can remove the read permission in one run
    /// and restore it in the next.
    pub(super) fn judge(path: PathBuf, name: &OsStr, read: io::Result<Vec<u8>>) -> Option<Self> {
        let is_staged = false;
        match read {
            Ok(content) => {
                Some(Self { path, mask: dotenv::masked(name, &content), content, is_staged })
            }
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(_) => Some(Self {
                path,
                content: Vec::new(),
                mask: Some(dotenv::masked_whole()),
                is_staged,
            }),
        }
    }
}

/// Whether the jail sees this real path, and the user has not granted it by name.
pub fn may_be_masked(rules: &FileRules, path: &Path) -> bool {
    rules.decide(path).is_some_and(|rule| {
        rule.access != Access::Hide && (rule.path != path || rule.access.restricts())
    })
}

/// The nearest repository above a real path, if the jail can read it.
pub fn repository_of(rules: &FileRules, path: &Path) -> Option<Repository> {
    let is_shown = |path: &Path| rules.decide(path).is_some_and(|rule| rule.access != Access::Hide);
    let mut above = path.ancestors().skip(1).take_while(|dir| is_shown(dir));
    Repository::at(above.find(|dir| dir.join(".git").symlink_metadata().is_ok())?, &is_shown)
}

/// Takes the mask off each file that equals its committed version. The jail can read that anyway,
/// and a mount would keep git from replacing the file.
pub fn unmask_committed(files: &mut [EnvFile], rules: &FileRules, reader: &ObjectReader) {
    let mut by_repository = BTreeMap::new();
    for file in files.iter_mut().filter(|file| file.mask.is_some() && !file.content.is_empty()) {
        if let Some(repository) = repository_of(rules, &file.path) {
            let entry = by_repository.entry(repository.top.clone());
            entry.or_insert((repository, Vec::new())).1.push(file);
        }
    }
    for (repository, mut files) in by_repository.into_values() {
        // The index tells without a jail which files are worth asking git about.
        let paths = Vec::from_iter(files.iter().map(|file| path_in(&repository, file)));
        let staged = repository.staged(&paths).unwrap_or_default();
        files.retain(|file| {
            staged.get(path_in(&repository, file)).is_some_and(|id| id.is_blob_of(&file.content))
        });
        let versions = Vec::from_iter(files.iter().map(|file| Version {
            path: path_in(&repository, file),
            content: &file.content,
            kind: FileKind::File,
        }));
        let answers = reader.is_committed(&repository, &repository.head(), Depth::Tips, &versions);
        for (file, answer) in files.into_iter().zip(answers) {
            file.is_staged = true;
            if matches!(answer, Answer::Yes) {
                file.mask = None;
            }
        }
    }
}

pub(super) fn path_in<'a>(repository: &Repository, file: &'a EnvFile) -> &'a Path {
    file.path.strip_prefix(&repository.top).unwrap_or(&file.path)
}
