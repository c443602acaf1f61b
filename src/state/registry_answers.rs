//! Remembers what package managers and registries have answered, as asking them takes seconds.

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{sys::dir::Dir, text::hex};

const VERSION: u32 = 1;
const HOUR: Duration = Duration::from_secs(60 * 60);
/// A version manager's shim stays the same when the tool behind it changes.
const LIFETIME: Duration = HOUR.saturating_mul(30 * 24);

#[derive(Clone, Default)]
pub struct Answer {
    /// URLs and hosts.
    pub words: Vec<String>,
    /// Why some may be missing. Such an answer is kept for an hour.
    pub problem: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Stored {
    version: u32,
    given_at: SystemTime,
    words: Vec<String>,
    problem: Option<String>,
}

/// The place of one answer. Its name is a digest of all that the answer depends on.
pub struct Slot<'a> {
    state_dir: &'a Path,
    file: PathBuf,
}

impl<'a> Slot<'a> {
    pub fn new(state_dir: &'a Path, inputs: &str) -> Self {
        let name = hex(&Sha256::digest(inputs)[..16]);
        Self { state_dir, file: format!("registries/{name}.json").into() }
    }

    /// `None` if it must be asked for: there is none, or it is old, damaged or of another version.
    pub fn read(&self) -> Option<Answer> {
        let text = Dir::open(self.state_dir).ok()?.read(&self.file, 1 << 20).ok()?;
        let Stored { version, given_at, words, problem } = serde_json::from_slice(&text).ok()?;
        let lifetime = if problem.is_some() { HOUR } else { LIFETIME };
        // The clocks of a cluster's nodes differ a little.
        let age = given_at.elapsed().unwrap_or_else(|ahead| ahead.duration());
        (version == VERSION && age < lifetime).then_some(Answer { words, problem })
    }

    /// If this fails, the next launch asks again.
    pub fn write(&self, answer: &Answer) {
        let Answer { words, problem } = answer.clone();
        let stored = Stored { version: VERSION, given_at: SystemTime::now(), words, problem };
        let text = serde_json::to_vec(&stored).unwrap_or_default();
        Dir::create(self.state_dir).and_then(|state| state.write(&self.file, &text, 0o600)).ok();
    }
}
