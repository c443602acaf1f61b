//! Moves a file aside, to where nothing will run it. Nothing is ever deleted.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::{fs::renameat, io::Errno};

use super::{
    baseline::Baseline, held, pattern_search::Exposure, rule_check::Restrictions, version::Version,
};
use crate::{
    state::Storage,
    sys::{dir::Dir, random},
    text::hex,
};

/// How much of a name is kept, so that the suffix still fits.
const MAX_STEM: usize = 200;

pub struct Quarantine {
    dir: PathBuf,
    /// Has a note for each moved file, which says where it belongs.
    notes: PathBuf,
    /// What must stay where it is.
    fixed: Vec<PathBuf>,
    /// A moved file must not land where one of these protects it.
    restrictions: Restrictions,
}

impl Quarantine {
    /// There is no `baseline` for the files that earlier runs left.
    pub fn new(state_dir: &Path, storage: &Storage, id: &str, baseline: Option<&Baseline>) -> Self {
        Self {
            dir: held::quarantine_dir(state_dir, storage).join(id),
            notes: held::notes_dir(state_dir, storage).join(id),
            fixed: baseline.map(|it| it.fixed.clone()).unwrap_or_default(),
            restrictions: baseline.map(|it| it.restrictions.clone()).unwrap_or_default(),
        }
    }

    /// Returns where the file is now: in our own storage, or if that is on another disk, near its old
    /// place under a name that nothing reads.
    pub fn take(&self, path: &Path) -> io::Result<PathBuf> {
        let stored = self.move_aside(path)?;
        // Without the note, the message and the run's record still say where the file is.
        held::note(&self.notes, path, &stored).ok();
        Ok(stored)
    }

    /// Holds a version that never reached its path. Returns where it is.
    pub fn keep(&self, path: &Path, version: &Version) -> io::Result<PathBuf> {
        Dir::create(&self.dir)?;
        let stored = self.dir.join(new_name(path.file_name().ok_or(Errno::INVAL)?)?);
        version.restore(&stored, None)?;
        held::note(&self.notes, path, &stored)?;
        Ok(stored)
    }

    fn move_aside(&self, path: &Path) -> io::Result<PathBuf> {
        if self.fixed.iter().any(|fixed| fixed.starts_with(path)) {
            return Err(io::Error::other("a rule hides or protects it"));
        }
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let dir = Dir::real(parent)?;
        let new_name = new_name(name)?;
        let move_to = |target: &Dir| -> io::Result<()> {
            match renameat(&dir, name, target, &new_name) {
                Err(Errno::ACCESS) => {}
                result => return Ok(result?),
            }
            // The jail may have made a directory read-only, to keep the file in place. Moving a
            // directory takes the right to write it too. The second try tells what is still wrong.
            for closed in [&dir, target].into_iter().chain(&dir.dir(name.as_ref())) {
                closed.open_up().ok();
            }
            Ok(renameat(&dir, name, target, &new_name)?)
        };
        if Dir::create(&self.dir).and_then(|store| move_to(&store)).is_ok() {
            return Ok(self.dir.join(new_name));
        }
        let is_writable =
            |dir: &&Path| *dir == parent || self.restrictions.area.exposure(dir) == Exposure::Write;
        let mut nearby = parent.ancestors().take_while(is_writable);
        let place =
            nearby.find(|dir| self.restrictions.protects_new(&dir.join(&new_name)).is_none());
        let place =
            place.ok_or_else(|| io::Error::other("the rule covers every place on its disk"))?;
        move_to(&Dir::real(place)?)?;
        Ok(place.join(new_name))
    }
}

fn new_name(name: &OsStr) -> io::Result<OsString> {
    let mut new_name = OsStr::from_bytes(&name.as_bytes()[..name.len().min(MAX_STEM)]).to_owned();
    new_name.push(format!(".quarantined-{}", hex(&random::<3>()?)));
    Ok(new_name)
}
