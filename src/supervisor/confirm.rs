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

/// False unless somebody types yes. A signal counts as no.
pub fn confirms(question: &str) -> bool {
    confirms_by(question, None)
}

/// The same, with no answer by `deadline` counting as no.
pub fn confirms_by(question: &str, deadline: Option<Instant>) -> bool {
    if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
        return false;
    }
    let answer = || -> io::Result<bool> {
        let mut terminal = File::open("/dev/tty")?;
        if !io::stderr().is_terminal()
            || termios::tcgetpgrp(&terminal)? != rustix::process::getpgrp()
        {
            return Ok(false);
        }
        // The jail can make the terminal send a reply to an escape sequence, which must not count as an answer.
        termios::tcflush(&terminal, termios::QueueSelector::IFlush)?;
        say(question);
        let signals = Signals::watch(Mask::ALL)?;
        loop {
            let fds = [terminal.as_fd(), signals.as_fd()];
            if wait_readable(fds, deadline.map(time_until))? == [false; 2] {
                return Ok(false);
            }
            match signals.next().map(|received| received.signal) {
                Some(libc::SIGCHLD | libc::SIGWINCH | libc::SIGCONT) => {}
                Some(_) => return Ok(false),
                None => break,
            }
        }
        let mut line = [0; 256];
        let length = terminal.read(&mut line)?;
        Ok(matches!(&line[..length].trim_ascii().to_ascii_lowercase()[..], b"y" | b"yes"))
    };
    answer().unwrap_or(false)
}
