//! The files that `--input`, `--output` and `--error` name.

use std::{fs::File, io, os::unix::fs::OpenOptionsExt, path::Path};

use crate::text::escaped;

pub fn open_stream(path: &Path, is_input: bool, appends: bool) -> io::Result<File> {
    let flags = if appends { 0 } else { libc::O_TRUNC };
    let opened = if is_input {
        File::open(path)
    } else {
        File::options().append(true).create(true).custom_flags(flags).open(path)
    };
    opened.map_err(|error| {
        io::Error::new(error.kind(), format!("cannot open {}: {error}", escaped(path)))
    })
}

/// Fills in a pattern for a file's name, as in the manual of `sbatch`.
pub fn expand(pattern: &str, variable: impl Fn(&str) -> Option<String>) -> String {
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let (mut name, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        let (width, after) =
            after.split_at(after.find(|c: char| !c.is_ascii_digit()).unwrap_or(after.len()));
        let padded = |digits: String| format!("{digits:0>0$}", width.parse().unwrap_or(0).min(10));
        let number = |name, otherwise: &str| padded(variable(name).unwrap_or(otherwise.into()));
        let (job, step) = (number("SLURM_JOB_ID", ""), variable("SLURM_STEP_ID"));
        let filled = match after.chars().next() {
            Some('%') => "%".into(),
            Some('A') => variable("SLURM_ARRAY_JOB_ID").map_or(job, padded),
            Some('a') => number("SLURM_ARRAY_TASK_ID", "4294967294"),
            Some('J') => step.map_or(job.clone(), |step| format!("{job}.{step}")),
            Some('j') => job,
            Some('s') => step.map_or("batch".into(), padded),
            Some('n') => number("SLURM_NODEID", "0"),
            Some('t') => number("SLURM_PROCID", "0"),
            Some('N') => variable("SLURMD_NODENAME").unwrap_or_default(),
            Some('u') => variable("SLURM_JOB_USER").unwrap_or_default(),
            Some('x') => variable("SLURM_JOB_NAME").unwrap_or_default(),
            other => format!("%{width}{}", String::from_iter(other)),
        };
        name.extend([before, &filled]);
        rest = &after[after.chars().next().map_or(0, char::len_utf8)..];
    }
    name + rest
}
