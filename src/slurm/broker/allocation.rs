//! Keeps the allocation of a real `salloc` open while the jail uses it.

use std::os::fd::AsFd;

use rustix::stdio;

use crate::{
    ipc::channel::Channel,
    slurm::{Result, variables::VariableList},
};

/// The command that the real `salloc` runs. It sends the allocation's variables to the broker on
/// its stdin, and waits for the broker's word. `salloc` gives up the allocation when it returns.
pub fn hold() -> Result<()> {
    let broker = Channel::<VariableList, ()>::from(stdio::stdin().as_fd().try_clone_to_owned()?);
    let variables = std::env::vars_os()
        .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SLURM_") && name != "SLURM_CONF");
    broker.send(&variables.collect(), None)?;
    // A broker that has died releases the allocation too.
    broker.receive().ok();
    Ok(())
}
