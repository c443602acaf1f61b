//! A small file format for lists of paths, which may hold any byte but NUL: a version, then fields
//! that each start with a letter for their kind and end in NUL.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

const VERSION: &[u8] = b"1\0";

pub struct Fields(pub Vec<u8>);

impl Default for Fields {
    fn default() -> Self {
        Self(VERSION.into())
    }
}

impl Fields {
    pub fn push(&mut self, kind: u8, value: impl AsRef<OsStr>) {
        self.0.push(kind);
        self.0.extend(value.as_ref().as_bytes());
        self.0.push(0);
    }

    /// Empty for a version that is not known.
    pub fn iter(&self) -> impl Iterator<Item = (u8, &Path)> {
        let fields = self.0.strip_prefix(VERSION).unwrap_or_default().split(|&byte| byte == 0);
        fields
            .filter_map(<[u8]>::split_first)
            .map(|(&kind, value)| (kind, OsStr::from_bytes(value).as_ref()))
    }

    pub fn all(&self, kind: u8) -> impl Iterator<Item = &Path> {
        self.iter().filter(move |(own, _)| *own == kind).map(|(_, value)| value)
    }
}
