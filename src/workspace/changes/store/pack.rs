//! Many small contents in one file, since clusters limit the number of files.
//!
//! A pack is the contents, then the id and the length of each, then their number. Numbers have four
//! bytes and are little-endian.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    os::unix::fs::FileExt,
};

use super::id::ContentId;

/// What a pack's table holds for each content.
pub const ROW: u64 = 36;
/// A pack is closed at this size, which bounds the work of rewriting one.
pub const FULL: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub struct Span {
    pub offset: u32,
    pub length: u32,
}

impl Span {
    pub fn read(self, pack: &File) -> io::Result<Vec<u8>> {
        let mut content = vec![0; self.length as usize];
        pack.read_exact_at(&mut content, self.offset.into())?;
        Ok(content)
    }
}

/// What a pack holds. One that is cut short or malformed holds nothing.
pub fn table(pack: &File) -> io::Result<Vec<(ContentId, Span)>> {
    let Some(end) = pack.metadata()?.len().checked_sub(4) else { return Ok(Vec::new()) };
    let mut count = [0; 4];
    pack.read_exact_at(&mut count, end)?;
    let size = u64::from(u32::from_le_bytes(count)) * ROW;
    let Some(start) = end.checked_sub(size) else { return Ok(Vec::new()) };
    let mut bytes = vec![0; size as usize];
    pack.read_exact_at(&mut bytes, start)?;
    let mut offset = 0u32;
    let rows = bytes.chunks_exact(ROW as usize).map(|row| {
        let span = Span { offset, length: u32::from_le_bytes(*row.last_chunk()?) };
        offset = offset.checked_add(span.length)?;
        Some((ContentId(*row.first_chunk()?), span))
    });
    let rows: Option<Vec<_>> = rows.collect();
    Ok(rows.filter(|_| u64::from(offset) == start).unwrap_or_default())
}

pub struct PackWriter {
    file: BufWriter<File>,
    table: Vec<u8>,
    pub size: u64,
}

impl PackWriter {
    pub fn new(file: File) -> Self {
        Self { file: BufWriter::with_capacity(256 << 10, file), table: Vec::new(), size: 0 }
    }

    pub fn add(&mut self, id: ContentId, content: &[u8]) -> io::Result<()> {
        let length = u32::try_from(content.len()).map_err(|_| io::ErrorKind::FileTooLarge)?;
        self.file.write_all(content)?;
        self.table.extend(id.0);
        self.table.extend(length.to_le_bytes());
        self.size += u64::from(length);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<File> {
        let count = (self.table.len() as u64 / ROW) as u32;
        self.file.write_all(&self.table)?;
        self.file.write_all(&count.to_le_bytes())?;
        self.file.into_inner().map_err(|error| error.into_error())
    }
}
