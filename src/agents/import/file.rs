//! Copies one file that is not settings, without its secrets and without holding it in memory.
//! What a jail has changed is never replaced.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::MetadataExt,
};

use sha2::{Digest, Sha256};

use super::{
    append::{self, Progress},
    manifest::{Base, Version},
    notices::CONFLICT,
    partial_copy::PartialCopy,
    stamps::identify,
    stream::{Findings, Scrubber},
    walk::{HostEntry, Walk},
};
use crate::{sys::dir::Dir, text::hex};

const LARGEST_FILE: u64 = 512 << 20;

enum CopyError {
    /// The host's file is skipped, and the user told why.
    Host(io::Error),
    /// The private state could not be written, and the next launch tries again.
    State(io::Error),
}

impl From<io::Error> for CopyError {
    fn from(error: io::Error) -> Self {
        Self::State(error)
    }
}

/// What has a copy's name in the private state.
pub enum Existing {
    Missing,
    File {
        digest: String,
        metadata: std::fs::Metadata,
    },
    /// A link, a FIFO, a huge file: the jail's work in any case.
    Other,
}

impl Existing {
    pub fn at(state: &Dir, path: &str) -> io::Result<Self> {
        let read = || {
            let file = state.file(path.as_ref())?;
            let metadata = file.metadata()?;
            io::Result::Ok(Self::File { digest: digest(file.take(LARGEST_FILE + 1))?, metadata })
        };
        match state.stat(path.as_ref()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::Missing),
            Err(error) => Err(error),
            Ok(stat) if stat.st_size as u64 > LARGEST_FILE => Ok(Self::Other),
            Ok(_) => Ok(read().unwrap_or(Self::Other)),
        }
    }
}

/// Where the host's new version goes.
enum Placement {
    /// The copy has this content already.
    Keep,
    /// The host's content is as it was, so whatever the jail did stays.
    Leave,
    Replace,
    PutBeside,
}

impl Walk<'_> {
    pub fn copy_file(&mut self, entry: &HostEntry) {
        self.update(&entry.path, entry.stamp, |walk, to| match walk.copy_content(entry, to) {
            Ok(version) => Some(Ok(version)),
            Err(CopyError::State(error)) => Some(Err(error)),
            Err(CopyError::Host(error)) => {
                walk.skip(&entry.path, error);
                None
            }
        });
    }

    fn copy_content(&mut self, entry: &HostEntry, to: &str) -> Result<Version, CopyError> {
        if entry.metadata.len() > LARGEST_FILE {
            let cause = format!("it is larger than {} MiB", LARGEST_FILE >> 20);
            return Err(CopyError::Host(io::Error::other(cause)));
        }
        let host = self.open(entry).map_err(CopyError::Host)?;
        let earlier = self.manifest.copies.get(to);
        let old = earlier.and_then(|copied| match &copied.base {
            Base::File(digest) | Base::Conversation(digest) => Some(digest.clone()),
            Base::Settings(_) => None,
        });
        let progress = earlier.and_then(|copied| copied.progress.clone());
        // Other rules may find other secrets in the part that was copied.
        let has_same_rules = earlier.is_some_and(|copied| copied.seed == self.source.id);

        if let Some(progress) = progress.as_ref().filter(|_| has_same_rules)
            && progress.is_continued_by(&host, &entry.metadata).map_err(CopyError::Host)?
        {
            if progress.read == entry.metadata.len() {
                let base = Base::Conversation(old.unwrap_or_default());
                return Ok(Version { base, progress: Some(progress.clone()) });
            } else if let Some(copy) = progress.open_copy(self.seeding.state, to) {
                return self.append(entry, to, &host, copy, progress);
            }
        }
        self.copy_whole(entry, to, &host, old.as_deref(), progress.as_ref())
    }

    fn append(
        &mut self,
        entry: &HostEntry,
        to: &str,
        mut host: &File,
        copy: File,
        progress: &Progress,
    ) -> Result<Version, CopyError> {
        io::Seek::seek(&mut host, io::SeekFrom::Start(progress.read)).map_err(CopyError::Host)?;
        let added = host.take(entry.metadata.len() - progress.read);
        let findings =
            self.scrub_into(entry, added, progress.findings, |piece| (&copy).write_all(piece))?;
        copy.set_modified(entry.metadata.modified()?)?;
        if progress.is_beside {
            self.notices.add(CONFLICT, format_args!("~/{to}"));
        }
        let progress =
            Progress::new(host, &entry.metadata, &copy.metadata()?, progress.is_beside, findings);
        Ok(Version { base: Base::Conversation(String::new()), progress })
    }

    fn copy_whole(
        &mut self,
        entry: &HostEntry,
        to: &str,
        host: &File,
        old: Option<&str>,
        progress: Option<&Progress>,
    ) -> Result<Version, CopyError> {
        let state = self.seeding.state;
        let partial = PartialCopy::create(state, 0o600 | (entry.metadata.mode() & 0o100))?;
        let mut hasher = Sha256::new();
        let findings = self.scrub_into(
            entry,
            host.take(entry.metadata.len()),
            Findings::default(),
            |piece| {
                hasher.update(piece);
                (&partial.file).write_all(piece)
            },
        )?;
        // Agents tell the latest conversation by this time.
        partial.file.set_modified(entry.metadata.modified()?)?;
        let new = hex(&hasher.finalize());

        let existing = Existing::at(state, to)?;
        let action = match &existing {
            Existing::File { digest, metadata } if *digest == new => {
                let has_same_mode = (metadata.mode() ^ entry.metadata.mode()) & 0o100 == 0;
                if has_same_mode { Placement::Keep } else { Placement::Replace }
            }
            Existing::File { digest, .. } if Some(digest.as_str()) == old => Placement::Replace,
            Existing::File { digest, metadata }
                if is_ours(digest, metadata, progress, &partial)? =>
            {
                Placement::Replace
            }
            _ if old == Some(&new) => Placement::Leave,
            Existing::Missing => Placement::Replace,
            Existing::File { .. } | Existing::Other => Placement::PutBeside,
        };
        let copy = match (&action, existing) {
            (Placement::Keep, Existing::File { metadata, .. }) => Some(metadata),
            (Placement::Keep | Placement::Leave, _) => None,
            (Placement::Replace, _) => Some(partial.put_at(to)?),
            (Placement::PutBeside, _) => {
                let copy = partial.put_at(&append::beside(to))?;
                self.notices.add(CONFLICT, format_args!("~/{to}"));
                Some(copy)
            }
        };
        if self.source.seed.conversations.is_none() {
            return Ok(Base::File(new).into());
        }
        let is_beside = matches!(action, Placement::PutBeside);
        let progress =
            copy.and_then(|copy| Progress::new(host, &entry.metadata, &copy, is_beside, findings));
        Ok(Version { base: Base::Conversation(new), progress })
    }

    /// Scrubs `source` into `write`. `findings` are those of the file's earlier part.
    fn scrub_into(
        &mut self,
        entry: &HostEntry,
        source: impl Read,
        findings: Findings,
        mut write: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<Findings, CopyError> {
        let mut scrubber = Scrubber::new(source, findings);
        loop {
            let piece = scrubber.next_piece().map_err(CopyError::Host)?;
            if scrubber.findings.has_secret && scrubber.findings.is_binary {
                return Err(CopyError::Host(io::Error::other(
                    "it holds a secret, and is not text",
                )));
            } else if piece.is_empty() {
                break;
            }
            write(&piece)?;
        }
        if scrubber.findings.has_secret {
            let host = self.host_path(&entry.path);
            self.remark("secrets are blanked out in the jail's copy of", host.display());
        }
        Ok(scrubber.findings)
    }
}

/// Whether a copy that was appended to, and so has no digest on record, holds only what we wrote.
/// Either nothing has touched it, or it is the start of the new version, as after an append that
/// was cut short.
fn is_ours(
    its_digest: &str,
    metadata: &std::fs::Metadata,
    progress: Option<&Progress>,
    new: &PartialCopy,
) -> io::Result<bool> {
    let Some(progress) = progress else { return Ok(false) };
    Ok(progress.stamp == identify(metadata)
        || (metadata.len() >= progress.written
            && digest(new.reopen()?.take(metadata.len()))? == its_digest))
}

fn digest(mut content: impl Read) -> io::Result<String> {
    let mut hasher = Sha256::new();
    io::copy(&mut content, &mut hasher)?;
    Ok(hex(&hasher.finalize()))
}
