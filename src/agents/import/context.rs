//! What an import works from, and where it writes.

use std::path::{Path, PathBuf};

use crate::{
    policy::{agent_keys::SettingsEdit, expand::Variables, seed::Seed},
    sys::dir::Dir,
};

/// Lies in the private state. If it is gone, the user has removed the state to start afresh.
pub const MARKER: &str = ".seeded";

/// One agent's private state, and what may be copied into it.
pub struct Seeding<'a> {
    pub seeds: &'a [Seed],
    /// Puts placeholders in place of the keys that are brokered.
    pub edits: &'a [SettingsEdit],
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
    pub resolve: &'a dyn Fn(&Path) -> Option<PathBuf>,
}

/// A seed whose host path is known.
pub struct SeedSource<'a> {
    pub seed: &'a Seed,
    pub from: PathBuf,
    /// Changes with the seed's rules, and with the program that applies them.
    pub id: u64,
}

impl Seeding<'_> {
    /// Whether `directory` is the project, or a part of it that the jail sees.
    pub fn in_project(&self, directory: &Path) -> bool {
        let is_below = |path: &Path| self.project.iter().any(|project| path.starts_with(project));
        self.project.contains(&directory)
            || (is_below(directory)
                && (self.resolve)(directory).is_some_and(|real| is_below(&real)))
    }
}
