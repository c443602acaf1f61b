//! Copies what Slurm and we say about a batch job to the job's own error file.
//!
//! Slurm opens a job's output outside any jail, and follows links. So it is given a log in the
//! job directory, which no jail can write.

use std::{
    env,
    fs::{self, File},
    io::{self, Seek},
    path::{Path, PathBuf},
};

use crate::{
    host::paths::rebased,
    slurm::{
        payload::{Payload, context::JobDraft},
        stream_files::expand,
    },
    sys::dir::Dir,
    workspace::changes::drafts::Draft,
};

pub struct JobLog {
    path: PathBuf,
    /// How many bytes of the log were copied so far.
    copied: u64,
    /// The job's own error file, once the task has opened it inside the jail.
    pub error_file: Option<File>,
    /// Where to create that file if the task never starts.
    fallback: Option<PathBuf>,
}

impl JobLog {
    /// `None` for a step, whose messages `srun` shows.
    pub fn of(payload: &Payload) -> Option<Self> {
        payload.work.script.as_ref()?;
        let name = format!("{}.log", env::var("SLURM_JOB_ID").unwrap_or_default());
        let path = payload.context.job_dir.join(name);
        Some(Self { path, copied: 0, error_file: None, fallback: fallback(payload) })
    }

    /// Copies what is new in the log.
    pub fn copy(&mut self) {
        let copy = |to: &mut File| {
            let mut from = File::open(&self.path)?;
            from.seek(io::SeekFrom::Start(self.copied))?;
            io::copy(&mut from, to)
        };
        self.copied += self.error_file.as_mut().and_then(|to| copy(to).ok()).unwrap_or(0);
    }

    /// Copies the rest. The log stays if the task was killed, since Slurm may still add the reason.
    pub fn finish(mut self, has_exited: bool) {
        if self.error_file.is_none() {
            self.error_file = self.fallback.as_deref().and_then(create);
        }
        self.copy();
        if self.error_file.is_some() && has_exited {
            fs::remove_file(&self.path).ok();
        }
    }
}

/// The jail chose this path, and we create the file outside the jail. So it must lie in the
/// project, and have a log's extension, which no program would run or obey.
fn fallback(Payload { context, work, .. }: &Payload) -> Option<PathBuf> {
    let pattern = work.error.as_ref().or(work.output.as_ref())?;
    let path = Path::new(&work.directory).join(expand(pattern, |name| env::var(name).ok()));
    let is_log = ["out", "err", "log"].contains(&path.extension()?.to_str()?);
    if !is_log || !path.parent()?.starts_with(&context.project) {
        return None;
    }
    let Some(JobDraft { name, id, files }) = &context.draft else { return Some(path) };
    // This process sees the real project, so the file goes to the copy, if that is still the job's.
    Draft::open(files.ancestors().nth(2)?, name).ok()?.filter(|draft| draft.id == *id)?;
    rebased(&path, &context.project, files)
}

/// Follows no link, and replaces no file.
fn create(path: &Path) -> Option<File> {
    Dir::real(path.parent()?).ok()?.create_new(path.file_name()?, 0o644).ok()
}
