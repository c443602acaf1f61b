//! Takes a jail's Slurm calls, and forks a [`broker`] for each.
//!
//! It is a process of its own, as the supervisor has threads and real keys. The first call starts
//! it, and it ends with the supervisor.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    process::Stdio,
};

use rustix::{
    net::{SocketFlags, accept_with},
    process::{Signal, getpid},
    stdio,
};

use super::{
    Result,
    broker::{self, Shared},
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

pub fn open(listener: &OwnedFd, charge: &Charge, record: &Record) -> io::Result<Helper> {
    let record = record.share().map_or(Stdio::null(), Into::into);
    Helper::start("__slurm", [listener.try_clone()?.into(), pack(charge)?.into(), record])
}

/// Its standard streams are the listener, the charge and the record. A call that cannot be served
/// is hung up on.
pub fn serve(supervisor: i32) -> Result<()> {
    end_with(supervisor, Signal::KILL)?;
    Inherited::take_over()?;
    let children = Signals::watch(Mask::of(libc::SIGCHLD))?;
    let (charge, user) = (unpack(stdio::stdout())?, Accounts::read().caller);
    let shared = Shared { charge, user, memory: Memory::new()? };
    let (own, mut running) = (getpid().as_raw_pid(), 0);
    loop {
        let [knocks, _] = wait_for([stdio::stdin(), children.as_fd()], None)?;
        children.next();
        running -= std::iter::from_fn(reap).count();
        let call = knocks.then(|| accept_with(stdio::stdin(), SocketFlags::CLOEXEC).ok());
        let Some(call) = call.flatten().filter(|_| running < MAX_CALLS) else { continue };
        let started = fork_apart(&[call.as_raw_fd(), shared.memory.0.as_raw_fd()], || {
            // A client can hand us its own end of the connection, so that alone does not tell that it is gone.
            end_with(own, Signal::TERM)?;
            let record = File::from(stdio::stderr().try_clone_to_owned()?);
            let record = Record::join(record, shared.charge.pin.policy.site.syslog)?;
            broker::serve(&call.try_clone()?.into(), &shared, &record).map(|()| 0)
        });
        running += usize::from(started.is_ok());
    }
}
