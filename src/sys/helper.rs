//! Processes of this binary that work for a supervisor, and never outlive it.

use std::{
    io,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use rustix::process::{Signal, getppid, set_parent_process_death_signal};

use super::signals;

/// Dropping it sends SIGTERM, and waits for the end.
pub struct Helper(Child);

impl Helper {
    /// Its arguments are `word` and our number, for [`end_with`]. No signal to our group reaches it.
    pub fn start(word: &str, [input, output, error]: [Stdio; 3]) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.args([word, &std::process::id().to_string()]).env_clear().current_dir("/");
        command.process_group(0).stdin(input).stdout(output).stderr(error).spawn().map(Self)
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        signals::send(self.0.id() as i32, libc::SIGTERM).and_then(|()| self.0.wait()).ok();
    }
}

/// Has this process get `signal` when its parent ends. Fails if that has ended already.
pub fn end_with(parent: i32, signal: Signal) -> io::Result<()> {
    set_parent_process_death_signal(Some(signal))?;
    match getppid().is_some_and(|found| found.as_raw_pid() == parent) {
        true => Ok(()),
        false => Err(io::ErrorKind::ConnectionAborted.into()),
    }
}
