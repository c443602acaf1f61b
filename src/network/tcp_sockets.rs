//! Asks the kernel about the TCP sockets of one network namespace, through sock_diag(7).

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    sync::Mutex,
};

use crate::{jail::network::diagnostics_socket, policy::address::LOOPBACK, sys::lock};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The size of `struct nlmsghdr`.
const HEADER: usize = 16;
/// Where `struct inet_diag_msg` holds the state, the socket's own port and address, and the inode.
const STATE_AT: usize = HEADER + 1;
const PORT_AT: usize = HEADER + 4;
const ADDRESS_AT: usize = HEADER + 8;
const INODE_AT: usize = HEADER + 68;
const LOOPBACK_INDEX: u32 = 1;

// States of a TCP socket.
const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const SYN_RECV: u8 = 3;
const CLOSE_WAIT: u8 = 8;
const LISTEN: u8 = 10;

/// The two ends of a connection in the jail's network.
#[derive(Clone, Copy)]
pub struct Ends {
    pub jails: SocketAddr,
    pub ours: SocketAddr,
}

/// Locked from a question to the end of its answer.
pub struct TcpSockets(Mutex<OwnedFd>);

enum DiagReply {
    Socket {
        state: u8,
        inode: u32,
        address: SocketAddr,
    },
    /// Zero, or an errno.
    Status(i32),
}

impl TcpSockets {
    pub fn new(diagnostics: OwnedFd) -> Self {
        Self(Mutex::new(diagnostics))
    }

    pub fn of_host() -> io::Result<Self> {
        diagnostics_socket().map(Self::new)
    }

    /// False on a kernel without `tcp_diag`, which would report every socket as gone.
    pub fn is_supported(&self) -> bool {
        // This lists the sockets that are in no state, so only the status comes back.
        self.list(LOOPBACK[0], 0).is_ok()
    }

    /// Where servers listen.
    pub fn listening(&self) -> io::Result<Vec<SocketAddr>> {
        let mut found = self.list(LOOPBACK[0], 1 << LISTEN)?;
        // A kernel may lack IPv6.
        found.extend(self.list(LOOPBACK[1], 1 << LISTEN).unwrap_or_default());
        Ok(found)
    }

    /// Where the servers listen that a connection to `localhost` reaches.
    pub fn listening_on_localhost(&self) -> io::Result<Vec<SocketAddr>> {
        let mut found = self.listening()?;
        found.retain(|at| at.ip().is_unspecified() || LOOPBACK.contains(&at.ip().to_canonical()));
        Ok(found)
    }

    /// On the wire `close` and `shutdown` look the same. After the first nobody is left to read an
    /// answer; after the second a client may wait for one as long as it likes.
    pub fn is_closed(&self, ends: Ends) -> io::Result<bool> {
        match self.find(ends)? {
            // Where the connection is gone, the kernel gives the listener on its port, if any.
            DiagReply::Status(libc::ENOENT) | DiagReply::Socket { state: LISTEN, .. } => Ok(true),
            DiagReply::Status(errno) => Err(io::Error::from_raw_os_error(errno)),
            // One that waits to be accepted has no inode yet.
            DiagReply::Socket { state: ESTABLISHED | SYN_RECV | CLOSE_WAIT, .. } => Ok(false),
            DiagReply::Socket { inode, .. } => Ok(inode == 0),
        }
    }

    /// Whether the jail's end has sent its SYN, and has had no answer.
    pub fn is_connecting(&self, ends: Ends) -> io::Result<bool> {
        Ok(matches!(self.find(ends)?, DiagReply::Socket { state: SYN_SENT, .. }))
    }

    /// Whether a connection to this address would find a listener.
    pub fn is_listening(&self, at: SocketAddr) -> io::Result<bool> {
        // No connection comes from port 0.
        let ends = Ends { jails: at, ours: SocketAddr::new(at.ip(), 0) };
        Ok(matches!(self.find(ends)?, DiagReply::Socket { state: LISTEN, .. }))
    }

    fn find(&self, ends: Ends) -> io::Result<DiagReply> {
        let socket = lock(&self.0);
        send(&socket, 0, &query(ends, 0))?;
        let mut reply = [0; 512];
        rustix::io::read(&*socket, &mut reply)?;
        Ok(parse(&reply).ok_or(io::ErrorKind::InvalidData)?)
    }

    /// The addresses of the sockets of `family` whose state has its bit in `states`.
    fn list(&self, family: IpAddr, states: u32) -> io::Result<Vec<SocketAddr>> {
        let (socket, any) = (lock(&self.0), SocketAddr::new(family, 0));
        send(&socket, libc::NLM_F_DUMP, &query(Ends { jails: any, ours: any }, states))?;
        let (mut found, mut batch) = (Vec::new(), vec![0; 32 << 10]);
        loop {
            let length = rustix::io::read(&*socket, &mut batch)?;
            let mut rest = &batch[..length];
            while let Some(&size) = rest.first_chunk() {
                match parse(rest).ok_or(io::ErrorKind::InvalidData)? {
                    DiagReply::Socket { address, .. } => found.push(address),
                    DiagReply::Status(0) => return Ok(found),
                    DiagReply::Status(errno) => return Err(io::Error::from_raw_os_error(errno)),
                }
                let size = (u32::from_ne_bytes(size) as usize).max(HEADER).next_multiple_of(4);
                rest = rest.get(size..).unwrap_or_default();
            }
        }
    }
}

/// The kernel has queued its reply when this returns.
fn send(socket: &OwnedFd, flags: i32, query: &[u8]) -> io::Result<()> {
    let length = (HEADER + query.len()) as u32;
    let flags = (libc::NLM_F_REQUEST | flags) as u16;
    let (length, kind) = (length.to_ne_bytes(), SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    let request = [&length[..], &kind, &flags.to_ne_bytes(), &[0; 8], query].concat();
    Ok(rustix::io::write(socket, &request).map(drop)?)
}

/// Reads the first of the kernel's messages.
fn parse(message: &[u8]) -> Option<DiagReply> {
    fn at<const N: usize>(message: &[u8], start: usize) -> Option<[u8; N]> {
        message.get(start..)?.first_chunk().copied()
    }
    if at(message, 4)? != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Some(DiagReply::Status(-i32::from_ne_bytes(at(message, HEADER)?)));
    }
    let address = match i32::from(*message.get(HEADER)?) {
        libc::AF_INET => IpAddr::from(at::<4>(message, ADDRESS_AT)?),
        _ => IpAddr::from(at::<16>(message, ADDRESS_AT)?),
    };
    Some(DiagReply::Socket {
        state: *message.get(STATE_AT)?,
        inode: u32::from_ne_bytes(at(message, INODE_AT)?),
        address: SocketAddr::new(address, u16::from_be_bytes(at(message, PORT_AT)?)),
    })
}

/// A `struct inet_diag_req_v2` that names the jail's end.
fn query(Ends { jails, ours }: Ends, states: u32) -> Vec<u8> {
    let padded = |end: SocketAddr| match end.ip() {
        IpAddr::V4(four) => [&four.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(six) => six.octets().to_vec(),
    };
    let family = if jails.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let any_cookie = [0xff; 8];
    [
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..],
        &states.to_ne_bytes(),
        &jails.port().to_be_bytes(),
        &ours.port().to_be_bytes(),
        &padded(jails),
        &padded(ours),
        &LOOPBACK_INDEX.to_ne_bytes(),
        &any_cookie,
    ]
    .concat()
}
