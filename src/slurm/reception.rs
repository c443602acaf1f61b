//! Takes a jail's Slurm calls, and forks a [`broker`] for each.
//!
//! It is a process of its own, as the supervisor has threads and real keys. The first call starts
//! it, and it ends with the supervisor.

use std::{
    fs::File,
    io::{self, PipeReader},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    process::Stdio,
};

use rustix::{
    event::Timespec,
    net::{SocketFlags, accept_with},
    process::{Signal, getpid, getppid, kill_process},
    stdio,
};

use super::{
    Result,
    broker::{self, Shared},
    cell::Cell,
    fork_apart,
    payload::Charge,
    scope::Memory,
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
    // A spare broker has the listener to itself until it closes this pipe.
    let (mut running, mut spare) = (0, None::<PipeReader>);
    loop {
        let door = spare.as_ref().map_or(stdio::stdin(), AsFd::as_fd);
        let [knocks, _] = wait_for([door, signals.as_fd()], None)?;
        let expects_step = signals.next().is_some_and(|heard| heard.signal == libc::SIGURG);
        running -= std::iter::from_fn(reap).count();
        if knocks && spare.take().is_none() {
            let call = accept_with(stdio::stdin(), SocketFlags::CLOEXEC).ok();
            let call = call.filter(|_| running < MAX_CALLS);
            running += call.map_or(0, |call| fork_broker(shared, call, |call| Ok((call, None))));
        } else if expects_step && spare.is_none() && running < MAX_CALLS {
            let (reader, writer) = io::pipe()?;
            running += fork_broker(shared, writer.into(), |_pipe| await_call(shared));
            spare = Some(reader);
        }
    }
}

/// `take` makes a call of `given`, in the broker. Returns how many brokers were started.
fn fork_broker(
    shared: &Shared,
    given: OwnedFd,
    take: impl FnOnce(OwnedFd) -> Result<(OwnedFd, Option<Cell>)>,
) -> usize {
    let reception = getpid().as_raw_pid();
    let started = fork_apart(&[given.as_raw_fd(), shared.memory.0.as_raw_fd()], || {
        // A client can hand us its own end of the connection, so that alone does not tell that it is gone.
        end_with(reception, Signal::TERM)?;
        let record = File::from(stdio::stderr().try_clone_to_owned()?);
        let (call, cell) = take(given)?;
        let record = Record::join(record, shared.charge.pin.policy.site.syslog)?;
        broker::serve(&call.into(), shared, &record, cell).map(|()| 0)
    });
    started.is_ok().into()
}

/// For a spare broker: builds a cell, and waits a while for a call.
fn await_call(shared: &Shared) -> Result<(OwnedFd, Option<Cell>)> {
    let listener = stdio::stdin().try_clone_to_owned()?;
    // The cell inherits these.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    stdio::dup2_stdin(&null).and(stdio::dup2_stdout(&null)).and(stdio::dup2_stderr(&null))?;
    let cell = Cell::build(&shared.charge.pin)?;
    wait_for([listener.as_fd()], Some(&SPARE_LIFE))?;
    Ok((accept_with(&listener, SocketFlags::CLOEXEC)?, Some(cell)))
}
