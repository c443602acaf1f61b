//! A Linux jail for coding agents and other untrusted commands.
//!
//! The interface is the command line. Each group of modules below imports only from the groups
//! after it.

#![deny(unsafe_code)]

mod cli;
#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
mod fuzz;

mod frontends;

mod launch;

mod supervisor;

mod explain;

mod agents;
mod network;
mod slurm;

mod secrets;

mod plan;

mod jail;
mod workspace;

mod config;
mod host;
mod records;
mod state;

mod ipc;

mod policy;
#[allow(unsafe_code)]
mod sys;
mod text;

pub use cli::main;
