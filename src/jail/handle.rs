//! A jail as it is seen from outside: starting init, talking to it, and ending it.

use std::{
    cell::Cell,
    io,
    os::fd::{AsFd, OwnedFd},
};

use rustix::process::{Pid, WaitOptions, waitpid};

use super::{
    error::{Step, StepError, StepKind},
    identity,
    init::Init,
    init_config::InitConfig,
    jail_spec::JailSpec,
    messages::{FromInit, ToInit, Usage},
    namespaces,
    network::SocketMaker,
};
use crate::{
    ipc::channel::Channel,
    plan::{Outline, Plan},
    sys::{cpus, process::CloneFlags, signals},
};

/// A running jail. Dropping it kills all that is inside.
pub struct Jail {
    init: Pid,
    channel: Channel<ToInit, FromInit>,
    has_namespaces: bool,
    /// What the jail used, once init has said that it is empty.
    usage: Cell<Option<Usage>>,
}

/// If init is gone already, its report says why.
fn unless_gone(sent: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    sent.or_else(|error| {
        if matches!(error.kind(), BrokenPipe | ConnectionReset) { Ok(()) } else { Err(error) }
    })
}

impl Jail {
    /// Starts init, which makes the namespaces and then waits for [`Self::build`].
    pub fn start(config: &InitConfig) -> Result<(Self, SocketMaker), StepError> {
        Self::start_erasing(config, || ())
    }

    /// `erase` runs in init first, to overwrite what that must not keep of our memory.
    pub fn start_erasing(
        config: &InitConfig,
        mut erase: impl FnMut(),
    ) -> Result<(Self, SocketMaker), StepError> {
        let (channel, supervisor) = Channel::pair().step("connect to the jail")?;
        let (maker, sockets) = Channel::pair().step("connect to the jail")?;
        let Outline { has_namespaces, ref identity, .. } = *config.outline;
        // Init makes the others, which are slow, on a CPU of its own.
        let mut flags = CloneFlags::empty();
        flags.set(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWPID, has_namespaces);
        let init_state = Init { config, supervisor, sockets };
        let init = namespaces::fork_into(flags, || {
            erase();
            init_state.run()
        })?;
        drop(init_state);
        let jail = Self { init, channel, has_namespaces, usage: Cell::default() };
        cpus::send_elsewhere(init).step("give init its CPUs")?;
        if let Some(file) = &config.cgroup {
            std::fs::write(file, init.to_string()).step("move the jail into its cgroup")?;
        }
        if has_namespaces && identity.by_root {
            identity::map(init, identity)
                .step_of(StepKind::UsesCapabilities, "map the user into the jail")?;
        }
        jail.order(&ToInit::Placed);
        Ok((jail, SocketMaker(maker)))
    }

    /// Has init build the jail. It reports on how that went, and starts the command on
    /// [`ToInit::Proceed`].
    pub fn build(
        started: (Self, SocketMaker),
        _launch: &InitConfig,
        plan: &Plan,
    ) -> Result<(Self, SocketMaker), StepError> {
        started.0.send_plan(plan)?;
        Ok(started)
    }

    pub fn send_plan(&self, plan: &Plan) -> Result<(), StepError> {
        let file = JailSpec::pack(plan).step("send the plan")?;
        unless_gone(self.channel.send(&ToInit::Build, Some(file.as_fd()))).step("send the plan")
    }

    /// If init cannot be told, its end is the next thing that is heard of it.
    pub fn order(&self, order: &ToInit) {
        self.channel.send(order, None).ok();
    }

    /// Waits for init's next report.
    pub fn report(&self) -> io::Result<(FromInit, Option<OwnedFd>)> {
        match self.channel.receive()? {
            (FromInit::Emptied(usage), _) => {
                self.usage.set(Some(usage));
                self.channel.receive()
            }
            report => Ok(report),
        }
    }

    /// Ends the jail. Taking its namespaces apart is a tenth of a short run, so that is not waited
    /// for unless `waits`. A container's PID 1 may never reap init, so there the jail is returned,
    /// for the caller to drop when it has nothing else to do.
    pub fn finish(self, waits: bool) -> (Usage, Option<Self>) {
        const HOSTS_PID_NAMESPACE: u64 = 0xefff_fffc;
        let Some(usage) = self.usage.get().filter(|_| !waits) else {
            return (self.usage.get().unwrap_or_default(), None);
        };
        self.hang_up();
        let namespace = rustix::fs::stat("/proc/self/ns/pid");
        if namespace.is_ok_and(|found| found.st_ino == HOSTS_PID_NAMESPACE) {
            std::mem::forget(self);
            return (usage, None);
        }
        (usage, Some(self))
    }

    fn hang_up(&self) {
        rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Both).ok();
    }

    pub fn channel(&self) -> &Channel<ToInit, FromInit> {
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
            self.hang_up();
        }
        waitpid(Some(self.init), WaitOptions::empty()).ok();
    }
}
