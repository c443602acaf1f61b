//! Decides what to write, from the host's file, the jail's, and the base that both started from.
//! What a jail has changed is never replaced or removed.

use std::{collections::BTreeMap, io};

use serde_json::{Value, json};

use super::{
    Seeding,
    document::{Format, merge},
    file::Existing,
    filter::filter,
    hash,
    manifest::{Base, Copied, Manifest, Version},
    report::{Report, list},
    walk::{Entry, Walk},
    watch::{MISSING, Stamp, UNSETTLED},
};
use crate::sys::{dir::Dir, read::read_bounded};

const LARGEST_SETTINGS: u64 = 128 << 20;
/// Parsed, a crafted file takes many times its size.
const LARGEST_JAILED_SETTINGS: u64 = 8 << 20;

pub const CONFLICT: &str = "changed both on the host and in the jail; the jail's version stays, and \
                        the host's lies beside it as NAME.from-host";
const LEFT_OUT: &str = "secrets are left out of the jail's settings; log in inside, or pass a \
                        variable with --env NAME";
const UNCOMMENTED: &str = "the host's changes were merged in without the comments; the jail's \
                           earlier version lies beside it as NAME.before-merge";

/// What has a copy's name in the private state.
enum Inside {
    Missing,
    File(Vec<u8>),
    /// A link, a FIFO, a huge file: the jail's work in any case.
    Other,
}

impl Inside {
    fn read(state: &Dir, path: &str, limit: u64) -> io::Result<Self> {
        match state.stat(path.as_ref()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::Missing),
            Err(error) => Err(error),
            Ok(stat) if stat.st_size as u64 > limit => Ok(Self::Other),
            Ok(_) => Ok(state.read(path.as_ref(), limit).map_or(Self::Other, Self::File)),
        }
    }
}

impl Walk<'_> {
    /// Without an `entry`, the settings are just those that the seed sets.
    pub fn copy_settings(&mut self, path: &str, entry: Option<&Entry>, format: Format) {
        let (seeding, seed) = (self.seeding, self.source.seed);
        let project = seeding.project.first().filter(|_| !seed.by_project.is_empty());
        let project = project.map(|path| path.to_string_lossy().into_owned()).unwrap_or_default();
        let stamp = match entry.map_or(MISSING, |entry| entry.stamp) {
            UNSETTLED => UNSETTLED,
            stamp => hash((stamp, &project)),
        };
        self.update(path, stamp, |walk, to| {
            let content = entry.map_or(Some(Vec::new()), |it| walk.read(it, LARGEST_SETTINGS))?;
            let Some(mut host) = format.parse(&content) else {
                walk.skip(path, "its syntax is wrong, so secrets cannot be told from settings");
                return None;
            };
            let secrets = filter(&mut host, seed, &|path| seeding.in_project(path));
            if !secrets.is_empty() {
                walk.remark(LEFT_OUT, format_args!("~/{to} ({})", list(&secrets)));
            }
            let mut bases = match walk.manifest.copies.get(to).map(|copied| &copied.base) {
                Some(Base::Settings(bases)) => bases.clone(),
                _ => BTreeMap::new(),
            };
            let base = bases.get(&project);
            if base != Some(&host)
                && let Err(error) = write_settings(seeding, to, format, base, &host, walk.report)
            {
                return Some(Err(error));
            }
            bases.insert(project, host);
            Some(Ok(Base::Settings(bases).into()))
        });
    }

    /// Calls `copy` unless the host's file is as it was. `copy` gives nothing if it skips the file;
    /// an earlier copy then stays.
    pub fn update(
        &mut self,
        path: &str,
        stamp: Stamp,
        copy: impl FnOnce(&mut Self, &str) -> Option<io::Result<Version>>,
    ) {
        let (to, seed) = (self.destination(path), self.source.id);
        if let Some(copied) = self.manifest.copies.get_mut(&to) {
            copied.found = true;
            if stamp != UNSETTLED && (copied.stamp, copied.seed) == (stamp, seed) {
                return;
            }
        }
        match copy(self, &to) {
            None => {}
            Some(Ok(Version { base, progress })) => {
                self.manifest
                    .copies
                    .insert(to, Copied { seed, stamp, base, progress, found: true });
            }
            Some(Err(error)) => self.failed(&to, &error),
        }
    }

    pub fn failed(&mut self, to: &str, error: &io::Error) {
        let fate = format_args!("cannot write in the jail's home, and will try again ({error})");
        self.report.add(fate, format_args!("~/{to}"));
        self.watch("", UNSETTLED);
    }

    fn read(&mut self, entry: &Entry, limit: u64) -> Option<Vec<u8>> {
        let content = if entry.metadata.len() > limit {
            Err(io::Error::other(format!("it is larger than {} MiB", limit >> 20)))
        } else {
            self.open(entry).and_then(|file| read_bounded(file, limit))
        };
        content.map_err(|error| self.skip(&entry.path, error)).ok()
    }
}

fn write_settings(
    seeding: &Seeding,
    to: &str,
    format: Format,
    base: Option<&Value>,
    host: &Value,
    report: &mut Report,
) -> io::Result<()> {
    let write = |suffix: &str, content: &[u8]| {
        seeding.state.write(format!("{to}{suffix}").as_ref(), content, 0o600)
    };
    let content = match Inside::read(seeding.state, to, LARGEST_JAILED_SETTINGS)? {
        Inside::Missing => return write("", &format.render(host)?),
        Inside::File(content) => Some(content),
        Inside::Other => None,
    };
    let Some((inside, content)) = content.and_then(|text| Some((format.parse(&text)?, text)))
    else {
        report.add(CONFLICT, format_args!("~/{to}"));
        return write(".from-host", &format.render(host)?);
    };
    let (merged, conflicts) = merge(base, host, &inside);
    if !conflicts.is_empty() {
        write(".from-host", &format.render(host)?)?;
        report.add(CONFLICT, format_args!("~/{to} ({})", list(&conflicts)));
    }
    if merged != inside {
        let merged = format.render(&merged)?;
        if format.has_comments(&content, &inside) {
            write(".before-merge", &content)?;
            report.add(UNCOMMENTED, format_args!("~/{to}"));
        }
        write("", &merged)?;
    }
    Ok(())
}

/// Takes back what the host no longer has, as far as the jail has left it alone.
pub fn withdraw(seeding: &Seeding, manifest: &mut Manifest, unwalked: &[u64], report: &mut Report) {
    let state = seeding.state;
    manifest.copies.retain(|to, copied| {
        if copied.found || unwalked.contains(&copied.seed) {
            return true;
        }
        let result = match (&copied.base, Format::of(to)) {
            (Base::Conversation(_), _) => return true,
            (Base::File(old), _) => match Existing::at(state, to) {
                Ok(Existing::File { digest, .. }) if digest == *old => state.remove(to.as_ref()),
                _ => Ok(()),
            },
            (Base::Settings(bases), Some(format)) => {
                bases.values().try_for_each(|base| withdraw_settings(state, to, format, base))
            }
            (Base::Settings(_), None) => Ok(()),
        };
        if let Err(error) = &result {
            let fate = format_args!("gone from the host, but not from the jail ({error})");
            report.add(fate, format_args!("~/{to}"));
        }
        result.is_err()
    });
}

fn withdraw_settings(state: &Dir, to: &str, format: Format, base: &Value) -> io::Result<()> {
    let Ok(Inside::File(content)) = Inside::read(state, to, LARGEST_JAILED_SETTINGS) else {
        return Ok(());
    };
    match format.parse(&content) {
        Some(inside) if format.has_comments(&content, &inside) => Ok(()),
        Some(inside) if inside == *base => state.remove(to.as_ref()),
        Some(inside) => {
            let (rest, _) = merge(Some(base), &json!({}), &inside);
            state.write(to.as_ref(), &format.render(&rest)?, 0o600)
        }
        None => Ok(()),
    }
}
