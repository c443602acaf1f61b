//! What init does while the command runs: it reaps, relays signals, keeps the mounts and makes sockets.

use std::{borrow::Cow, io, os::fd::AsFd, time::Instant};

use rustix::process::{self, WaitOptions};

use super::{
    init_config::InitConfig,
    job::Job,
    late_cover, late_grant, limit_watchdog,
    messages::{FromInit, ToInit},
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
    /// Returns how the command ended.
    pub fn watch(
        mut self,
        config: &InitConfig,
        supervisor: &Supervisor,
        sockets: &SocketServer,
        plan: &mut JailSpec,
    ) -> io::Result<FromInit> {
        let limits = &plan.limits.clone();
        let interval = limits.memory.or(limits.processes).map(|_| limit_watchdog::INTERVAL);
        let (mut checked, mut told) = (Instant::now(), None);
        loop {
            let watched = [self.0.as_fd(), supervisor.as_fd(), sockets.as_fd()];
            let [child, order, socket] = wait_readable(watched, interval)?;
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
