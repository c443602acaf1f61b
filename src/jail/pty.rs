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

/// For each of descriptors 0 to 2, the call that replaces it.
pub(super) const REPLACE_STREAM: [fn(&OwnedFd) -> rustix::io::Result<()>; 3] =
    [|fd| stdio::dup2_stdin(fd), |fd| stdio::dup2_stdout(fd), |fd| stdio::dup2_stderr(fd)];

/// Makes the terminal that of init's session and of its streams, and sends its master out.
pub fn open(wanted: &Wanted, supervisor: &Channel<FromInit, ToInit>) -> io::Result<OwnedFd> {
    let (master, terminal) = make(wanted.streams)?;
    termios::tcsetattr(&terminal, OptionalActions::Now, &wanted.settings)?;
    termios::tcsetwinsize(&terminal, wanted.size)?;
    supervisor.send(&FromInit::Terminal, Some(master.as_fd()))?;
    Ok(terminal)
}

/// The same for a caller that sets the terminal up by itself.
pub fn open_plain(streams: [bool; 3], caller: &Channel<FromInit, ToInit>) -> io::Result<OwnedFd> {
    let (master, terminal) = make(streams)?;
    caller.send(&FromInit::Terminal, Some(master.as_fd()))?;
    Ok(terminal)
}

fn make(streams: [bool; 3]) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let terminal = pty::ioctl_tiocgptpeer(&master, flags)?;
    ioctl_tiocsctty(&terminal)?;
    for (replace, _) in REPLACE_STREAM.iter().zip(streams).filter(|(_, is_terminal)| *is_terminal) {
        replace(&terminal)?;
    }
    Ok((master, terminal))
}
