//! The jail's own terminal. The caller's never enters, so nothing can be typed into it.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    process::ioctl_tiocsctty,
    pty::{self, OpenptFlags},
    stdio,
    termios::{self, OptionalActions, Termios, Winsize},
};

use super::messages::{FromInit, ToInit};
use crate::ipc::channel::Channel;

/// The caller's terminal, as the jail's should imitate it.
pub struct Wanted {
    pub settings: Termios,
    pub size: Winsize,
    /// Which of descriptors 0 to 2 it is.
    pub streams: [bool; 3],
    /// Whether the command starts in its foreground.
    pub foreground: bool,
}

/// Makes the terminal that of init's session and of its streams, and sends its master out.
pub fn open(wanted: &Wanted, supervisor: &Channel<FromInit, ToInit>) -> io::Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let terminal = pty::ioctl_tiocgptpeer(&master, flags)?;
    termios::tcsetattr(&terminal, OptionalActions::Now, &wanted.settings)?;
    termios::tcsetwinsize(&terminal, wanted.size)?;
    ioctl_tiocsctty(&terminal)?;
    let replacers = [stdio::dup2_stdin, stdio::dup2_stdout, stdio::dup2_stderr];
    for (replace, _) in
        replacers.into_iter().zip(wanted.streams).filter(|(_, is_terminal)| *is_terminal)
    {
        replace(&terminal)?;
    }
    supervisor.send(&FromInit::Terminal, Some(master.as_fd()))?;
    Ok(terminal)
}
