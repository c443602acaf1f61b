//! Makes namespaces, by forking into them or by entering them.

use std::{io, time::Duration};

use rustix::process::Pid;

use super::error::{Step, StepError, StepKind};
use crate::sys::process::{self, CloneFlags};

pub fn fork_into(namespaces: CloneFlags, mut child: impl FnMut() -> u8) -> Result<Pid, StepError> {
    make_namespaces(|| process::fork(namespaces, &mut child))
}

pub fn enter(namespaces: CloneFlags) -> Result<(), StepError> {
    make_namespaces(|| process::unshare(namespaces))
}

/// Retries for a moment: namespaces count against the quota until the kernel has freed them, which it
/// does some time after their jail has ended.
fn make_namespaces<T>(mut make: impl FnMut() -> io::Result<T>) -> Result<T, StepError> {
    let mut made = make();
    for pause in [10, 50, 250] {
        if made.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOSPC)) {
            std::thread::sleep(Duration::from_millis(pause));
            made = make();
        }
    }
    made.step_of(StepKind::MakesNamespaces, "create the jail's namespaces")
}
