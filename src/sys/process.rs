//! The one place that forks, and the one that execs.

use std::{
    ffi::{CStr, CString},
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use nix::sched::CloneFlags;
use rustix::process::Pid;

use super::checked;

/// Forks into new `namespaces`. The child runs `child` and exits with what that returns.
pub fn fork(namespaces: CloneFlags, child: impl FnOnce() -> u8) -> io::Result<Pid> {
    // The directory has a link for each thread, beside its own two.
    if rustix::fs::stat("/proc/self/task")?.st_nlink > 3 {
        return Err(io::Error::other("cannot fork while other threads run"));
    }
    let flags = libc::c_long::from(namespaces.bits() | libc::SIGCHLD);
    // SAFETY: With no new stack and no shared memory this is `fork`. There is one thread, so the
    // child's copy of the heap and of every lock is in order.
    let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) })?;
    match Pid::from_raw(pid as i32) {
        Some(pid) => Ok(pid),
        // A panic must not unwind into the copy of the parent's frames.
        None => exit(catch_unwind(AssertUnwindSafe(child)).unwrap_or(125)),
    }
}

/// Ends the process without running anything that the parent registered.
pub fn exit(status: u8) -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(status.into()) }
}

/// Replaces the process. It returns only why it could not.
pub fn execute(program: &CStr, arguments: &[CString], environment: &[CString]) -> io::Error {
    let pointers = |strings: &[CString]| -> Vec<_> {
        strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
    };
    let (arguments, environment) = (pointers(arguments), pointers(environment));
    // SAFETY: Both arrays end in null, and the strings outlive the call.
    unsafe { libc::execve(program.as_ptr(), arguments.as_ptr(), environment.as_ptr()) };
    io::Error::last_os_error()
}
