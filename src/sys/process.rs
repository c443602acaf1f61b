//! The one place that forks, and the one that execs.

use std::{
    ffi::{CStr, CString},
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use nix::sched::CloneFlags;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, prlimit, wait};

use super::checked;

fn check_alone() -> io::Result<()> {
    // The directory has a link for each thread, beside its own two.
    match rustix::fs::stat("/proc/self/task")?.st_nlink {
        ..=3 => Ok(()),
        _ => Err(io::Error::other("cannot fork while other threads run")),
    }
}

/// Forks into new `namespaces`. The child runs `child` and exits with what that returns. Only
/// without any may it start threads, as the C library does not learn of the other kind of fork.
pub fn fork(namespaces: CloneFlags, child: impl FnOnce() -> u8) -> io::Result<Pid> {
    check_alone()?;
    let flags = libc::c_long::from(namespaces.bits() | libc::SIGCHLD);
    // SAFETY: With no new stack and no shared memory, `clone` is `fork`. There is one thread, so the
    // child's copy of the heap and of every lock is in order.
    let pid = checked(unsafe {
        match namespaces.is_empty() {
            true => libc::fork().into(),
            false => libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0),
        }
    })?;
    match Pid::from_raw(pid as i32) {
        Some(pid) => Ok(pid),
        // A panic must not unwind into the copy of the parent's frames.
        None => exit(catch_unwind(AssertUnwindSafe(child)).unwrap_or(125)),
    }
}

/// For us, or a child with our hard limits. One above those is refused, and the old one stays.
pub fn set_soft_limit(process: Option<Pid>, resource: Resource, current: Option<u64>) {
    prlimit(process, resource, Rlimit { current, ..getrlimit(resource) }).ok();
}

/// Reaps a child that has ended, if there is one.
pub fn reap() -> Option<(Pid, i32)> {
    wait(WaitOptions::NOHANG).ok().flatten().map(|(pid, status)| (pid, status.as_raw()))
}

/// Runs `child` in a new process, until that execs or ends. Returns what `child` returned, if it
/// did. Like `vfork`, it borrows our memory meanwhile, which saves copying and undoing every mapping.
pub fn fork_to_execute<T>(child: impl Fn() -> T) -> io::Result<(Pid, Option<T>)> {
    check_alone()?;
    let (mut stack, mut returned) = (vec![0; 1 << 20], None);
    let run = Box::new(|| {
        returned = Some(child());
        125
    });
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: Our only thread sleeps for as long as the child has the memory, and no signal handler
    // of ours runs. The child does not recurse, so the stack is ample. A panic in it aborts.
    let pid = unsafe { nix::sched::clone(run, &mut stack, flags, Some(libc::SIGCHLD)) }?;
    Ok((Pid::from_raw(pid.as_raw()).ok_or(io::ErrorKind::InvalidData)?, returned))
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
