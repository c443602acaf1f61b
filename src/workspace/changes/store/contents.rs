//! Reads contents, and checks each against its id.

use std::{
    fs::File,
    io::{self, Write},
};

use super::{
    directory::{BigFile, Store, is_gone},
    error::StoreError,
    id::ContentId,
};
use crate::sys::modes::open_own_file;

impl Store {
    /// Whether the store has the content. Only reading it shows whether it is sound.
    pub fn has(&self, id: ContentId) -> bool {
        let index = self.index();
        index.is_ok_and(|index| index.packed.contains_key(&id) || index.files.contains_key(&id))
    }

    pub fn read(&self, id: ContentId) -> Result<Vec<u8>, StoreError> {
        let mut content = Vec::new();
        self.copy_to(id, &mut content)?;
        Ok(content)
    }

    /// After an error, what was written is not the content.
    pub fn copy_to(&self, id: ContentId, copy: &mut impl Write) -> Result<(), StoreError> {
        match self.copy_by_index(id, copy) {
            Err(StoreError::Missing) => {
                // Another process may have added it, or moved it to a new pack.
                self.forget_index();
                self.copy_by_index(id, copy)
            }
            result => result,
        }
    }

    fn copy_by_index(&self, id: ContentId, copy: &mut impl Write) -> Result<(), StoreError> {
        let index = self.index()?;
        if let Some(&(number, span)) = index.packed.get(&id) {
            let pack = self.dir.file(&index.packs[number as usize]);
            let content = pack.and_then(|pack| span.read(&pack)).map_err(missing_if_gone)?;
            if ContentId::of(&content) != id {
                return Err(StoreError::Damaged);
            }
            return Ok(copy.write_all(&content)?);
        }
        let files = index.files.get(&id).map_or(&[][..], Vec::as_slice);
        let is_sound = |file: &&BigFile| {
            let found = self.open_big(file).and_then(ContentId::of_reader);
            found.is_ok_and(|(found, _)| found == id)
        };
        let (last, others) = files.split_last().ok_or(StoreError::Missing)?;
        let file = others.iter().find(is_sound).unwrap_or(last);
        let (found, _) = ContentId::of_copy(self.open_big(file).map_err(missing_if_gone)?, copy)?;
        if found == id { Ok(()) } else { Err(StoreError::Damaged) }
    }

    /// A hard link has whatever mode the jail gave the project's file.
    fn open_big(&self, file: &BigFile) -> io::Result<File> {
        open_own_file(&self.dir, &file.path)
    }
}

fn missing_if_gone(error: io::Error) -> StoreError {
    if is_gone(&error) { StoreError::Missing } else { error.into() }
}
