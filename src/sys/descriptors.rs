//! Descriptors that are known only by number, as they were inherited.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
};

use super::checked;

/// Borrows a descriptor that the caller of this program left open, if it did.
pub fn inherited(fd: RawFd) -> Option<BorrowedFd<'static>> {
    // SAFETY: `F_GETFD` only reads the descriptor table.
    let flags = checked(unsafe { libc::fcntl(fd, libc::F_GETFD) }).ok()?;
    // SAFETY: It is open, and as everything that we open is close-on-exec, no value of ours owns
    // it. So only `close_all_but` closes it, after which its borrowers are not used.
    (flags & i64::from(libc::FD_CLOEXEC) == 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
}

/// Closes every descriptor but `kept`.
///
/// For forked children, which never return to the frames that own the others.
pub fn close_all_but(kept: &[RawFd]) -> io::Result<()> {
    let mut bounds: Vec<u32> = kept.iter().map(|fd| fd.unsigned_abs()).collect();
    bounds.sort_unstable();
    let mut first = 0;
    for bound in bounds.into_iter().chain([u32::MAX]) {
        // SAFETY: See above: no owner of these descriptors is used or dropped again.
        let close = || unsafe { libc::syscall(libc::SYS_close_range, first, bound - 1, 0) };
        if first < bound && close() != 0 {
            return close_listed(kept);
        }
        first = bound.saturating_add(1);
    }
    Ok(())
}

/// For Linux before 5.9.
fn close_listed(kept: &[RawFd]) -> io::Result<()> {
    let mut open = Vec::new();
    for entry in std::fs::read_dir("/proc/self/fd")? {
        open.extend(entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()));
    }
    for fd in open.into_iter().filter(|fd| !kept.contains(fd)) {
        // SAFETY: As in `close_all_but`. Linux frees the number even when `close` fails.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

/// Makes an inherited descriptor refer to another file.
pub fn replace(fd: RawFd, with: impl AsFd) -> io::Result<()> {
    inherited(fd).ok_or(io::ErrorKind::InvalidInput)?;
    // SAFETY: The number stays open, and no value of ours owns it.
    checked(unsafe { libc::dup2(with.as_fd().as_raw_fd(), fd) }).map(drop)
}
