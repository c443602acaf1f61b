//! Puts back the mounts that fell off when the host replaced the file under them.

use std::{collections::HashSet, io};

use rustix::{
    fs::{self, FileType},
    mount::{self, MountFlags},
    process,
};

use super::{
    mounts::{READ_ONLY, name_of, restrict},
    spec::JailSpec,
    spec::view::{Node, View},
};
use crate::{
    policy::{KernelLayer, files::Access},
    sys::dir::{Dir, relative},
};

pub fn restore(plan: &JailSpec) -> io::Result<()> {
    let view = &plan.view;
    if !plan.kernel.has(KernelLayer::Namespaces) {
        return Ok(());
    }
    // The file may be replaced once more between two steps.
    let is_raced =
        |error: &io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINVAL));
    let mut attempts = (0..100).map(|_| restore_once(view));
    attempts
        .find(|attempt| !attempt.as_ref().is_err_and(is_raced))
        .unwrap_or_else(|| restore_once(view))
}

fn restore_once(view: &View) -> io::Result<()> {
    let mounted: HashSet<_> =
        crate::sys::mount_table::table()?.into_iter().map(|mount| mount.point).collect();
    let root = Dir::open("/".as_ref())?;
    for (path, node, on_host) in view.covers().filter(|(path, ..)| !mounted.contains(*path)) {
        process::chdir("/proc/self/fd")?;
        // What is gone, or has become a link, is left to the check at exit.
        let Ok(target) = root.handle(relative(path)) else { continue };
        let is_dir = FileType::from_raw_mode(fs::fstat(&target)?.st_mode) == FileType::Directory;
        let spare = View::spare(path);
        match node {
            Node::MountedLink(_) if !is_dir => {
                mount::mount_bind(name_of(&root.link_handle(relative(&spare))?), name_of(&target))?;
                continue;
            }
            Node::Private { .. } if is_dir && view.get(&spare) == Some(node) => {
                mount::mount_bind(name_of(&root.dir(relative(&spare))?), name_of(&target))?;
                continue;
            }
            Node::Host { .. } => mount::mount_bind_recursive(name_of(&target), name_of(&target))?,
            _ if is_dir => {
                mount::mount("tmpfs", name_of(&target), "tmpfs", READ_ONLY, c"mode=0755")?
            }
            _ => {
                let spare =
                    root.handle(relative(&spare)).or_else(|_| root.handle("dev/null".as_ref()))?;
                mount::mount_bind(name_of(&spare), name_of(&target))?;
            }
        }
        if !matches!(node, Node::Host { source, access: Access::Write } if *source == on_host) {
            restrict(&root.handle(relative(path))?, MountFlags::RDONLY | MountFlags::NOSUID, true)?;
        }
    }
    Ok(())
}
