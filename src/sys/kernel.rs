//! System calls for which no crate that we use has a safe form.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use super::checked;

/// Adds `MOUNT_ATTR_*` flags to a mount, and if `recursive` to those below it. From Linux 5.12.
pub fn restrict_mount(mount: impl AsFd, attributes: u64, recursive: bool) -> io::Result<()> {
    change_mount(mount, [attributes, 0, 0, 0], recursive)
}

/// Takes the read-only flag off one mount. From Linux 5.12.
pub fn make_mount_writable(mount: impl AsFd) -> io::Result<()> {
    change_mount(mount, [0, libc::MOUNT_ATTR_RDONLY, 0, 0], false)
}

/// Whether this kernel, and any filter that we run under, has the calls of Linux 5.12 that copy, change
/// and move a tree of mounts.
pub fn can_copy_mounts() -> bool {
    // SAFETY: The flags are invalid, which the kernel finds before it reads any memory.
    let refusal = checked(unsafe { libc::syscall(libc::SYS_mount_setattr, -1, 0, -1, 0, 0) });
    refusal.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
}

fn change_mount(mount: impl AsFd, change: [u64; 4], recursive: bool) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (mount.as_fd().as_raw_fd(), size_of_val(&change));
    // SAFETY: `change` is laid out as `struct mount_attr`, and the kernel only reads it.
    checked(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, change.as_ptr(), size)
    })
    .map(drop)
}

/// The kernel's Landlock ABI, or 0 where Landlock is missing or switched off.
pub fn landlock_abi() -> u32 {
    const CREATE_RULESET_VERSION: u32 = 1;
    // SAFETY: With this flag the call reads no memory and makes no descriptor.
    let abi =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, CREATE_RULESET_VERSION) };
    abi.try_into().unwrap_or(0)
}

/// Describes classic BPF, given as the bytes of its instructions.
pub(super) fn program(instructions: &[u8]) -> io::Result<libc::sock_fprog> {
    let length = (instructions.len() / size_of::<libc::sock_filter>()).try_into();
    let len = length.map_err(|_| io::Error::from_raw_os_error(libc::EINVAL))?;
    Ok(libc::sock_fprog { len, filter: instructions.as_ptr().cast_mut().cast() })
}

/// Adds a seccomp filter to this process.
pub fn load_seccomp(instructions: &[u8]) -> io::Result<()> {
    let program = program(instructions)?;
    // Before Linux 5.16 a filter otherwise turns on mitigations that protect the filtered process
    // from itself, and slow it by a third.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: The kernel copies `len` instructions from `filter`, at any alignment.
    checked(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    })
    .map(drop)
}

/// Has each datagram that an IPv4 socket receives tell the address that it was sent to.
pub fn report_destinations(socket: impl AsFd) -> io::Result<()> {
    use nix::sys::socket::{setsockopt, sockopt::Ipv4PacketInfo};
    Ok(setsockopt(&socket, Ipv4PacketInfo, &true)?)
}

/// Has a raw IPv4 socket send packets with the IP header that they are given.
pub fn send_whole_packets(socket: impl AsFd) -> io::Result<()> {
    let (fd, on): (_, libc::c_int) = (socket.as_fd().as_raw_fd(), 1);
    let size = size_of_val(&on) as libc::socklen_t;
    // SAFETY: The option's value is an `int` of the given size, which the kernel only reads.
    checked(unsafe {
        libc::setsockopt(fd, libc::IPPROTO_IP, libc::IP_HDRINCL, (&raw const on).cast(), size)
    })
    .map(drop)
}

/// Lets a socket receive only the packets that a filter accepts.
pub fn filter_socket(socket: impl AsFd, instructions: &[u8]) -> io::Result<()> {
    let program = program(instructions)?;
    // SAFETY: The option's value is a `sock_fprog` of the given size, copied as above.
    checked(unsafe {
        libc::setsockopt(
            socket.as_fd().as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_ATTACH_FILTER,
            (&raw const program).cast(),
            size_of_val(&program) as libc::socklen_t,
        )
    })
    .map(drop)
}
