//! The paths of a job as the user gave them. Slurm knows only our binary, job directory and log.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::payload::work::Work;
use crate::{sys::dir::Dir, text::say};

/// In a job directory, this file has a line of JSON for each job. Its name holds the format's version.
const FILE: &str = "paths-1.jsonl";
/// The jail chooses these paths, so this bounds what it can have us store.
const MAX_LINE: usize = 5 * libc::PATH_MAX as usize;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct UserPaths {
    job: u32,
    pub is_batch: bool,
    pub directory: String,
    pub command: Option<String>,
    pub input: Option<String>,
    pub output: Option<String>,
    pub error: Option<String>,
}

impl UserPaths {
    pub fn of(work: &Work) -> Self {
        let [input, output, error] = [&work.input, &work.output, &work.error].map(Clone::clone);
        let directory = work.directory.clone();
        let program = work.arguments.first().map(|word| Path::new(word.get()));
        let command = program.map(|program| match work.script {
            Some(_) => Path::new(&directory).join(program).components().collect(),
            None => PathBuf::from(program),
        });
        let command = command.map(|path| path.to_string_lossy().into());
        Self { job: 0, is_batch: work.script.is_some(), directory, command, input, output, error }
    }

    /// Keeps them beyond the job's end, when Slurm no longer has its payload.
    pub fn keep(&self, job_dir: &Path, job: u32) {
        if let Err(error) = self.append(job_dir, job) {
            say(format_args!("listings will not show the paths of job {job}: {error}"));
        }
    }

    /// All that were kept in a job directory, by job.
    pub fn kept_in(job_dir: &Path) -> Vec<(u32, Self)> {
        let text = fs::read_to_string(job_dir.join(FILE)).unwrap_or_default();
        let lines = text.lines().filter_map(|line| serde_json::from_str(line).ok());
        lines.map(|paths: Self| (paths.job, paths)).collect()
    }

    fn append(&self, job_dir: &Path, job: u32) -> io::Result<()> {
        let line = serde_json::to_string(&Self { job, ..self.clone() })? + "\n";
        if line.len() > MAX_LINE {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        Dir::open(job_dir)?.lock(FILE.as_ref())?.write_all(line.as_bytes())
    }
}
