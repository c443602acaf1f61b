//! Holds a project's jobs to `[slurm.limits]`.
//!
//! A job is checked twice. The broker reserves the most that a request could be given. When the job
//! starts, and before any of its work runs, what Slurm really allocated is compared with that. If it
//! is more, or if the job was requeued, it must fit into what is left.
//!
//! | Module | Job |
//! |---|---|
//! | [`gate`] | The checks, each under the ledger's lock |
//! | `ledger`, `store` | What the project has used and reserved; its file |
//! | `verdict` | Compares that with the limits, and words the refusal |
//! | `demand`, `change` | What a submission, or a call of `scontrol`, could cost |
//! | `cluster`, `jobs`, `words` | What Slurm says of its nodes and jobs, and how it writes values |
//! | [`start`] | The check on a node |
//! | [`report`] | `jails budget` |
//! | [`forced`] | The site's account, QOS and wckey |

mod change;
mod cluster;
pub mod demand;
pub mod forced;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod gate;
mod jobs;
mod ledger;
pub mod report;
pub mod start;
mod store;
#[cfg(test)]
mod tests;
pub mod verdict;
mod words;
