//! Refuses to write while a jail or a Slurm job works on the same files.

use std::{error::Error, path::Path};

use super::context::Context;
use crate::{
    records::store::Store,
    slurm::live_jobs,
    text::{command_line, escaped},
};

/// The error for a project whose lock is taken.
pub fn jails(context: &Context, state_dir: &Path) -> Box<dyn Error> {
    let records = Store::new(state_dir);
    let running =
        records.running().filter(|run| context.project.path == Path::new(&run.start.project));
    let lines = String::from_iter(running.map(|run| {
        let start = run.start;
        format!(
            "\n{} on {}: {}",
            escaped(&start.id),
            escaped(&start.node),
            command_line(&start.command)
        )
    }));
    if lines.is_empty() {
        return "a jail of this project is starting or ending, or another undo or apply is at work; try again".into();
    }
    format!("nothing was changed, as these jails are live in the project; wait for them, or use `agent-sandbox jails stop`:{lines}").into()
}

/// `jobs_dir` marks the jobs of the project, or of one draft.
pub fn refuse_jobs(context: &Context, jobs_dir: &Path) -> Result<(), Box<dyn Error>> {
    let jobs = live_jobs::of(&context.host, &context.taint(), jobs_dir)?;
    if jobs.is_empty() {
        return Ok(());
    }
    let lines = String::from_iter(jobs.iter().map(|job| format!("\n{job}")));
    Err(format!("nothing was changed, as these Slurm jobs are not finished; wait for them, or use `scancel`:{lines}").into())
}
