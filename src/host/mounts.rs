//! The mount table, and the other names that it gives to a path.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use super::paths::rebased;

#[derive(Debug)]
pub struct Mount {
    device: Vec<u8>,
    /// The directory of the file system that is mounted.
    root: PathBuf,
    pub point: PathBuf,
    /// Autofs mounts something on this very point when it is first entered.
    is_trigger: bool,
}

const TABLE: &str = "/proc/self/mountinfo";

/// This process's mounts, in the order in which they were made.
pub fn table() -> io::Result<Vec<Mount>> {
    let file = File::open(TABLE)?;
    Ok(parse(&crate::sys::read::read_bounded(file, u64::from(u32::MAX))?))
}

fn parse(text: &[u8]) -> Vec<Mount> {
    let mounts = text.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ').skip(2);
        let device = fields.next()?.into();
        let (root, point) = (unescape(fields.next()?), unescape(fields.next()?));
        let mut fields = fields.skip_while(|field| *field != b"-").skip(1);
        let is_trigger = fields.next()? == b"autofs"
            && fields.last()?.split(|&byte| byte == b',').all(|option| option != b"indirect");
        Some(Mount { device, root, point, is_trigger })
    });
    mounts.collect()
}

/// The kernel writes a space, tab, newline or backslash as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                path.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                rest
            }
            [] => return OsString::from_vec(path).into(),
        }
    }
}

/// The points of autofs's direct maps on which nothing is mounted yet.
pub fn idle_triggers(table: &[Mount]) -> impl Iterator<Item = &Path> {
    let is_alone = |point: &&Path| table.iter().filter(|mount| mount.point == *point).count() == 1;
    table.iter().filter(|mount| mount.is_trigger).map(|mount| &*mount.point).filter(is_alone)
}

/// Two places that show the same directory or file, because one file system is mounted twice.
#[derive(Debug, PartialEq, Eq)]
pub struct Alias {
    pub path: PathBuf,
    pub other: PathBuf,
}

/// The other names of `top` and of what lies below it.
pub fn aliases(table: &[Mount], top: &Path) -> Vec<Alias> {
    let above = table.iter().filter(|mount| top.starts_with(&mount.point));
    let holder = above.max_by_key(|mount| mount.point.as_os_str().len());
    let below = table.iter().filter(|mount| mount.point != top && mount.point.starts_with(top));
    let parts = holder.map(|mount| (mount, top)).into_iter();
    let mut aliases = Vec::new();
    for (mount, path) in parts.chain(below.map(|mount| (mount, mount.point.as_path()))) {
        let Some(inner) = rebased(path, &mount.point, &mount.root) else { continue };
        for twin in table.iter().filter(|twin| twin.device == mount.device) {
            let alias = match rebased(&inner, &twin.root, &twin.point) {
                Some(other) => Some(Alias { path: path.into(), other }),
                None => rebased(&twin.root, &inner, path)
                    .map(|path| Alias { path, other: twin.point.clone() }),
            };
            aliases.extend(alias.filter(|alias| alias.path != alias.other));
        }
    }
    aliases
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bind_mount_is_an_alias_in_both_directions() {
        let table = parse(
            b"1 0 8:1 / / rw - ext4 a rw\n\
              2 1 0:9 / /gpfs rw - gpfs b rw\n\
              3 1 0:9 /user\\040homes /home rw - gpfs b rw\n",
        );
        let alias = |path: &str, other: &str| [Alias { path: path.into(), other: other.into() }];
        assert_eq!(aliases(&table, "/gpfs".as_ref()), alias("/gpfs/user homes", "/home"));
        assert_eq!(aliases(&table, "/home/me".as_ref()), alias("/home/me", "/gpfs/user homes/me"));
        assert_eq!(aliases(&table, "/usr".as_ref()), []);
    }
}
