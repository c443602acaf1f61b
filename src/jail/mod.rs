//! Carries out a [`Plan`]. [`init::run`] lists the steps in their order.

pub mod channel;
mod command;
mod identity;
mod init;
mod landlock;
mod mounts;
pub mod network;
pub mod pty;
mod watchdog;

use std::{cell::Cell, fmt::Display, io, os::fd::OwnedFd};

use nix::sched::CloneFlags;
use rustix::process::{Pid, Rlimit, WaitOptions, waitpid};
use serde::{Deserialize, Serialize};

use crate::{
    plan::Plan,
    policy::Layer,
    sys::{process::fork, signals},
};
use channel::{Channel, Order, Report, Usage};
use network::{Socket, SocketMaker};

/// A step of the set-up that failed.
#[derive(Debug, Deserialize, Serialize, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct StepError {
    pub step: String,
    pub cause: String,
    pub errno: Option<i32>,
}

/// Names the step that a result belongs to.
pub trait Step<T> {
    fn step(self, step: impl Display) -> Result<T, StepError>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl Display) -> Result<T, StepError> {
        self.map_err(Into::into).map_err(|error: io::Error| StepError {
            step: step.to_string(),
            cause: error.to_string(),
            errno: error.raw_os_error(),
        })
    }
}

/// What a launch needs beside its plan.
pub struct Launch<'a> {
    pub plan: &'a Plan,
    /// Made in the jail's network before the command starts.
    pub sockets: &'a [Socket],
    pub terminal: Option<pty::Wanted>,
    /// What the command inherits of the caller's own state, which the supervisor has changed.
    pub signals: signals::Inherited,
    pub open_files: Rlimit,
}

/// A running jail. Dropping it kills all that is inside.
pub struct Jail {
    init: Pid,
    channel: Channel<Order, Report>,
    has_namespaces: bool,
    /// What the jail used, once init has said that it is empty.
    usage: Cell<Option<Usage>>,
}

impl Jail {
    /// Starts init, which builds the jail and reports on how that went. `admit` sees it before it goes on.
    pub fn start(
        launch: &Launch,
        admit: impl FnOnce(Pid) -> io::Result<()>,
    ) -> Result<(Self, SocketMaker), StepError> {
        let (channel, init_channel) = Channel::pair().step("connect to the jail")?;
        let (maker, init_maker) = Channel::pair().step("connect to the jail")?;
        let mut namespaces = CloneFlags::CLONE_NEWUSER
            | CloneFlags::CLONE_NEWNS
            | CloneFlags::CLONE_NEWPID
            | CloneFlags::CLONE_NEWIPC
            | CloneFlags::CLONE_NEWUTS
            | CloneFlags::CLONE_NEWCGROUP;
        namespaces.set(CloneFlags::CLONE_NEWNET, launch.plan.kernel.has_own_network);
        let has_namespaces = launch.plan.kernel.has(Layer::Namespaces);
        let start = || {
            fork(if has_namespaces { namespaces } else { CloneFlags::empty() }, || {
                init::run(launch, &init_channel, &init_maker)
            })
        };
        let mut started = start();
        // The namespaces of jails that have ended count against the quota until the kernel gets round to them.
        for pause in [10, 50, 250] {
            if started.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOSPC)) {
                std::thread::sleep(std::time::Duration::from_millis(pause));
                started = start();
            }
        }
        let init = started.step("create the jail's namespaces")?;
        drop((init_channel, init_maker));
        let jail = Self { init, channel, has_namespaces, usage: Cell::default() };
        admit(init).step("move the jail into its cgroup")?;
        if has_namespaces {
            identity::map(init, &launch.plan.identity).step("map the user into the jail")?;
        }
        // If init is gone already, its report says why.
        jail.order(&Order::Proceed).ok();
        Ok((jail, SocketMaker(maker)))
    }

    pub fn order(&self, order: &Order) -> io::Result<()> {
        self.channel.send(order, None)
    }

    /// Waits for init's next report.
    pub fn report(&self) -> io::Result<(Report, Option<OwnedFd>)> {
        match self.channel.receive()? {
            (Report::Emptied(usage), _) => {
                self.usage.set(Some(usage));
                self.channel.receive()
            }
            report => Ok(report),
        }
    }

    /// Ends the jail. Taking its namespaces apart is a tenth of a short run, so that is not waited
    /// for unless `waits`, or unless we are in a container, whose PID 1 may never reap ours.
    pub fn finish(self, waits: bool) -> Usage {
        const HOSTS_PID_NAMESPACE: u64 = 0xefff_fffc;
        let usage = self.usage.get();
        if usage.is_some()
            && !waits
            && rustix::fs::stat("/proc/self/ns/pid")
                .is_ok_and(|found| found.st_ino == HOSTS_PID_NAMESPACE)
        {
            std::mem::forget(self);
        }
        usage.unwrap_or_default()
    }

    pub fn channel(&self) -> &Channel<Order, Report> {
        &self.channel
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        // Init is our child and unreaped, so the number is still its own. The kernel kills the rest
        // of a PID namespace with its init, and lets us reap that only when they are gone.
        // Without one, init does that when it finds us gone.
        if self.has_namespaces {
            signals::send(self.init.as_raw_pid(), libc::SIGKILL).ok();
        } else {
            rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Both).ok();
        }
        waitpid(Some(self.init), WaitOptions::empty()).ok();
    }
}
