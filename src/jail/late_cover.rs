//! Mounts a mask over a file that was saved after the jail was built.

use std::{
    io::{self, Write},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, FileType},
    mount::{self, MountFlags, UnmountFlags},
    process,
};
use serde::{Deserialize, Serialize};

use super::{
    mounts::{READ_ONLY, name_of, restrict},
    spec::{raw_path, view::View},
};
use crate::{
    ipc::memfd::unpack,
    sys::dir::{Dir, relative},
};

#[derive(Deserialize, Serialize)]
pub struct LateCover {
    /// In the jail.
    #[serde(with = "raw_path")]
    pub path: PathBuf,
    pub content: Vec<u8>,
}

/// `packed` is a [`LateCover`] in memory.
pub(super) fn mount(packed: OwnedFd) -> io::Result<()> {
    let LateCover { path, content } = unpack(packed)?;
    let (root, stage) = (Dir::open("/".as_ref())?, View::late_cover_stage());
    process::chdir("/proc/self/fd")?;
    // The mask gets a file system of its own, so that a jail that has filled /tmp cannot stop it.
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount::mount("tmpfs", name_of(&root.handle(relative(&stage))?), "tmpfs", flags, c"mode=0700")?;
    let staged = root.dir(relative(&stage))?;
    staged.create_new("mask".as_ref(), 0o644)?.write_all(&content)?;
    // Before the bind, which inherits the flags, so that the jail never sees the mask writable.
    restrict(&root.handle(relative(&stage))?, READ_ONLY, false)?;
    let bound = bind(&root, &staged.handle("mask".as_ref())?, relative(&path));
    mount::unmount(name_of(&staged), UnmountFlags::DETACH)?;
    match bound {
        // The file was removed or replaced meanwhile. A new one is a new save, and is judged again.
        Err(error) if is_raced(&error) => Ok(()),
        bound => bound,
    }
}

fn bind(root: &Dir, mask: &OwnedFd, path: &Path) -> io::Result<()> {
    let target = root.handle(path)?;
    if FileType::from_raw_mode(fs::fstat(&target)?.st_mode) != FileType::RegularFile {
        return Ok(());
    }
    Ok(mount::mount_bind(name_of(mask), name_of(&target))?)
}

fn is_raced(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::EINVAL))
}
