//! Brings the user's settings and this project's conversations into an agent's private state.

use std::path::Path;

use crate::{
    policy::{expand::Variables, seed::Seed},
    sys::dir::Dir,
};

/// One agent's private state, and what may be copied into it.
pub struct Seeding<'a> {
    pub seeds: &'a [Seed],
    /// The host's environment, for expanding a seed's paths.
    pub variables: &'a Variables,
    /// The project: its real path first, then the caller's spelling if that differs.
    pub project: &'a [&'a Path],
    /// Stands for the jail's home: `~/.claude/x` inside is `.claude/x` here. A jail can write it.
    pub state: &'a Dir,
    /// For the manifest and the lock. No jail can reach it.
    pub ledger: &'a Dir,
    /// Resolves a host path to its real path, or to nothing if it is missing, lies where the
    /// policy hides it (the agent's own host state aside), or leads through a link that a jail could
    /// have made.
    pub resolve: &'a dyn Fn(&Path) -> Option<std::path::PathBuf>,
}

impl Seeding<'_> {
    /// Carries over what changed on the host. Returns what the user should be told, unescaped.
    pub fn run(&self) -> std::io::Result<Vec<String>> {
        Ok(Vec::new())
    }
}
