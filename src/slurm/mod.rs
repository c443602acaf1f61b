//! Slurm from inside a jail, with every task jailed.
//!
//! Slurm sees only our binary, an opaque payload, and options that we wrote out ourselves.
//!
//! | Where | Module | Job |
//! |---|---|---|
//! | In the jail | [`client`], `getopt`, `submission` | All parsing of untrusted words |
//! | Outside, per jail | [`reception`] | Takes the calls |
//! | Outside, per call | [`broker`], `scope`, `control`, `real`, `cell` | Checks the typed request, and runs the real command |
//! | On a node, outside | [`shim`] | What Slurm starts. Finds or starts the node's jail |
//! | On a node, inside | [`ranks`], [`task`] | Starts each rank, and opens its files |

pub mod broker;
mod cell;
pub mod client;
mod control;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod getopt;
pub mod message;
pub mod payload;
pub mod ranks;
mod real;
pub mod reception;
mod scope;
pub mod shim;
mod submission;
mod table;
pub mod task;

use std::{io, os::fd::RawFd};

use nix::sched::CloneFlags;
use rustix::process::{Pid, setpgid};

use crate::sys::{descriptors::close_all_but, process::fork, signals::unblock_all};

/// Errors here are only ever shown, so they are their text.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Forks a child that has only the standard streams and `kept`, and no signal blocked. It is in a
/// group of its own, so that it gets only the signals that are relayed to it. It ends with 125 if
/// `child` fails, and says nothing, as its stderr may not be the user's.
fn fork_apart(kept: &[RawFd], child: impl FnOnce() -> Result<u8>) -> io::Result<Pid> {
    let apart = || {
        setpgid(None, None)?;
        close_all_but(&[&[0, 1, 2], kept].concat())?;
        unblock_all()?;
        child()
    };
    fork(CloneFlags::empty(), || apart().unwrap_or(125))
}
