//! Files in memory, for what is too large for a message.

use std::{
    fs::File,
    io::{self, Seek, Write},
    os::{fd::AsFd, unix::fs::FileExt},
};

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Serialize, de::DeserializeOwned};

const MAX_PARCEL: u64 = 16 << 20;

pub fn parcel(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("parcel", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    file.rewind().map(|()| file)
}

pub fn pack(value: &impl Serialize) -> io::Result<File> {
    parcel(&serde_json::to_vec(value)?)
}

/// Reads by position, so that a pipe in its place is an error and not a wait.
pub fn unpack<T: DeserializeOwned>(parcel: impl AsFd) -> io::Result<T> {
    let file = File::from(parcel.as_fd().try_clone_to_owned()?);
    let size = Some(file.metadata()?.len())
        .filter(|&size| size <= MAX_PARCEL)
        .ok_or(io::ErrorKind::FileTooLarge)?;
    let mut text = vec![0; size as usize];
    file.read_exact_at(&mut text, 0)?;
    Ok(serde_json::from_slice(&text)?)
}
