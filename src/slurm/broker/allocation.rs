//! Keeps the allocation of a real `salloc` open while the jail uses it.

use std::os::fd::AsFd;

use rustix::stdio;

use crate::{
    ipc::channel::Channel,
    secrets::disclosure::SLURM_BASE,
    slurm::{Result, options::is_launcher_variable, variables::VariableList},
};

/// The command that the real `salloc` runs. It sends the allocation's variables to the broker on
/// its stdin, and waits for the broker's word. `salloc` gives up the allocation when it returns.
pub fn hold() -> Result<()> {
    let broker = Channel::<VariableList, ()>::from(stdio::stdin().as_fd().try_clone_to_owned()?);
    let is_about_allocation = |name: &str| {
        (name.starts_with("SLURM_") || is_launcher_variable(name))
            && !SLURM_BASE.contains(&name)
            && name != "SLURM_JWT"
    };
    let variables =
        std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_about_allocation));
    broker.send(&variables.collect(), None)?;
    // A broker that has died releases the allocation too.
    broker.receive().ok();
    Ok(())
}
