//! Reads the refs of a repository that keeps them in git's reftable format.

use std::{collections::BTreeMap, ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use super::id::{Hash, ObjectId};
use crate::{host::git::index::varint, sys::dir::Dir};

/// For all of a repository's tables together.
const MAX_BYTES: u64 = 64 << 20;
const MAX_TABLES: usize = 256;
/// Each name repeats a part of the one before, so a small table could take any amount of memory.
const MAX_NAME: usize = 1024;
const MAX_REFS: usize = 200_000;

#[derive(Clone, PartialEq, Eq)]
pub enum Target {
    Object(ObjectId),
    /// The name of another ref.
    Ref(Vec<u8>),
}

impl Target {
    /// Reads the file of a loose ref.
    pub fn parse(text: &[u8]) -> Option<Self> {
        match text.trim_ascii().strip_prefix(b"ref:") {
            Some(other) => Some(Self::Ref(other.trim_ascii().into())),
            None => ObjectId::from_hex(text.trim_ascii()).map(Self::Object),
        }
    }
}

pub type Refs = BTreeMap<Vec<u8>, Target>;

/// The refs in a git directory's tables, as far as they can be read. Later tables win.
pub fn read(git_dir: &Dir, hash: Hash) -> Refs {
    refs_in(&tables(&|path, limit| git_dir.read(path, limit).ok()), hash)
}

/// The tables, the oldest first. `read` gives a file of the git directory, up to a size.
pub fn tables(read: &dyn Fn(&Path, u64) -> Option<Vec<u8>>) -> Vec<Vec<u8>> {
    let (mut tables, mut room) = (Vec::new(), MAX_BYTES);
    let list = read("reftable/tables.list".as_ref(), 64 << 10).unwrap_or_default();
    for name in list.split(|&byte| byte == b'\n').filter(|name| !name.is_empty()).take(MAX_TABLES) {
        let path = Path::new("reftable").join(OsStr::from_bytes(name));
        let Some(table) = read(&path, room) else { break };
        room -= table.len() as u64;
        tables.push(table);
    }
    tables
}

pub fn refs_in(tables: &[Vec<u8>], hash: Hash) -> Refs {
    let mut refs = Refs::new();
    for table in tables {
        read_table(table, hash, &mut refs);
    }
    refs
}

/// Reads a big-endian number.
pub fn number(bytes: &[u8]) -> usize {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
}

pub fn header_size(table: &[u8]) -> Option<usize> {
    match table.strip_prefix(b"REFT")?.first()? {
        1 => Some(24),
        2 => Some(28),
        _ => None,
    }
}

/// A block's records, without the offsets that follow them.
pub fn records_of(block: &[u8]) -> Option<&[u8]> {
    let (block, restarts) = block.split_last_chunk::<2>()?;
    block.get(..block.len().checked_sub(3 * number(restarts))?)
}

/// Updates `key` to the next record's, and returns that record's kind.
pub fn read_key(rest: &mut &[u8], key: &mut Vec<u8>) -> Option<usize> {
    key.truncate(varint(rest)?);
    let length_and_kind = varint(rest)?;
    key.extend(rest.split_off(..length_and_kind >> 3)?);
    (key.len() <= MAX_NAME).then_some(length_and_kind & 7)
}

/// Stops at the first block that holds no refs, or is malformed.
fn read_table(table: &[u8], hash: Hash, refs: &mut Refs) -> Option<()> {
    // The first block includes the table's header.
    let mut header_size = header_size(table)?;
    let mut rest = table;
    loop {
        let length = number(rest.get(header_size..)?.strip_prefix(b"r")?.get(..3)?);
        let mut records = records_of(rest.split_off(..length)?.get(header_size + 4..)?)?;
        let mut name = Vec::new();
        while !records.is_empty() && refs.len() < MAX_REFS {
            match read_record(&mut records, hash, &mut name)? {
                Some(target) => refs.insert(name.clone(), target),
                None => refs.remove(&name),
            };
        }
        rest = &rest[rest.iter().position(|&padding| padding != 0)?..];
        header_size = 0;
    }
}

/// Updates `name` to the record's. The inner `None` stands for a ref that was deleted.
fn read_record(rest: &mut &[u8], hash: Hash, name: &mut Vec<u8>) -> Option<Option<Target>> {
    let kind = read_key(rest, name)?;
    let _update_index = varint(rest)?;
    match kind {
        0 => Some(None),
        // The second id is what a tag points to.
        ids @ (1 | 2) => {
            let first = &rest.split_off(..ids * hash.size())?[..hash.size()];
            Some(Some(Target::Object(ObjectId::from_bytes(first)?)))
        }
        3 => {
            let length = varint(rest)?;
            Some(Some(Target::Ref(rest.split_off(..length)?.into())))
        }
        _ => None,
    }
}
