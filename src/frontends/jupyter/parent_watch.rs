//! A small process beside a kernel's supervisor. It moves IPC sockets into place, and ends the
//! jail when Jupyter dies, which the kernel cannot see from inside.

use std::{io, thread::sleep, time::Duration};

use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{self, PidfdFlags, Signal},
};

use super::connection::Sockets;
use crate::sys::process::{CloneFlags, fork};

const LOOK: Duration = Duration::from_millis(20);
const GRACE: Duration = Duration::from_secs(3);

/// `jupyter` is the value of `JPY_PARENT_PID`, which a kernel that is to outlive its starter lacks.
pub fn start(jupyter: Option<i32>, sockets: Option<&Sockets>) -> io::Result<()> {
    let jupyter = process::getppid().filter(|parent| Some(parent.as_raw_pid()) == jupyter);
    // Linux before 5.3 cannot tell, and there the kernel stays, as one does that has no such watch.
    let jupyter = jupyter.and_then(|pid| process::pidfd_open(pid, PidfdFlags::empty()).ok());
    if jupyter.is_none() && sockets.is_none() {
        return Ok(());
    }
    let supervisor = process::getpid();
    let work = || -> io::Result<()> {
        // An interrupt goes to the supervisor's whole group.
        process::setsid()?;
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let mut missing = sockets.map_or(0, Sockets::count);
        while process::getppid() == Some(supervisor) && (missing > 0 || jupyter.is_some()) {
            let mut fds: Vec<_> = jupyter.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            let time = LOOK.try_into().ok().filter(|_| missing > 0);
            if rustix::io::retry_on_intr(|| poll(&mut fds, time.as_ref()))? > 0 {
                // This process dies with the supervisor, so the number is still that one's.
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
