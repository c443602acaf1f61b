//! The storage of one private copy: the copy, a ledger of what we know about it, and a lock.

use std::{
    fs::{File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

use super::inputs::{copy_dir, ledger_dir};
use crate::{
    state::Storage,
    sys::dir::{Dir, Owner},
};

/// The name holds the format's version.
const LEDGER: &str = "ledger-1.json";
const MAX_LEDGER: u64 = 256 << 20;

/// Where a run keeps its copies.
pub struct Stores<'a> {
    pub state: &'a Dir,
    pub state_dir: &'a Path,
    pub storage: &'a Storage,
    /// Whom root works for, if for another.
    pub works_for: Option<Owner>,
}

pub(super) struct Store {
    /// Jails write here.
    pub copy: Dir,
    pub copy_path: PathBuf,
    own: Dir,
}

impl Store {
    pub fn open(stores: &Stores, real: &Path) -> io::Result<Self> {
        let relative = copy_dir(stores.storage, real);
        let state = stores.state.dir("".as_ref())?.creating_for(stores.works_for);
        let copy = state.make_dir(&relative)?;
        let own = stores.state.dir(&ledger_dir(stores.storage, real))?;
        Ok(Self { copy, copy_path: stores.state_dir.join(relative), own })
    }

    /// Waits for the project's other runs.
    pub fn lock(&self) -> io::Result<File> {
        self.own.lock("lock".as_ref())
    }

    /// Fails with `WouldBlock` rather than wait.
    pub fn try_lock(&self) -> io::Result<File> {
        let file = self.own.append("lock".as_ref())?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
            // Some cluster file systems have no locks. git's own lock files still apply there.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
        }
    }

    /// `None` if it is missing or damaged.
    pub fn ledger<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.own.read(LEDGER.as_ref(), MAX_LEDGER).ok()?).ok()
    }

    pub fn save(&self, ledger: &impl Serialize) -> io::Result<()> {
        self.own.write(LEDGER.as_ref(), &serde_json::to_vec(ledger)?, 0o600)
    }
}
