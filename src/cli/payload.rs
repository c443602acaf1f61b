//! `jails payload`: what a job that a jail submitted will run.

use std::{error::Error, fs::File, io, path::PathBuf, process::Command};

use super::output::{Outcome, outside_only, print};
use crate::{
    config,
    host::{Host, taint::Taint},
    slurm::payload::Payload,
    sys::read::read_bounded,
    text::{escaped, plain_json},
};

/// Well above the largest script that Slurm takes by default.
const MAX_SIZE: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct ShowPayload {
    /// A job's id, a file with its script or with a task's variables, or - for stdin
    #[arg(value_name = "JOB|FILE", default_value = "-")]
    source: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl ShowPayload {
    pub fn run(&self) -> Outcome {
        let is_id = |text: &&str| text.splitn(2, '_').all(|part| part.parse::<u32>().is_ok());
        let stored = match self.source.to_str() {
            Some("-") => read_bounded(io::stdin(), MAX_SIZE)?,
            text => match text.filter(is_id) {
                Some(job) => batch_script(job)?,
                None => File::open(&self.source)
                    .and_then(|file| read_bounded(file, MAX_SIZE))
                    .map_err(|error| format!("cannot read {}: {error}", escaped(&self.source)))?,
            },
        };
        let stored = String::from_utf8_lossy(&stored);
        let mut description = Payload::find(&stored)?.describe();
        description.interpreter =
            stored.strip_prefix("#!").and_then(|line| line.split(' ').next()).map(Into::into);
        print(&if self.json { plain_json(&description) + "\n" } else { description.to_string() })?;
        Ok(0)
    }
}

/// From the controller, or else from accounting, where a site stores scripts.
fn batch_script(job: &str) -> Result<Vec<u8>, Box<dyn Error>> {
    outside_only("jails payload JOB")?;
    let host = Host::observe()?;
    let policy = config::load_settings(&host)?;
    let taint = Taint::new(&host, &policy, config::NO_PROJECT.as_ref());
    let ask = |name, arguments: &[&str]| -> Result<_, Box<dyn Error>> {
        let program = taint.find_program(name).ok_or(format!("no {name} is on PATH"))?;
        Ok(Command::new(&program).args(arguments).output()?)
    };
    let answer = ask("scontrol", &["write", "batch_script", job, "-"])?;
    if answer.stdout.starts_with(b"#!") {
        return Ok(answer.stdout);
    }
    let stored =
        ask("sacct", &["--batch-script", "--jobs", job]).map(|it| it.stdout).unwrap_or_default();
    if let Some(start) = stored.windows(3).position(|bytes| bytes == b"\n#!") {
        return Ok(stored[start + 1..].into());
    }
    Err(format!(
        "Slurm has no script for job {job} ({}); for a task of srun, name its /proc/PID/environ on the node",
        escaped(String::from_utf8_lossy(&answer.stderr).trim())
    )
    .into())
}
