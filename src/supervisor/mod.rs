//! Looks after one run. The supervisor stays outside the jail, and lives as long as the command.

mod ask;
pub mod cgroup;
mod context;
pub mod control;
mod desk;
mod diagnose;
mod final_output;
mod lifecycle;
mod outcome;
mod report;
pub mod sentry;
mod storage;
mod summary;
mod terminal;
mod watch;

pub use ask::confirms;
pub use context::{Run, Voice};
pub use lifecycle::Started;
pub use outcome::{End, RunError};
pub use storage::before_planning;
pub use terminal::Terminal;
