//! Reads git's index as a stream, so that its size does not decide how much memory is needed.

use std::{
    ffi::OsStr,
    io::{self, BufRead, BufReader, Read},
    os::unix::ffi::OsStrExt,
    path::Path,
};

const GITLINK: u32 = 0o160000;
/// A longer path cannot be opened. The limit also bounds memory, as in version 4 an entry of a few
/// bytes can repeat the previous path.
const MAX_PATH: usize = 4096;
/// An entry starts with ten numbers: its times, inode, mode, owner and size.
const STAT_SIZE: usize = 40;
const MAX_HASH_SIZE: usize = 32;

pub struct IndexEntry<'a> {
    pub path: &'a Path,
    /// The staged object's id.
    pub id: &'a [u8],
    pub mode: u32,
    /// The size that git last saw in the work tree, less multiples of 4 GiB.
    pub size: u32,
    /// The time of modification that git last saw, in seconds and nanoseconds.
    pub modified: (u32, u32),
    pub is_repository: bool,
    /// Git does not look for it in the work tree, as in a sparse checkout.
    pub is_skipped: bool,
    /// Git has not seen this version in the work tree, as after it failed to write it.
    pub is_unwritten: bool,
}

/// What follows an index's entries.
pub struct Extensions {
    /// For a split index, the id in the name of its shared part.
    pub shared_part: Option<Vec<u8>>,
}

/// Visits each entry of an index of version 2 to 4. `None` if it is malformed.
pub fn visit(
    source: impl Read,
    hash_size: usize,
    mut each: impl FnMut(IndexEntry),
) -> Option<Extensions> {
    let mut source = BufReader::with_capacity(64 << 10, source);
    let header = bytes::<12>(&mut source).filter(|header| header.starts_with(b"DIRC"))?;
    let version = number(&header, 4).filter(|version| (2..=4).contains(version))?;
    let mut path = Vec::new();
    let mut buffer = [0; STAT_SIZE + MAX_HASH_SIZE];
    let fixed = buffer.get_mut(..STAT_SIZE + hash_size)?;
    for _ in 0..number(&header, 8)? {
        source.read_exact(fixed).ok()?;
        let flags = u16::from_be_bytes(bytes(&mut source)?);
        let more_flags = if flags & 0x4000 != 0 { Some(bytes::<2>(&mut source)?) } else { None };
        let dropped = if version == 4 { varint(&mut source)? } else { path.len() };
        path.truncate(path.len().checked_sub(dropped)?);
        let length = (&mut source).take(MAX_PATH as u64 + 1).read_until(0, &mut path).ok()?;
        path.pop().filter(|&last| length > 0 && last == 0)?;
        // Git trusts the stated length. If it is wrong, git and this parser would see different
        // entries.
        if usize::from(flags & 0xfff) != path.len().min(0xfff) || path.len() > MAX_PATH {
            return None;
        }
        if version != 4 {
            let size = fixed.len() + 2 + more_flags.map_or(0, |more| more.len()) + length;
            source.read_exact(&mut [0; 8][..size.next_multiple_of(8) - size]).ok()?;
        }
        each(IndexEntry {
            path: OsStr::from_bytes(&path).as_ref(),
            id: &fixed[STAT_SIZE..],
            mode: number(fixed, 24)?,
            size: number(fixed, 36)?,
            modified: (number(fixed, 8)?, number(fixed, 12)?),
            is_skipped: more_flags.is_some_and(|more| u16::from_be_bytes(more) & 0x4000 != 0),
            is_repository: number(fixed, 24)? & 0o170000 == GITLINK,
            is_unwritten: number(fixed, 8)? == 0,
        });
    }
    Some(Extensions { shared_part: shared_part(source, hash_size) })
}

fn shared_part(mut source: impl Read, hash_size: usize) -> Option<Vec<u8>> {
    // Git writes this extension first, or after its table of offsets.
    for _ in 0..2 {
        let header = bytes::<8>(&mut source)?;
        if header.starts_with(b"link") {
            let mut id = vec![0; hash_size];
            source.read_exact(&mut id).ok()?;
            return id.iter().any(|&byte| byte != 0).then_some(id);
        }
        let size = number(&header, 4).filter(|_| header.starts_with(b"IEOT"))?;
        io::copy(&mut (&mut source).take(size.into()), &mut io::sink()).ok()?;
    }
    None
}

fn bytes<const N: usize>(source: &mut impl Read) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).ok()?;
    Some(bytes)
}

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Reads a number in the encoding that git uses in indexes and reftables.
pub fn varint(source: &mut impl Read) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let [byte] = bytes(source)?;
        value = value.checked_add(usize::from(byte & 0x7f))?;
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(128)?;
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]
        #[test]
        fn it_lists_what_git_staged_and_survives_damage(
            names in prop::collection::btree_map("(a/|b{150}/){0,2}[c-z]{1,9}", any::<bool>(), 1..6),
            version in 2u8..=4,
            damage in any::<(prop::sample::Index, u8)>(),
        ) {
            let dir = tempfile::tempdir().unwrap();
            let git = |words: &[&str]| assert!(Command::new("git").args(words).current_dir(&dir).output().unwrap().status.success());
            git(&["init"]);
            for (name, is_repository) in &names {
                let entry = format!("{},{},{name}", if *is_repository { 160000 } else { 100644 }, "1".repeat(40));
                git(&["update-index", "--add", "--index-version", &version.to_string(), "--cacheinfo", &entry]);
            }
            let mut index = std::fs::read(dir.path().join(".git/index")).unwrap();
            let mut found = Vec::new();
            visit(&index[..], 20, |entry| found.push((entry.path.display().to_string(), entry.is_repository))).unwrap();
            prop_assert_eq!(found, Vec::from_iter(names));
            *damage.0.get_mut(&mut index) = damage.1;
            visit(&index[..], 20, |_| ());
        }
    }
}
