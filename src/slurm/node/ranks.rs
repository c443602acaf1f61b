//! The command of a node's jail. It starts a task for each shim that connects, and ends with the
//! last task.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, AsRawFd},
    time::{Duration, Instant},
};

use rustix::{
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
        events::Events,
        process::reap,
        signals::{self, Inherited, Mask, Signals},
    },
    text::say,
};

/// Slurm signals either a task's first process, which is the shim, or all of its processes. In the
/// second case the task has the signal already, and so have we. So a shim's signal is held back
/// for this long, and passed on only if we have not received it too.
const SIGNAL_DELAY: Duration = Duration::from_millis(100);

struct Rank {
    shim: ServerChannel,
    task: Pid,
    /// The signals from the shim that are held back, and when each arrived.
    pending: Vec<(i32, Instant)>,
}

#[derive(PartialEq)]
enum Event {
    Connection,
    Signal,
    /// From the shim of the rank at this index.
    Message(usize),
}

/// Stdin is the socket that the shims connect to.
pub fn serve() -> io::Result<()> {
    Inherited::take_over()?;
    let signals = Signals::watch(Mask::ALL)?;
    let (mut ranks, mut from_slurm) = (Vec::<Rank>::new(), HashMap::new());
    loop {
        let events = wait(&signals, &ranks)?;
        while let Some(received) = signals.next() {
            // A sender outside the jail has no process id in it.
            if received.sender == Some(0) {
                from_slurm.insert(received.signal, Instant::now());
            }
        }
        for (index, rank) in ranks.iter_mut().enumerate() {
            if events.contains(&Event::Message(index)) {
                rank.receive();
            }
            rank.pass_on_signals(&from_slurm)?;
        }
        let has_connection = events.contains(&Event::Connection);
        let has_begun = has_connection || !ranks.is_empty();
        if has_connection && let Ok(shim) = accept_with(stdio::stdin(), SocketFlags::CLOEXEC) {
            // If the task cannot be started, its shim sees the connection close.
            ranks.extend(Rank::start(shim.into()));
        }
        while let Some((pid, status)) = reap() {
            let ended = ranks.extract_if(.., |rank| rank.task == pid).next();
            if let Some(rank) = ended {
                // The shim may have been killed.
                rank.shim.send(&ToCaller::Ended { status, is_last: ranks.is_empty() }, None).ok();
            }
        }
        if has_begun && ranks.is_empty() {
            return Ok(());
        }
    }
}

fn wait(signals: &Signals, ranks: &[Rank]) -> io::Result<Vec<Event>> {
    let mut events = Events::new();
    events.on_readable(stdio::stdin(), Event::Connection);
    events.on_readable(signals.as_fd(), Event::Signal);
    for (index, rank) in ranks.iter().enumerate() {
        events.on_readable(rank.shim.as_fd(), Event::Message(index));
        events.wake_at(rank.pending.first().map(|&(_, arrived)| arrived + SIGNAL_DELAY));
    }
    events.wait()
}

impl Rank {
    fn start(shim: ServerChannel) -> io::Result<Self> {
        let (task_file, [input, output, error], pmi) = shim.opened()?;
        shim.send(&ToCaller::Started, None)?;
        let passed = [&task_file, &input, &output, &error].into_iter().chain(&pmi).map(AsFd::as_fd);
        let kept = Vec::from_iter(passed.chain([shim.as_fd()]).map(|fd| fd.as_raw_fd()));
        let task = fork_in_own_group(&kept, || {
            stdio::dup2_stdin(input)?;
            stdio::dup2_stdout(output)?;
            stdio::dup2_stderr(error)?;
            task::exec(task_file.as_fd(), Some(&shim), pmi).inspect_err(|error| say(error))
        })?;
        Ok(Self { task, shim, pending: Vec::new() })
    }

    fn receive(&mut self) {
        match self.shim.receive() {
            Ok((FromCaller::Signal(signal), _)) => self.pending.push((signal, Instant::now())),
            Ok(_) => {}
            // The shim was killed. Kill the task's group, and the task in case it has no group yet.
            Err(_) => {
                for target in [-self.task.as_raw_pid(), self.task.as_raw_pid()] {
                    signals::send(target, libc::SIGKILL).ok();
                }
            }
        }
    }

    /// `from_slurm` says when we last received each signal from outside the jail.
    fn pass_on_signals(&mut self, from_slurm: &HashMap<i32, Instant>) -> io::Result<()> {
        let due = self.pending.extract_if(.., |(_, arrived)| arrived.elapsed() >= SIGNAL_DELAY);
        for (signal, _) in due {
            if from_slurm.get(&signal).is_none_or(|time| time.elapsed() > 3 * SIGNAL_DELAY) {
                signals::send(self.task.as_raw_pid(), signal)?;
            }
        }
        Ok(())
    }
}
