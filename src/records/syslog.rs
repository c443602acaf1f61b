//! Copies a record's lines to syslog, without waiting for a logger that has stalled.

use std::{collections::VecDeque, io, os::unix::net::UnixDatagram, path::PathBuf, time::Duration};

/// How many bytes may wait for the logger. Later entries are lost.
const MAX_BACKLOG: usize = 4 << 20;
/// How long [`Syslog::flush`] waits for the logger to take one entry.
const SEND_TIME: Duration = Duration::from_secs(1);

pub struct Syslog {
    path: PathBuf,
    socket: UnixDatagram,
    backlog: VecDeque<String>,
    backlog_size: usize,
}

impl Syslog {
    pub fn connect(path: PathBuf) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.connect(&path)?;
        socket.set_write_timeout(Some(SEND_TIME))?;
        socket.set_nonblocking(true)?;
        Ok(Self { path, socket, backlog: VecDeque::new(), backlog_size: 0 })
    }

    /// Sends as much as the logger takes now, and keeps the rest for the next call.
    pub fn add(&mut self, run: &str, line: &str) -> io::Result<()> {
        let has_room = self.backlog_size < MAX_BACKLOG;
        if has_room {
            // The priority is authpriv.info.
            let entry = format!("<86>agent-sandbox[{}]: {run} {line:.60000}", std::process::id());
            self.backlog_size += entry.len();
            self.backlog.push_back(entry);
        }
        match self.send_backlog() {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ if has_room => Ok(()),
            _ => Err(io::Error::other("the logger does not keep up")),
        }
    }

    /// Waits for the logger to take the backlog, as long as it keeps taking entries.
    pub fn flush(&mut self) -> io::Result<()> {
        self.socket.set_nonblocking(false)?;
        let sent = self.send_backlog();
        self.socket.set_nonblocking(true)?;
        sent.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::Error::other("the logger has stalled"),
            _ => error,
        })
    }

    fn send_backlog(&mut self) -> io::Result<()> {
        while let Some(entry) = self.backlog.front() {
            let sent = self.send(entry);
            if sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                return sent;
            }
            self.backlog_size -= entry.len();
            self.backlog.pop_front();
            sent?;
        }
        Ok(())
    }

    fn send(&self, entry: &str) -> io::Result<()> {
        let send = || self.socket.send(entry.as_bytes()).map(drop);
        send().or_else(|error| match error.kind() {
            io::ErrorKind::WouldBlock => Err(error),
            // A logger that was restarted has a new socket.
            _ => self.socket.connect(&self.path).and_then(|()| send()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_logger_that_pauses_misses_nothing_until_the_backlog_is_full() {
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        let path = directory.path().join("log");
        let logger = UnixDatagram::bind(&path).unwrap();
        let mut syslog = Syslog::connect(path).unwrap();
        let padding = "x".repeat(1000);
        let is_kept = |number: &usize| syslog.add("run", &format!("{padding} {number}")).is_ok();
        let kept = (0..10_000).take_while(is_kept).count();
        assert!((4000..10_000).contains(&kept), "{kept}");

        let mut entry = [0; 2000];
        for number in 0..kept {
            syslog.send_backlog().ok();
            let length = logger.recv(&mut entry).unwrap();
            assert!(entry[..length].ends_with(format!(" {number}").as_bytes()));
        }
    }
}
