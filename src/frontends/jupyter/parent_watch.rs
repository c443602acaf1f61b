//! A small process beside a kernel's supervisor. It moves IPC sockets into place, and ends the
//! jail when Jupyter dies, which the kernel cannot see from inside.

use std::{io, os::fd::AsFd, thread::sleep, time::Duration};

use rustix::process::{self, PidfdFlags, Signal};

use super::connection::Sockets;
use crate::sys::{
    events::Events,
    process::{CloneFlags, fork},
};

/// How often to look for the kernel's sockets, until all have appeared.
const INTERVAL: Duration = Duration::from_millis(20);
const GRACE: Duration = Duration::from_secs(3);

/// `jupyter` is the value of `JPY_PARENT_PID`, which a kernel that is to outlive its starter lacks.
pub fn start(jupyter: Option<i32>, sockets: Option<&Sockets>) -> io::Result<()> {
    let jupyter = process::getppid().filter(|parent| Some(parent.as_raw_pid()) == jupyter);
    // Linux before 5.3 has no pidfd. There the kernel outlives Jupyter.
    let jupyter = jupyter.and_then(|pid| process::pidfd_open(pid, PidfdFlags::empty()).ok());
    if jupyter.is_none() && sockets.is_none() {
        return Ok(());
    }
    let supervisor = process::getpid();
    let work = || -> io::Result<()> {
        // Leave the supervisor's process group, as Jupyter sends interrupts to all of it.
        process::setsid()?;
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let mut missing = sockets.map_or(0, Sockets::count);
        while process::getppid() == Some(supervisor) && (missing > 0 || jupyter.is_some()) {
            let mut events = Events::new();
            if let Some(jupyter) = &jupyter {
                events.on_readable(jupyter.as_fd(), ());
            }
            events.wake_after((missing > 0).then_some(INTERVAL));
            let jupyter_has_ended = !events.wait()?.is_empty();
            if jupyter_has_ended {
                // This process dies with the supervisor, so its PID cannot have been reused.
                process::kill_process(supervisor, Signal::TERM)?;
                sleep(GRACE);
                return Ok(process::kill_process(supervisor, Signal::KILL)?);
            }
            missing = missing.saturating_sub(sockets.map_or(0, Sockets::move_out));
        }
        Ok(())
    };
    fork(CloneFlags::empty(), || work().is_err().into()).map(drop)
}
