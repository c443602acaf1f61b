//! The name of a content: its SHA-256. ring's assembly code computes it, which is fast at every
//! optimisation level.

use std::{
    fmt,
    hash::{Hash, Hasher},
    io::{self, Read, Write},
};

use ring::digest::{Context, Digest, SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::text::hex;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct ContentId(#[serde(with = "serde_bytes")] pub(super) [u8; 32]);

impl ContentId {
    pub fn of(content: &[u8]) -> Self {
        digest(&SHA256, content).into()
    }

    /// The id and the size of all that `source` holds.
    pub fn of_reader(source: impl Read) -> io::Result<(Self, u64)> {
        Self::of_copy(source, &mut io::sink())
    }

    /// The same, while copying it to `copy`.
    pub(super) fn of_copy(mut source: impl Read, copy: &mut impl Write) -> io::Result<(Self, u64)> {
        let (mut context, mut size) = (Context::new(&SHA256), 0);
        let mut buffer = vec![0; 128 << 10];
        loop {
            let count = match source.read(&mut buffer) {
                Ok(0) => return Ok((context.finish().into(), size)),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                count => count?,
            };
            context.update(&buffer[..count]);
            copy.write_all(&buffer[..count])?;
            size += count as u64;
        }
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; 32];
        for (index, byte) in bytes.iter_mut().enumerate() {
            *byte = u8::from_str_radix(text.get(2 * index..2 * index + 2)?, 16).ok()?;
        }
        (text.len() == 64).then_some(Self(bytes))
    }
}

impl From<Digest> for ContentId {
    fn from(digest: Digest) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(digest.as_ref());
        Self(bytes)
    }
}

impl Hash for ContentId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.0[..8]);
    }
}

impl fmt::Display for ContentId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&hex(&self.0))
    }
}

impl fmt::Debug for ContentId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{self:.12}")
    }
}
