//! Picks this project's conversations out of an agent's store.
//!
//! A conversation is copied only if it names the project as its directory. Those of other
//! projects are read once, and are not checked at later launches.

use std::{
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::Value;

use super::{
    hash::hash,
    walk::{HostEntry, Walk, join},
};
use crate::{
    policy::{
        seed::{Conversations, Layout},
        settings_format::Format,
        wildcard::matches_any,
    },
    sys::read::read_bounded,
};

/// How far into a file its directory is looked for. A first message can hold images.
const LONGEST_HEAD: u64 = 32 << 20;
/// Agents shorten a longer directory name and end it with a hash.
const LONGEST_NAME: usize = 200;
/// How long after its last change a conversation that names no directory may yet do so.
const UNDECIDED_TIME: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Ours,
    Foreign,
    Unknown,
}

impl Walk<'_> {
    pub fn conversations(&mut self, rules: &Conversations) {
        let Some(top) = self.find("") else { return };
        match rules.layout {
            Layout::ByDate => self.dated(&top, true, rules),
            Layout::ByPath => self.names(&top).iter().for_each(|name| self.by_path(name, rules)),
            Layout::Labelled => self.names(&top).iter().for_each(|name| self.labelled(name, rules)),
        }
    }

    /// Only the latest directory of each level gains entries, so only that one is watched.
    fn dated(&mut self, directory: &HostEntry, is_latest: bool, rules: &Conversations) {
        let (dates, files): (Vec<_>, Vec<_>) = (self.names(directory).into_iter())
            .partition(|name| name.bytes().all(|byte| byte.is_ascii_digit()));
        for name in files.iter().filter(|name| matches_any(&[&rules.file], name)) {
            self.conversation(&join(&directory.path, name), rules);
        }
        for name in dates.iter().filter(|_| directory.path.matches('/').count() < 2) {
            let path = join(&directory.path, name);
            let is_latest = is_latest && Some(name) == dates.last();
            if let Some(child) = if is_latest { self.find(&path) } else { self.look(&path) } {
                self.dated(&child, is_latest, rules);
            }
        }
    }

    /// The name only narrows the search, since `/a/b-c` and `/a/b/c` get the same one. Whatever
    /// lies beside the conversations, such as memories, is copied unless another project uses it.
    fn by_path(&mut self, name: &str, rules: &Conversations) {
        let projects: Vec<_> =
            self.seeding.project.iter().map(|path| dashed(&path.to_string_lossy())).collect();
        if !projects.iter().any(|project| may_lie_in(name, project)) {
            return;
        }
        let Some(directory) = self.find(name).filter(|entry| entry.metadata.is_dir()) else {
            return;
        };
        let mut others = self.names(&directory);
        if let Some((inner, _)) = rules.file.split_once('/')
            && let Some(entry) = self.find(&join(name, inner))
        {
            others.retain(|other| other != inner);
            others.extend(self.names(&entry).iter().map(|file| join(inner, file)));
        }
        let files: Vec<_> =
            others.extract_if(.., |path| matches_any(&[&rules.file], path)).collect();
        let owners: Vec<_> =
            files.iter().map(|file| self.conversation(&join(name, file), rules)).collect();
        let is_ours = owners.contains(&Owner::Ours) || projects.iter().any(|ours| ours == name);
        if is_ours && !owners.contains(&Owner::Foreign) {
            for other in others {
                if let Some(entry) = self.find(&join(name, &other)) {
                    self.tree(&entry);
                }
            }
        }
    }

    fn labelled(&mut self, name: &str, rules: &Conversations) {
        let label = join(name, &rules.file);
        if self.manifest.foreign.contains(&self.foreign_key(&label)) {
            return;
        }
        let Some(directory) = self.look(name).filter(|entry| entry.metadata.is_dir()) else {
            return;
        };
        let is_labelled = self.host_path(&label).exists();
        if is_labelled && matches!(self.judge(&label, rules), (Owner::Ours, _)) {
            self.watch(name, directory.stamp);
            self.tree(&directory);
        } else if !is_labelled && is_recent(&directory) {
            self.watch(name, directory.stamp);
        }
    }

    fn conversation(&mut self, path: &str, rules: &Conversations) -> Owner {
        let (owner, entry) = self.judge(path, rules);
        if let Some(entry) = entry {
            self.watch(path, entry.stamp);
            self.copy_file(&entry);
        }
        owner
    }

    /// Whose a file is, with the file itself if it is ours.
    fn judge(&mut self, path: &str, rules: &Conversations) -> (Owner, Option<HostEntry>) {
        let key = self.foreign_key(path);
        if self.manifest.foreign.contains(&key) {
            return (Owner::Foreign, None);
        }
        let Some(entry) = self.look(path) else { return (Owner::Unknown, None) };
        match self.stated_directory(&entry, rules) {
            Some(directory) if self.seeding.in_project(&directory) => (Owner::Ours, Some(entry)),
            Some(_) => {
                self.manifest.foreign.insert(key);
                (Owner::Foreign, None)
            }
            None => {
                if is_recent(&entry) {
                    self.watch(path, entry.stamp);
                }
                (Owner::Unknown, None)
            }
        }
    }

    fn foreign_key(&self, path: &str) -> u64 {
        hash((self.seeding.project, &self.source.from, path))
    }

    fn stated_directory(&self, entry: &HostEntry, rules: &Conversations) -> Option<PathBuf> {
        let file = self.open(entry).ok()?;
        let pick = |value: Value, pointer: &str| Some(value.pointer(pointer)?.as_str()?.into());
        let stated: PathBuf = match (&rules.directory, Format::of(&entry.path)) {
            (None, _) => str::from_utf8(&read_bounded(file, 4096).ok()?).ok()?.trim().into(),
            (Some(pointer), Some(format)) => {
                pick(format.parse(&read_bounded(file, LONGEST_HEAD).ok()?)?, pointer)?
            }
            (Some(pointer), None) => (BufReader::new(file.take(LONGEST_HEAD)).split(b'\n'))
                .map_while(Result::ok)
                .find_map(|line| pick(serde_json::from_slice(&line).ok()?, pointer))?,
        };
        Some(stated).filter(|path| Path::is_absolute(path))
    }
}

fn is_recent(entry: &HostEntry) -> bool {
    entry
        .metadata
        .modified()
        .is_ok_and(|time| !time.elapsed().is_ok_and(|age| age > UNDECIDED_TIME))
}

/// A dash for each UTF-16 unit that is no ASCII letter or digit, as agents in JavaScript write it.
fn dashed(text: &str) -> String {
    let plain = |unit| u8::try_from(unit).ok().filter(u8::is_ascii_alphanumeric);
    text.encode_utf16().map(|unit| char::from(plain(unit).unwrap_or(b'-'))).collect()
}

/// Whether a directory's name starts with the words of a project's [`dashed`] path.
fn may_lie_in(name: &str, project: &str) -> bool {
    fn words(text: &str) -> impl Iterator<Item = &str> {
        text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty())
    }
    let mut found = words(name);
    name.starts_with(project.get(..LONGEST_NAME).unwrap_or("/"))
        || words(project).all(|word| found.next() == Some(word))
}
