//! What the record of a node's jail says of its job, and under which id it is kept.

use std::{env, io};

use crate::{
    records::{event::Job, shared},
    slurm::payload::context::JobContext,
};

pub fn job(context: &JobContext, user: &str) -> Job {
    let variable = |name| env::var(name).ok();
    let task = variable("SLURM_ARRAY_JOB_ID").zip(variable("SLURM_ARRAY_TASK_ID"));
    Job {
        id: variable("SLURM_JOB_ID").unwrap_or_default(),
        task: task.map(|(array, task)| format!("{array}_{task}")),
        user: user.into(),
        run: context.run().into(),
    }
}

/// `None` where any new id will do. `is_shared` says whether the node's tasks share the jail.
pub fn run_id(context: &JobContext, is_shared: bool) -> io::Result<Option<String>> {
    let Some(submission) = &context.submission else { return Ok(None) };
    let variable = |name| env::var(name).unwrap_or_default();
    let (job, array) = (variable("SLURM_JOB_ID"), variable("SLURM_ARRAY_JOB_ID"));
    if !submission.allocates {
        // The other nodes of an array's task write to the array's record too.
        let is_of_array = shared::split(&submission.run).1.is_some();
        return is_of_array.then(|| shared::new_id(&submission.run, &job)).transpose();
    } else if !array.is_empty() {
        let of_version_1 = || format!("{}-{array}", submission.run);
        let id = Some(submission.id.clone()).filter(|id| !id.is_empty());
        return shared::new_id(&id.unwrap_or_else(of_version_1), &job).map(Some);
    }
    // The broker of an `srun` looks here for the id of the job that it has made.
    let is_first = variable(if is_shared { "SLURM_NODEID" } else { "SLURM_PROCID" }) == "0";
    let is_of_srun = !variable("SLURM_STEP_ID").is_empty() && !submission.id.is_empty();
    Ok((is_first && is_of_srun).then(|| submission.id.clone()))
}
