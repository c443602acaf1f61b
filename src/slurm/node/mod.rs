//! Runs a job or a step on a compute node, where all tasks of a job share one jail.
//!
//! Slurm starts [`shim`] for each task, outside any jail. It finds the jail's keeper at the job's
//! address, or starts it, and joins the jail. [`task`] runs inside.

pub(super) mod address;
mod array_log;
pub(super) mod holder;
pub mod identity;
mod job_log;
mod keeper;
pub mod launcher;
pub mod pmix;
pub mod prepare;
mod scratch;
pub mod shim;
mod tables;
pub mod task;
mod visit;
