//! What is known of a checkpoint without reading its listing.

use std::{fmt, path::PathBuf, str::FromStr, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::id::ContentId;
use crate::workspace::changes::path_bytes;

/// A project's checkpoints are numbered in the order in which they were taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct CheckpointId(pub u64);

impl fmt::Display for CheckpointId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("c{}", self.0))
    }
}

impl FromStr for CheckpointId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.strip_prefix('c').filter(|rest| !rest.starts_with('+'));
        let number = digits.and_then(|digits| digits.parse().ok());
        number.map(Self).ok_or("a checkpoint's id looks like c12")
    }
}

/// Why a checkpoint was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    Before,
    Periodic,
    Asked,
    After,
    /// The end of a run whose supervisor was killed. It also holds what was changed since.
    Late,
    /// The start of a draft.
    Base,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RunKind {
    Jail,
    Undo,
    Apply,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct RunInfo {
    pub id: String,
    pub kind: RunKind,
    pub command: String,
    pub draft: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Header {
    pub id: CheckpointId,
    pub time: SystemTime,
    pub reason: Reason,
    pub run: Option<RunInfo>,
    /// The directory that was captured.
    #[serde(with = "path_bytes")]
    pub root: PathBuf,
    /// How many files and links it lists, less git's own.
    pub files: u64,
    /// False if something that it should cover could not be read or kept.
    pub is_whole: bool,
    /// Whether a jail was at work while it was taken.
    pub was_in_use: bool,
    /// The pieces of its listing. Checkpoints share those that are the same.
    pub listing: Vec<ContentId>,
    /// Its gaps and its ignore rules.
    pub details: ContentId,
}

impl Reason {
    /// Whether a jail may be at work while such a checkpoint is taken.
    pub fn is_mid_run(self) -> bool {
        matches!(self, Self::Periodic | Self::Asked)
    }
}
