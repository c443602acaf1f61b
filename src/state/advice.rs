//! Remembers which advice the user has had, so that each piece is given once.

use std::path::Path;

use sha2::{Digest, Sha256};

use crate::{sys::dir::Dir, text::hex};

/// Whether this is the first time for this text. If that cannot be noted, every time is.
pub fn is_new(state: &Dir, advice: &str) -> bool {
    let note = Path::new("advised").join(hex(&Sha256::digest(advice)[..12]));
    if state.stat(&note).is_ok() {
        return false;
    }
    state.write(&note, b"", 0o600).ok();
    true
}
