//! The supervisor's loop: init's reports, signals and the terminal. It sleeps until one stirs.

use std::{io, os::fd::AsFd};

use rustix::event::{PollFd, PollFlags, poll};

use super::terminal::Terminal;
use crate::{
    egress::Egress,
    guard::{Guard, watch::Watcher},
    jail::{
        Jail,
        channel::{Order, Report},
    },
    sys::signals::{self, Mask, Received, Signals},
};

pub struct Watch<'a, 'g> {
    guard: &'a mut Guard<'g>,
    watcher: Watcher,
    jail: &'a Jail,
    terminal: Option<Terminal>,
    egress: &'a mut Egress,
    signals: Signals,
    /// Whether we passed on a request to stop, and owe our own stop when the command's comes.
    is_stopping: bool,
}

impl<'a, 'g> Watch<'a, 'g> {
    pub fn new(
        jail: &'a Jail,
        terminal: Option<Terminal>,
        egress: &'a mut Egress,
        guard: &'a mut Guard<'g>,
    ) -> io::Result<Self> {
        Ok(Self {
            watcher: Watcher::new(guard),
            guard,
            jail,
            terminal,
            egress,
            signals: Signals::watch(Mask::ALL)?,
            is_stopping: false,
        })
    }

    pub fn into_terminal(self) -> Option<Terminal> {
        self.terminal
    }

    /// Returns init's last report.
    pub fn until_end(&mut self) -> io::Result<Report> {
        loop {
            let own = [self.jail.channel().as_fd(), self.signals.as_fd()];
            let mut fds: Vec<_> = own.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).into();
            fds.extend(
                self.egress.idle_sockets().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)),
            );
            let guard_from = fds.len();
            fds.extend(self.watcher.fd().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            let terminal_from = fds.len();
            fds.extend(self.terminal.iter().flat_map(Terminal::interests));
            let watcher_due = self.watcher.patience().and_then(|patience| patience.try_into().ok());
            let timeout = self
                .terminal
                .as_ref()
                .and_then(Terminal::patience)
                .into_iter()
                .chain(watcher_due)
                .min();
            rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
            let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();

            if self.watcher.step(self.guard, ready[guard_from..terminal_from].contains(&true)) {
                self.order(&Order::Restore);
            }
            if ready[2..guard_from].contains(&true) {
                self.egress.wake()?;
            }
            if let Some(terminal) = &mut self.terminal
                && terminal.pump()
            {
                self.order(&Order::Foreground(true));
            }
            if ready[1]
                && let Some(received) = self.signals.next()
            {
                self.relay(received);
            }
            if ready[0]
                && let Some(end) = self.hear()?
            {
                return Ok(end);
            }
        }
    }

    fn hear(&mut self) -> io::Result<Option<Report>> {
        match self.jail.report() {
            Ok((Report::Terminal, Some(master))) => {
                self.terminal.as_mut().map(|terminal| terminal.connect(master)).transpose()?;
            }
            Ok((Report::Stopped(signal), _)) => self.follow_stop(signal)?,
            Ok((end, _)) => return Ok(Some(end)),
            // Only SIGKILL from outside ends init without a word, and the command with it.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Ok(Some(Report::Killed(libc::SIGKILL)));
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    /// If init cannot be told, its end is the next thing that we hear.
    fn order(&self, order: &Order) {
        self.jail.order(order).ok();
    }

    fn relay(&mut self, Received { signal, sender }: Received) {
        match (signal, self.terminal.as_mut()) {
            (libc::SIGCHLD, _) => return,
            (libc::SIGCONT, Some(terminal)) => {
                let is_in_front = terminal.resume();
                self.order(&Order::Foreground(is_in_front));
            }
            (libc::SIGWINCH, Some(terminal)) if terminal.resize() || sender.is_none() => {
                return;
            }
            // Our own writes raise these.
            (libc::SIGPIPE | libc::SIGXFSZ, _) if sender == Some(std::process::id()) => return,
            _ => {}
        }
        let stops = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU].contains(&signal);
        self.is_stopping |= stops;
        // We cannot tell whether we were signalled alone or with our group. These usually go to a group.
        let is_for_group = [libc::SIGINT, libc::SIGQUIT, libc::SIGCONT].contains(&signal);
        let is_hangup = signal == libc::SIGHUP && self.terminal.is_some();
        self.order(&Order::Signal {
            signal,
            job: stops || is_for_group || is_hangup || sender.is_none(),
        });
    }

    /// Stops as the command did, so that the caller's shell sees it, unless it only wants the terminal.
    fn follow_stop(&mut self, signal: i32) -> io::Result<()> {
        let own = std::process::id() as i32;
        let was_asked = std::mem::take(&mut self.is_stopping);
        let wants_terminal = [libc::SIGTTIN, libc::SIGTTOU].contains(&signal) && !was_asked;
        let has_terminal = wants_terminal && self.terminal.as_mut().is_some_and(Terminal::want);
        match &mut self.terminal {
            Some(_) if has_terminal => {}
            Some(terminal) => signals::suffer(if terminal.pause() { 0 } else { own }, signal)?,
            None if was_asked => signals::suffer(own, signal)?,
            // Nobody would continue us, and whoever stopped it inside may continue it.
            None => return Ok(()),
        }
        // At once, as a further Ctrl-Z would wipe out a pending SIGCONT. There is none if the stop was ignored.
        Signals::watch(Mask::of(libc::SIGCONT))?.next();
        self.relay(Received { signal: libc::SIGCONT, sender: None });
        Ok(())
    }
}
