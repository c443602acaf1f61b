//! Keeps the steps of an undo or an apply on disk until all of them are made.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::step::Step;
use crate::{
    state::Storage,
    sys::{dir::Dir, read::read_real},
    text::quoted,
    workspace::changes::store::CheckpointId,
};

/// The name holds the format's version.
const NAME: &str = "journal-1";
const MAX_SIZE: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Purpose {
    Undo,
    /// Applies a draft, which is then removed if all of it has arrived. `work` is the draft's
    /// checkpoint. So is `whole`, unless a part of it is left out.
    Draft {
        id: String,
        work: CheckpointId,
        whole: Option<CheckpointId>,
    },
    /// Applies held files, which then no longer wait.
    Held,
}

#[derive(Deserialize, Serialize)]
pub struct Journal {
    /// The id under which `changes list` shows it.
    pub id: String,
    /// What it does, such as `undo 20260101-120000000-01234567`.
    pub command: String,
    pub purpose: Purpose,
    /// The project before the first step.
    pub before: CheckpointId,
    pub steps: Vec<Step>,
}

impl Journal {
    fn path(state_dir: &Path, storage: &Storage) -> PathBuf {
        state_dir.join(&storage.project).join(NAME)
    }

    /// Whether a process was killed before its last step. Call it as a live run.
    pub fn is_pending(state_dir: &Path, storage: &Storage) -> bool {
        Self::path(state_dir, storage).symlink_metadata().is_ok()
    }

    /// The journal of a process that was killed. Only call it while the project is locked.
    pub fn unfinished(state_dir: &Path, storage: &Storage) -> io::Result<Option<Self>> {
        let path = Self::path(state_dir, storage);
        let read = match read_real(&path, MAX_SIZE) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.and_then(|bytes| postcard::from_bytes(&bytes).map_err(io::Error::other)),
        };
        read.map(Some).map_err(|error| {
            io::Error::other(format!(
                "an undo or an apply was interrupted, and its journal cannot be read ({error}); remove {} and run it again",
                quoted(&path)
            ))
        })
    }

    pub fn save(&self, state_dir: &Path, storage: &Storage) -> io::Result<()> {
        let path = Self::path(state_dir, storage);
        let draft = path.with_extension("new");
        Dir::create(&state_dir.join(&storage.project))?;
        let mut file = fs::File::create(&draft)?;
        file.write_all(&postcard::to_stdvec(self).map_err(io::Error::other)?)?;
        file.sync_all()?;
        fs::rename(draft, path)
    }

    pub fn remove(state_dir: &Path, storage: &Storage) -> io::Result<()> {
        fs::remove_file(Self::path(state_dir, storage))
    }
}
