//! Finds nested repositories in git's index, where `git status` looks for them.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

const GITLINK: u32 = 0o160000;
/// A longer path cannot be opened. The limit also bounds memory, as in version 4 an entry of a few
/// bytes can repeat the previous path.
const MAX_PATH: usize = 4096;

pub struct IndexEntry<'a> {
    pub path: &'a Path,
    pub is_repository: bool,
    /// Git has not seen this version in the work tree, as after it failed to write it.
    pub is_unwritten: bool,
}

/// Visits each entry of an index of version 2 to 4. `None` if it is malformed.
pub fn visit(mut rest: &[u8], hash_size: usize, mut each: impl FnMut(IndexEntry)) -> Option<()> {
    let number =
        |bytes: &[u8], at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let header = rest.split_off(..12).filter(|header| header.starts_with(b"DIRC"))?;
    let version = number(header, 4).filter(|version| (2..=4).contains(version))?;
    let mut path = Vec::new();
    for _ in 0..number(header, 8)? {
        let before = rest.len();
        let fixed = rest.split_off(..40 + hash_size)?;
        let flags = u16::from_be_bytes(*rest.split_off(..2)?.first_chunk()?);
        if flags & 0x4000 != 0 {
            rest.split_off(..2)?;
        }
        let dropped = if version == 4 { varint(&mut rest)? } else { path.len() };
        path.truncate(path.len().checked_sub(dropped)?);
        let length = rest.iter().position(|&byte| byte == 0)?;
        path.extend(rest.split_off(..length)?);
        // Git trusts the stated length. If it is wrong, git and this parser would see different
        // entries.
        if usize::from(flags & 0xfff) != path.len().min(0xfff) || path.len() > MAX_PATH {
            return None;
        }
        rest.split_off(..if version == 4 { 1 } else { 8 - (before - rest.len()) % 8 })?;
        each(IndexEntry {
            path: OsStr::from_bytes(&path).as_ref(),
            is_repository: number(fixed, 24)? & 0o170000 == GITLINK,
            is_unwritten: number(fixed, 8)? == 0,
        });
    }
    Some(())
}

fn varint(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = rest.split_off_first()?;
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
            visit(&index, 20, |entry| found.push((entry.path.display().to_string(), entry.is_repository))).unwrap();
            prop_assert_eq!(found, Vec::from_iter(names));
            *damage.0.get_mut(&mut index) = damage.1;
            visit(&index, 20, |_| ());
        }
    }
}
