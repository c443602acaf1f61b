//! Checkpoints and contents that must stay whatever the limits say, each set under a name.

use std::{io::Read, path::Path};

use serde::{Deserialize, Serialize};

use super::{
    directory::{FILES, PINS, Store, is_gone, named_path},
    error::StoreError,
    header::CheckpointId,
    id::ContentId,
};

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Pin {
    pub checkpoints: Vec<CheckpointId>,
    pub contents: Vec<ContentId>,
}

impl Store {
    /// Adds checkpoints to those that are pinned under `name`. It fails if one was already dropped.
    pub fn pin(&self, name: &str, checkpoints: &[CheckpointId]) -> Result<(), StoreError> {
        let _lock = self.lock(&|| true)?;
        checkpoints.iter().try_for_each(|&id| self.header(id).map(drop))?;
        self.change_pin(name, |pin| pin.checkpoints.extend(checkpoints))
    }

    /// Stores a content, and pins it under `name`.
    pub fn keep(&self, name: &str, content: impl Read) -> Result<ContentId, StoreError> {
        let _lock = self.lock(&|| true)?;
        let temporary = self.temporary()?;
        let mut file = temporary.create()?;
        let (id, _) = ContentId::of_copy(content, &mut file)?;
        self.close(file, true)?;
        temporary.rename(&Path::new(FILES).join(id.to_string()))?;
        self.change_pin(name, |pin| pin.contents.push(id))?;
        Ok(id)
    }

    pub fn unpin(&self, name: &str) -> Result<(), StoreError> {
        match self.dir.remove(&named_path(PINS, name)) {
            Err(error) if !is_gone(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn change_pin(&self, name: &str, change: impl FnOnce(&mut Pin)) -> Result<(), StoreError> {
        let path = named_path(PINS, name);
        let mut pin = self.read_pin(&path)?;
        change(&mut pin);
        Ok(self.write(&path, &postcard::to_stdvec(&pin)?, true)?)
    }

    fn read_pin(&self, path: &Path) -> Result<Pin, StoreError> {
        match self.dir.read(path, 64 << 20) {
            Err(error) if is_gone(&error) => Ok(Pin::default()),
            bytes => Ok(postcard::from_bytes(&bytes?)?),
        }
    }

    /// All pins as one.
    pub(super) fn pinned(&self) -> Result<Pin, StoreError> {
        let mut all = Pin::default();
        for path in self.list(PINS)? {
            let pin = self.read_pin(&path)?;
            all.checkpoints.extend(pin.checkpoints);
            all.contents.extend(pin.contents);
        }
        Ok(all)
    }
}
