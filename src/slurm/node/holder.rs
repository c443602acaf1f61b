//! The task of the step that keeps a job's jail on a node where nothing else would outlast the job's
//! other steps. `broker/holder.rs` starts that step.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::fd::AsFd,
};

use rustix::stdio;

use super::visit::Arrival;
use crate::{
    host::node_name,
    slurm::Result,
    sys::{
        events::wait_readable,
        signals::{Mask, Signals},
    },
};

/// The line that the broker waits for from each node.
pub const READY: &str = "ready";

/// Returns when Slurm has ended the job, and the job's other steps have left the jail.
pub(super) fn hold(arrival: &Arrival) -> Result<()> {
    // Nobody reads this step's output once it is ready, so the supervisor's messages go to a file.
    let job = env::var("SLURM_JOB_ID").unwrap_or_default();
    let log = arrival.context.job_dir.join(format!("{job}.{}.log", node_name()));
    let to_broker = stdio::stderr().try_clone_to_owned()?;
    stdio::dup2_stderr(File::options().append(true).create(true).open(&log)?)?;
    let held = hold_jail(arrival);
    stdio::dup2_stderr(to_broker)?;
    if log.metadata().is_ok_and(|found| found.len() == 0) {
        fs::remove_file(log).ok();
    }
    held
}

fn hold_jail(arrival: &Arrival) -> Result<()> {
    // The batch script, for one, has a jail on its node already.
    let visit = Some(arrival.enter()?).filter(|visit| visit.has_started_jail());
    writeln!(io::stdout(), "{READY}")?;
    let ends = Signals::watch(Mask::of(libc::SIGTERM))?;
    wait_readable([ends.as_fd(), visit.as_ref().map_or(ends.as_fd(), AsFd::as_fd)], None)?;
    // The holder on another node may have removed it.
    (arrival.holder_mark)().and_then(fs::remove_file).ok();
    visit.into_iter().for_each(|visit| visit.leave(0));
    Ok(())
}
