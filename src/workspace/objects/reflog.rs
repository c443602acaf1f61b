//! Reads the logs of refs, from their files or from reftables.

use std::collections::BTreeMap;

use flate2::{Decompress, FlushDecompress};

use super::{
    id::{Hash, ObjectId},
    reftable::{header_size, number, read_key, records_of},
};
use crate::host::git::index::varint;

/// How much of all tables' logs is unpacked.
const MAX_UNPACKED: usize = 64 << 20;
const MAX_ENTRIES: usize = 200_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LogEntry {
    pub old: ObjectId,
    pub new: ObjectId,
    pub message: Vec<u8>,
}

/// By the ref's name, and then from the oldest.
pub type TableLogs = BTreeMap<(Vec<u8>, usize), LogEntry>;

/// The oldest comes first.
pub fn in_file(text: &[u8]) -> Vec<LogEntry> {
    let entry = |line: &[u8]| {
        let mut ids = line.split(|&byte| byte == b' ').map(ObjectId::from_hex);
        let message = line.splitn(2, |&byte| byte == b'\t').nth(1).unwrap_or_default().into();
        Some(LogEntry { old: ids.next()??, new: ids.next()??, message })
    };
    text.split(|&byte| byte == b'\n').filter_map(entry).collect()
}

/// Later tables win.
pub fn in_tables(tables: &[Vec<u8>], hash: Hash) -> TableLogs {
    let (mut logs, mut room) = (TableLogs::new(), MAX_UNPACKED);
    for table in tables {
        read_table(table, hash, &mut logs, &mut room);
    }
    logs
}

/// Stops at the first block that holds no logs, or is malformed.
fn read_table(table: &[u8], hash: Hash, logs: &mut TableLogs, room: &mut usize) -> Option<()> {
    // The footer ends with the places of the logs and of their index, and a checksum.
    let start = number(&table.last_chunk::<20>()?[..8]);
    // The first block includes the table's header.
    let mut header = if start == 0 { header_size(table)? } else { 0 };
    let mut rest = table.get(start..)?.get(header..)?;
    loop {
        let length = number(rest.split_off(..4)?.strip_prefix(b"g")?).checked_sub(header + 4)?;
        *room = room.checked_sub(length)?;
        let (mut unpacker, mut block) = (Decompress::new(true), Vec::with_capacity(length + 1));
        unpacker.decompress_vec(rest, &mut block, FlushDecompress::Finish).ok()?;
        rest = rest.get(unpacker.total_in() as usize..)?;
        let (mut records, mut key) = (records_of(&block)?, Vec::new());
        while !records.is_empty() && logs.len() < MAX_ENTRIES {
            let is_deletion = read_key(&mut records, &mut key)? == 0;
            // A key is the name, a NUL, and the update's number with its bits inverted.
            let (name, update) = key.split_last_chunk::<9>()?;
            let place = (name.to_vec(), !number(&update[1..]));
            match is_deletion {
                true => logs.remove(&place),
                false => logs.insert(place, read_entry(&mut records, hash)?),
            };
        }
        header = 0;
    }
}

fn read_entry(rest: &mut &[u8], hash: Hash) -> Option<LogEntry> {
    let old = ObjectId::from_bytes(rest.split_off(..hash.size())?)?;
    let new = ObjectId::from_bytes(rest.split_off(..hash.size())?)?;
    let (_name, _address) = (read_text(rest)?, read_text(rest)?);
    let (_time, _zone) = (varint(rest)?, rest.split_off(..2)?);
    Some(LogEntry { old, new, message: read_text(rest)?.trim_ascii_end().into() })
}

fn read_text<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = varint(rest)?;
    rest.split_off(..length)
}
