//! The CPUs that this process may run on, by number.

use std::io;

use rustix::{
    process::Pid,
    thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
};

pub fn allowed() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

pub fn confine_to(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
    Ok(sched_setaffinity(None, &set)?)
}

/// Moves a new child off this CPU, where the kernel may have queued it behind us, and then leaves it
/// free to run anywhere. It is only a hint, so a failure to move it is none.
pub fn send_elsewhere(child: Pid) -> io::Result<()> {
    let Ok(all) = sched_getaffinity(None) else { return Ok(()) };
    let mut others = all;
    others.unset(sched_getcpu().min(CpuSet::MAX_CPU - 1));
    match sched_setaffinity(Some(child), &others) {
        Ok(()) => Ok(sched_setaffinity(Some(child), &all)?),
        Err(_) => Ok(()),
    }
}
