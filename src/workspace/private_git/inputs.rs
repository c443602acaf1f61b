//! What a plan makes private, and where the copies are kept.

use std::path::{Path, PathBuf};

use crate::state::{Storage, project_id};

/// All paths are real paths on the host.
#[derive(Default)]
pub struct PrivateFiles {
    /// Each `config` and `config.worktree` of which the jail has a copy.
    pub settings: Vec<PathBuf>,
    /// Each hooks directory of which it has one.
    pub hooks: Vec<PathBuf>,
    /// Where husky would make its `_` directory, which is missing so far.
    pub missing_hooks: Vec<PathBuf>,
}

impl PrivateFiles {
    pub fn only(&self, is_wanted: impl Fn(&Path) -> bool) -> Self {
        let of = |paths: &[PathBuf]| paths.iter().filter(|it| is_wanted(it)).cloned().collect();
        Self {
            settings: of(&self.settings),
            hooks: of(&self.hooks),
            missing_hooks: of(&self.missing_hooks),
        }
    }

    pub fn and(&self, more: &Self) -> Self {
        Self {
            settings: [&self.settings[..], &more.settings].concat(),
            hooks: [&self.hooks[..], &more.hooks].concat(),
            missing_hooks: [&self.missing_hooks[..], &more.missing_hooks].concat(),
        }
    }
}

/// The name of the copy of a settings file, in its directory.
pub const SETTINGS_NAME: &str = "config";

/// The directory that the jail can write in place of `real`, relative to the state directory.
pub fn copy_dir(storage: &Storage, real: &Path) -> PathBuf {
    ledger_dir(storage, real).join("copy")
}

/// What we know about that copy. No jail sees it.
pub(super) fn ledger_dir(storage: &Storage, real: &Path) -> PathBuf {
    storage.shared.join("git").join(project_id(real))
}
