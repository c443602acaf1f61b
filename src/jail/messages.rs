//! What the supervisor and init say to each other.

use serde::{Deserialize, Serialize};

use super::{
    error::StepError,
    spec::{shell::ShellSpec, view::Service},
};
use crate::policy::limits::Limit;

/// From the supervisor to init.
#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum ToInit {
    /// Init is in its cgroup, and mapped if root started it.
    Placed,
    /// Carries a file in memory that says which jail to build.
    Build,
    /// Start the command.
    Proceed,
    /// Carries the guard's inotify descriptor. Closing one takes about 7 ms, so init closes it
    /// last and the supervisor can exit first.
    Hold,
    /// Signal the command, or its whole job.
    Signal { signal: i32, job: bool },
    /// Move the job to the foreground of the jail's terminal, or to its background.
    Foreground(bool),
    /// Put back the mounts that have fallen off.
    Restore,
    /// Carries a `LateCover` in memory: mount a mask over a file that was saved during the run.
    Cover,
    /// Carries a channel to the helper that mounts a new grant.
    Widen,
    /// Carries a connection to `jails shell`: start one more command.
    Shell(ShellSpec),
    /// Send SIGTERM to every process.
    Terminate,
}

/// From init to the supervisor.
#[derive(Debug, Deserialize, Serialize)]
pub enum FromInit {
    Failed(StepError),
    /// The jail was built, but `exec` failed with this errno.
    CannotExecute(i32),
    /// Carries the master of the jail's terminal.
    Terminal,
    /// For `jails shell`: carries the outer end of the pipe at this descriptor.
    Pipe(usize),
    /// Carries the listener at which the jail asks for this service.
    Service(Service),
    Hit(Limit),
    /// No process but init is left. The last report follows.
    Emptied(Usage),
    Stopped(i32),
    Exited(u8),
    Killed(i32),
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    pub cpu_ms: u64,
    pub peak_memory_bytes: u64,
}

impl Usage {
    /// Of two groups of processes together. The peak is that of the largest process.
    pub fn and(self, other: Self) -> Self {
        let peak_memory_bytes = self.peak_memory_bytes.max(other.peak_memory_bytes);
        Self { cpu_ms: self.cpu_ms + other.cpu_ms, peak_memory_bytes }
    }
}
