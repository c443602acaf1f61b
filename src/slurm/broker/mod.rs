//! Runs Slurm's real commands for a jail. All of this is outside the jail, and trusts nothing that
//! the jail sends.

mod accounting;
pub mod allocation;
mod announcement;
pub(super) mod call;
pub(super) mod command;
pub mod config;
mod fabric;
mod holder;
mod keyword_arguments;
pub mod listener;
mod listing;
mod mail;
mod node_binary;
mod sacctmgr;
mod scancel;
mod scontrol;
pub(super) mod scope;
mod submit;
