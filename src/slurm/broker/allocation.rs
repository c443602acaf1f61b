//! Keeps the allocation of a real `salloc` open while the jail uses it.

use std::os::fd::AsFd;

use rustix::stdio;

use crate::{
    jail::channel::Channel,
    slurm::{Result, variables::VariableList},
};

/// The command of a real `salloc`. It reports the allocation, and holds it until the broker lets go.
pub fn hold() -> Result<()> {
    let broker = Channel::<VariableList, ()>::from(stdio::stdin().as_fd().try_clone_to_owned()?);
    broker.send(
        &std::env::vars_os()
            .filter(|(name, _)| {
                name.as_encoded_bytes().starts_with(b"SLURM_") && name != "SLURM_CONF"
            })
            .collect(),
        None,
    )?;
    broker.receive().ok();
    Ok(())
}
