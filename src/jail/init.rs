//! PID 1 of the jail. It builds the jail, starts the command, and then only reaps, relays signals
//! and makes sockets.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    time::Instant,
};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use rustix::{
    process::{self, DumpableBehavior, Pid, WaitOptions},
    termios,
    thread::CapabilitySet,
};

use super::{
    Launch, Step, StepError,
    channel::{Channel, Order, Report, Usage},
    command, identity, landlock, mounts,
    network::{self, SocketServer},
    pty, watchdog,
};
use crate::policy::{Layer, limits::Limit, network::Mode};
use crate::sys::{
    descriptors::close_all_but,
    signals::{self, Mask, Signals},
};

type Supervisor = Channel<Report, Order>;

/// Returns when the command has ended or the supervisor is gone.
pub fn run(launch: &Launch, supervisor: &Supervisor, sockets: &SocketServer) -> u8 {
    let report = match start(launch, supervisor, sockets) {
        Ok(Ok(job)) => job
            .watch(launch, supervisor, sockets)
            .step("watch the command")
            .unwrap_or_else(Report::Failed),
        Ok(Err(errno)) => Report::CannotExecute(errno),
        Err(error) => Report::Failed(error),
    };
    if launch.plan.limits.tmp.is_some() && watchdog::is_tmp_full() {
        supervisor.send(&Report::Hit(Limit::Tmp), None).ok();
    }
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).map_or(Usage::default(), |usage| Usage {
        cpu_ms: (usage.user_time() + usage.system_time()).num_milliseconds() as u64,
        peak_memory_bytes: usage.max_rss() as u64 * 1024,
    });
    supervisor
        .send(&Report::Emptied(usage), None)
        .and_then(|()| supervisor.send(&report, None))
        .is_err()
        .into()
}

/// The set-up, in order. The inner error is the errno of `exec`.
fn start(
    launch: &Launch,
    supervisor: &Supervisor,
    sockets: &SocketServer,
) -> Result<Result<Job, i32>, StepError> {
    let plan = launch.plan;
    let channels = [supervisor.as_fd().as_raw_fd(), sockets.as_fd().as_raw_fd()];
    // First, so that the supervisor's death closes the only other end of its channel.
    close_all_but(&[&[0, 1, 2], &channels[..], &plan.command.keep_fds].concat())
        .step("close the caller's descriptors")?;
    if plan.kernel.has(Layer::Namespaces) {
        build(launch, supervisor, sockets)?
    } else {
        adopt(supervisor)?
    }
    // Whoever shares a session shares its terminal and its process groups, in any PID namespace.
    process::setsid().step("leave the caller's session")?;
    let terminal = launch.terminal.as_ref().map(|wanted| pty::open(wanted, supervisor));
    let terminal = terminal.transpose().step("open the jail's terminal")?;
    // Those that stay are for low ports and for mounts that fall off. They mean nothing outside the jail.
    let mut kept = CapabilitySet::NET_BIND_SERVICE;
    kept.set(CapabilitySet::SYS_ADMIN, plan.view.covers().next().is_some());
    identity::drop_capabilities(if plan.kernel.has(Layer::Namespaces) {
        kept
    } else {
        CapabilitySet::empty()
    })
    .step("drop capabilities")?;
    let children = Signals::watch(Mask::of(libc::SIGCHLD)).step("watch for children")?;
    supervisor.send(&Report::Built, None).step("report to the supervisor")?;
    let started = command::spawn(launch, terminal.as_ref())?;
    // A pipe ends only when its last holder lets go.
    let own = [Some(children.as_fd()), terminal.as_ref().map(AsFd::as_fd)].into_iter().flatten();
    close_all_but(&own.map(|fd| fd.as_raw_fd()).chain(channels).collect::<Vec<_>>())
        .step("close the command's descriptors")?;
    Ok(started.map(|command| Job { command, children, terminal, behind: None }))
}

/// The namespaces' part of the set-up.
fn build(
    launch: &Launch,
    supervisor: &Supervisor,
    sockets: &SocketServer,
) -> Result<(), StepError> {
    let plan = launch.plan;
    network::configure(if plan.kernel.has_own_network { plan.network } else { Mode::Host })
        .step("set up the jail's network")?;

    supervisor.receive().step("wait for the user to be mapped")?;
    // While we still are the caller, who may reach places that the project's owner cannot, but only
    // after the mapping, without which root cannot enter that owner's closed directories.
    let sources = mounts::open_sources(plan)?;
    identity::assume(&plan.identity).step("become the project's owner")?;
    // Init holds the launcher's memory and environment. Not before the mapping, which needs access.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable).step("shield init")?;
    // Before the command can take their ports.
    for &socket in launch.sockets {
        network::deliver(sockets, socket).step("hand over a socket")?;
    }
    for (service, listener) in mounts::enter(plan, sources)? {
        supervisor
            .send(&Report::Service(service), Some(listener.as_fd()))
            .step("hand over a socket")?;
    }
    identity::empty_bounding_set().step("drop capabilities")
}

/// In their place, for the Landlock backend: this process stands in for a PID 1.
fn adopt(supervisor: &Supervisor) -> Result<(), StepError> {
    supervisor.receive().step("wait for the supervisor")?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable).step("shield init")?;
    process::set_child_subreaper(Some(process::getpid())).step("adopt orphans")?;
    landlock::enclose_signals().step("apply Landlock")
}

/// The command, which leads a process group.
struct Job {
    command: Pid,
    children: Signals,
    terminal: Option<OwnedFd>,
    /// The group that had the terminal when the job went to the background.
    behind: Option<Pid>,
}

impl Job {
    fn watch(
        mut self,
        launch: &Launch,
        supervisor: &Supervisor,
        sockets: &SocketServer,
    ) -> io::Result<Report> {
        let limits = &launch.plan.limits;
        let interval =
            limits.memory.or(limits.processes).and_then(|_| watchdog::INTERVAL.try_into().ok());
        let (mut checked, mut told) = (Instant::now(), None);
        loop {
            let watched = [self.children.as_fd(), supervisor.as_fd(), sockets.as_fd()];
            let [child, order, socket] = crate::sys::wait_for(watched, interval.as_ref())?;
            if interval.is_some() && checked.elapsed() >= watchdog::INTERVAL {
                if let Some((limit, is_exceeded)) = watchdog::check(limits) {
                    is_exceeded.then(|| signals::send(-1, libc::SIGKILL));
                    if told.replace(limit) != Some(limit) {
                        supervisor.send(&Report::Hit(limit), None)?;
                    }
                }
                checked = Instant::now();
            }

            if child && let Some(end) = self.reap(supervisor)? {
                return Ok(end);
            }
            if order {
                match supervisor.receive()?.0 {
                    // If that fails the jail ends, rather than go on with a file exposed.
                    Order::Restore if launch.plan.kernel.has(Layer::Namespaces) => {
                        mounts::restore(&launch.plan.view)?
                    }
                    order => self.obey(order),
                }
            }
            if socket {
                network::deliver(sockets, sockets.receive()?.0)?;
            }
        }
    }

    /// Reaps orphans too. Returns how the command ended, if it did.
    fn reap(&self, supervisor: &Supervisor) -> io::Result<Option<Report>> {
        self.children.next();
        while let Some((pid, status)) = process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)?
        {
            match (status.exit_status(), status.terminating_signal(), status.stopping_signal()) {
                _ if pid != self.command => {}
                (Some(code), ..) => return Ok(Some(Report::Exited(code as u8))),
                (_, Some(signal), _) => return Ok(Some(Report::Killed(signal))),
                (.., Some(signal)) => supervisor.send(&Report::Stopped(signal), None)?,
                _ => {}
            }
        }
        Ok(None)
    }

    /// An order that fails found its target gone, which `reap` reports.
    fn obey(&mut self, order: Order) {
        let leader = process::getpgid(Some(self.command)).unwrap_or(self.command);
        match (order, &self.terminal) {
            (Order::Signal { signal, job: true }, _) if !is_own(leader) => {
                signals::send(-leader.as_raw_pid(), signal).ok();
            }
            (Order::Signal { signal, .. }, _) => {
                drop(signals::send(self.command.as_raw_pid(), signal))
            }
            (Order::Terminate, _) => {
                // A stopped process would never act on it.
                signals::send(-1, libc::SIGTERM)
                    .and_then(|()| signals::send(-1, libc::SIGCONT))
                    .ok();
            }
            (Order::Foreground(true), Some(terminal))
                if termios::tcgetpgrp(terminal).is_ok_and(is_own) =>
            {
                let group = self.behind.take().unwrap_or(leader);
                termios::tcsetpgrp(terminal, group)
                    .or_else(|_| termios::tcsetpgrp(terminal, leader))
                    .ok();
            }
            (Order::Foreground(false), Some(terminal)) => {
                let group = termios::tcgetpgrp(terminal).ok().filter(|group| !is_own(*group));
                self.behind = group.or(self.behind);
                termios::tcsetpgrp(terminal, process::getpid()).ok();
            }
            (Order::Foreground(_) | Order::Proceed | Order::Restore, _) => {}
        }
    }
}

fn is_own(group: Pid) -> bool {
    group == process::getpid()
}

/// Nothing outlives the command. A job exists only where `kill(-1)` is confined to the jail.
impl Drop for Job {
    fn drop(&mut self) {
        while signals::send(-1, libc::SIGKILL).is_ok()
            && process::wait(WaitOptions::empty()).is_ok()
        {
            while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
        }
    }
}
