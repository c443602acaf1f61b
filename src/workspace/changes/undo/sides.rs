//! The states of the project that an undo compares.

use std::path::Path;

use crate::workspace::changes::{
    checkpoint::{Checkpoint, Version},
    write::{Edits, Left, version_at},
};

pub struct Sides {
    /// What to go back to.
    pub before: Checkpoint,
    /// The end of the last run that is taken back.
    pub after: Checkpoint,
    pub now: Checkpoint,
    /// The start and the end of each time between those runs. What changed then is the user's.
    pub between: Vec<(Checkpoint, Checkpoint)>,
}

impl Sides {
    /// The times in which only the user changed anything.
    pub(super) fn users_times(&self) -> impl Iterator<Item = (&Checkpoint, &Checkpoint)> {
        self.between.iter().map(|(start, end)| (start, end)).chain([(&self.after, &self.now)])
    }

    pub(super) fn is_changed_since(&self, path: &Path) -> bool {
        self.users_times().any(|(start, end)| match (start.get(path), end.get(path)) {
            (Some(start), Some(end)) => !start.is_same(end),
            (start, end) => start.is_some() != end.is_some(),
        })
    }

    /// Takes back one path that the run changed, or notes why not.
    pub(super) fn take_back(&self, edits: &mut Edits, path: &Path) {
        let (earlier, now) = (version_at(&self.before, path), version_at(&self.now, path));
        if earlier == now && !matches!(now, Some(Version::Unsaved { .. })) {
            return;
        }
        if self.is_changed_since(path) && earlier != now {
            edits.leave(path, Left::ChangedSince);
        } else if self.is_rewritten_unsaved(path) {
            edits.leave(path, Left::NotCovered);
        } else {
            edits.set(path, earlier);
        }
    }

    /// Whether a file whose content is not kept has been written to. Otherwise its mode can return.
    fn is_rewritten_unsaved(&self, path: &Path) -> bool {
        let (Some(earlier), Some(now)) = (self.before.get(path), self.now.get(path)) else {
            return false;
        };
        matches!(earlier.version, Version::Unsaved { .. }) && earlier.modified() != now.modified()
    }
}
