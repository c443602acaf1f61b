//! Has another process decide on the system calls that a seccomp filter picks.

use std::{
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use super::{checked, kernel::program};

/// A call whose thread waits for the answer.
pub struct Call {
    id: u64,
    pub thread: i32,
    pub number: i64,
    pub arguments: [u64; 6],
}

pub enum Answer {
    /// The kernel carries it out. Only arguments that are not in memory are then as they were seen.
    Proceed,
    Done,
    Fail(i32),
}

/// Adds the filter to this process. Returns the descriptor on which its calls arrive.
pub fn load(instructions: &[u8]) -> io::Result<OwnedFd> {
    let program = program(instructions)?;
    let load = |flags: libc::c_ulong| {
        let flags =
            flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        // SAFETY: The kernel copies `len` instructions from `filter`, at any alignment.
        checked(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) })
    };
    // From Linux 5.19, a signal handler does not interrupt a call that has been received.
    let fd = load(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| load(0))?;
    // SAFETY: The call has just made this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Waits for a call. ENOENT means that its thread has gone meanwhile.
pub fn receive(listener: &OwnedFd) -> io::Result<Call> {
    // SAFETY: The structure holds only integers, and the kernel wants them zeroed.
    let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: The request's number holds the size of the structure that the kernel fills in.
    checked(unsafe {
        libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call)
    })?;
    let (number, arguments) = (call.data.nr.into(), call.data.args);
    Ok(Call { id: call.id, thread: call.pid as i32, number, arguments })
}

pub fn answer(listener: &OwnedFd, call: &Call, answer: Answer) -> io::Result<()> {
    let (error, flags) = match answer {
        Answer::Proceed => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        Answer::Done => (0, 0),
        Answer::Fail(errno) => (-errno, 0),
    };
    let mut response = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
    // SAFETY: The request's number holds the size of the structure that the kernel reads.
    checked(unsafe {
        libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut response)
    })
    .map(drop)
}
