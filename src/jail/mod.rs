//! Carries out a [`Plan`]. [`init::run`] lists the steps in their order.

pub mod channel;
mod command;
mod identity;
mod init;
mod landlock;
mod mounts;
pub mod network;
pub mod pty;

use std::{fmt::Display, io, os::fd::OwnedFd};

use nix::sched::CloneFlags;
use rustix::process::{Pid, Rlimit, WaitOptions, waitpid};
use serde::{Deserialize, Serialize};

use crate::{
    plan::Plan,
    policy::network::Mode,
    sys::{process::fork, signals},
};
use channel::{Channel, Order, Report};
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
}

impl Jail {
    /// Starts init, which builds the jail and reports on how that went.
    pub fn start(launch: &Launch) -> Result<(Self, SocketMaker), StepError> {
        let (channel, init_channel) = Channel::pair().step("connect to the jail")?;
        let (maker, init_maker) = Channel::pair().step("connect to the jail")?;
        let mut namespaces = CloneFlags::CLONE_NEWUSER
            | CloneFlags::CLONE_NEWNS
            | CloneFlags::CLONE_NEWPID
            | CloneFlags::CLONE_NEWIPC
            | CloneFlags::CLONE_NEWUTS
            | CloneFlags::CLONE_NEWCGROUP;
        namespaces.set(CloneFlags::CLONE_NEWNET, launch.plan.network != Mode::Host);
        let init = fork(namespaces, || init::run(launch, &init_channel, &init_maker))
            .step("create the jail's namespaces")?;
        drop((init_channel, init_maker));

        let jail = Self { init, channel };
        identity::map(init, &launch.plan.identity).step("map the user into the jail")?;
        // If init is gone already, its report says why.
        jail.order(&Order::Proceed).ok();
        Ok((jail, SocketMaker(maker)))
    }

    pub fn order(&self, order: &Order) -> io::Result<()> {
        self.channel.send(order, None)
    }

    /// Waits for init's next report.
    pub fn report(&self) -> io::Result<(Report, Option<OwnedFd>)> {
        self.channel.receive()
    }

    pub fn channel(&self) -> &Channel<Order, Report> {
        &self.channel
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        // Init is our child and unreaped, so the number is still its own. The kernel kills the rest
        // of a PID namespace with its init, and lets us reap that only when they are gone.
        signals::send(self.init.as_raw_pid(), libc::SIGKILL).ok();
        waitpid(Some(self.init), WaitOptions::empty()).ok();
    }
}
