//! The file in the state directory that holds a root's last search.

use std::{io, path::Path};

use serde::{Deserialize, Serialize};

use super::directory::Directory;
use crate::sys::dir::Dir;

const VERSION: &[u8] = b"agent-sandbox tree 1\n";
const MAX_SIZE: u64 = 1 << 30;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Cache {
    /// The names that were looked for.
    pub names: Vec<String>,
    /// Whether the search missed ignore files, so that a jail's edit to one may have gone unseen.
    pub is_incomplete: bool,
    pub top: Directory,
}

impl Cache {
    /// `None` if there is none, or it is damaged or of another version.
    pub fn load(state_dir: &Path, file: &Path) -> Option<Self> {
        let bytes = Dir::open(state_dir).ok()?.read(file, MAX_SIZE).ok()?;
        let (sum, body) = bytes.strip_prefix(VERSION)?.split_first_chunk()?;
        if u64::from_le_bytes(*sum) != checksum(body) {
            return None;
        }
        postcard::from_bytes(body).ok()
    }

    pub fn save(&self, state_dir: &Path, file: &Path) -> io::Result<()> {
        let body = postcard::to_stdvec(self).map_err(io::Error::other)?;
        let bytes = [VERSION, &checksum(&body).to_le_bytes(), &body].concat();
        Dir::open(state_dir)?.write(file, &bytes, 0o600)
    }
}

/// Detects damage. No jail can write the file, so this need not resist forgery.
fn checksum(bytes: &[u8]) -> u64 {
    use std::hash::Hasher;
    let mut hasher = std::hash::DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}
