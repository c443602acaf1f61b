//! Slurm from inside a jail, with every task jailed.
//!
//! Slurm sees only our binary, an opaque payload, and options that we wrote out ourselves.
//!
//! | Where | Module | Job |
//! |---|---|---|
//! | In the jail | [`client`], `getopt`, `submission` | All parsing of untrusted words |
//! | Outside, per call | [`broker`], `scope`, `control`, `real` | Checks the typed request, and runs the real command |
//! | On a node, outside | [`shim`] | What Slurm starts. Finds or starts the node's jail |
//! | On a node, inside | [`ranks`], [`task`] | Starts each rank, and opens its files |

pub mod broker;
pub mod client;
mod control;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod getopt;
pub mod message;
pub mod payload;
pub mod ranks;
mod real;
mod scope;
pub mod shim;
mod submission;
mod table;
pub mod task;

/// Errors here are only ever shown, so they are their text.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
