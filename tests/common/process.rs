//! Running a command and following its output. Every wait is for a condition and has a deadline.

use std::fmt;
use std::io::{Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::old_kernel::without_notice;

/// Only a failing test waits this long. An emulated guest beside the stress tests can need over 30 s.
const DEADLINE: Duration = Duration::from_secs(120);

/// Whether `condition` came true before the deadline.
pub(super) fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > DEADLINE {
            return false;
        }
        thread::sleep(Duration::from_millis(3));
    }
    true
}

#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(eventually(condition), "gave up waiting until {what}");
}

pub trait Run {
    /// Runs the command to its end.
    fn run(&mut self) -> Outcome;
    /// Starts the command, with a pipe as its input.
    fn start(&mut self) -> Running;
}

impl Run for Command {
    #[track_caller]
    fn run(&mut self) -> Outcome {
        Running::new(self).finish()
    }

    #[track_caller]
    fn start(&mut self) -> Running {
        Running::new(self.stdin(Stdio::piped()))
    }
}

/// A stream that a thread reads to its end.
pub(super) struct Stream {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
    matched: usize,
}

impl Stream {
    pub fn follow(source: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = source.map(|mut source| {
            thread::spawn(move || {
                let mut buffer = [0; 16384];
                while let Ok(length @ 1..) = source.read(&mut buffer) {
                    sink.lock().unwrap().extend(&buffer[..length]);
                }
            })
        });
        Self { bytes, reader, matched: 0 }
    }

    pub fn ended(&self) -> bool {
        self.reader.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }

    /// Waits for `text` past the last match, and returns what came between the two.
    pub fn seek(&mut self, text: &str) -> Option<String> {
        let mut between = None;
        eventually(|| {
            let ended = self.ended();
            let fresh = &self.bytes.lock().unwrap()[self.matched..];
            if let Some(at) = fresh.windows(text.len()).position(|part| part == text.as_bytes()) {
                between = Some(String::from_utf8_lossy(&fresh[..at]).into_owned());
                self.matched += at + text.len();
            }
            ended || between.is_some()
        });
        between
    }
}

/// A started command. Dropping it kills the process.
pub struct Running {
    child: Child,
    description: String,
    stdout: Stream,
    stderr: Stream,
}

impl Running {
    #[track_caller]
    pub(super) fn new(command: &mut Command) -> Self {
        let description =
            format!("{:?} {:?}", command.get_program(), Vec::from_iter(command.get_args()));
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{description}: {error}"));
        let (stdout, stderr) =
            (Stream::follow(child.stdout.take()), Stream::follow(child.stderr.take()));
        Self { child, description, stdout, stderr }
    }

    /// The process's id. For a command of a `World` it is the id of its group too.
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: kill takes no pointer. The child is not yet reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.pid(), signal) }, 0);
    }

    pub fn signal_group(&self, signal: i32) {
        // SAFETY: as in `signal`.
        assert_eq!(unsafe { libc::killpg(self.pid(), signal) }, 0);
    }

    pub fn send(&mut self, input: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_ref()).unwrap();
    }

    /// Waits for `text` on stdout past the last match, and returns what came between the two.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let Some(between) = self.stdout.seek(text) else { panic!("no {text:?} from {self:?}") };
        between
    }

    #[track_caller]
    pub fn expect_end_of_stdout(&self) {
        assert!(eventually(|| self.stdout.ended()), "stdout stayed open: {self:?}");
    }

    /// Closes the input, then waits for the process and for the end of both outputs.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        drop(self.child.stdin.take());
        self.wait()
    }

    /// As `finish`, with the input left open.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        assert!(eventually(|| self.child.try_wait().unwrap().is_some()), "still running: {self:?}");
        let closed = eventually(|| self.stdout.ended() && self.stderr.ended());
        assert!(closed, "it ended, but something holds its output open: {self:?}");
        let bytes = self.stdout.bytes.lock().unwrap().clone();
        Outcome {
            command: self.description.clone(),
            status: self.child.wait().unwrap(),
            stdout: without_notice(self.stdout.text()),
            stderr: without_notice(self.stderr.text()),
            bytes,
        }
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{}\nstdout: {}\nstderr: {}",
            self.description,
            self.stdout.text(),
            self.stderr.text()
        )
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            self.child.wait().ok();
        }
    }
}

/// How a command ended.
pub struct Outcome {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    /// Stdout, exactly.
    pub bytes: Vec<u8>,
}

impl Outcome {
    /// Asserts status 0, and returns stdout less its trailing white space.
    #[track_caller]
    pub fn success(&self) -> String {
        assert!(self.status.success(), "{self:?}");
        self.stdout.trim_end().to_owned()
    }

    /// Asserts this status, no output, and exactly one message of ours, which it returns.
    #[track_caller]
    pub fn refusal(&self, status: i32) -> String {
        assert_eq!(self.status.code(), Some(status), "{self:?}");
        assert_eq!(self.stdout, "", "{self:?}");
        assert!(self.stderr.starts_with("agent-sandbox:"), "{self:?}");
        assert!(!self.stderr.contains("\nagent-sandbox:"), "more than one message: {self:?}");
        self.stderr.clone()
    }
}

impl fmt::Debug for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { command, status, stdout, stderr, .. } = self;
        write!(out, "{command}\n{status}\nstdout: {stdout}\nstderr: {stderr}")
    }
}
