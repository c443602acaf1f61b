//! The exit check that a run owes, on disk, so that others can make it if the run is killed.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::baseline::Baseline;
use crate::{
    state::{Storage, fields::Fields},
    sys::{dir::Dir, read::paths_in},
    text::say,
};

/// A file that holds a run's baseline until its exit check is done, and is locked while it lives.
pub struct Duty(Option<(PathBuf, File)>);

impl Duty {
    pub fn take(state_dir: &Path, storage: &Storage, id: &str, baseline: &Baseline) -> Self {
        let dir = state_dir.join(storage.duties());
        let create = || -> std::io::Result<_> {
            let mut file = loop {
                let file = Dir::create(&dir)?.create_new(id.as_ref(), 0o600)?;
                // Where nothing can be locked, nothing is taken for abandoned either.
                file.lock().ok();
                // Another launch may have found it first, empty and unlocked.
                if file.metadata()?.nlink() > 0 {
                    break file;
                }
            };
            file.write_all(&baseline.encode().0)?;
            Ok((dir.join(id), file))
        };
        Self(
            create()
                .inspect_err(|error| {
                    say(format_args!(
                        "if this run is killed, the project will go unchecked: {error}"
                    ))
                })
                .ok(),
        )
    }

    /// The baselines of the runs whose check is still to come.
    pub fn pending(state_dir: &Path, storage: &Storage) -> impl Iterator<Item = Baseline> {
        paths_in(&state_dir.join(storage.duties()))
            .filter_map(|path| Baseline::decode(&Fields(fs::read(path).ok()?)))
    }

    pub fn abandoned(
        state_dir: &Path,
        storage: &Storage,
    ) -> impl Iterator<Item = (String, Baseline, Self)> {
        paths_in(&state_dir.join(storage.duties())).filter_map(|path| {
            let file = File::options().read(true).write(true).open(&path).ok()?;
            file.try_lock().ok()?;
            let Some(baseline) = Baseline::decode(&Fields(fs::read(&path).ok()?)) else {
                let found = file.metadata().ok()?;
                (found.len() == 0 && found.nlink() > 0).then(|| fs::remove_file(&path));
                return None;
            };
            let id = path.file_name()?.to_string_lossy().into_owned();
            Some((id, baseline, Self(Some((path, file)))))
        })
    }

    pub fn discharge(self) {
        // One that stays only has the check made again.
        self.0.map(|(path, _lock)| fs::remove_file(path));
    }
}
