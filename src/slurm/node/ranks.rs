//! The command of a node's jail. It starts a task for each shim that calls, and ends with the last.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, AsRawFd},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{SocketFlags, accept_with},
    process::Pid,
    stdio,
};

use super::task;
use crate::{
    slurm::{
        fork::fork_in_own_group,
        protocol::{FromCaller, ServerChannel, ToCaller},
    },
    sys::{
        process::reap,
        signals::{self, Inherited, Mask, Signals},
    },
    text::say,
};

/// Slurm signals either a task's first process, which is the shim, or all of its processes. A
/// signal that we too get within this time is taken to be of the second kind, and not sent again.
const SIGNAL_DELAY: Duration = Duration::from_millis(100);

struct Rank {
    shim: ServerChannel,
    task: Pid,
    /// Signals that the shim got, and when.
    pending: Vec<(i32, Instant)>,
}

/// Its stdin is the listener.
pub fn serve() -> io::Result<()> {
    Inherited::take_over()?;
    let signals = Signals::watch(Mask::ALL)?;
    let (mut ranks, mut last_received) = (Vec::<Rank>::new(), HashMap::new());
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
            last_received
                .extend((received.sender == Some(0)).then(|| (received.signal, Instant::now())));
        }
        for (rank, &has_message) in ranks.iter_mut().zip(&ready[2..]) {
            match has_message.then(|| rank.shim.receive()) {
                Some(Ok((FromCaller::Signal(signal), _))) => {
                    rank.pending.push((signal, Instant::now()))
                }
                // It may not have made its group yet.
                Some(Err(_)) => [-1, 1].into_iter().for_each(|sign| {
                    signals::send(sign * rank.task.as_raw_pid(), libc::SIGKILL).ok();
                }),
                _ => {}
            }
            for (signal, _) in
                rank.pending.extract_if(.., |(_, time)| time.elapsed() >= SIGNAL_DELAY)
            {
                if last_received
                    .get(&signal)
                    .is_none_or(|time: &Instant| time.elapsed() > 3 * SIGNAL_DELAY)
                {
                    signals::send(rank.task.as_raw_pid(), signal)?;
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
        while let Some((pid, status)) = reap() {
            let ended = ranks.extract_if(.., |rank| rank.task == pid).next();
            let answer = ToCaller::Ended { status, is_last: ranks.is_empty() };
            ended.and_then(|rank| rank.shim.send(&answer, None).ok());
        }
        if ranks.is_empty() && (had_ranks || ready[0]) {
            return Ok(());
        }
    }
}

fn start(shim: ServerChannel) -> io::Result<Rank> {
    let (parcel, [input, output, error], pmi) = shim.opened()?;
    shim.send(&ToCaller::Started, None)?;
    let passed = [&parcel, &input, &output, &error].into_iter().chain(&pmi).map(AsFd::as_fd);
    let kept = Vec::from_iter(passed.chain([shim.as_fd()]).map(|fd| fd.as_raw_fd()));
    let task = fork_in_own_group(&kept, || {
        stdio::dup2_stdin(input).and(stdio::dup2_stdout(output)).and(stdio::dup2_stderr(error))?;
        task::exec(parcel.as_fd(), Some(&shim), pmi).inspect_err(|error| say(error))
    })?;
    Ok(Rank { task, shim, pending: Vec::new() })
}
