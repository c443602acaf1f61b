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

/// The namespaces of jails that have ended count against the quota until the kernel gets round to them.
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
