//! Finds what the command and `PATH` need in order to work, wherever they were installed.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::fs::FileType;

use super::Context;
use crate::{
    host::{DEFAULT_PATH, project::too_wide},
    policy::{
        files::{Access, FileRule},
        source::Source,
    },
    sys::dir::Dir,
};

include!(concat!(env!("OUT_DIR"), "/software.rs"));

/// Read-only grants for the directories on `PATH`, and for `program` with its interpreter.
pub(super) fn needed(context: &Context, program: Option<&Path>) -> Vec<FileRule> {
    let path = context.host.variable("PATH").unwrap_or(DEFAULT_PATH.as_ref());
    let dirs: Vec<_> = std::env::split_paths(path).filter(|dir| dir.is_absolute()).collect();
    let mut finder = Finder { context, dirs: &dirs, found: BTreeSet::new() };
    let mut rules = Vec::new();
    let mut flush = |finder: &mut Finder, origin| {
        let source = Source::built_in(origin);
        let found = std::mem::take(&mut finder.found);
        rules.extend(
            found.into_iter().map(|path| FileRule::new(Access::Read, path, source.clone())),
        );
    };
    dirs.iter().for_each(|dir| finder.add_bin(dir, 0));
    flush(&mut finder, "$PATH");
    program.into_iter().for_each(|program| finder.add_program(program, 0));
    flush(&mut finder, "the command's installation");
    rules
}

/// How many interpreters deep a program is followed.
const MAX_DEPTH: usize = 4;

struct Finder<'a> {
    context: &'a Context<'a>,
    dirs: &'a [PathBuf],
    found: BTreeSet<PathBuf>,
}

fn is_system(path: &Path) -> bool {
    path.starts_with("/usr") || path.starts_with("/bin") || path.starts_with("/sbin")
}

impl Finder<'_> {
    /// Whether a real directory may be shown whole: it is no home, and no share of many users.
    fn is_narrow(&self, dir: &Path) -> bool {
        let Context { host, home, project, .. } = self.context;
        dir.components().count() > 2
            && too_wide(host, dir).is_none()
            && !project.path.starts_with(dir)
            && (dir.parent() != home.parent() || !dir.starts_with("/home"))
    }

    fn is_hostile(&self, path: &Path) -> bool {
        self.context.reachable.holder(path).is_some()
    }

    /// Adds a directory of programs, and the installation that it belongs to.
    fn add_bin(&mut self, spelled: &Path, depth: usize) {
        let paths = &self.context.host.paths;
        let dir = paths.resolve(spelled);
        if !dir.is(FileType::Directory) || self.context.reachable.planted(&dir).is_some() {
            return;
        }
        let is_bin = dir.path.ends_with("bin")
            || dir.path.ends_with("sbin")
            || dir.path.ends_with("condabin");
        if is_bin || self.is_narrow(&dir.path) {
            self.found.insert(spelled.into());
        }
        let Some(prefix) = dir.path.parent().filter(|_| is_bin && !is_system(&dir.path)) else {
            return;
        };
        if !self.is_narrow(prefix) || self.is_hostile(&dir.path) {
            return;
        }
        if PREFIX_MARKERS.iter().any(|marker| paths.exists(&prefix.join(marker))) {
            self.found.insert(prefix.into());
            self.add_base_interpreter(prefix, depth);
        } else {
            let parts = PREFIX_PARTS.iter().map(|part| prefix.join(part));
            self.found.extend(parts.filter(|part| paths.entry(part).is_ok()));
        }
    }

    /// A virtual environment runs on the Python from which it was made.
    fn add_base_interpreter(&mut self, prefix: &Path, depth: usize) {
        let settings = Dir::open(prefix).and_then(|dir| dir.read("pyvenv.cfg".as_ref(), 1 << 16));
        let Ok(settings) = settings else { return };
        for line in String::from_utf8_lossy(&settings).lines() {
            match line.split_once('=').map(|(key, value)| (key.trim(), Path::new(value.trim()))) {
                Some(("home", dir)) if dir.is_absolute() && depth < MAX_DEPTH => {
                    self.add_bin(dir, depth + 1)
                }
                _ => {}
            }
        }
        self.add_program(&prefix.join("bin/python"), depth + 1);
    }

    fn add_program(&mut self, name: &Path, depth: usize) {
        let host = self.context.host;
        let places = match name.as_os_str().as_bytes().contains(&b'/') {
            true => std::slice::from_ref(&host.directory),
            false => self.dirs,
        };
        let found = places.iter().map(|dir| dir.join(name)).find_map(|spelled| {
            let real = host.paths.resolve(&spelled);
            let entry = real.entry.ok()?;
            (entry.kind == FileType::RegularFile && entry.mode & 0o111 != 0)
                .then_some((spelled, real))
        });
        let Some((spelled, real)) = found.filter(|_| depth <= MAX_DEPTH) else { return };
        if self.context.reachable.planted(&real).is_some() || self.is_hostile(&real.path) {
            return;
        }
        self.found.insert(spelled);
        self.add_installation(&real.path, depth);
        if let Some(interpreter) = interpreter(&real.path) {
            self.add_program(&interpreter, depth + 1);
        }
    }

    fn add_installation(&mut self, program: &Path, depth: usize) {
        if is_system(program) {
            return;
        }
        let outermost = |name| program.ancestors().filter(|dir| dir.ends_with(name)).last();
        if let Some(prefix) =
            outermost("Cellar").and_then(Path::parent).filter(|dir| self.is_narrow(dir))
        {
            self.found.insert(prefix.into());
        } else if let Some(modules) = outermost("node_modules") {
            // A package's dependencies may lie beside it.
            self.found.insert(modules.into());
        } else if let Some(dir) = program.parent().filter(|dir| dir.ends_with("bin")) {
            self.add_bin(dir, depth);
        }
    }
}

/// The program that a script's `#!` line names, looking through `env`.
fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = [0; 256];
    let length = std::fs::File::open(script).ok()?.read(&mut start).ok()?;
    let line = start[..length].strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let mut program = words.next()?;
    if program.ends_with(b"/env") {
        program = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='))?;
    }
    Some(OsStr::from_bytes(program).into())
}
