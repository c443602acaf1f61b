//! Reads this process's table of mounts.

use std::{ffi::OsString, fs::File, io, os::unix::ffi::OsStringExt, path::PathBuf};

use super::bounded::read_bounded;

#[derive(Debug)]
pub struct Mount {
    pub device: Vec<u8>,
    /// The directory of the file system that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    /// Autofs mounts something on this very point when it is first entered.
    pub is_trigger: bool,
}

const TABLE: &str = "/proc/self/mountinfo";

/// This process's mounts, in the order in which they were made.
pub fn table() -> io::Result<Vec<Mount>> {
    let file = File::open(TABLE)?;
    Ok(parse(&read_bounded(file, u64::from(u32::MAX))?))
}

pub fn parse(text: &[u8]) -> Vec<Mount> {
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
