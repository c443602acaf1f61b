//! Locks on single bytes of a file. They belong to the open file, and NFS shares them between nodes.

use std::{fs::File, io};

use nix::fcntl::{FcntlArg, fcntl};

/// A length of 0 reaches to the end of any file.
fn range(kind: i32, start: i64, length: i64) -> libc::flock {
    let l_whence = libc::SEEK_SET as i16;
    libc::flock { l_type: kind as i16, l_whence, l_start: start, l_len: length, l_pid: 0 }
}

/// `kind` is `F_RDLCK`, `F_WRLCK` or `F_UNLCK`. Fails with `WouldBlock` if another lock is in the way.
pub fn set(file: &File, kind: i32, byte: i64) -> io::Result<()> {
    Ok(fcntl(file, FcntlArg::F_OFD_SETLK(&range(kind, byte, 1))).map(drop)?)
}

/// Whether another open file has a lock on any of these bytes.
pub fn is_locked(file: &File, start: i64, length: i64) -> io::Result<bool> {
    let mut asked = range(libc::F_WRLCK, start, length);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut asked))?;
    Ok(asked.l_type != libc::F_UNLCK as i16)
}
