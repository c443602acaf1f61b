//! What a grant adds to the view of a running jail.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    namespaces::Identity,
    raw_path,
    view::{OWN_DIR, View},
};

/// How many spare directories a jail starts with.
pub const SPARE_DIRS: usize = 8;

/// An empty, read-only directory of ours, below which Landlock allows writing. Landlock's rules
/// cannot be widened later, so this one is mounted above a new writable path that no rule covers.
pub fn spare_dir(number: usize) -> PathBuf {
    spare_dirs().join(number.to_string())
}

pub fn spare_dirs() -> PathBuf {
    Path::new(OWN_DIR).join("spare")
}

#[derive(Clone, Deserialize, Serialize)]
pub struct RawPath(#[serde(with = "raw_path")] pub PathBuf);

/// A place in the jail that gets a new mount.
#[derive(Deserialize, Serialize)]
pub struct Replaced {
    pub path: RawPath,
    /// The writable mounts below it. The jail is at work in them, so they move to the new mount.
    pub kept: Vec<RawPath>,
}

#[derive(Deserialize, Serialize)]
pub struct NewMounts {
    pub identity: Identity,
    /// The new nodes, with an empty one in place of each mount that is kept.
    pub parts: View,
    /// The parts beside the grant: our own files for it, and the links that lead to it.
    pub extras: Vec<RawPath>,
    /// The number of a spare directory, and the directory of ours whose place it takes.
    pub spare: Option<(usize, Replaced)>,
    pub grant: Replaced,
    /// The whole view afterwards.
    pub view: View,
}
