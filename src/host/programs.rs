//! Finds programs on the caller's `PATH`, and the interpreters of scripts.
//!
//! What is found here may be a jail's work. To run something outside, use `Taint::find_program`.

use std::{
    ffi::OsStr,
    fs::File,
    io::Read,
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::FileType;

use super::{DEFAULT_PATH, Host, shim::is_shim};

impl Host {
    /// The directories on `PATH`. Relative and empty entries are left out, because they depend on
    /// the working directory, which is usually the project.
    pub fn path_dirs(&self) -> impl Iterator<Item = PathBuf> {
        let path = self.variable("PATH").unwrap_or(DEFAULT_PATH.as_ref());
        std::env::split_paths(path).filter(|dir| dir.is_absolute())
    }

    /// Each executable file of this name on `PATH`, in order and as spelled. An absolute name
    /// stands for itself. Our own shims are left out.
    pub fn programs(&self, name: &Path) -> impl Iterator<Item = PathBuf> {
        self.executables(name).filter(|path| !is_shim(path))
    }

    /// Whether typing this name starts a shim.
    pub fn is_shimmed(&self, name: &str) -> bool {
        self.executables(name.as_ref()).next().is_some_and(|path| is_shim(&path))
    }

    fn executables(&self, name: &Path) -> impl Iterator<Item = PathBuf> {
        let places = match name.is_absolute() {
            true => vec![name.into()],
            false => self.path_dirs().map(|dir| dir.join(name)).collect(),
        };
        places.into_iter().filter(|path: &PathBuf| {
            let entry = self.paths.resolve(path).entry;
            entry.is_ok_and(|entry| entry.kind == FileType::RegularFile && entry.mode & 0o111 != 0)
        })
    }
}

/// The program that a script's `#!` line names, and then, if that is `env`, the one that it starts.
pub fn interpreters(script: &Path) -> Vec<PathBuf> {
    let mut start = [0; 256];
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(script);
    let length = file.and_then(|mut file| file.read(&mut start)).unwrap_or(0);
    let Some(rest) = start[..length].strip_prefix(b"#!") else { return Vec::new() };
    let line = rest.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let first = words.next();
    let is_env = first.is_some_and(|program| program.ends_with(b"/env"));
    let second = words.find(|word| is_env && !word.starts_with(b"-") && !word.contains(&b'='));
    first.into_iter().chain(second).map(|word| OsStr::from_bytes(word).into()).collect()
}
