//! Slurm from inside a jail, with every task jailed.
//!
//! Slurm sees only our binary, an opaque payload, and options that we wrote out ourselves.
//!
//! | Module | Runs | Job |
//! |---|---|---|
//! | [`client`] | In the jail | Parses the untrusted words, and sends a typed request |
//! | [`broker`] | Outside, beside the supervisor | Checks the request, and runs Slurm's real command |
//! | [`budget`] | In the broker, and on a node | Holds a project's jobs to `[slurm.limits]` |
//! | [`payload`] | | Carries the policy and the work through Slurm |
//! | [`node`] | On a compute node | Starts the job's jail there, and each task in it |

pub mod broker;
pub mod budget;
pub mod client;
mod fork;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod live_jobs;
pub mod node;
mod options;
pub mod payload;
mod protocol;
mod stream_files;
mod user_paths;
mod variables;

/// The exit status for a failure of our own.
const FAILURE: u8 = 125;

/// These errors are only ever printed, so most are plain text.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
