//! Takes a jail's Slurm calls, and forks a [`broker`] for each.
//!
//! It is a process of its own, as the supervisor has threads and real keys. The first call starts
//! it, and it ends with the supervisor.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::Stdio,
};

use rustix::{
    event::Timespec,
    net::{SocketFlags, accept_with},
    process::{Pid, Signal, WaitOptions, getpid, getppid, kill_process, waitpid},
    stdio,
};

use super::{
    Result,
    broker::{self, Shared},
    cell::Cell,
    early::Memory,
    fork_apart,
    payload::Charge,
};
use crate::{
    host::accounts::Accounts,
    jail::parcel::{pack, unpack},
    records::Record,
    sys::{
        helper::{Helper, end_with},
        process::reap,
        signals::{Inherited, Mask, Signals},
        wait_for,
    },
};

/// How many calls a jail may have under way.
const MAX_CALLS: usize = 512;
/// Short, as a cell shows the host as it was.
const SPARE_LIFE: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

pub fn open(listener: &OwnedFd, charge: &Charge, record: &Record) -> io::Result<Helper> {
    let record = record.share().map_or(Stdio::null(), Into::into);
    Helper::start("__slurm", [listener.try_clone()?.into(), pack(charge)?.into(), record])
}

/// Tells the reception, from a broker, that a step has started. Steps seldom come alone.
pub(super) fn expect_a_step() {
    getppid().map(|reception| kill_process(reception, Signal::URG));
}

/// Its standard streams are the listener, the charge and the record. A call that cannot be served
/// is hung up on.
pub fn serve(supervisor: i32) -> Result<()> {
    end_with(supervisor, Signal::KILL)?;
    Inherited::take_over()?;
    let signals = Signals::watch(Mask::ALL)?;
    let (charge, user) = (unpack(stdio::stdout())?, Accounts::read().caller);
    let shared = &Shared { charge, user, memory: Memory::new()? };
    let [listener, record] = [stdio::stdin(), stdio::stderr()].map(|fd| fd.try_clone_to_owned());
    let (listener, record) = (listener?, record?);
    // A cell inherits these, and no message of ours belongs in the record.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    stdio::dup2_stdin(&null).and(stdio::dup2_stdout(&null)).and(stdio::dup2_stderr(&null))?;
    let reception = Reception { shared, listener, record };
    // A spare broker has the listener to itself until one of us hangs up on the other.
    let (mut running, mut spare) = (0, None::<(UnixStream, Pid)>);
    loop {
        let door = spare.as_ref().map_or(reception.listener.as_fd(), |(link, _)| link.as_fd());
        let [knocks, _] = wait_for([door, signals.as_fd()], None)?;
        let heard = signals.next().map(|heard| heard.signal);
        running -= std::iter::from_fn(reap).count();
        let has_room = running < MAX_CALLS;
        if knocks && spare.take().is_none() {
            let call =
                accept_with(&reception.listener, SocketFlags::CLOEXEC).ok().filter(|_| has_room);
            let broker = call.and_then(|call| reception.fork(call, |call| Ok((call, None))));
            running += usize::from(broker.is_some());
        } else if heard == Some(libc::SIGURG) && spare.is_none() && has_room {
            spare = UnixStream::pair().ok().and_then(|(link, far)| {
                Some((link, reception.fork(far.into(), |link| reception.await_call(link))?))
            });
            running += usize::from(spare.is_some());
        }
        if heard == Some(libc::SIGTERM) {
            // A container's PID 1 may never reap it.
            if let Some((link, broker)) = spare {
                drop(link);
                waitpid(Some(broker), WaitOptions::empty()).ok();
            }
            return Ok(());
        }
    }
}

struct Reception<'a> {
    shared: &'a Shared,
    listener: OwnedFd,
    record: OwnedFd,
}

impl Reception<'_> {
    /// Starts a broker, in which `take` makes a call of `given`.
    fn fork(
        &self,
        given: OwnedFd,
        take: impl FnOnce(OwnedFd) -> Result<(OwnedFd, Option<Cell>)>,
    ) -> Option<Pid> {
        let Self { shared, listener, record } = self;
        let own = getpid().as_raw_pid();
        let kept = [given.as_fd(), listener.as_fd(), record.as_fd(), shared.memory.0.as_fd()];
        let started = fork_apart(&kept.map(|fd| fd.as_raw_fd()), || {
            // A client can hand us its own end of the connection, so that alone does not tell that it is gone.
            end_with(own, Signal::TERM)?;
            let (call, cell) = take(given)?;
            let record =
                Record::join(record.try_clone()?.into(), shared.charge.pin.policy.site.syslog)?;
            broker::serve(&call.into(), shared, &record, cell).map(|()| 0)
        });
        started.ok()
    }

    /// For a spare broker: builds a cell, and waits a while for a call.
    fn await_call(&self, link: OwnedFd) -> Result<(OwnedFd, Option<Cell>)> {
        let cell = Cell::build(&self.shared.charge.pin)?;
        match wait_for([self.listener.as_fd(), link.as_fd()], Some(&SPARE_LIFE))? {
            [true, false] => Ok((accept_with(&self.listener, SocketFlags::CLOEXEC)?, Some(cell))),
            _ => Err("it was not needed".into()),
        }
    }
}
