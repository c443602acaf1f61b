//! What a jail needs beyond the usual when the host takes it for root.
//!
//! Root without capabilities still owns root's files, so it could read `/etc/shadow` and write to
//! `/proc/sys`.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::error::PlanError;
use crate::{
    host::Host,
    jail::spec::view::{Node, View},
    policy::{
        files::{Access, FileRule, FileRules},
        source::Source,
    },
};

/// Hides the settings that an ordinary user could not read.
pub(super) fn hide_private_settings(rules: &mut FileRules) -> Result<(), PlanError> {
    let source = Source::built_in("only root may read it");
    let mut pending: Vec<PathBuf> = vec!["/etc".into(), "/usr/local/etc".into()];
    while let Some(dir) = pending.pop() {
        for (path, entry) in list(&dir)? {
            let needed = if entry.is_dir() { 0o005 } else { 0o004 };
            if entry.mode() & needed != needed {
                rules.add(FileRule::new(Access::Hide, path, source.clone()));
            } else if entry.is_dir() {
                pending.push(path);
            }
        }
    }
    Ok(())
}

/// Covers each of the kernel's own entries in `/proc`, since their owner may even change their mode.
pub(super) fn shield_kernel(host: &Host, view: &mut View) -> Result<(), PlanError> {
    for (path, entry) in list("/proc".as_ref())? {
        let is_private = entry.is_file() && entry.mode() & 0o004 == 0;
        view.put(path, if is_private { Node::Unreadable } else { Node::Sealed });
    }
    for path in [
        "/sys/firmware",
        "/sys/devices/virtual/dmi",
        "/sys/devices/virtual/powercap",
        "/proc/tty/driver",
    ] {
        if host.paths.exists(path.as_ref()) {
            view.put(path, Node::Skeleton);
        }
    }
    Ok(())
}

/// The entries of a directory, less links and processes.
fn list(dir: &Path) -> Result<Vec<(PathBuf, fs::Metadata)>, PlanError> {
    let read = || -> io::Result<_> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let is_process = dir == Path::new("/proc")
                && entry.file_name().as_encoded_bytes()[0].is_ascii_digit();
            if is_process || entry.file_type()?.is_symlink() {
                continue;
            }
            match entry.metadata() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                metadata => entries.push((entry.path(), metadata?)),
            }
        }
        Ok(entries)
    };
    match read() {
        // Root of a user namespace can be refused like any user. Its jail cannot read the directory
        // either.
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied
            ) =>
        {
            Ok(Vec::new())
        }
        entries => entries.map_err(|error| PlanError::Host(dir.into(), error)),
    }
}
