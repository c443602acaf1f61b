//! Turns a policy and the facts of this host into a [`Plan`]: all that a launch will do, as plain
//! data. Planning reads the host and changes nothing. [`steps`] has the order.

mod agents;
mod context;
mod dotenv;
mod environment;
mod error;
mod grant_sources;
mod grants;
mod guard;
mod kernel;
mod layout;
mod limits;
mod outline;
mod overrides;
mod placeholders;
mod restrictions;
mod result;
mod root;
mod settings;
mod slurm;
mod steps;
mod system;
#[cfg(test)]
mod tests;
mod tools;
mod unmounted;

pub use context::storage_for;
pub use environment::MPI_INTERFACE;
pub use overrides::Overrides;
pub use placeholders::StandIns;
pub use result::Plan;
pub use slurm::{SLURM_COMMANDS, ranks_dir};
pub use steps::PlanRequest;
