//! Maps the jail's one user, and drops its capabilities.

use std::{fmt::Display, fs, io};

use caps::{CapSet, CapsHashSet};
use rustix::{
    fs::{FileType, fchown, fstat, fstatfs},
    io::Errno,
    process::{Gid, Uid},
    thread::{self, CapabilitySet},
};

use super::spec::namespaces::Identity;
use crate::sys::{descriptors::inherited, dir::Owner};

const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;

/// Writes the id maps of `init`, which is a name in `/proc`. Only for root need that be done from outside.
pub fn map(init: impl Display, identity: &Identity) -> io::Result<()> {
    let (inside, outside) = (identity.inside.id, identity.outside);
    let write = |file, text: &str| fs::write(format!("/proc/{init}/{file}"), text);
    // Root keeps `setgroups`, so that init can drop root's groups.
    if !identity.by_root {
        write("setgroups", "deny")?;
    }
    write("uid_map", &format!("{} {} 1", inside.uid, outside.uid))?;
    write("gid_map", &format!("{} {} 1", inside.gid, outside.gid))?;
    identity.works_for().map_or(Ok(()), hand_over_pipes)
}

/// Opening `/dev/stdout` checks the pipe's owner, who must therefore be the jail's user.
fn hand_over_pipes(owner: Owner) -> io::Result<()> {
    for fd in (0..3).filter_map(inherited) {
        let is_pipe = FileType::from_raw_mode(fstat(fd)?.st_mode) == FileType::Fifo;
        if is_pipe && fstatfs(fd)?.f_type == PIPEFS_MAGIC {
            fchown(fd, Some(Uid::from_raw(owner.uid)), None)?;
        }
    }
    Ok(())
}

/// Makes init the mapped user, if root started it. It keeps its capabilities, as the kernel takes
/// them only from a process that leaves uid 0 of its own namespace.
pub fn assume(identity: &Identity) -> io::Result<()> {
    if !identity.by_root {
        return Ok(());
    }
    match thread::set_thread_groups(&[]) {
        // Root of an ordinary user's namespace may not, and has no group that the user lacks.
        Err(Errno::PERM) if identity.works_for().is_none() => {}
        result => result?,
    }
    let (uid, gid) = (Uid::from_raw(identity.inside.id.uid), Gid::from_raw(identity.inside.id.gid));
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

/// Leaves this process only the capabilities `kept`, and whatever it executes none.
pub fn drop_capabilities(kept: &CapsHashSet) -> io::Result<()> {
    thread::set_no_new_privs(true)?;
    // The effective set goes before the permitted one, which must contain it.
    caps::clear(None, CapSet::Inheritable)
        .and_then(|()| caps::set(None, CapSet::Effective, kept))
        .and_then(|()| caps::set(None, CapSet::Permitted, kept))
        .map_err(io::Error::other)
}

pub fn empty_bounding_set() -> io::Result<()> {
    caps::clear(None, CapSet::Bounding).map_err(io::Error::other)?;
    // A kernel may have capabilities that the crate has no name for yet.
    for number in caps::all().len()..64 {
        let newer = CapabilitySet::from_bits_retain(1 << number);
        match thread::remove_capability_from_bounding_set(newer) {
            Err(Errno::INVAL) => break,
            result => result?,
        }
    }
    Ok(())
}
