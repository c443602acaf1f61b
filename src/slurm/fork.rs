//! Forks the processes that stand between Slurm and a jail.

use std::{io, os::fd::RawFd};

use rustix::process::{Pid, setpgid};

use super::{FAILURE, Result};
use crate::sys::{
    descriptors::release_all_but,
    process::{CloneFlags, fork},
    signals::unblock_all,
};

/// Forks a child that has only the standard streams and `kept` open, and no signal blocked. Its own
/// process group keeps signals from it, except those that are relayed. If `child` fails, it exits
/// with [`FAILURE`] and prints nothing, since its stderr may not be the user's.
pub fn fork_in_own_group(kept: &[RawFd], child: impl FnOnce() -> Result<u8>) -> io::Result<Pid> {
    let run = || {
        setpgid(None, None)?;
        release_all_but(&[&[0, 1, 2], kept].concat())?;
        unblock_all()?;
        child()
    };
    fork(CloneFlags::empty(), || run().unwrap_or(FAILURE))
}
