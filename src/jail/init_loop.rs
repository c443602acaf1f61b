//! What init does while the command runs: it reaps, relays signals and makes sockets.

use std::{
    borrow::Cow,
    io,
    os::fd::{AsFd, OwnedFd},
    time::Instant,
};

use rustix::{
    process::{self, Pid, WaitOptions},
    termios,
};

use super::{
    late_cover, late_grant, limit_watchdog,
    messages::{FromInit, ToInit},
    network::{self, SocketServer},
    remount::restore,
    spec::JailSpec,
};
use crate::{
    ipc::channel::Channel,
    sys::{
        events::wait_readable,
        signals::{self, Signals},
    },
};

type Supervisor = Channel<FromInit, ToInit>;

/// The command, which leads a process group.
pub struct RunningCommand {
    command: Pid,
    children: Signals,
    terminal: Option<OwnedFd>,
    /// The group that had the terminal when the job went to the background.
    last_foreground: Option<Pid>,
}

impl RunningCommand {
    pub fn new(command: Pid, children: Signals, terminal: Option<OwnedFd>) -> Self {
        Self { command, children, terminal, last_foreground: None }
    }

    /// Returns how the command ended.
    pub fn watch(
        mut self,
        supervisor: &Supervisor,
        sockets: &SocketServer,
        plan: &mut JailSpec,
    ) -> io::Result<FromInit> {
        let limits = &plan.limits.clone();
        let interval = limits.memory.or(limits.processes).map(|_| limit_watchdog::INTERVAL);
        let (mut checked, mut told) = (Instant::now(), None);
        loop {
            let watched = [self.children.as_fd(), supervisor.as_fd(), sockets.as_fd()];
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

            if child && let Some(end) = self.reap(supervisor)? {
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
                    (order, _) => self.handle(order),
                }
            }
            if socket {
                network::deliver(sockets, network::make(sockets.receive()?.0))?;
            }
        }
    }

    /// Reaps orphans too. Returns how the command ended, if it did.
    fn reap(&self, supervisor: &Supervisor) -> io::Result<Option<FromInit>> {
        self.children.next();
        while let Some((pid, status)) = process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)?
        {
            match (status.exit_status(), status.terminating_signal(), status.stopping_signal()) {
                _ if pid != self.command => {}
                (Some(code), ..) => return Ok(Some(FromInit::Exited(code as u8))),
                (_, Some(signal), _) => return Ok(Some(FromInit::Killed(signal))),
                (.., Some(signal)) => supervisor.send(&FromInit::Stopped(signal), None)?,
                _ => {}
            }
        }
        Ok(None)
    }

    /// These calls fail only if their target has ended, which `reap` then reports.
    fn handle(&mut self, order: ToInit) {
        let leader = process::getpgid(Some(self.command)).unwrap_or(self.command);
        match (order, &self.terminal) {
            (ToInit::Signal { signal, job: true }, _) if !is_own(leader) => {
                signals::send(-leader.as_raw_pid(), signal).ok();
            }
            (ToInit::Signal { signal, .. }, _) => {
                signals::send(self.command.as_raw_pid(), signal).ok();
            }
            (ToInit::Terminate, _) => {
                // A stopped process would never act on it.
                signals::send(-1, libc::SIGTERM)
                    .and_then(|()| signals::send(-1, libc::SIGCONT))
                    .ok();
            }
            (ToInit::Foreground(true), Some(terminal))
                if termios::tcgetpgrp(terminal).is_ok_and(is_own) =>
            {
                let group = self.last_foreground.take().unwrap_or(leader);
                termios::tcsetpgrp(terminal, group)
                    .or_else(|_| termios::tcsetpgrp(terminal, leader))
                    .ok();
            }
            (ToInit::Foreground(false), Some(terminal)) => {
                let group = termios::tcgetpgrp(terminal).ok().filter(|group| !is_own(*group));
                self.last_foreground = group.or(self.last_foreground);
                termios::tcsetpgrp(terminal, process::getpid()).ok();
            }
            (
                ToInit::Foreground(_)
                | ToInit::Placed
                | ToInit::Build
                | ToInit::Proceed
                | ToInit::Hold
                | ToInit::Cover
                | ToInit::Widen
                | ToInit::Restore,
                _,
            ) => {}
        }
    }
}

fn is_own(group: Pid) -> bool {
    group == process::getpid()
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
