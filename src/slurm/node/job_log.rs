//! Copies what Slurm and we say about a batch job to the job's own error file.
//!
//! Slurm opens a job's output outside any jail, and follows links. So it is given a log in the
//! job directory, which no jail can write.

use std::{
    env,
    fs::{self, File},
    io::{self, Seek},
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use super::array_log::ArrayLog;
use crate::{
    host::paths::rebased,
    ipc::channel::Channel,
    slurm::{
        payload::{Payload, context::JobDraft},
        stream_files::expand,
    },
    sys::{dir::Dir, events::wait_readable},
    workspace::changes::drafts::Draft,
};

pub struct JobLog {
    path: PathBuf,
    /// How many bytes of the log were copied so far.
    copied: u64,
    /// For a task of an array, this stands in for the two above.
    of_array: Option<ArrayLog>,
    /// The task sends the job's own error file, once it has opened that inside the jail.
    from_task: Channel<(), ()>,
    tasks_end: Channel<(), ()>,
    error_file: Option<File>,
    /// Where to create that file if the task never gets so far. The first that can be made is used.
    fallbacks: Vec<PathBuf>,
    project: PathBuf,
    draft: Option<JobDraft>,
}

impl JobLog {
    /// `None` for a step, whose messages `srun` shows.
    pub fn of(Payload { context, work, .. }: &Payload) -> io::Result<Option<Self>> {
        if work.script.is_none() {
            return Ok(None);
        }
        let job = env::var("SLURM_JOB_ID").unwrap_or_default();
        let pattern = work.error.as_ref().or(work.output.as_ref());
        let asked = pattern.map(|pattern| expand(pattern, |name| env::var(name).ok()));
        let directory = Path::new(&work.directory);
        let usual = ["out", "err"].map(|extension| format!("slurm-{job}.{extension}"));
        let usual =
            [directory, &context.project].map(|dir| usual.iter().map(|name| dir.join(name)));
        let fallbacks = asked.map(|name| directory.join(name)).into_iter();
        let (from_task, tasks_end) = Channel::pair()?;
        let path = context.job_dir.join(format!("{job}.log"));
        // After a requeue, the log begins with the lines of the earlier run.
        let earlier = env::var_os("SLURM_RESTART_COUNT").and_then(|_| path.metadata().ok());
        Ok(Some(Self {
            path,
            copied: earlier.map_or(0, |found| found.len()),
            of_array: ArrayLog::open(&context.job_dir, &job)?,
            from_task,
            tasks_end,
            error_file: None,
            fallbacks: fallbacks.chain(usual.into_iter().flatten()).collect(),
            project: context.project.clone(),
            draft: context.draft.clone(),
        }))
    }

    pub fn tasks_end(&self) -> BorrowedFd<'_> {
        self.tasks_end.as_fd()
    }

    /// Copies what is new in the log.
    pub fn copy(&mut self) {
        self.take_error_file();
        if let Some(log) = &mut self.of_array {
            self.error_file.as_mut().map(|to| log.copy(to));
            return;
        }
        let copy = |to: &mut File| {
            let mut from = File::open(&self.path)?;
            from.seek(io::SeekFrom::Start(self.copied))?;
            io::copy(&mut from, to)
        };
        self.copied += self.error_file.as_mut().and_then(|to| copy(to).ok()).unwrap_or(0);
    }

    /// Copies the rest. The log stays if the task was killed, since Slurm may still add the reason.
    pub fn finish(mut self, has_exited: bool) {
        self.take_error_file();
        if self.error_file.is_none() {
            self.error_file = self.fallbacks.iter().find_map(|path| create(&self.place(path)?));
        }
        self.copy();
        if let Some(log) = &mut self.of_array {
            log.keep().ok();
        } else if self.error_file.is_some() && has_exited {
            fs::remove_file(&self.path).ok();
        }
    }

    fn take_error_file(&mut self) {
        let has_come = wait_readable([self.from_task.as_fd()], Some(Duration::ZERO));
        if has_come.is_ok_and(|[has_come]| has_come) {
            self.error_file =
                self.from_task.receive().ok().and_then(|(_, file)| file).map(File::from);
        }
    }

    /// The jail chose this path, and we create the file outside the jail. So it must lie in the
    /// project, and have a log's extension, which no program would run or obey.
    fn place(&self, path: &Path) -> Option<PathBuf> {
        let is_log = ["out", "err", "log"].contains(&path.extension()?.to_str()?);
        if !is_log || !path.parent()?.starts_with(&self.project) {
            return None;
        }
        let Some(JobDraft { name, id, files }) = &self.draft else { return Some(path.into()) };
        // This process sees the real project, so the file goes to the copy, if that is still the job's.
        Draft::open(files.ancestors().nth(2)?, name).ok()?.filter(|draft| draft.id == *id)?;
        rebased(path, &self.project, files)
    }
}

/// Follows no link, and replaces no file.
fn create(path: &Path) -> Option<File> {
    Dir::real(path.parent()?).ok()?.create_new(path.file_name()?, 0o644).ok()
}
