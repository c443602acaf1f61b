//! The check on a node, before any of a job's work runs there.

use std::env;

use super::gate::Gate;
use crate::{
    slurm::{Result, payload::context::JobContext},
    text::say,
};

/// Runs `jail` if the job fits the limits of `context`, which has this node's policy.
pub fn within_budget<T>(context: &JobContext, jail: impl FnOnce() -> Result<T>) -> Result<T> {
    let submission = context.submission.as_ref();
    // The broker has checked the job of a step.
    let Some(gate) = Gate::of(context).filter(|_| submission.is_none_or(|it| it.allocates)) else {
        return jail();
    };
    let gate = gate.in_cluster(env::var("SLURM_CLUSTER_NAME").ok());
    let job = env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse().ok());
    let job = job.ok_or("`slurm.limits` cannot be checked, as Slurm has set no SLURM_JOB_ID")?;
    gate.admit(job, submission.map(|it| it.id.as_str()).filter(|id| !id.is_empty()))?;
    let outcome = jail();
    // A batch job ends with its script. Of any other, the broker sees the end.
    if env::var_os("SLURM_STEP_ID").is_none() {
        gate.note_exit(job).unwrap_or_else(say);
    }
    outcome
}
