//! Locates and parses the files in which an agent looks for keys.

use std::{
    collections::BTreeSet,
    io::Read,
    path::{Path, PathBuf},
};

use secrecy::zeroize::{Zeroize, Zeroizing};
use serde_json::{Map, Value};

use super::found::{Found, Target};
use crate::{
    host::{Host, taint::Taint},
    policy::{
        agent_keys::KeyFile,
        dotenv,
        expand::expand,
        settings_format::Format,
        wildcard::{glob_matches, matches_any},
    },
    sys::read::{open_real, paths_in},
};

const LARGEST_FILE: u64 = 128 << 20;
/// For a file that a jail could have written. Parsed, a crafted one takes many times its size.
const LARGEST_TAINTED: u64 = 1 << 20;

pub struct SettingsFile<'a> {
    pub path: PathBuf,
    pub fields: &'a KeyFile,
    pub kind: Kind,
    pub settings: Value,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Settings,
    Dotenv,
    /// No file, but the variables that the agent reads.
    Variables,
}

/// The files that the first entry of `from` with any names.
pub fn paths(host: &Host, from: &[String]) -> Vec<PathBuf> {
    // A relative path in a variable would name something that the jail can write.
    let spelled = from.iter().filter_map(|text| expand(text, &host.variables).ok());
    let mut matches = spelled.filter(|path| path.is_absolute()).map(|path| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        let mut found = match path.parent().filter(|_| name.contains(&b'*')) {
            Some(dir) => Vec::from_iter(paths_in(dir).filter(|other| {
                glob_matches(name, other.file_name().unwrap_or_default().as_encoded_bytes())
            })),
            None => vec![path.clone()],
        };
        // A Python environment is often a directory called `.env`.
        found.retain(|path| path.is_file());
        // A pattern for settings must not take their backups for dotenv files.
        found.retain(|other| *other == path || Format::of(&other.to_string_lossy()).is_some());
        found.sort();
        found
    });
    matches.find(|found| !found.is_empty()).unwrap_or_default()
}

/// The variables that the project's own dotenv files set. Their values are never used.
pub fn names_in_project(host: &Host, taint: &Taint, files: &[String]) -> BTreeSet<String> {
    let dirs = host.directory.ancestors().take_while(|dir| taint.writable_root(dir).is_some());
    let paths = dirs.flat_map(|dir| files.iter().map(move |file| dir.join(file)));
    let mut names = BTreeSet::new();
    for text in paths.filter_map(|path| read(taint, &path).ok()) {
        for (name, mut value) in dotenv::values(&text) {
            value.zeroize();
            names.insert(name.into());
        }
    }
    names
}

/// The buffer is made at its full size, so that no copy of a key is left behind as it grows.
fn read(taint: &Taint, path: &Path) -> Result<Zeroizing<String>, String> {
    let real = taint.follow(path).map_err(|why| why.to_string())?;
    let limit = if taint.check(path).is_ok() { LARGEST_FILE } else { LARGEST_TAINTED };
    let file = open_real(&real).map_err(|error| error.to_string())?;
    let size = file.metadata().map_err(|error| error.to_string())?.len();
    if size > limit {
        return Err(format!("it is larger than {} MiB", limit >> 20));
    }
    let mut content = Zeroizing::new(Vec::with_capacity(size as usize + 64));
    file.take(limit).read_to_end(&mut content).map_err(|error| error.to_string())?;
    if content.contains(&0) {
        return Err("it is not UTF-8 text; save it in that encoding".into());
    }
    // A comment may be in another encoding.
    Ok(Zeroizing::new(String::from_utf8_lossy(&content).into_owned()))
}

impl<'a> SettingsFile<'a> {
    /// `None` if it holds none of the fields.
    pub fn read(taint: &Taint, path: &Path, fields: &'a KeyFile) -> Result<Option<Self>, String> {
        let text = read(taint, path)?;
        let (kind, settings) = match Format::of(&path.to_string_lossy()) {
            Some(_) if !fields.may_be_in(&text) => return Ok(None),
            Some(format) => {
                (Kind::Settings, format.parse(text.as_bytes()).ok_or("its syntax is wrong")?)
            }
            None => {
                let pairs = dotenv::values(&text).into_iter();
                (Kind::Dotenv, pairs.collect())
            }
        };
        Ok(Some(Self { path: path.into(), fields, kind, settings }))
    }

    pub fn of_variables(found: &Found, host: &Host, reads: &[String], fields: &'a KeyFile) -> Self {
        let of_shell = host.variables.keys().filter_map(|name| name.to_str());
        let names = of_shell.chain(found.variables.keys().map(String::as_str));
        let table: Map<_, _> = names
            .filter(|name| matches_any(reads, name))
            .filter_map(|name| Some((name.into(), found.variable(host, name)?.into())))
            .collect();
        let path = "your variables".into();
        Self { path, fields, kind: Kind::Variables, settings: table.into() }
    }

    /// Where the jail gets the value at these keys.
    pub fn target(&self, keys: Vec<String>) -> Target {
        match self.kind {
            Kind::Settings => Target::Setting(self.path.clone(), keys),
            Kind::Dotenv | Kind::Variables => Target::Variable(keys.concat()),
        }
    }
}

/// The policy is made before init is forked, and init should inherit no key.
impl Drop for SettingsFile<'_> {
    fn drop(&mut self) {
        let mut pending = vec![&mut self.settings];
        while let Some(value) = pending.pop() {
            match value {
                Value::String(text) => text.zeroize(),
                Value::Array(items) => pending.extend(items),
                Value::Object(table) => pending.extend(table.values_mut()),
                _ => {}
            }
        }
    }
}
