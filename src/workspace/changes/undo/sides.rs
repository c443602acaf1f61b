//! The states of the project that an undo compares.

use std::path::Path;

use crate::workspace::changes::{
    checkpoint::{Checkpoint, Entry, Version},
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

    /// Whether the last checkpoint has all that the run left at and below a path.
    pub(super) fn is_covered_after(&self, path: &Path) -> bool {
        let lacks_content = |entry: &Entry| {
            matches!(entry.version, Version::Unsaved { .. } | Version::Special { .. })
        };
        let gaps = &self.after.gaps;
        let next_gap = gaps.get(gaps.partition_point(|gap| gap.path.as_path() < path));
        (self.after.get(path).is_some() || self.after.is_absent(path))
            && !self.after.below(path).iter().any(lacks_content)
            && !next_gap.is_some_and(|gap| gap.path.starts_with(path))
    }

    /// The earlier paths that the last checkpoint failed to look at, and whose state is known now.
    pub(super) fn unknown_after(&self) -> impl Iterator<Item = &Path> {
        let gaps = self.after.gaps.iter().filter(|gap| gap.why.is_failure());
        let paths = gaps.flat_map(|gap| self.before.below(&gap.path)).map(|it| it.path.as_path());
        paths.filter(|path| {
            self.after.get(path).is_none()
                && (self.now.get(path).is_some() || self.now.is_absent(path))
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
