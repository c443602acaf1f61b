//! A question on the caller's terminal, while no jail has it.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    os::fd::AsFd,
    time::Instant,
};

use rustix::termios;

use crate::{
    sys::{
        events::{time_until, wait_readable},
        signals::{Mask, Signals},
    },
    text::say,
};

/// Whether stderr is a terminal, and we are in its foreground.
pub fn has_terminal() -> bool {
    foreground_terminal().is_some()
}

pub(super) fn foreground_terminal() -> Option<File> {
    let terminal = io::stderr().is_terminal().then(|| File::open("/dev/tty"))?.ok()?;
    (termios::tcgetpgrp(&terminal) == Ok(rustix::process::getpgrp())).then_some(terminal)
}

/// False unless somebody types yes. A signal counts as no.
pub fn confirms(question: &str) -> bool {
    answer_by(question, None) == Some(true)
}

/// `None` unless somebody types yes or no before `deadline`.
pub fn answer_by(question: &str, deadline: Option<Instant>) -> Option<bool> {
    match line_by(question, deadline)?.as_str() {
        "y" | "yes" => Some(true),
        "n" | "no" => Some(false),
        _ => None,
    }
}

/// The line that is typed before `deadline`, trimmed and in lower case. `None` at a signal or Ctrl-D.
pub fn line_by(question: &str, deadline: Option<Instant>) -> Option<String> {
    if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
        return None;
    }
    let mut terminal = foreground_terminal()?;
    let mut answer = || -> io::Result<Option<String>> {
        // The jail can make the terminal send a reply to an escape sequence, which must not count as an answer.
        termios::tcflush(&terminal, termios::QueueSelector::IFlush)?;
        say(question);
        let signals = Signals::watch(Mask::ALL)?;
        loop {
            let fds = [terminal.as_fd(), signals.as_fd()];
            if wait_readable(fds, deadline.map(time_until))? == [false; 2] {
                return Ok(None);
            }
            match signals.next().map(|received| received.signal) {
                Some(libc::SIGCHLD | libc::SIGWINCH | libc::SIGCONT) => {}
                Some(_) => return Ok(None),
                None => break,
            }
        }
        let mut line = [0; 256];
        let length = terminal.read(&mut line)?;
        let typed = String::from_utf8_lossy(line[..length].trim_ascii()).to_ascii_lowercase();
        Ok((length > 0).then_some(typed))
    };
    answer().ok().flatten()
}
