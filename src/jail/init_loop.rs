//! What init does while the command runs: it reaps, relays signals, keeps the mounts and makes sockets.

use std::{borrow::Cow, io, os::fd::AsFd, time::Instant};

use rustix::process::{self, WaitOptions};

use super::{
    entrance::Closing,
    init_config::InitConfig,
    job::Job,
    late_cover, late_grant, limit_watchdog,
    messages::{FromInit, ToInit, Usage},
    network::{self, SocketServer},
    remount::restore,
    shell,
    spec::JailSpec,
};
use crate::{
    ipc::channel::Channel,
    sys::{events::wait_readable, signals},
};

type Supervisor = Channel<FromInit, ToInit>;

/// The jail's own command, with which the jail ends.
pub struct RunningCommand(pub Job);

impl RunningCommand {
    /// Returns how the command ended. A jail without one ends when its keeper says so, who also
    /// knows what the tasks used.
    pub fn watch(
        mut self,
        config: &InitConfig,
        supervisor: &Supervisor,
        sockets: &SocketServer,
        plan: &mut JailSpec,
        of_tasks: &mut Usage,
    ) -> io::Result<FromInit> {
        let limits = &plan.limits.clone();
        let interval = limits.memory.or(limits.processes).map(|_| limit_watchdog::INTERVAL);
        let (mut checked, mut told) = (Instant::now(), None);
        loop {
            let keeper = config.keeper.unwrap_or(supervisor.as_fd());
            let watched = [self.0.as_fd(), supervisor.as_fd(), sockets.as_fd(), keeper];
            let [child, order, socket, closing] = wait_readable(watched, interval)?;
            if closing && config.keeper.is_some() {
                let keeper = Channel::<(), Closing>::from(keeper.try_clone_to_owned()?);
                let Ok((closing, _)) = keeper.receive() else {
                    return Ok(FromInit::Killed(libc::SIGKILL));
                };
                *of_tasks = closing.usage;
                return Ok(FromInit::Exited(closing.status));
            }
            if interval.is_some() && checked.elapsed() >= limit_watchdog::INTERVAL {
                if let Some((limit, is_exceeded)) = limit_watchdog::check(limits) {
                    if is_exceeded {
                        signals::send(-1, libc::SIGKILL).ok();
                    }
                    if told.replace(limit) != Some(limit) {
                        supervisor.send(&FromInit::Hit(limit), None)?;
                    }
                }
                checked = Instant::now();
            }

            if child && let Some(end) = self.0.reap(supervisor)? {
                return Ok(end);
            }
            if order {
                match supervisor.receive()? {
                    // If that fails the jail ends, rather than go on with a file exposed.
                    (ToInit::Restore, _) => restore(plan)?,
                    (ToInit::Cover, Some(packed)) => late_cover::mount(packed)?,
                    (ToInit::Widen, Some(helper)) => {
                        if let Some(view) = late_grant::admit(helper)? {
                            plan.view = Cow::Owned(view);
                        }
                    }
                    (ToInit::Shell(spec), Some(caller)) => {
                        shell::start(config, plan, &spec, caller)
                    }
                    (order, _) => self.0.obey(order),
                }
            }
            if socket {
                network::deliver(sockets, network::make(sockets.receive()?.0))?;
            }
        }
    }
}

/// Kills whatever the command left. Here `kill(-1)` reaches only the jail, because of its PID namespace
/// or of Landlock.
impl Drop for RunningCommand {
    fn drop(&mut self) {
        while signals::send(-1, libc::SIGKILL).is_ok()
            && process::wait(WaitOptions::empty()).is_ok()
        {
            while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
        }
    }
}
