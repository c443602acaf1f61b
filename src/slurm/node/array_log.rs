//! One task's part of the log that all tasks of an array share.
//!
//! Slurm's lines about a task name its job. Ours do not, so they go to a file in memory instead.

use std::{
    env,
    fs::File,
    io::{self, BufRead, BufReader, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{OFlags, fcntl_setfl},
    stdio,
};

use crate::ipc::memfd::with_content;

pub struct ArrayLog {
    path: PathBuf,
    job: String,
    own: File,
    /// How much of the shared log, and of our own, was dealt with.
    done: (u64, u64),
}

impl ArrayLog {
    /// Takes over stderr. `None` for a job with a log to itself.
    pub fn open(job_dir: &Path, job: &str) -> io::Result<Option<Self>> {
        let Ok(array) = env::var("SLURM_ARRAY_JOB_ID") else { return Ok(None) };
        let path = job_dir.join(format!("{array}.array.log"));
        let Ok(found) = path.metadata() else { return Ok(None) };
        let own = with_content(b"")?;
        fcntl_setfl(&own, OFlags::APPEND)?;
        stdio::dup2_stderr(&own)?;
        Ok(Some(Self { path, job: job.into(), own, done: (found.len(), 0) }))
    }

    fn take_own(&mut self) -> io::Result<Vec<u8>> {
        let size = self.own.metadata()?.len().saturating_sub(self.done.1).min(1 << 20);
        let mut text = vec![0; size as usize];
        self.own.read_exact_at(&mut text, self.done.1)?;
        self.done.1 += size;
        Ok(text)
    }

    /// Copies what is new about this task.
    pub fn copy(&mut self, to: &mut File) -> io::Result<()> {
        to.write_all(&self.take_own()?)?;
        let (mut shared, mut line) = (BufReader::new(File::open(&self.path)?), Vec::new());
        shared.seek(SeekFrom::Start(self.done.0))?;
        while shared.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            self.done.0 += line.len() as u64;
            if names_job(&String::from_utf8_lossy(&line), &self.job) {
                to.write_all(&line)?;
            }
            line.clear();
        }
        Ok(())
    }

    /// Leaves those of our lines in the shared log that were not copied.
    pub fn keep(&mut self) -> io::Result<()> {
        let own = self.take_own()?;
        let own = String::from_utf8_lossy(&own);
        let lines =
            String::from_iter(own.lines().map(|line| format!("job {}: {line}\n", self.job)));
        File::options().append(true).open(&self.path)?.write_all(lines.as_bytes())
    }
}

fn names_job(line: &str, job: &str) -> bool {
    let line = line.to_lowercase();
    ["job ", "jobid=", "step ", "stepid="].iter().any(|word| {
        let mut rests = line.split(word).skip(1);
        rests.any(|rest| rest.split(|c: char| !c.is_ascii_digit()).next() == Some(job))
    })
}
