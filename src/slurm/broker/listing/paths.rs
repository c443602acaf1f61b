//! Puts the user's paths of a job in place of ours.

use std::{
    cell::{OnceCell, RefCell},
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::notices;
use crate::{
    slurm::{
        broker::command::SlurmCommand,
        options::{Release, parse_release},
        payload::{Payload, context::JobContext},
        stream_files::expand,
        user_paths::UserPaths,
    },
    text::escaped,
};

#[derive(Clone, Copy, PartialEq)]
pub enum PathField {
    Directory,
    Command,
    Input,
    Output,
    Error,
}

impl PathField {
    /// By its name in `squeue --Format`, `sacct --format` and `scontrol show job`.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.to_lowercase().as_str() {
            "workdir" => Self::Directory,
            "command" => Self::Command,
            "stdin" => Self::Input,
            "stdout" => Self::Output,
            "stderr" => Self::Error,
            _ => return None,
        })
    }
}

/// What a listing says of one job.
#[derive(Default)]
pub struct ListedJob {
    pub id: String,
    /// Empty, or the same as `id`, unless this is part of an array.
    pub array_id: String,
    pub task: String,
    pub name: String,
    pub user: String,
    pub node: String,
    /// As Slurm knows it.
    pub directory: String,
}

impl ListedJob {
    fn first_id(&self) -> &str {
        if self.array_id.is_empty() { &self.id } else { &self.array_id }
    }

    fn variable(&self, name: &str) -> Option<String> {
        Some(match name {
            "SLURM_JOB_ID" => self.id.clone(),
            "SLURM_ARRAY_JOB_ID" => self.first_id().into(),
            "SLURM_ARRAY_TASK_ID" => self.task.clone(),
            "SLURM_JOB_NAME" => self.name.clone(),
            "SLURM_JOB_USER" => self.user.clone(),
            "SLURMD_NODENAME" => self.node.clone(),
            _ => return None,
        })
    }
}

/// Finds the user's paths for the jobs of one listing.
pub struct PathFinder {
    context: JobContext,
    /// For each job directory that was read, by job. `None` for a job whose paths are not known.
    found: RefCell<BTreeMap<PathBuf, BTreeMap<u32, Option<UserPaths>>>>,
    release: OnceCell<Option<Release>>,
    has_warned: OnceCell<()>,
}

impl PathFinder {
    pub fn new(context: &JobContext) -> Self {
        let (found, release, has_warned) = Default::default();
        Self { context: context.clone(), found, release, has_warned }
    }

    /// What to show in place of `real`, which Slurm printed. `None` if that is right as it is.
    pub fn replace(&self, job: &ListedJob, field: PathField, real: &str) -> Option<String> {
        let paths = self.find(job)?;
        let is_log = Path::new(real).parent() == Some(job.directory.as_ref());
        let pattern = match field {
            PathField::Directory => return Some(paths.directory),
            PathField::Command => return paths.command,
            // Older releases make up a name for a job that has no such file.
            _ if !paths.is_batch => {
                Path::new(real).file_name().filter(|_| is_log)?.to_str()?.into()
            }
            PathField::Input => paths.input?,
            PathField::Output => paths.output.filter(|_| is_log)?,
            PathField::Error => paths.error.or(paths.output.filter(|_| is_log))?,
        };
        let is_default = ["slurm-%j.out", "slurm-%A_%a.out"].contains(&&*pattern);
        let name = match is_default && self.is_before((24, 5)) {
            true => expand(&pattern, |name| job.variable(name)),
            false => pattern,
        };
        Some(Path::new(&paths.directory).join(name).to_string_lossy().into())
    }

    /// As [`Self::replace`], for where Slurm has filled in the patterns.
    pub fn replace_filled(&self, job: &ListedJob, field: PathField, real: &str) -> Option<String> {
        let path = self.replace(job, field, real)?;
        let is_pattern = ![PathField::Directory, PathField::Command].contains(&field);
        Some(if is_pattern { expand(&path, |name| job.variable(name)) } else { path })
    }

    /// As either of those, for a table, where a value must stay on its line.
    pub fn cell(&self, job: &ListedJob, field: PathField, real: &[u8], fills: bool) -> Vec<u8> {
        let replace = if fills { Self::replace_filled } else { Self::replace };
        let own = replace(self, job, field, &String::from_utf8_lossy(real));
        own.map_or(real.into(), |path| escaped(&path).to_string().into())
    }

    fn is_before(&self, release: Release) -> bool {
        let installed = self.release.get_or_init(|| {
            let text = self.ask("sinfo", &["--version"])?;
            text.split_whitespace().find_map(parse_release)
        });
        installed.is_some_and(|installed| installed < release)
    }

    fn ask(&self, command: &str, words: &[&str]) -> Option<String> {
        SlurmCommand::new(command, words.iter().map(|&word| word.into())).ask_quietly(&self.context)
    }

    /// `None` for a job that no jail submitted, too.
    fn find(&self, job: &ListedJob) -> Option<UserPaths> {
        // A job directory is STATE/projects/PROJECT/slurm/RUN, where no jail can write. A jail can
        // write beside `slurm`, and in the text of `scontrol` a job's name can pass for its directory.
        let (job_dir, own) = (Path::new(&job.directory), &self.context.job_dir);
        if job_dir.ancestors().nth(3)? != own.ancestors().nth(3)?
            || job_dir.parent()?.file_name() != own.parent()?.file_name()
        {
            return None;
        }
        let mut found = self.found.borrow_mut();
        let jobs = found.entry(job_dir.into()).or_insert_with(|| {
            UserPaths::kept_in(job_dir).into_iter().map(|(job, paths)| (job, Some(paths))).collect()
        });
        let paths = jobs.entry(job.first_id().parse().ok()?).or_insert_with(|| {
            let script = self.ask("scontrol", &["write", "batch_script", &job.id, "-"])?;
            Some(UserPaths::of(&Payload::from_script(&script).ok()?.work))
        });
        if paths.is_none() && self.has_warned.set(()).is_ok() {
            notices::paths_are_ours(&format!("where yours were not kept, as for job {}", job.id));
        }
        paths.clone()
    }
}
