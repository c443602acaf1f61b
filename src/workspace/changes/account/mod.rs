//! Turns two checkpoints and a run's record into what a person reads: an account, or a diff.

mod files;
pub mod gather;
pub mod git_dir;
pub mod hidden;
mod history;
mod object_source;
mod outside;
pub mod patch;
mod refs;
pub mod sides;
pub mod unified;
pub mod words;
