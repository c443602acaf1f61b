//! Reserves disk space for the next version of a login file. A refresh token may work only once,
//! so new tokens are asked for only when they can be saved.

use std::{
    fs::{self, File},
    io::{self, Seek, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use crate::{
    sys::random,
    text::{escaped, hex, say_at_once},
};

/// What is set aside on the disk for new tokens before they are asked for.
const RESERVE: usize = 64 << 10;

/// The next version of a file, for which there is known to be room.
pub struct ReservedFile {
    file: File,
    path: Option<PathBuf>,
}

impl ReservedFile {
    pub fn reserve(beside: &Path) -> io::Result<Self> {
        let path = beside.with_extension(format!("new-{}", hex(&random::<4>()?)));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let mut draft = Self { file, path: Some(path) };
        let old = fs::metadata(beside)?;
        if draft.file.metadata()?.uid() != old.uid() {
            std::os::unix::fs::fchown(&draft.file, Some(old.uid()), Some(old.gid()))?;
        }
        draft.file.write_all(&vec![b' '; old.len() as usize + RESERVE])?;
        draft.file.sync_all()?;
        Ok(draft)
    }

    pub fn save(mut self, content: &[u8], path: &Path) -> io::Result<()> {
        // From here on the draft may hold the only valid token, so it is never removed.
        let draft = self.path.take().ok_or(io::ErrorKind::NotFound)?;
        self.file.rewind()?;
        self.file.write_all(content)?;
        self.file.set_len(content.len() as u64)?;
        self.file.sync_all()?;
        // A file that is a mount point, as in a container, cannot be replaced.
        let saved = fs::rename(&draft, path)
            .or_else(|_| fs::write(path, content).and_then(|()| fs::remove_file(&draft)));
        saved.inspect_err(|error| {
            say_at_once(format_args!(
                "your renewed login is in {}; move it to {} ({error})",
                escaped(&draft),
                escaped(path)
            ))
        })
    }
}

impl Drop for ReservedFile {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            fs::remove_file(path).ok();
        }
    }
}
