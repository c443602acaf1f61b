//! Runs a job or a step on a compute node. Slurm starts [`shim`], outside any jail. [`ranks`] and
//! [`task`] run inside the jail that it starts.

mod job_log;
pub mod prepare;
pub mod ranks;
pub mod shim;
pub mod task;
