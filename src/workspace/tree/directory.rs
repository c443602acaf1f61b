//! What is remembered of one directory from a search to the next.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{ignore_rules::IgnoreRules, stamp::Stamp};

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Directory {
    pub name: ByteBuf,
    /// Set if the listing below may be used again while the directory has this stamp.
    pub stamp: Option<Stamp>,
    /// The entries with a wanted name, each with the bits of its mode that tell its kind.
    pub found: Vec<(ByteBuf, u32)>,
    /// In the order of their names.
    pub children: Vec<Directory>,
    pub has_ignore_file: bool,
    /// It is ignored, and was too large to list.
    pub is_unlisted: bool,
    pub rules: Option<Box<IgnoreRules>>,
    /// `None` until the rules above it have been applied.
    pub is_ignored: Option<bool>,
    /// Whether something was found here or below. Such a directory is searched again whatever the
    /// ignore rules come to say.
    pub leads_to_find: bool,
    /// How the latest search treated it.
    #[serde(skip)]
    pub visit: Visit,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Visit {
    #[default]
    None,
    Shallow,
    Whole,
}

impl Directory {
    pub fn is_repository(&self) -> bool {
        self.found.iter().any(|(name, _)| name.as_slice() == b".git")
    }

    /// Has the ignore rules applied afresh to all that is below.
    pub fn forget_verdicts(&mut self) {
        for child in &mut self.children {
            child.is_ignored = None;
            child.forget_verdicts();
        }
    }

    /// Has this directory and all below it listed afresh.
    pub fn forget_listings(&mut self) {
        self.stamp = None;
        self.children.iter_mut().for_each(Self::forget_listings);
    }
}
