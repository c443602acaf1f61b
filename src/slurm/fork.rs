//! Forks the processes that stand between Slurm and a jail.

use std::{io, os::fd::RawFd};

use nix::sched::CloneFlags;
use rustix::process::{Pid, setpgid};

use super::{FAILURE, Result};
use crate::sys::{descriptors::close_all_but, process::fork, signals::unblock_all};

/// Forks a child that has only the standard streams and `kept`, and no signal blocked. It is in a
/// group of its own, so that it gets only the signals that are relayed to it. It ends with 125 if
/// `child` fails, and says nothing, as its stderr may not be the user's.
pub fn fork_in_own_group(kept: &[RawFd], child: impl FnOnce() -> Result<u8>) -> io::Result<Pid> {
    let apart = || {
        setpgid(None, None)?;
        close_all_but(&[&[0, 1, 2], kept].concat())?;
        unblock_all()?;
        child()
    };
    fork(CloneFlags::empty(), || apart().unwrap_or(FAILURE))
}
