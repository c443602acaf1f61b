//! The audit trail: one JSON Lines file for each run, private to the user.

pub mod event;
pub mod store;

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Write},
    os::{fd::AsFd, unix::net::UnixDatagram},
    sync::Mutex,
    time::{Duration, SystemTime},
};

use crate::{
    policy::secrets::{REDACTED, is_secret_name, is_secret_value, redact},
    sys::{dir::Dir, lock},
    text::{hex, say},
};
use event::{Event, Line, Summary, VERSION};

/// Past the first size a record takes no network event, and past the second only the run's end.
const NETWORK_SIZE: usize = 8 << 20;
const MAX_SIZE: usize = 10 << 20;

const SYSLOG: &str = "/dev/log";

/// A name for a new run. Names sort by time.
pub fn new_id() -> io::Result<String> {
    let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let time = now.replace(['-', ':', '.', 'Z'], "").replace('T', "-");
    Ok(format!("{time}-{}", hex(&crate::sys::random::<4>()?)))
}

/// The record of the current run.
pub struct Record(Mutex<Open>);

#[derive(Default)]
struct Open {
    file: Option<File>,
    /// It stops at the first write that fails, and keeps its lock.
    has_failed: bool,
    size: usize,
    syslog: Option<UnixDatagram>,
    syslog_has_failed: bool,
    summary: Summary,
}

impl Record {
    /// Starts the record. A run goes on without one, after a warning, rather than stop for a full disk.
    pub fn create(state: &Dir, id: &str) -> Self {
        let name = OsString::from(format!("{id}.jsonl"));
        let file = state.make_dir("records".as_ref()).and_then(|dir| dir.create_new(&name, 0o600));
        // The lock tells that the run is alive. Without one it is taken to be until it ends.
        let file = file.inspect(|file| drop(file.lock())).inspect_err(warn).ok();
        Self(Mutex::new(Open { file, ..Open::default() }))
    }

    /// The file, for a process of ours that adds to it.
    pub fn share(&self) -> Option<File> {
        // Opened anew, so that it does not hold the lock.
        let number = lock(&self.0).file.as_ref().map(std::os::fd::AsRawFd::as_raw_fd)?;
        File::options().append(true).open(format!("/proc/self/fd/{number}")).ok()
    }

    /// The other end of [`Self::share`]. It adds nothing to a file that is full.
    pub fn join(file: File, copies_to_syslog: bool) -> io::Result<Self> {
        let has_room = file.metadata().is_ok_and(|found| found.len() < NETWORK_SIZE as u64);
        let record = Self(Mutex::new(Open { file: has_room.then_some(file), ..Open::default() }));
        copies_to_syslog.then(|| record.copy_to_syslog()).transpose().map(|_| record)
    }

    pub fn copy_to_syslog(&self) -> io::Result<()> {
        let socket = UnixDatagram::unbound()?;
        socket.connect(SYSLOG)?;
        socket.set_write_timeout(Some(Duration::from_secs(1)))?;
        lock(&self.0).syslog = Some(socket);
        Ok(())
    }

    pub fn is_file(&self, other: impl AsFd) -> bool {
        let identity = |fd: std::os::fd::BorrowedFd| {
            rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino)).ok()
        };
        lock(&self.0)
            .file
            .as_ref()
            .and_then(|file| identity(file.as_fd()))
            .is_some_and(|own| Some(own) == identity(other.as_fd()))
    }

    pub fn summary(&self) -> Summary {
        lock(&self.0).summary.clone()
    }

    pub fn write(&self, event: Event) {
        let open = &mut *lock(&self.0);
        let room = match event {
            Event::End(_) => usize::MAX,
            Event::Connected { .. }
            | Event::Unreachable { .. }
            | Event::Refused(_)
            | Event::Secret { .. } => NETWORK_SIZE,
            _ => MAX_SIZE,
        };
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let (line, before) = (Line { version: VERSION, time, event }, open.size);
        if before < room {
            open.append(&line);
        }
        if before < NETWORK_SIZE && open.size >= NETWORK_SIZE {
            open.append(&Line { event: Event::Truncated, ..line.clone() });
        }
        open.summary.add(line);
    }
}

impl Open {
    fn append(&mut self, line: &Line) {
        let text = crate::text::plain_json(line);
        self.size += text.len();
        if let Some(syslog) = &self.syslog {
            let id = if let Event::Start(start) = &line.event {
                &start.id
            } else {
                &self.summary.start.id
            };
            // The priority is authpriv.info.
            let entry = format!("<86>agent-sandbox[{}]: {id} {text:.60000}", std::process::id());
            // A logger that was restarted has a new socket.
            let send = || syslog.send(entry.as_bytes());
            let sent = send().or_else(|_| syslog.connect(SYSLOG).and_then(|()| send()));
            if let Err(error) = sent
                && !std::mem::replace(&mut self.syslog_has_failed, true)
            {
                say(format_args!("syslog, which this site requires, is missing events: {error}"));
            }
        }
        if let Some(mut file) = self.file.as_ref().filter(|_| !self.has_failed) {
            self.has_failed = file.write_all((text + "\n").as_bytes()).inspect_err(warn).is_err();
        }
    }
}

fn warn(error: &io::Error) {
    say(format_args!("this run is not being recorded: {error}"));
}

/// A command line without its secrets: tokens, and the values of options with a secret's name.
pub fn without_secrets(arguments: &[OsString]) -> Vec<String> {
    let mut follows_name = false;
    let clean = |argument: &OsString| {
        let text = argument.to_string_lossy();
        let is_name = |name: &str| !name.contains(' ') && is_secret_name(name.as_bytes());
        let is_option = text.starts_with('-');
        let is_value = std::mem::replace(
            &mut follows_name,
            is_option && !text.contains('=') && is_name(&text),
        );
        let redacted = redact(text.as_bytes());
        match text.split_once('=') {
            _ if is_value && !is_option => REDACTED.into(),
            Some((name, _)) if is_name(name) => format!("{name}={REDACTED}"),
            _ if *redacted == *text.as_bytes() && is_secret_value(&redacted) => REDACTED.into(),
            _ => String::from_utf8_lossy(&redacted).into_owned(),
        }
    };
    arguments.iter().map(clean).collect()
}
