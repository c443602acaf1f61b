//! Job control for a command in the jail: its signals, its terminal's foreground, and its end.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    process::{self, Pid, WaitOptions},
    termios,
};

use super::messages::{FromInit, ToInit};
use crate::{
    ipc::channel::Channel,
    sys::signals::{self, Signals},
};

/// A command, which leads a process group.
pub struct Job {
    command: Pid,
    children: Signals,
    terminal: Option<OwnedFd>,
    /// The group that had the terminal when the job went to the background.
    last_foreground: Option<Pid>,
}

impl Job {
    pub fn new(command: Pid, children: Signals, terminal: Option<OwnedFd>) -> Self {
        Self { command, children, terminal, last_foreground: None }
    }

    /// For an init that has no command, and only reaps. Signals for the command go to itself, which
    /// blocks them.
    pub fn without_command(children: Signals) -> Self {
        Self::new(process::getpid(), children, None)
    }

    pub fn terminal(&self) -> Option<&OwnedFd> {
        self.terminal.as_ref()
    }

    /// Reaps orphans too. Returns how the command ended, if it did.
    pub fn reap(&self, outside: &Channel<FromInit, ToInit>) -> io::Result<Option<FromInit>> {
        self.children.next();
        let next = || match process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            Err(rustix::io::Errno::CHILD) if is_own(self.command) => Ok(None),
            ended => ended,
        };
        while let Some((pid, status)) = next()? {
            match (status.exit_status(), status.terminating_signal(), status.stopping_signal()) {
                _ if pid != self.command => {}
                (Some(code), ..) => return Ok(Some(FromInit::Exited(code as u8))),
                (_, Some(signal), _) => return Ok(Some(FromInit::Killed(signal))),
                (.., Some(signal)) => outside.send(&FromInit::Stopped(signal), None)?,
                _ => {}
            }
        }
        Ok(None)
    }

    /// These calls fail only if their target has ended, which `reap` then reports.
    pub fn obey(&mut self, order: ToInit) {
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
                | ToInit::Shell(_)
                | ToInit::Restore,
                _,
            ) => {}
        }
    }
}

fn is_own(group: Pid) -> bool {
    group == process::getpid()
}

/// Readable when there is something to reap.
impl AsFd for Job {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.children.as_fd()
    }
}
