//! The files that `--input`, `--output` and `--error` name.

use std::{
    fs::{DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    process::Command,
};

use super::payload::work::Work;
use crate::{jail::spec::view::OWN_DIR, text::escaped};

/// Slurm's number for the task of a job that is no array.
const NO_TASK: u32 = 4_294_967_294;
/// Slurm sets no such variable. It stands for the job's unique id, which `%S` gives.
const SLUID: &str = "SLURM_JOB_SLUID";

/// Runs inside a jail only, since it follows links.
pub fn open_stream(work: &Work, path: &Path, is_input: bool, appends: bool) -> io::Result<File> {
    let flags = if appends { 0 } else { libc::O_TRUNC };
    let create = || File::options().append(true).create(true).custom_flags(flags).open(path);
    let opened = match if is_input { File::open(path) } else { create() } {
        Err(error)
            if error.kind() == io::ErrorKind::NotFound && !is_input && !work.makes_no_directory =>
        {
            let dir = path.parent().unwrap_or(path);
            DirBuilder::new().recursive(true).mode(0o755).create(dir).and_then(|()| create())
        }
        opened => opened,
    };
    opened.map_err(|error| {
        io::Error::new(error.kind(), format!("cannot open {}: {error}", escaped(path)))
    })
}

/// As [`expand`], for a task inside its jail. It asks Slurm for what no variable holds.
pub fn expand_for_task(pattern: &str, variable: impl Fn(&str) -> Option<String>) -> String {
    expand(pattern, |name| match variable(name) {
        None if name == SLUID => unique_id(&variable("SLURM_JOB_ID")?),
        value => value,
    })
}

fn unique_id(job: &str) -> Option<String> {
    let mut squeue = Command::new(format!("{OWN_DIR}/bin/squeue"));
    squeue.args(["--noheader", "--Format=JobID:0 ,SLUID:0", &format!("--jobs={job}")]);
    let listing = String::from_utf8(squeue.env_clear().output().ok()?.stdout).ok()?;
    listing.lines().find_map(|line| line.strip_prefix(job)?.strip_prefix(' ').map(Into::into))
}

/// Replaces each `%`, with its width and letter, by what `value` gives for those two, if anything.
pub fn fill(pattern: &str, value: impl Fn(&str, char) -> Option<String>) -> String {
    let (mut name, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        let (width, after) =
            after.split_at(after.find(|c: char| !c.is_ascii_digit()).unwrap_or(after.len()));
        let Some(letter) = after.chars().next() else { break };
        name += before;
        name += &value(width, letter).unwrap_or_else(|| format!("%{width}{letter}"));
        rest = &after[letter.len_utf8()..];
    }
    name + rest
}

/// Fills in a pattern for a file's name, as in the manual of `sbatch`.
pub fn expand(pattern: &str, variable: impl Fn(&str) -> Option<String>) -> String {
    if pattern.contains('\\') {
        let parts = pattern.split(r"\\").map(|part| part.replace('\\', ""));
        return Vec::from_iter(parts).join(r"\");
    }
    fill(pattern, |width, letter| {
        let padded = |digits: String| format!("{digits:0>0$}", width.parse().unwrap_or(0).min(10));
        let number = |name, otherwise: &str| padded(variable(name).unwrap_or(otherwise.into()));
        let (job, step) = (number("SLURM_JOB_ID", ""), variable("SLURM_STEP_ID"));
        let task = || variable("SLURM_ARRAY_TASK_ID").and_then(|id| id.parse().ok());
        Some(match letter {
            '%' => "%".into(),
            'A' => variable("SLURM_ARRAY_JOB_ID").map_or(job, padded),
            'a' => padded(task().unwrap_or(NO_TASK).to_string()),
            'b' => padded((task().unwrap_or(NO_TASK) % 10).to_string()),
            'J' => step.map_or(job.clone(), |step| format!("{job}.{step}")),
            'j' => job,
            's' => step.map_or("batch".into(), padded),
            'n' => number("SLURM_NODEID", "0"),
            'r' => number("SLURM_RESTART_COUNT", "0"),
            't' => number("SLURM_PROCID", "0"),
            'N' => variable("SLURMD_NODENAME").unwrap_or_default(),
            'S' => variable(SLUID)?,
            'u' => variable("SLURM_JOB_USER").unwrap_or_default(),
            'x' => variable("SLURM_JOB_NAME").unwrap_or_default(),
            _ => return None,
        })
    })
}
