//! Brings the user's settings and this project's conversations into an agent's private state.
//!
//! A launch first checks the list of host paths that the last one looked at ([`stamps`]), and is
//! usually done. Otherwise it walks the seeds that changed ([`walk`], [`conversations`]), takes the
//! secrets out ([`filter`], [`scrub`]), and compares host, private state and [`manifest`] to decide
//! what to write ([`settings`], [`file`]).

mod append;
mod context;
mod conversations;
mod database;
mod document;
mod file;
mod filter;
mod hash;
mod manifest;
mod notices;
mod partial_copy;
mod scrub;
mod settings;
mod stamps;
mod stream;
#[cfg(test)]
mod tests;
mod update;
mod walk;
mod withdraw;

use std::io;

use crate::{
    policy::expand::{ExpandError, expand},
    sys::dir::Dir,
};
pub use context::Seeding;
use context::{MARKER, SeedSource};
use hash::hash;
use manifest::Manifest;
use notices::Notices;
use stamps::Watches;
use walk::Walk;

impl Seeding<'_> {
    /// Carries over what changed on the host. Returns what the user should be told, unescaped.
    pub fn run(&self) -> io::Result<Vec<String>> {
        let sources = self.sources()?;
        if sources.is_empty() {
            return Ok(Vec::new());
        }
        let watches = Watches::load(self);
        if sources.iter().all(|source| watches.are_unchanged(source.id, self)) {
            return Ok(Vec::new());
        }
        let _lock = self.ledger.lock("seed.lock".as_ref())?;
        self.carry_over(&sources)
    }

    fn sources(&self) -> io::Result<Vec<SeedSource<'_>>> {
        let mut sources = Vec::new();
        for seed in self.seeds {
            let invalid = |cause: &dyn std::fmt::Display| {
                io::Error::other(format!("in [[agent.seed]], from = {:?}: {cause}", seed.from))
            };
            match expand(&seed.from, self.variables) {
                Ok(from) if from.is_absolute() => {
                    let edits = self.edits.iter().filter(|edit| edit.file.starts_with(&from));
                    let id = hash((seed, &from, Vec::from_iter(edits), env!("CARGO_PKG_VERSION")));
                    sources.push(SeedSource { seed, from, id });
                }
                // A relative path in a variable would name something that the jail can write.
                Ok(_) if seed.from.starts_with('$') => {}
                Ok(_) => return Err(invalid(&"the path is relative; start it with `~/` or `/`")),
                Err(ExpandError::Unset(_)) => {}
                Err(error) => return Err(invalid(&error)),
            }
        }
        Ok(sources)
    }

    fn carry_over(&self, sources: &[SeedSource]) -> io::Result<Vec<String>> {
        // Read again: the launch that held the lock may have done the work.
        let mut watches = Watches::load(self);
        let (unchanged, changed): (Vec<_>, Vec<_>) =
            sources.iter().partition(|source| watches.are_unchanged(source.id, self));
        if changed.is_empty() {
            return Ok(Vec::new());
        }
        let is_new = self.state.stat(MARKER.as_ref()).is_err();
        let mut manifest = if is_new { Manifest::default() } else { Manifest::load(self.ledger)? };
        let mut notices = Notices::default();
        partial_copy::remove_leftovers(self.state);
        let root = Dir::open("/".as_ref())?;

        let unchanged: Vec<u64> = unchanged.iter().map(|source| source.id).collect();
        watches.retain(&unchanged);
        for source in changed {
            let list = Walk::new(self, source, &root, &mut manifest, &mut notices).run();
            watches.insert(source.id, list);
        }
        withdraw::withdraw(self, &mut manifest, &unchanged, &mut notices);

        // In this order, a launch that dies half way leaves only work that the next one repeats.
        manifest.save(self.ledger)?;
        if is_new {
            self.state.write(MARKER.as_ref(), b"", 0o600)?;
        }
        watches.save(self)?;
        Ok(notices.into_notices())
    }
}
