//! The package managers that are installed here, and how each is asked for its registries.

use std::{
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::Path,
};

use super::{
    DEFAULT_PATH, Host,
    packages::{names_registry, without_logins},
    taint::{Taint, TrustedPath},
};
use crate::policy::expand::{Variables, expand};

include!(concat!(env!("OUT_DIR"), "/registries.rs"));

/// One that no jail could have written.
pub struct PackageManager {
    pub kind: &'static str,
    pub program: TrustedPath,
    /// A shell script that prints its registries.
    pub question: &'static str,
}

/// The kinds of registry, each of which is a preset.
pub fn kinds() -> impl Iterator<Item = &'static str> {
    KINDS.iter().copied()
}

/// Each program that speaks for this kind, with its question.
fn questions(kind: &str) -> impl Iterator<Item = (&'static str, &'static str)> {
    QUESTIONS.iter().filter_map(move |entry| {
        let rest = entry.strip_prefix(kind)?.strip_prefix(' ')?;
        let (program, question) = rest.split_once(char::is_whitespace)?;
        Some((program.strip_suffix(':')?, question))
    })
}

/// The names of the programs that are asked, as a list in words.
pub fn programs_of(kind: &str) -> String {
    let names = questions(kind).flat_map(|(program, _)| expand(program, &Variables::new()));
    Vec::from_iter(names.map(|name| name.display().to_string())).join(", ")
}

impl PackageManager {
    pub fn find(host: &Host, taint: &Taint, kind: &'static str) -> Vec<Self> {
        let found = questions(kind).filter_map(|(program, question)| {
            let program = taint.find_program(expand(program, &host.variables).ok()?)?;
            Some(Self { kind, program, question })
        });
        found.collect()
    }

    /// Changes when the program is replaced, or is asked in another way.
    pub fn identity(&self) -> String {
        let about = self.program.metadata().ok();
        let stamp = about.map(|it| (it.ino(), it.size(), it.mtime(), it.mtime_nsec()));
        format!("{:?} {stamp:?} {}", &*self.program, self.question)
    }
}

/// The variables that say where the tools and their settings are, without `PATH`.
pub fn locating_variables(host: &Host, taint: &Taint) -> Variables {
    let is_safe = |path: &Path| !path.is_absolute() || taint.check(path).is_ok();
    let set = LOCATING_VARIABLES.iter().filter_map(|&name| Some((name, host.variable(name)?)));
    set.filter(|(name, value)| {
        // The jail's home is an empty one.
        *name == "HOME" || std::env::split_paths(value).all(|path| is_safe(&path))
    })
    .map(|(name, value)| (name.into(), value.into()))
    .collect()
}

/// All variables of the jail in which they are asked.
pub fn environment(host: &Host, taint: &Taint) -> Variables {
    let mut variables = locating_variables(host, taint);
    for (name, value) in host.variables.iter().filter(|(name, _)| names_registry(name.as_bytes())) {
        variables.insert(name.clone(), without_logins(&value.to_string_lossy()).into());
    }
    let dirs = taint.path_dirs().map(|dir| dir.as_os_str().to_owned());
    let path = Vec::from_iter(dirs.chain([DEFAULT_PATH.into()])).join(OsStr::new(":"));
    variables.insert("PATH".into(), path);
    variables
}

/// Whether a directory of this name leads to a part of an installation that a tool runs.
pub fn is_software_dir(name: &OsStr) -> bool {
    SOFTWARE_DIRS.iter().any(|known| name == *known)
        || name.as_bytes().iter().any(u8::is_ascii_digit)
}
