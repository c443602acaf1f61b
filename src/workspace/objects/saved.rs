//! The refs of a git directory that may no longer exist, read from copies of its files.

use std::{
    cell::OnceCell,
    collections::BTreeMap,
    ffi::OsStr,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use super::{
    id::{Hash, ObjectId},
    reflog::{self, LogEntry, TableLogs},
    reftable::{self, Target},
    tips::{MAX_SYMBOLIC_DEPTH, packed_ref},
};
use crate::host::git::config::{self, Setting};

const MAX_FILE: u64 = 64 << 20;

/// The files of one git directory, by paths relative to it.
pub trait GitFiles {
    /// `None` if it is missing, or larger than `limit`.
    fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>>;

    fn files_below(&self, dir: &Path) -> Vec<PathBuf>;

    fn settings(&self, file: &Path) -> Vec<Setting> {
        let text = self.read(file, 1 << 20).unwrap_or_default();
        config::parse(&String::from_utf8_lossy(&text)).unwrap_or_default()
    }
}

pub struct SavedRefs<'a> {
    pub hash: Hash,
    pub head: Option<Target>,
    /// Without the symbolic ones.
    pub refs: BTreeMap<Vec<u8>, ObjectId>,
    files: &'a dyn GitFiles,
    tables: Vec<Vec<u8>>,
    table_logs: OnceCell<TableLogs>,
    symbolic: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl<'a> SavedRefs<'a> {
    /// `own` is the directory that holds the work tree's `HEAD`, and is empty for the main one.
    pub fn read(files: &'a dyn GitFiles, own: &Path) -> Self {
        let hash = Hash::named_in(&files.settings("config".as_ref()));
        let tables_in =
            |dir: &Path| reftable::tables(&|path, max| files.read(&dir.join(path), max));
        let loose = |path: &Path| Target::parse(&files.read(path, 4096)?);
        let tables = tables_in("".as_ref());
        let mut all = reftable::refs_in(&tables, hash);
        let packed = files.read("packed-refs".as_ref(), MAX_FILE).unwrap_or_default();
        let packed = packed.split(|&byte| byte == b'\n').filter_map(packed_ref);
        all.extend(packed.map(|(name, id)| (name, Target::Object(id))));
        for path in files.files_below("refs".as_ref()) {
            let target = loose(&path).filter(|_| path.extension().is_none_or(|it| it != "lock"));
            all.extend(target.map(|target| (path.into_os_string().into_vec(), target)));
        }
        let (mut refs, mut symbolic) = (BTreeMap::new(), BTreeMap::new());
        for (name, target) in all.into_iter().filter(|(name, _)| name.starts_with(b"refs/")) {
            match target {
                Target::Object(id) => drop(refs.insert(name, id)),
                Target::Ref(other) => drop(symbolic.insert(name, other)),
            }
        }
        let head = reftable::refs_in(&tables_in(own), hash).remove(&b"HEAD"[..]);
        let head = head.or_else(|| loose(&own.join("HEAD")));
        Self { hash, head, refs, files, tables, table_logs: OnceCell::new(), symbolic }
    }

    pub fn head_id(&self) -> Option<ObjectId> {
        let name = match self.head.as_ref()? {
            Target::Object(id) => return Some(*id),
            Target::Ref(name) => name,
        };
        let names = std::iter::successors(Some(name), |name| self.symbolic.get(*name));
        names.take(MAX_SYMBOLIC_DEPTH).find_map(|name| self.refs.get(name).copied())
    }

    pub fn detached_head(&self) -> Option<ObjectId> {
        self.head_id().filter(|_| matches!(self.head, Some(Target::Object(_))))
    }

    /// A ref's log, from the oldest entry on.
    pub fn log(&self, name: &[u8]) -> Vec<LogEntry> {
        if self.tables.is_empty() {
            let path = Path::new("logs").join(OsStr::from_bytes(name));
            return reflog::in_file(&self.files.read(&path, MAX_FILE).unwrap_or_default());
        }
        let logs = self.table_logs.get_or_init(|| reflog::in_tables(&self.tables, self.hash));
        let entries = logs.range((name.to_vec(), 0)..=(name.to_vec(), usize::MAX));
        entries.map(|(_, entry)| entry.clone()).collect()
    }

    /// The commits whose parents a shallow clone lacks.
    pub fn shallow(&self) -> Vec<ObjectId> {
        let text = self.files.read("shallow".as_ref(), MAX_FILE).unwrap_or_default();
        text.split(|&byte| byte == b'\n').filter_map(ObjectId::from_hex).collect()
    }
}
