//! Finds the host's files of one seed, and notes each path that it looks at.

use std::{
    collections::BTreeSet,
    fmt::Display,
    fs::{self, File, Metadata},
    io,
    path::{Path, PathBuf},
};

use super::{
    context::{SeedSource, Seeding},
    hash::hash,
    manifest::Manifest,
    notices::Notices,
    stamps::{self, Stamp, WatchList},
};
use crate::{
    policy::{settings_format::Format, wildcard::matches_any},
    sys::dir::{Dir, relative},
};

include!(concat!(env!("OUT_DIR"), "/seeding.rs"));

/// Stops a link to something vast, such as a data set, from filling the disk.
const MOST_ENTRIES: usize = 50_000;

pub struct Walk<'a> {
    pub seeding: &'a Seeding<'a>,
    pub source: &'a SeedSource<'a>,
    pub manifest: &'a mut Manifest,
    pub notices: &'a mut Notices,
    root: &'a Dir,
    watched: WatchList,
    remarks: BTreeSet<u64>,
    /// The directories being walked, to notice a link back to one of them.
    ancestors: Vec<PathBuf>,
    entries: usize,
}

/// Something that exists on the host and that the policy lets us read.
pub struct HostEntry {
    /// Below the seed's `from`.
    pub path: String,
    pub real: PathBuf,
    pub metadata: Metadata,
    pub stamp: Stamp,
}

impl<'a> Walk<'a> {
    pub fn new(
        seeding: &'a Seeding,
        source: &'a SeedSource,
        root: &'a Dir,
        manifest: &'a mut Manifest,
        notices: &'a mut Notices,
    ) -> Self {
        let (watched, remarks, ancestors) = Default::default();
        Self { seeding, source, manifest, notices, root, watched, remarks, ancestors, entries: 0 }
    }

    pub fn run(mut self) -> WatchList {
        let seed = self.source.seed;
        if let Some(rules) = &seed.conversations {
            self.conversations(rules);
        } else if let Some(rules) = &seed.database {
            self.database(rules);
        } else if seed.only.is_empty() {
            self.named("");
        } else {
            self.chosen_names().iter().for_each(|name| self.named(name));
        }
        self.manifest.told.insert(self.source.id, self.remarks);
        self.watched
    }

    /// An agent's directory changes whenever it runs, so it is listed only for a pattern's sake.
    fn chosen_names(&mut self) -> Vec<String> {
        let only = &self.source.seed.only;
        let mut names: Vec<_> = only.iter().filter(|name| !name.contains('*')).cloned().collect();
        if names.len() < only.len()
            && let Some(top) = self.find("")
        {
            names.extend(self.names(&top).into_iter().filter(|name| matches_any(only, name)));
        }
        names.sort();
        names.dedup();
        names
    }

    /// Copies what the seed itself names.
    fn named(&mut self, path: &str) {
        let format = self.format(path);
        match (self.find(path), format) {
            (Some(entry), Some(format)) if entry.metadata.is_file() => {
                self.copy_settings(path, Some(&entry), format);
            }
            (Some(entry), _) => self.tree(&entry),
            (None, Some(format)) if !self.source.seed.set.is_empty() => {
                self.copy_settings(path, None, format);
            }
            (None, _) => {}
        }
    }

    pub fn tree(&mut self, entry: &HostEntry) {
        let format = self.format(&entry.path);
        match format.filter(|_| matches_any(&self.source.seed.settings, &entry.path)) {
            _ if entry.metadata.is_dir() => self.directory(entry),
            _ if !entry.metadata.is_file() => {}
            Some(format) => self.copy_settings(&entry.path, Some(entry), format),
            None => self.copy_file(entry),
        }
    }

    fn directory(&mut self, entry: &HostEntry) {
        if self.ancestors.iter().any(|ancestor| ancestor.starts_with(&entry.real)) {
            return self.skip(&entry.path, "a link leads back to a directory above it");
        }
        self.ancestors.push(entry.real.clone());
        for name in self.names(entry).iter().filter(|name| !matches_any(IGNORED, name)) {
            self.entries += 1;
            if self.entries > MOST_ENTRIES {
                self.skip(&entry.path, format_args!("a seed holds at most {MOST_ENTRIES} files"));
                break;
            }
            if let Some(child) = self.find(&join(&entry.path, name)) {
                self.tree(&child);
            }
        }
        self.ancestors.pop();
    }

    /// Looks a path up, and has later launches check it.
    pub fn find(&mut self, path: &str) -> Option<HostEntry> {
        self.look(path).inspect(|entry| self.watch(path, entry.stamp))
    }

    /// Looks a path up. Later launches check it only if it was missing or refused.
    pub fn look(&mut self, path: &str) -> Option<HostEntry> {
        if matches_any(&self.source.seed.except, path) {
            return None;
        }
        let host = self.host_path(path);
        let metadata = match fs::metadata(&host) {
            Ok(metadata) => metadata,
            Err(error) => {
                if !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) {
                    self.skip(path, error);
                }
                self.watch(path, stamps::MISSING);
                return None;
            }
        };
        let Some(real) = (self.seeding.resolve)(&host) else {
            self.skip(path, "the policy hides it, or a jail could have made a link on its way");
            self.watch(path, stamps::REFUSED);
            return None;
        };
        let stamp = stamps::stamp(&metadata);
        let is_credential = |path: &Path| {
            path.file_name().is_some_and(|name| matches_any(CREDENTIALS, name.as_encoded_bytes()))
        };
        if metadata.is_file() && (is_credential(&host) || is_credential(&real)) {
            self.skip(path, "a file of this name holds credentials");
            self.watch(path, stamp);
            return None;
        }
        Some(HostEntry { path: path.into(), real, metadata, stamp })
    }

    pub fn watch(&mut self, path: &str, stamp: Stamp) {
        let is_unwatched =
            matches_any(UNWATCHED, path) || matches_any(&self.source.seed.unwatched, path);
        if !is_unwatched {
            self.watched.push(&self.host_path(path), stamp);
        }
    }

    /// A directory's names, in order.
    pub fn names(&mut self, directory: &HostEntry) -> Vec<String> {
        let list = || -> io::Result<Vec<_>> {
            self.root.dir(relative(&directory.real))?.entries()?.collect()
        };
        let entries = list().unwrap_or_else(|error| {
            self.skip(&directory.path, error);
            Vec::new()
        });
        let mut names = Vec::new();
        for (name, _) in entries {
            match name.into_string() {
                Ok(name) => names.push(name),
                Err(name) => {
                    let path = join(&directory.path, &name.to_string_lossy());
                    self.skip(&path, "the name is not UTF-8");
                }
            }
        }
        names.sort();
        names
    }

    /// Follows no link, so a path that was changed since it was resolved leads nowhere.
    pub fn open(&self, entry: &HostEntry) -> io::Result<File> {
        self.root.file(relative(&entry.real))
    }

    pub fn skip(&mut self, path: &str, cause: impl Display) {
        let host = self.host_path(path);
        self.remark(&format!("not copied into the jail ({cause})"), host.display());
    }

    /// Tells the user of a lasting condition, unless the previous walk already did.
    pub fn remark(&mut self, outcome: &str, subject: impl Display) {
        let remark = hash((outcome, subject.to_string()));
        let is_told =
            self.manifest.told.get(&self.source.id).is_some_and(|told| told.contains(&remark));
        if self.remarks.insert(remark) && !is_told {
            self.notices.add(outcome, subject);
        }
    }

    pub fn host_path(&self, path: &str) -> PathBuf {
        if path.is_empty() { self.source.from.clone() } else { self.source.from.join(path) }
    }

    /// Where the copy goes, below the jail's home.
    pub fn destination(&self, path: &str) -> String {
        join(self.source.seed.to.relative(), path)
    }

    fn format(&self, path: &str) -> Option<Format> {
        Format::of(&self.destination(path))
    }
}

pub fn join(directory: &str, name: &str) -> String {
    let slash = if directory.is_empty() || name.is_empty() { "" } else { "/" };
    format!("{directory}{slash}{name}")
}
