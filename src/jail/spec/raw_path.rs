//! Serialises a path as bytes. Serde's own way refuses one that is not UTF-8.

use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use serde::{Deserializer, Serialize, Serializer};

pub fn bytes(path: &Path) -> impl Serialize {
    serde_bytes::Bytes::new(path.as_os_str().as_encoded_bytes())
}

pub fn serialize<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
    bytes(path).serialize(to)
}

pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    serde_bytes::deserialize(from).map(|bytes| OsString::from_vec(bytes).into())
}
