//! What was copied last: the base of each three-way comparison.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{append::Progress, stamps::Stamp};
use crate::sys::dir::Dir;

const NAME: &str = "manifest.json";
const VERSION: u64 = 1;
const LARGEST: u64 = 1 << 30;

#[derive(Default, Deserialize, Serialize)]
pub struct Manifest {
    version: u64,
    /// By path below the jail's home.
    pub copies: BTreeMap<String, Copied>,
    /// The conversations that are known to be another project's, as hashes of project and path.
    pub foreign: BTreeSet<u64>,
    /// By seed, the hashes of the remarks of its last walk.
    pub told: BTreeMap<u64, BTreeSet<u64>>,
}

#[derive(Deserialize, Serialize)]
pub struct Copied {
    pub seed: u64,
    /// Of the host's file.
    pub stamp: Stamp,
    pub base: Base,
    /// Only for a long conversation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// Whether this launch found the file on the host.
    #[serde(skip)]
    pub found: bool,
}

/// The host's version, without its secrets.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Base {
    /// The SHA-256 of the content.
    File(String),
    /// The same, for a copy that outlives the host's file. It is empty once the copy has been
    /// appended to.
    Conversation(String),
    /// By project where the copy depends on it, else under the empty name.
    Settings(BTreeMap<String, Value>),
}

/// What is remembered of the version that was just copied.
pub struct Version {
    pub base: Base,
    pub progress: Option<Progress>,
}

impl From<Base> for Version {
    fn from(base: Base) -> Self {
        Self { base, progress: None }
    }
}

impl Manifest {
    /// A damaged manifest counts as empty. That loses nothing: with no base, a difference is a
    /// conflict.
    pub fn load(ledger: &Dir) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let content = match ledger.read(NAME.as_ref(), LARGEST) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            content => content?,
        };
        match serde_json::from_slice(&content) {
            Ok(Versioned { version }) if version > VERSION => Err(io::Error::other(format!(
                "a newer agent-sandbox has seeded this state (format {version}); upgrade this one"
            ))),
            _ => Ok(serde_json::from_slice(&content).unwrap_or_default()),
        }
    }

    pub fn save(self, ledger: &Dir) -> io::Result<()> {
        ledger.write(NAME.as_ref(), &serde_json::to_vec(&Self { version: VERSION, ..self })?, 0o600)
    }
}
