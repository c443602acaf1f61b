//! Runs `squeue` beside the question of its scope, with the arguments that confined the last one.
//! What it prints is shown only if the answer bears them out.

use std::{
    fs::File,
    io::{self, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{fs::FileExt, process::ExitStatusExt},
    },
    process::{Child, Command, Stdio},
    thread,
};

use rustix::stdio;

use super::message::{Call, Server};
use crate::{
    jail::parcel::{parcel, unpack},
    sys::{signals, wait_for},
};

pub type Confining = [String; 2];

/// The last arguments, which all brokers of a jail share.
pub struct Memory(pub File);

impl Memory {
    pub fn new() -> io::Result<Self> {
        parcel(&[]).map(Self)
    }

    pub fn keep(&self, arguments: &Confining) -> io::Result<()> {
        self.0.set_len(0)?;
        self.0.write_all_at(&serde_json::to_vec(arguments)?, 0)
    }

    /// Brokers write without taking turns, so there may be nothing to read.
    pub fn start(&self, mut command: Command) -> Option<Early> {
        let guess: Confining = unpack(&self.0).ok()?;
        command.args(&guess).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Some(Early { child: command.spawn().ok()?, guess })
    }
}

/// Dropping it ends the command.
pub struct Early {
    child: Child,
    pub guess: Confining,
}

impl Early {
    /// Passes its output on. Returns the status as `wait` gives it.
    pub fn show(mut self, client: &Server) -> io::Result<i32> {
        const HARMLESS: [i32; 2] = [libc::SIGWINCH, libc::SIGURG];
        let (done, copying) = io::pipe()?;
        let copy = |from: Option<Box<dyn Read + Send>>, to: BorrowedFd| {
            let (mut to, copying) = (File::from(to.try_clone_to_owned()?), copying.try_clone()?);
            // If the reader is gone, so is this pipe, and the command gets its SIGPIPE.
            let copy = move || (from.map(|mut from| io::copy(&mut from, &mut to)), copying);
            thread::Builder::new().spawn(move || drop(copy()))
        };
        copy(self.child.stdout.take().map(|pipe| Box::new(pipe) as _), stdio::stdout())?;
        copy(self.child.stderr.take().map(|pipe| Box::new(pipe) as _), stdio::stderr())?;
        drop(copying);
        while wait_for([done.as_fd(), client.as_fd()], None)? == [false, true] {
            match client.receive()?.0 {
                Call::Signal(signal) if !HARMLESS.contains(&signal) && !signals::stops(signal) => {
                    return Ok(signal);
                }
                _ => {}
            }
        }
        Ok(self.child.wait()?.into_raw())
    }
}

impl Drop for Early {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
