//! The supervisor's loop: init's reports, signals and the terminal. It sleeps until one stirs.

use std::{
    io,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, poll};

use super::{
    desk::Desk,
    sentry::{self, time_until},
    terminal::Terminal,
};
use crate::{
    egress::Egress,
    guard::{Guard, watch::Watcher},
    jail::{
        Jail,
        channel::{Order, Report},
    },
    policy::limits::Limit,
    records::{Record, event::Event},
    sys::signals::{self, Mask, Received, Signals},
};

/// How long a jail that is told to end may take over it.
const GRACE: Duration = Duration::from_secs(3);

/// The supervisor's services for one run.
pub struct Services<'a, 'r> {
    pub egress: &'a mut Egress,
    pub guard: &'a mut Guard<'r>,
    pub desk: Desk<'a>,
    pub record: &'a Record,
}

pub struct Watch<'a, 'r> {
    jail: &'a Jail,
    terminal: Option<Terminal>,
    services: Services<'a, 'r>,
    watcher: Watcher,
    signals: Signals,
    /// Whether we passed on a request to stop, and owe our own stop when the command's comes.
    is_stopping: bool,
    /// When the time is up or, once the jail was told to end, its grace.
    deadline: Option<Instant>,
    is_ending: bool,
}

impl<'a, 'r> Watch<'a, 'r> {
    pub fn new(
        jail: &'a Jail,
        terminal: Option<Terminal>,
        services: Services<'a, 'r>,
        timeout: Option<Duration>,
    ) -> io::Result<Self> {
        let (watcher, deadline) = (
            Watcher::new(services.guard.watched()),
            timeout.map(|timeout| Instant::now() + timeout),
        );
        Ok(Self {
            jail,
            terminal,
            services,
            watcher,
            signals: Signals::watch(Mask::ALL)?,
            is_stopping: false,
            deadline,
            is_ending: false,
        })
    }

    pub fn into_terminal(self) -> Option<Terminal> {
        self.terminal
    }

    /// Starts the command, and returns init's last report.
    pub fn until_end(&mut self) -> io::Result<Report> {
        self.watcher.start(Duration::ZERO);
        if self.watcher.step(false) {
            // A save from outside may have knocked a mount off before the watch began.
            self.jail.order(&Order::Restore);
        }
        if let Some(inotify) = self.watcher.fd() {
            self.jail.channel().send(&Order::Hold, Some(inotify)).ok();
        }
        self.jail.order(&Order::Proceed);
        loop {
            let [own, egress, guard, desk] = self.wait()?;
            let services = &mut self.services;
            if self.watcher.step(guard.contains(&true)) {
                services.guard.remove_redirects();
                self.jail.order(&Order::Restore);
            }
            if services.guard.is_defied() {
                return Ok(Report::Killed(libc::SIGKILL));
            }
            if egress.contains(&true) {
                services.egress.wake()?;
            }
            if services.desk.serve(&desk, services.egress) {
                self.end();
            }
            if let Some(terminal) = &mut self.terminal
                && terminal.pump()
            {
                self.jail.order(&Order::Foreground(true));
            }
            if own[1]
                && let Some(received) = self.signals.next()
            {
                self.relay(received);
            }
            if own[0]
                && let Some(end) = self.hear()?
            {
                return Ok(end);
            }
            match self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                true if self.is_ending => return Ok(Report::Killed(libc::SIGKILL)),
                true => {
                    self.services.record.write(Event::Limit { limit: Limit::Timeout });
                    self.end();
                }
                false => {}
            }
        }
    }

    /// Sleeps, then tells which descriptors are ready, for each party but the terminal.
    fn wait(&self) -> io::Result<[Vec<bool>; 4]> {
        let parties: [Vec<_>; 4] = [
            vec![self.jail.channel().as_fd(), self.signals.as_fd()],
            self.services.egress.idle_sockets().collect(),
            self.watcher.fd().into_iter().collect(),
            self.services.desk.fds().collect(),
        ];
        let mut fds: Vec<_> = parties
            .iter()
            .flatten()
            .map(|&fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        fds.extend(self.terminal.iter().flat_map(Terminal::interests));
        let times = [self.deadline.map(time_until), self.watcher.patience()]
            .into_iter()
            .flatten()
            .filter_map(|time| time.try_into().ok());
        let timeout = times.chain(self.terminal.as_ref().and_then(Terminal::patience)).min();
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        let mut ready = fds.iter().map(|fd| !fd.revents().is_empty());
        Ok(parties.each_ref().map(|party| ready.by_ref().take(party.len()).collect()))
    }

    fn end(&mut self) {
        if !std::mem::replace(&mut self.is_ending, true) {
            self.jail.order(&Order::Terminate);
            self.deadline = Some(Instant::now() + GRACE);
        }
    }

    fn hear(&mut self) -> io::Result<Option<Report>> {
        match self.jail.report() {
            Ok((Report::Terminal, Some(master))) => {
                self.terminal.as_mut().map(|terminal| terminal.connect(master)).transpose()?;
            }
            Ok((Report::Service(service), Some(listener))) => {
                self.services.desk.open(service, listener)
            }
            Ok((Report::Hit(limit), _)) => self.services.record.write(Event::Limit { limit }),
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

    fn relay(&mut self, Received { signal, sender }: Received) {
        match (signal, self.terminal.as_mut()) {
            (libc::SIGCHLD, _) => return,
            (libc::SIGCONT, Some(terminal)) => {
                let is_in_front = terminal.resume();
                self.jail.order(&Order::Foreground(is_in_front));
            }
            (libc::SIGWINCH, Some(terminal)) if terminal.resize() || sender.is_none() => {
                return;
            }
            // Our own writes raise these.
            (libc::SIGPIPE | libc::SIGXFSZ, _) if sender == Some(std::process::id()) => return,
            _ => {}
        }
        let stops = signals::stops(signal);
        self.is_stopping |= stops;
        // We cannot tell whether we were signalled alone or with our group. These usually go to a group.
        let is_for_group = [libc::SIGINT, libc::SIGQUIT, libc::SIGCONT].contains(&signal);
        let is_hangup = signal == libc::SIGHUP && self.terminal.is_some();
        self.jail.order(&Order::Signal {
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
        // Nobody would continue us, and whoever stopped it inside may continue it.
        if self.terminal.is_none() && !was_asked {
            return Ok(());
        }
        // Without a sentry we stay awake, and so does the command.
        let post = || sentry::post(self.jail, self.services.guard, self.deadline).ok();
        let sentry = (!has_terminal).then(post).flatten();
        if sentry.is_some() {
            let with_group = self.terminal.as_mut().is_some_and(Terminal::pause);
            signals::suffer(if with_group { 0 } else { own }, signal)?;
        }
        // At once, as a further Ctrl-Z would wipe out a pending SIGCONT. There is none if the stop was ignored.
        Signals::watch(Mask::of(libc::SIGCONT))?.next();
        self.relay(Received { signal: libc::SIGCONT, sender: None });
        Ok(())
    }
}
