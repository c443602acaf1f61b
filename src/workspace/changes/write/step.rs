//! One change to one path, and the reasons for leaving a path as it is.

use std::{
    fmt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use crate::workspace::changes::{
    checkpoint::{Checkpoint, Version},
    path_bytes,
};

/// `None` stands for a path at which nothing is.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Step {
    /// As a checkpoint spells it.
    #[serde(with = "path_bytes")]
    pub path: PathBuf,
    pub expected: Option<Version>,
    /// When the expected file was modified. One that cannot be read is recognised by this.
    pub modified: Option<SystemTime>,
    pub wanted: Option<Version>,
    pub role: Role,
}

/// Decides the order of the steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Role {
    /// Adds one of git's objects.
    NewObject,
    /// Changes another of git's files, which may then lead to a new object.
    Git,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Left {
    ChangedSince,
    /// What is there, or what should be there, is in no checkpoint.
    NotCovered,
    /// The wanted version is kept, but what has its place cannot be removed.
    InTheWay,
    NoDirectory,
    NotEmpty,
    CheckedOut,
    Reftable,
    Restricted,
    NotApplied,
    /// Part of a draft that cannot be applied, with the reason and the remedy.
    InDraft(String),
    LacksObject,
    /// The wanted content is missing from the store, or damaged there.
    Lost(String),
    Failed(String),
}

impl Left {
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Lost(_) | Self::Failed(_))
    }
}

impl fmt::Display for Left {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::ChangedSince => out.write_str("changed since"),
            Self::NotCovered => out.write_str("no checkpoint has its content"),
            Self::InTheWay => out.write_str(
                "its earlier version is kept, but what is there now would be lost; move that away, and undo this path by name",
            ),
            Self::NoDirectory => out.write_str("its directory is gone, or something else by now"),
            Self::NotEmpty => out.write_str("it holds files that stay"),
            Self::CheckedOut => out.write_str("a work tree has it checked out"),
            Self::Reftable => out.write_str("refs in this format return only all together"),
            Self::Restricted => out.write_str("it is hidden, protected or masked"),
            Self::NotApplied => out.write_str("only commits, branches and tags are applied"),
            Self::InDraft(words) => out.write_str(words),
            Self::LacksObject => out.write_str("it may need an object that could not be written"),
            Self::Lost(cause) | Self::Failed(cause) => write!(out, "FAILED: {cause}"),
        }
    }
}

pub fn version_at<'a>(checkpoint: &'a Checkpoint, path: &Path) -> Option<&'a Version> {
    checkpoint.get(path).map(|entry| &entry.version)
}

pub(super) fn directory_mode(version: Option<&Version>) -> Option<u32> {
    match version {
        Some(Version::Directory { mode }) => Some(*mode),
        _ => None,
    }
}

/// The wanted mode, if two versions of a regular file differ in nothing else.
pub(super) fn new_mode(old: Option<&Version>, new: Option<&Version>) -> Option<u32> {
    use Version::{File, Unsaved};
    match (old?, new?) {
        (File { content: old, .. }, File { content, mode, .. }) if old == content => Some(*mode),
        (Unsaved { size: old, mode: old_mode, .. }, Unsaved { size, mode, .. })
            if old == size && old_mode != mode =>
        {
            Some(*mode)
        }
        _ => None,
    }
}
