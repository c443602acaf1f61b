//! Asks the kernel about the jail's end of a TCP connection, through sock_diag(7).
//!
//! On the wire `close` and `shutdown` look the same. After the first nobody is left to read an
//! answer; after the second a client may wait for one as long as it likes.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The size of `struct nlmsghdr`.
const HEADER: usize = 16;
/// Where `struct inet_diag_msg` holds the state and the inode.
const STATE_AT: usize = HEADER + 1;
const INODE_AT: usize = HEADER + 68;
const LOOPBACK_INDEX: u32 = 1;

// States of a TCP socket.
const ESTABLISHED: u8 = 1;
const SYN_RECV: u8 = 3;
const CLOSE_WAIT: u8 = 8;
const LISTEN: u8 = 10;

/// The two ends of a connection in the jail's network.
#[derive(Clone, Copy)]
pub struct Ends {
    pub jails: SocketAddr,
    pub ours: SocketAddr,
}

pub struct JailSockets(OwnedFd);

enum DiagReply {
    Socket {
        state: u8,
        inode: u32,
    },
    /// Zero, or an errno.
    Status(i32),
}

impl JailSockets {
    /// Fails on a kernel without `tcp_diag`, which would report every socket as gone.
    pub fn new(diagnostics: OwnedFd) -> io::Result<Self> {
        let (sockets, nowhere) = (Self(diagnostics), SocketAddr::from(([0; 4], 0)));
        // This lists the sockets that are in no state, so only the status comes back.
        match sockets.ask(libc::NLM_F_DUMP, Ends { jails: nowhere, ours: nowhere })? {
            DiagReply::Status(0) => Ok(sockets),
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    pub fn is_closed(&self, ends: Ends) -> io::Result<bool> {
        match self.ask(0, ends)? {
            // Where the connection is gone, the kernel gives the listener on its port, if any.
            DiagReply::Status(libc::ENOENT) | DiagReply::Socket { state: LISTEN, .. } => Ok(true),
            DiagReply::Status(errno) => Err(io::Error::from_raw_os_error(errno)),
            // One that waits to be accepted has no inode yet.
            DiagReply::Socket { state: ESTABLISHED | SYN_RECV | CLOSE_WAIT, .. } => Ok(false),
            DiagReply::Socket { inode, .. } => Ok(inode == 0),
        }
    }

    fn ask(&self, flags: i32, ends: Ends) -> io::Result<DiagReply> {
        let query = query(ends);
        let length = (HEADER + query.len()) as u32;
        let flags = (libc::NLM_F_REQUEST | flags) as u16;
        let (length, kind) = (length.to_ne_bytes(), SOCK_DIAG_BY_FAMILY.to_ne_bytes());
        let request = [&length[..], &kind, &flags.to_ne_bytes(), &[0; 8], &query].concat();
        // The kernel has queued its reply when the write returns.
        rustix::io::write(&self.0, &request)?;
        let mut reply = [0; 512];
        rustix::io::read(&self.0, &mut reply)?;
        let word = |at: usize| reply.as_chunks().0[at / 4];
        Ok(if reply[4..6] == kind {
            DiagReply::Socket { state: reply[STATE_AT], inode: u32::from_ne_bytes(word(INODE_AT)) }
        } else {
            DiagReply::Status(-i32::from_ne_bytes(word(HEADER)))
        })
    }
}

/// A `struct inet_diag_req_v2` that names the jail's end.
fn query(Ends { jails, ours }: Ends) -> Vec<u8> {
    let padded = |end: SocketAddr| match end.ip() {
        IpAddr::V4(four) => [&four.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(six) => six.octets().to_vec(),
    };
    let family = if jails.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let (no_states, any_cookie) = ([0; 4], [0xff; 8]);
    [
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..],
        &no_states,
        &jails.port().to_be_bytes(),
        &ours.port().to_be_bytes(),
        &padded(jails),
        &padded(ours),
        &LOOPBACK_INDEX.to_ne_bytes(),
        &any_cookie,
    ]
    .concat()
}
