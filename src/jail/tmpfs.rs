//! The one file system, in memory, that holds all that is generated or temporary in a jail.

use std::{
    ffi::{CString, OsString},
    fs::File,
    io::{self, Write},
    os::fd::OwnedFd,
    path::Path,
};

use rustix::{
    fs::{self, AtFlags, Mode, OFlags},
    mount::{self, MountFlags},
    process,
};

use super::{
    error::{Step, StepError},
    spec::view::{Node, View},
};
use crate::sys::dir::Dir;

/// Where the jail is put together. Every kernel has this directory, and no grant lies in it.
pub const STAGE: &str = "/proc/fs";

/// A larger blank file holds NULs, which take no memory.
const MAX_EMPTY_LINES: u32 = 4096;

/// Gives a new file its size and mode. A small one holds empty lines, which most formats allow.
pub fn fill_blank(mut file: &File, size: u32, is_executable: bool) -> io::Result<()> {
    if size <= MAX_EMPTY_LINES {
        file.write_all(&vec![b'\n'; size as usize])?;
    } else {
        file.set_len(size.into())?;
    }
    Ok(fs::fchmod(file, Mode::from_raw_mode(if is_executable { 0o755 } else { 0o644 }))?)
}

pub struct Tmpfs {
    /// No jail sees it.
    pub top: Dir,
    entries: usize,
}

impl Tmpfs {
    /// `size` is what the jail may fill, beside our own files. It leaves us in `/proc/self/fd`.
    pub fn mount(view: &View, size: Option<u64>) -> Result<Self, StepError> {
        let mut options = String::from("mode=0755");
        if let Some(size) = size {
            let own = view.iter().map(|(_, node)| match node {
                Node::Generated(content) => content.len() as u64,
                Node::Script(text) => text.len() as u64,
                Node::Blank { size, .. } if *size <= MAX_EMPTY_LINES => u64::from(*size),
                Node::Extended { source, addition } => {
                    source.metadata().map_or(0, |found| found.len()) + addition.len() as u64
                }
                _ => 0,
            });
            let own: u64 = own.map(|length| length.next_multiple_of(4096)).sum();
            // Empty files take memory too.
            let inodes = size / 1024 + 8 * view.iter().count() as u64;
            options += &format!(",size={},nr_inodes={inodes}", size + own);
        }
        let mount = || -> io::Result<_> {
            let flags = MountFlags::NOSUID | MountFlags::NODEV;
            mount::mount("tmpfs", STAGE, "tmpfs", flags, CString::new(options)?.as_c_str())?;
            process::chdir("/proc/self/fd")?;
            Ok(Self { top: Dir::open(STAGE.as_ref())?, entries: 0 })
        };
        mount().step("make the jail's memory file system")
    }

    fn new_name(&mut self) -> OsString {
        self.entries += 1;
        self.entries.to_string().into()
    }

    /// A new file with a copy of `original`, and then `content`.
    pub fn file(
        &mut self,
        original: Option<&OwnedFd>,
        content: &[u8],
        mode: u32,
    ) -> io::Result<OwnedFd> {
        let name = self.new_name();
        let mut file = self.top.create_new(&name, mode)?;
        if let Some(original) = original {
            // The kernel copies by itself only to a file that is not open for appending.
            fs::fcntl_setfl(&file, OFlags::empty())?;
            while fs::sendfile(&file, original, None, 1 << 30)? > 0 {}
        }
        file.write_all(content).map(|()| file.into())
    }

    pub fn link(&mut self, target: &Path) -> io::Result<OwnedFd> {
        let name = self.new_name();
        fs::symlinkat(target, &self.top, &name)?;
        self.top.link_handle(name.as_ref())
    }

    pub fn directory(&mut self, mode: u32) -> io::Result<OwnedFd> {
        let name = self.new_name();
        fs::mkdirat(&self.top, &name, Mode::empty())?;
        fs::chmodat(&self.top, &name, Mode::from_raw_mode(mode), AtFlags::empty())?;
        self.top.handle(name.as_ref())
    }
}
