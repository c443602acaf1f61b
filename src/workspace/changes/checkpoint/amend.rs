//! Changes parts of a checkpoint, as the base of a draft needs when the draft gets a copy of
//! something, or some of it is applied.

use std::{collections::BTreeMap, path::Path};

use super::{
    capture::{Capture, capture},
    cover,
    entry::{Entry, Gap, Why, order},
    listing::Checkpoint,
    source::Source,
};
use crate::{
    sys::dir::Dir,
    workspace::changes::store::{Reason, Store, StoreError, Writer},
};

impl Checkpoint {
    /// Replaces or removes entries, in memory only.
    pub fn amend(&mut self, changes: BTreeMap<&Path, Option<&Entry>>) {
        if changes.is_empty() {
            return;
        }
        self.entries.retain(|entry| !changes.contains_key(entry.path.as_path()));
        self.absent.retain(|gap| !changes.contains_key(gap.path.as_path()));
        for (path, entry) in changes {
            match (entry, self.gap_over(path)) {
                (Some(entry), _) => self.entries.push(entry.clone()),
                (None, Some(gap)) => self.absent.push(Gap { path: path.into(), why: gap.why }),
                (None, None) => {}
            }
        }
        self.sort();
    }

    /// Saves a new checkpoint that also has what `source` holds now at `paths`, which this one left
    /// out as borrowed. It is pinned under `pin`.
    pub fn fill_gaps(
        mut self,
        store: &Store,
        source: &Source,
        paths: &[&Path],
        pin: &str,
    ) -> Result<Self, StoreError> {
        let root = Dir::real(&source.root)?;
        // The scan judges an ignored tree by its size only at its top, which these may lie below.
        let is_too_big = |path: &Path| {
            self.rules.ignores_within(path, true)
                && root.dir(path).is_ok_and(|dir| {
                    !cover::is_rebuildable(&dir, path.file_name().unwrap_or_default())
                        && !cover::is_small_tree(&dir, store.limits().max_file)
                })
        };
        let too_big = Vec::from_iter(paths.iter().copied().filter(|path| is_too_big(path)));
        self.gaps.retain_mut(|gap| {
            let stays = too_big.contains(&gap.path.as_path());
            if stays {
                gap.why = Why::Ignored;
            }
            stays || !paths.contains(&gap.path.as_path())
        });
        let now =
            capture(store, &Capture { like: Some(&self), ..Capture::new(source, Reason::Asked) })?;
        store.pin(pin, &[now.header.id])?;
        let is_new = |path: &Path| path.ancestors().any(|above| paths.contains(&above));
        self.entries.retain(|entry| !is_new(&entry.path));
        self.entries.extend(now.entries.into_iter().filter(|entry| is_new(&entry.path)));
        self.gaps.retain(|gap| !is_new(&gap.path));
        self.gaps.extend(now.gaps.into_iter().filter(|gap| is_new(&gap.path)));
        self.sort();
        self.save_anew(store)?;
        store.pin(pin, &[self.header.id])?;
        Ok(self)
    }

    fn sort(&mut self) {
        self.entries.sort_by(|left, right| order(&left.path, &right.path));
        for gaps in [&mut self.gaps, &mut self.absent] {
            gaps.sort_by(|left, right| order(&left.path, &right.path));
        }
    }

    fn save_anew(&mut self, store: &Store) -> Result<(), StoreError> {
        let lock = store.lock(&|| true)?;
        self.header.id = store.next_id(&lock)?;
        self.header.listing.clear();
        let writer = Writer::new(store, &lock, true)?;
        self.write(&writer, None)?;
        writer.commit(&self.header)
    }
}
