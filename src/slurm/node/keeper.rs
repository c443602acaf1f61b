//! The process that lets tasks into a node's jail, and decides when that ends. It is outside the jail,
//! and the parent of its supervisor.
//!
//! Slurm kills all processes of a step when that ends. So the jail belongs to one step, whose tasks
//! are its *members*, and ends with the last of them. Tasks of the job's other steps are *guests*.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    time::{Duration, Instant},
};

use rustix::{
    net::{SocketFlags, accept_with},
    process::{Pid, WaitOptions, waitpid},
    stdio,
};
use serde::{Deserialize, Serialize};

use super::{
    address::{Address, step_name},
    launcher::{Launcher, NodeJail, exec_words},
};
use crate::{
    ipc::channel::Channel,
    jail::entrance::{Closing, Entrance},
    slurm::{Result, fork::fork_in_own_group, payload::context::JobContext},
    sys::{
        events::Events,
        signals::{Inherited, Mask, Signals},
    },
    text::say,
};

/// How long an empty jail waits for a member that Slurm may have failed to start.
const LATE_MEMBER: Duration = Duration::from_secs(60);

/// The answer to `Arrive` is the jail's [`Entrance`]. The answer to `Leave` is a message if the jail
/// goes on, and otherwise the end of the connection, when the supervisor has finished.
#[derive(Deserialize, Serialize)]
pub enum FromShim {
    Arrive { step: String },
    Leave(Closing),
}

#[derive(Clone, Copy)]
pub struct Lifetime {
    /// How many tasks the step has on this node.
    pub members: usize,
    /// Whether the jail outlasts its members for as long as it has guests.
    pub waits_for_guests: bool,
}

struct Shim {
    channel: Channel<(), FromShim>,
    /// `None` until it has arrived.
    is_member: Option<bool>,
}

#[derive(PartialEq)]
enum Event {
    Connection,
    /// The supervisor has ended.
    Jail,
    /// From the shim at this index.
    Message(usize),
}

struct Keeper {
    lifetime: Lifetime,
    shims: Vec<Shim>,
    /// The last member, which waits for the jail's end.
    last: Option<Shim>,
    closing: Closing,
}

/// Forks the keeper, which starts the jail.
pub fn start(
    listener: OwnedFd,
    address: &Address,
    lifetime: Lifetime,
    context: &JobContext,
    launcher: Launcher,
) -> io::Result<Pid> {
    fork_in_own_group(&[listener.as_raw_fd()], || {
        let keeper =
            Keeper { lifetime, shims: Vec::new(), last: None, closing: Closing::default() };
        let kept = keeper.run(listener, address, context, launcher);
        kept.inspect_err(|error| say(error)).map(|()| 0)
    })
}

impl Keeper {
    fn run(
        mut self,
        listener: OwnedFd,
        address: &Address,
        context: &JobContext,
        launcher: Launcher,
    ) -> Result<()> {
        Inherited::take_over()?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        stdio::dup2_stdin(&null).and(stdio::dup2_stdout(&null))?;
        let (jail, inits_end) = Channel::<Closing, ()>::pair()?;
        let supervisor = fork_in_own_group(&[inits_end.as_fd().as_raw_fd()], || {
            let keeper = Some(inits_end.as_fd());
            let node_jail = NodeJail { command: &exec_words(&[]), keep_fds: &[], keeper };
            (launcher.supervise)(context, &node_jail).inspect_err(|error| say(error)).map(|_| 0)
        })?;
        drop(inits_end);
        // If the jail cannot be built, the supervisor says why.
        let served = Entrance::receive(jail.as_fd())
            .map_or(Ok(()), |entrance| self.serve(&listener, &jail, &entrance));
        address.remove();
        // It may have ended by itself.
        jail.send(&self.closing, None).ok();
        waitpid(Some(supervisor), WaitOptions::empty())?;
        Ok(served?)
    }

    /// Returns when the jail is to end, or has.
    fn serve(
        &mut self,
        listener: &OwnedFd,
        jail: &Channel<Closing, ()>,
        entrance: &Entrance,
    ) -> io::Result<()> {
        let terminations = Signals::watch(Mask::of(libc::SIGTERM))?;
        let mut empty_since = None;
        while !self.is_over() {
            let has_member = self.shims.iter().any(|shim| shim.is_member == Some(true));
            let misses_member = !has_member && self.lifetime.members > 0;
            empty_since = misses_member.then(|| empty_since.unwrap_or_else(Instant::now));
            if empty_since.is_some_and(|since| since.elapsed() >= LATE_MEMBER) {
                break;
            }
            let events = self.wait(listener, jail, empty_since.map(|since| since + LATE_MEMBER))?;
            if events.contains(&Event::Jail) {
                break;
            }
            // Slurm is ending the job, and gives each step the same time to save its work.
            self.lifetime.waits_for_guests |= terminations.next().is_some();
            for (index, shim) in std::mem::take(&mut self.shims).into_iter().enumerate() {
                match events.contains(&Event::Message(index)) {
                    true => self.answer(shim, entrance),
                    false => self.shims.push(shim),
                }
            }
            if let Ok(connection) = accept_with(listener, SocketFlags::CLOEXEC) {
                self.shims.push(Shim { channel: connection.into(), is_member: None });
            }
        }
        Ok(())
    }

    fn is_over(&self) -> bool {
        let has_guest = self.shims.iter().any(|shim| shim.is_member.is_some());
        self.lifetime.members == 0 && !(has_guest && self.lifetime.waits_for_guests)
    }

    fn wait(
        &self,
        listener: &OwnedFd,
        jail: &Channel<Closing, ()>,
        deadline: Option<Instant>,
    ) -> io::Result<Vec<Event>> {
        let mut events = Events::new();
        events.on_readable(listener.as_fd(), Event::Connection);
        events.on_readable(jail.as_fd(), Event::Jail);
        for (index, shim) in self.shims.iter().enumerate() {
            events.on_readable(shim.channel.as_fd(), Event::Message(index));
        }
        events.wake_at(deadline);
        events.wait()
    }

    /// If a shim cannot be answered it was killed, which is the next thing that is heard of it.
    fn answer(&mut self, shim: Shim, entrance: &Entrance) {
        let left = match shim.channel.receive() {
            Ok((FromShim::Arrive { step }, _)) => {
                entrance.send(shim.channel.as_fd()).ok();
                return self.shims.push(Shim { is_member: Some(step == step_name()), ..shim });
            }
            Ok((FromShim::Leave(left), _)) => left,
            Err(_) => Closing { status: 128 + libc::SIGKILL as u8, ..Closing::default() },
        };
        self.closing.usage = self.closing.usage.and(left.usage);
        if shim.is_member == Some(true) {
            self.closing.status = self.closing.status.max(left.status);
            self.lifetime.members = self.lifetime.members.saturating_sub(1);
            if self.lifetime.members == 0 {
                self.last.replace(shim);
                return;
            }
        }
        shim.channel.send(&(), None).ok();
    }
}
