//! The one place that waits for descriptors and deadlines.

use std::{
    io,
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// What one turn of a loop waits for. Each descriptor is registered with the event that it stands for.
/// A hangup or an error on a descriptor always raises its event.
pub struct Events<'a, E> {
    fds: Vec<PollFd<'a>>,
    events: Vec<E>,
    deadline: Option<Instant>,
}

impl<'a, E> Events<'a, E> {
    pub fn new() -> Self {
        Self { fds: Vec::new(), events: Vec::new(), deadline: None }
    }

    pub fn on_readable(&mut self, fd: BorrowedFd<'a>, event: E) {
        self.register(fd, PollFlags::IN, event);
    }

    pub fn on_writable(&mut self, fd: BorrowedFd<'a>, event: E) {
        self.register(fd, PollFlags::OUT, event);
    }

    pub fn on_hangup(&mut self, fd: BorrowedFd<'a>, event: E) {
        self.register(fd, PollFlags::empty(), event);
    }

    fn register(&mut self, fd: BorrowedFd<'a>, flags: PollFlags, event: E) {
        self.fds.push(PollFd::from_borrowed_fd(fd, flags));
        self.events.push(event);
    }

    /// The earliest of these moments ends the wait.
    pub fn wake_at(&mut self, moment: Option<Instant>) {
        self.deadline = self.deadline.into_iter().chain(moment).min();
    }

    pub fn wake_after(&mut self, time: Option<Duration>) {
        self.wake_at(time.and_then(|time| Instant::now().checked_add(time)));
    }

    /// Returns the events that happened, in the order of registration. None did if the time ran out.
    pub fn wait(mut self) -> io::Result<Vec<E>> {
        rustix::io::retry_on_intr(|| {
            let timeout = self.deadline.and_then(|end| Timespec::try_from(time_until(end)).ok());
            poll(&mut self.fds, timeout.as_ref())
        })?;
        let outcomes = self.fds.iter().zip(self.events);
        Ok(outcomes.filter(|(fd, _)| !fd.revents().is_empty()).map(|(_, event)| event).collect())
    }
}

/// For a fixed set of descriptors: waits until some can be read, and tells which.
pub fn wait_readable<const N: usize>(
    fds: [BorrowedFd; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut events = Events::new();
    for (index, fd) in fds.into_iter().enumerate() {
        events.on_readable(fd, index);
    }
    events.wake_after(timeout);
    let ready = events.wait()?;
    Ok(std::array::from_fn(|index| ready.contains(&index)))
}

pub fn time_until(moment: Instant) -> Duration {
    moment.saturating_duration_since(Instant::now())
}
