//! Which runs get checkpoints, and how much their store may hold.

use serde::Deserialize;

use super::source::{Source, Sourced};

/// From the most checkpoints to the fewest.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Checkpoints {
    Always,
    /// Runs with an agent's profile.
    #[default]
    Agents,
    Never,
}

#[derive(Clone, Debug)]
pub struct Changes {
    pub checkpoint: Sourced<Checkpoints>,
    pub max_file: Sourced<u64>,
    pub max_store: Sourced<u64>,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct StoreLimits {
    /// A bigger file is not copied.
    pub max_file: u64,
    pub max_store: u64,
}

impl Default for StoreLimits {
    fn default() -> Self {
        Self { max_file: 20 << 20, max_store: 2 << 30 }
    }
}

impl Default for Changes {
    fn default() -> Self {
        let StoreLimits { max_file, max_store } = StoreLimits::default();
        let built_in = |value| Sourced { value, source: Source::default() };
        let checkpoint = Sourced::default();
        Self { checkpoint, max_file: built_in(max_file), max_store: built_in(max_store) }
    }
}

impl Changes {
    pub fn limits(&self) -> StoreLimits {
        StoreLimits { max_file: self.max_file.value, max_store: self.max_store.value }
    }
}
