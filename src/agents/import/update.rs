//! Passes over the files that have not changed, and keeps the manifest for those that have.

use std::io;

use super::{
    manifest::{Copied, Version},
    stamps::{Stamp, UNSETTLED},
    walk::Walk,
};

impl Walk<'_> {
    /// Calls `copy` unless the host's file is as it was. `copy` gives nothing if it skips the file;
    /// an earlier copy then stays.
    pub fn update(
        &mut self,
        path: &str,
        stamp: Stamp,
        copy: impl FnOnce(&mut Self, &str) -> Option<io::Result<Version>>,
    ) {
        let (to, seed) = (self.destination(path), self.source.id);
        if let Some(copied) = self.manifest.copies.get_mut(&to) {
            copied.found = true;
            if stamp != UNSETTLED && (copied.stamp, copied.seed) == (stamp, seed) {
                return;
            }
        }
        match copy(self, &to) {
            None => {}
            Some(Ok(Version { base, progress })) => {
                self.manifest
                    .copies
                    .insert(to, Copied { seed, stamp, base, progress, found: true });
            }
            Some(Err(error)) => self.failed(&to, &error),
        }
    }

    pub fn failed(&mut self, to: &str, error: &io::Error) {
        let outcome = format_args!("cannot write in the jail's home, and will try again ({error})");
        self.notices.add(outcome, format_args!("~/{to}"));
        self.watch("", UNSETTLED);
    }
}
