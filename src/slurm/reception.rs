//! Takes a jail's Slurm calls, and forks a [`broker`] for each.
//!
//! It is a process of its own, as the supervisor has threads and real keys. The first call starts
//! it, and it ends with the supervisor.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::{Child, Command, Stdio},
};

use rustix::{
    net::{SocketFlags, accept_with},
    process::{Signal, getpid, getppid, set_parent_process_death_signal},
    stdio,
};

use super::{
    Result, broker, fork_apart,
    message::{pack, unpack},
    payload::Charge,
};
use crate::{
    host::accounts::Accounts,
    records::Record,
    sys::{
        process::reap,
        signals::{Inherited, Mask, Signals},
        wait_for,
    },
};

/// How many calls a jail may have under way.
const MAX_CALLS: usize = 512;

/// The supervisor's hold on the process.
pub struct Reception(Child);

impl Reception {
    pub fn open(listener: &OwnedFd, charge: &Charge, record: &Record) -> io::Result<Self> {
        Command::new("/proc/self/exe")
            .args(["__slurm", &std::process::id().to_string()])
            .env_clear()
            .current_dir("/")
            .process_group(0)
            .stdin(listener.try_clone()?)
            .stdout(pack(charge)?)
            .stderr(record.share().map_or(Stdio::null(), Into::into))
            .spawn()
            .map(Self)
    }
}

impl Drop for Reception {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

/// Its standard streams are the listener, the charge and the record. A call that cannot be served
/// is hung up on.
pub fn serve(supervisor: i32) -> Result<()> {
    end_with(supervisor, Signal::KILL)?;
    Inherited::take_over()?;
    let children = Signals::watch(Mask::of(libc::SIGCHLD))?;
    let charge: Charge = unpack(stdio::stdout())?;
    let (user, own, mut running) = (Accounts::read().caller, getpid().as_raw_pid(), 0);
    loop {
        let [knocks, _] = wait_for([stdio::stdin(), children.as_fd()], None)?;
        children.next();
        running -= std::iter::from_fn(reap).count();
        let call = knocks.then(|| accept_with(stdio::stdin(), SocketFlags::CLOEXEC).ok());
        let Some(call) = call.flatten().filter(|_| running < MAX_CALLS) else { continue };
        let started = fork_apart(&[call.as_raw_fd()], || {
            // A client can hand us its own end of the connection, so that alone does not tell that it is gone.
            end_with(own, Signal::TERM)?;
            let record = File::from(stdio::stderr().try_clone_to_owned()?);
            let record = Record::join(record, charge.pin.policy.site.syslog);
            broker::serve(&call.try_clone()?.into(), &charge, &user, &record).map(|()| 0)
        });
        running += usize::from(started.is_ok());
    }
}

fn end_with(parent: i32, signal: Signal) -> io::Result<()> {
    set_parent_process_death_signal(Some(signal))?;
    // It may have ended before we asked.
    match getppid().is_some_and(|found| found.as_raw_pid() == parent) {
        true => Ok(()),
        false => Err(io::ErrorKind::ConnectionAborted.into()),
    }
}
