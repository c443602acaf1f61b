//! Learns a new job's id from what `sbatch` or `salloc` prints, and passes all of that on.

use std::{
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::fd::{AsFd, BorrowedFd},
    process::Command,
};

use crate::slurm::{Result, protocol::SlurmRequest};

/// How much of a line is looked at.
const MAX_LINE: usize = 4096;

/// What a line says of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Announced {
    Queued(u32),
    /// `salloc` has got its nodes.
    Granted(u32),
}

/// Which of a command's streams names its job.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Announcer {
    #[default]
    Nobody,
    Sbatch,
    Salloc,
    /// Either, without the `--quiet` that was asked for. We then keep back all but errors.
    Quiet,
}

impl Announcer {
    /// For a request that makes a job. Takes out `--quiet`, with which no id would be printed.
    pub fn of(request: &mut SlurmRequest) -> Self {
        match request.command.as_str() {
            "srun" => Self::Nobody,
            _ if request.has("quiet") && !request.has("verbose") => {
                request.options.retain(|(name, _)| name != "quiet");
                Self::Quiet
            }
            "sbatch" => Self::Sbatch,
            _ => Self::Salloc,
        }
    }
}

pub struct Announcement<'a> {
    announcer: Announcer,
    /// We keep the writing end too, so that the other is readable only when there is output.
    pipe: (PipeReader, PipeWriter),
    line: Vec<u8>,
    /// If it fails, the call ends.
    on_job: &'a mut dyn FnMut(Announced) -> Result<()>,
}

impl<'a> Announcement<'a> {
    pub fn new(
        announcer: Announcer,
        on_job: &'a mut dyn FnMut(Announced) -> Result<()>,
    ) -> io::Result<Self> {
        let pipe = io::pipe()?;
        rustix::io::ioctl_fionbio(&pipe.0, true)?;
        Ok(Self { announcer, pipe, line: Vec::new(), on_job })
    }

    pub fn attach(&self, process: &mut Command) -> io::Result<()> {
        if matches!(self.announcer, Announcer::Sbatch | Announcer::Quiet) {
            process.stdout(self.pipe.1.try_clone()?);
        }
        if matches!(self.announcer, Announcer::Salloc | Announcer::Quiet) {
            process.stderr(self.pipe.1.try_clone()?);
        }
        Ok(())
    }

    /// Takes all that the command has printed so far.
    pub fn relay(&mut self) -> Result<()> {
        let mut output = Vec::new();
        // It ends with `WouldBlock`, and keeps what it has read.
        self.pipe.0.read_to_end(&mut output).ok();
        for piece in output.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(piece.iter().take(MAX_LINE.saturating_sub(self.line.len())));
            let line = piece.ends_with(b"\n").then(|| std::mem::take(&mut self.line));
            let line = String::from_utf8_lossy(line.as_deref().unwrap_or_default());
            // First, since the client may never read what we write.
            announced(line.trim_end()).map_or(Ok(()), &mut self.on_job)?;
            let is_error = [": error: ", ": fatal: "].iter().any(|word| line.contains(word));
            let written = match self.announcer {
                Announcer::Sbatch => io::stdout().write_all(piece),
                Announcer::Quiet if is_error => io::stderr().write_all(line.as_bytes()),
                Announcer::Quiet => Ok(()),
                _ => io::stderr().write_all(piece),
            };
            // The client may have closed its stream.
            written.ok();
        }
        Ok(())
    }
}

impl AsFd for Announcement<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.0.as_fd()
    }
}

fn announced(line: &str) -> Option<Announced> {
    let number = |text: &str| text.split([' ', ';']).next()?.parse().ok();
    if let Some(rest) = line.strip_prefix("salloc: Granted job allocation ") {
        return number(rest).map(Announced::Granted);
    }
    let in_words = ["Submitted batch job ", "salloc: Pending job allocation "];
    let rest = in_words.iter().find_map(|start| line.strip_prefix(start));
    // With `--parsable` the line is the id, and perhaps the cluster.
    rest.or(Some(line).filter(|line| !line.contains(' '))).and_then(number).map(Announced::Queued)
}
