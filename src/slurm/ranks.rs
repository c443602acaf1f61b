//! The command of a node's jail. It starts a task for each shim that calls, and ends with the last.

use std::{
    collections::HashMap,
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Child, Command},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{FdFlags, fcntl_setfd},
    net::{SocketFlags, accept_with},
    stdio,
};

use super::message::{Answer, Call, Server};
use crate::{
    plan::OWN_DIR,
    sys::signals::{self, Inherited, Mask, Signals},
};

/// Slurm signals either a task's first process, which is the shim, or all of its processes. A
/// signal that we too get within this time is taken to be of the second kind, and not sent again.
const ECHO: Duration = Duration::from_millis(100);

struct Rank {
    shim: Server,
    task: Child,
    /// Signals that the shim got, and when.
    pending: Vec<(i32, Instant)>,
}

/// Its stdin is the listener.
pub fn serve() -> io::Result<()> {
    Inherited::take_over()?;
    let signals = Signals::watch(Mask::ALL)?;
    let (mut ranks, mut heard) = (Vec::<Rank>::new(), HashMap::new());
    loop {
        let watched = [stdio::stdin(), signals.as_fd()]
            .into_iter()
            .chain(ranks.iter().map(|rank| rank.shim.as_fd()));
        let mut fds: Vec<_> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let timeout = ranks
            .iter()
            .any(|rank| !rank.pending.is_empty())
            .then_some(Timespec { tv_sec: 0, tv_nsec: 10_000_000 });
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        while let Some(received) = signals.next() {
            // A sender outside the jail has no number in it.
            heard.extend((received.sender == Some(0)).then(|| (received.signal, Instant::now())));
        }
        for (rank, &has_called) in ranks.iter_mut().zip(&ready[2..]) {
            match has_called.then(|| rank.shim.receive()) {
                Some(Ok((Call::Signal(signal), _))) => rank.pending.push((signal, Instant::now())),
                Some(Err(_)) => drop(
                    signals::send(-(rank.task.id() as i32), libc::SIGKILL).and(rank.task.kill()),
                ),
                _ => {}
            }
            for (signal, _) in rank.pending.extract_if(.., |(_, time)| time.elapsed() >= ECHO) {
                if heard.get(&signal).is_none_or(|time: &Instant| time.elapsed() > 3 * ECHO) {
                    signals::send(rank.task.id() as i32, signal)?;
                }
            }
        }
        let had_ranks = !ranks.is_empty();
        if ready[0] {
            ranks.extend(
                accept_with(stdio::stdin(), SocketFlags::CLOEXEC)
                    .map_err(Into::into)
                    .and_then(|shim| start(shim.into())),
            );
        }
        while let Some((index, status)) = ranks
            .iter_mut()
            .enumerate()
            .find_map(|(index, rank)| Some((index, rank.task.try_wait().ok()??)))
        {
            let rank = ranks.swap_remove(index);
            rank.shim
                .send(&Answer::Ended { status: status.into_raw(), is_last: ranks.is_empty() }, None)
                .ok();
        }
        if ranks.is_empty() && (had_ranks || ready[0]) {
            return Ok(());
        }
    }
}

fn start(shim: Server) -> io::Result<Rank> {
    let (parcel, [input, output, error], pmi) = shim.opened()?;
    shim.send(&Answer::Started, None)?;
    let passed: Vec<OwnedFd> =
        [parcel, shim.as_fd().try_clone_to_owned()?].into_iter().chain(pmi).collect();
    passed.iter().try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()))?;
    let mut task = Command::new(format!("{OWN_DIR}/bin/agent-sandbox"));
    task.arg("__exec").args(passed.iter().map(|fd| fd.as_raw_fd().to_string())).process_group(0);
    Ok(Rank {
        task: task.stdin(input).stdout(output).stderr(error).spawn()?,
        shim,
        pending: Vec::new(),
    })
}
