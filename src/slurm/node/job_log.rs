//! Copies what Slurm and we say about a batch job to the job's own error file.

use std::{
    env,
    fs::{self, File},
    io::{self, Seek},
    path::{Path, PathBuf},
};

use super::task::Task;
use crate::{
    slurm::{payload::context::JobContext, stream_files::expand},
    sys::dir::Dir,
};

/// The file in which Slurm and we write about a batch job. No jail can, so it is safe for Slurm to open.
pub struct JobLog {
    path: PathBuf,
    copied: u64,
    /// The job's own file for errors, which was opened inside the jail.
    pub to: Option<File>,
}

impl JobLog {
    pub fn new(context: &JobContext) -> Self {
        Self {
            path: context
                .job_dir
                .join(format!("{}.log", env::var("SLURM_JOB_ID").unwrap_or_default())),
            copied: 0,
            to: None,
        }
    }

    pub fn copy(&mut self) {
        let copy = |to: &mut File| {
            let mut from = File::open(&self.path)?;
            from.seek(io::SeekFrom::Start(self.copied))?;
            io::copy(&mut from, to)
        };
        self.copied += self.to.as_mut().and_then(|to| copy(to).ok()).unwrap_or(0);
    }

    pub fn finish(mut self, context: &JobContext, task: &Task, has_exited: bool) {
        // With no jail to open it in, only a new file in the project is safe, and only of a log's name.
        let make = || {
            let pattern = task.work.error.as_ref().or(task.work.output.as_ref())?;
            let path =
                Path::new(&task.work.directory).join(expand(pattern, |name| env::var(name).ok()));
            let is_log = path
                .extension()
                .is_some_and(|ending| ["out", "err", "log"].iter().any(|known| ending == *known));
            Dir::real(path.parent().filter(|dir| is_log && dir.starts_with(&context.project))?)
                .and_then(|dir| dir.create_new(path.file_name().unwrap_or_default(), 0o644))
                .ok()
        };
        self.to = self.to.take().or_else(make);
        self.copy();
        // After a signal Slurm may have more to say.
        if self.to.is_some() && has_exited {
            fs::remove_file(&self.path).ok();
        }
    }
}
