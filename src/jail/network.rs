//! The jail's network: a loopback device on which every address lands, and the sockets there
//! through which the supervisor hears of each lookup and connection.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, ipproto, sockopt},
};
use serde::{Deserialize, Serialize};

use crate::{
    ipc::channel::Channel,
    policy::network::Mode,
    sys::kernel::{filter_socket, report_destinations, send_whole_packets},
};

/// The jail's own address. Without one beside 127.0.0.1, `getaddrinfo` takes IPv4 for absent.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

/// The loopback device's number, as rtnetlink takes it.
pub const LOOPBACK_DEVICE: [u8; 4] = 1u32.to_ne_bytes();

/// A socket in the jail's network, for the supervisor to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Socket {
    Listener(SocketAddr),
    /// For connecting to a server in the jail at this address.
    Client(IpAddr),
    /// Port 53 of every address.
    Dns,
    /// Receives the kernel's answer to each connection that nothing listens for.
    Resets,
    /// The same for IPv6.
    ResetsV6,
    /// Answers questions about the jail's TCP sockets.
    Diagnostics,
    /// Receives the first packet of each IPv4 connection beyond 127.0.0.0/8, and sends whole packets.
    Syns,
    /// Changes the jail's devices and routes.
    Routing,
}

/// Init's end. It answers with the socket, or with an errno.
pub type SocketServer = Channel<Option<i32>, Socket>;

/// The supervisor's end.
pub struct SocketMaker(pub(super) Channel<Socket, Option<i32>>);

impl SocketMaker {
    /// Takes the next of the sockets that the launch asked for.
    pub fn take(&self) -> io::Result<OwnedFd> {
        let (errno, fd) = self.0.receive()?;
        fd.ok_or_else(|| io::Error::from_raw_os_error(errno.unwrap_or(libc::EMFILE)))
    }

    pub fn make(&self, socket: Socket) -> io::Result<OwnedFd> {
        self.0.send(&socket, None)?;
        self.take()
    }
}

pub fn deliver(supervisor: &SocketServer, made: io::Result<OwnedFd>) -> io::Result<()> {
    match made {
        Ok(fd) => supervisor.send(&None, Some(fd.as_fd())),
        Err(error) => supervisor.send(&error.raw_os_error(), None),
    }
}

pub(super) fn make(socket: Socket) -> io::Result<OwnedFd> {
    let open = |address: IpAddr, kind, protocol| {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)
    };
    let any = IpAddr::from(Ipv4Addr::UNSPECIFIED);
    Ok(match socket {
        Socket::Client(address) => open(address, SocketType::STREAM, None)?,
        Socket::Listener(address) => {
            let fd = open(address.ip(), SocketType::STREAM, None)?;
            sockopt::set_socket_reuseaddr(&fd, true)?;
            if address.is_ipv6() {
                sockopt::set_ipv6_v6only(&fd, true)?;
                sockopt::set_ipv6_freebind(&fd, true)?;
            } else if !address.ip().is_unspecified() && !address.ip().is_loopback() {
                // With a relay, only the jail's own addresses are local.
                sockopt::set_ip_freebind(&fd, true)?;
            }
            net::bind(&fd, &address)?;
            net::listen(&fd, 4096)?;
            fd
        }
        Socket::Dns => {
            let fd = open(any, SocketType::DGRAM, None)?;
            report_destinations(&fd)?;
            net::bind(&fd, &SocketAddr::new(any, 53))?;
            fd
        }
        Socket::Diagnostics => diagnostics_socket()?,
        Socket::Routing => routing_socket()?,
        Socket::Syns => {
            let fd = open(any, SocketType::RAW, Some(ipproto::TCP))?;
            filter_socket(&fd, new_connections().map(instruction).as_flattened())?;
            send_whole_packets(&fd)?;
            // For a burst of connections. A SYN that does not fit is sent again after a second.
            sockopt::set_socket_recv_buffer_size(&fd, 4 << 20)?;
            fd
        }
        Socket::Resets | Socket::ResetsV6 => {
            // The filter sees an IPv4 header, which in the kernel's resets has no options, but no IPv6 one.
            let (any, tcp_at) = if socket == Socket::Resets {
                (any, 20)
            } else {
                (Ipv6Addr::UNSPECIFIED.into(), 0)
            };
            let fd = open(any, SocketType::RAW, Some(ipproto::TCP))?;
            filter_socket(&fd, refused_connections(tcp_at).map(instruction).as_flattened())?;
            fd
        }
    })
}

/// Answers questions about the TCP sockets of the caller's network namespace.
pub fn diagnostics_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let protocol = Some(net::netlink::SOCK_DIAG);
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?)
}

/// Accepts a reset with sequence number 0, which answers a SYN. It is cut after its two ports.
fn refused_connections(tcp_at: u32) -> [(u32, u8, u8, u32); 6] {
    use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    [
        (BPF_LD | BPF_B | BPF_ABS, 0, 0, tcp_at + 13), // the flags
        (BPF_JMP | BPF_JEQ, 0, 3, 0x14),               // RST and ACK
        (BPF_LD | BPF_W | BPF_ABS, 0, 0, tcp_at + 4),  // the sequence number
        (BPF_JMP | BPF_JEQ, 0, 1, 0),
        (BPF_RET, 0, 0, tcp_at + 4),
        (BPF_RET, 0, 0, 0),
    ]
}

/// Accepts an IPv4 packet with SYN and no ACK, unless it goes to 127.0.0.0/8.
fn new_connections() -> [(u32, u8, u8, u32); 8] {
    use libc::{
        BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH,
        BPF_RET,
    };
    [
        (BPF_LDX | BPF_B | BPF_MSH, 0, 0, 0), // the IP header's length
        (BPF_LD | BPF_B | BPF_IND, 0, 0, 13), // the flags
        (BPF_ALU | BPF_AND, 0, 0, 0x12),      // SYN and ACK
        (BPF_JMP | BPF_JEQ, 0, 3, 0x02),
        (BPF_LD | BPF_B | BPF_ABS, 0, 0, 16), // the destination's first byte
        (BPF_JMP | BPF_JEQ, 1, 0, 127),
        (BPF_RET, 0, 0, u32::MAX),
        (BPF_RET, 0, 0, 0),
    ]
}

/// Makes a TCP socket ignore every packet that does not come from `port`.
pub fn only_from_port(socket: impl AsFd, port: u16) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
    let filter = [
        (BPF_LD | BPF_H | BPF_ABS, 0, 0, 0),
        (BPF_JMP | BPF_JEQ, 0, 1, port.into()),
        (BPF_RET, 0, 0, u32::MAX),
        (BPF_RET, 0, 0, 0),
    ];
    filter_socket(socket, filter.map(instruction).as_flattened())
}

fn instruction((code, if_true, if_false, value): (u32, u8, u8, u32)) -> [u8; 8] {
    let ([a, b], [c, d, e, f]) = ((code as u16).to_ne_bytes(), value.to_ne_bytes());
    [a, b, if_true, if_false, c, d, e, f]
}

/// Brings the loopback device up, and for an allowlist routes everything to it.
pub fn configure(mode: Mode) -> io::Result<()> {
    use libc::{
        AF_INET, AF_INET6, IFA_LOCAL, RT_SCOPE_HOST, RT_TABLE_LOCAL, RTA_OIF, RTA_PREFSRC,
        RTN_LOCAL, RTPROT_BOOT,
    };
    let kernel = routing_socket()?;
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    request(&kernel, libc::RTM_NEWLINK, &[[0; 4], LOOPBACK_DEVICE, up, up], &[])?;
    if mode == Mode::None {
        return Ok(());
    }
    let own = OWN_ADDRESS.octets();
    request(
        &kernel,
        libc::RTM_NEWADDR,
        &[[AF_INET as u8, 32, 0, 0], LOOPBACK_DEVICE],
        &[(IFA_LOCAL, &own)],
    )?;
    let route = |family: i32| {
        [[family as u8, 0, 0, 0], [RT_TABLE_LOCAL, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL], [0; 4]]
    };
    request(
        &kernel,
        libc::RTM_NEWROUTE,
        &route(AF_INET),
        &[(RTA_OIF, &LOOPBACK_DEVICE), (RTA_PREFSRC, &own)],
    )?;
    // On a kernel without IPv6, no such address is reachable anyway.
    request(&kernel, libc::RTM_NEWROUTE, &route(AF_INET6), &[(RTA_OIF, &LOOPBACK_DEVICE)]).ok();
    Ok(())
}

fn routing_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

/// One attribute of an rtnetlink message, with its padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let mut bytes = [&(length as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

/// Sends one rtnetlink request, and reads its answer.
pub fn request(
    kernel: &OwnedFd,
    kind: u16,
    header: &[[u8; 4]],
    attributes: &[(u16, &[u8])],
) -> io::Result<()> {
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let attributes =
        Vec::from_iter(attributes.iter().flat_map(|&(kind, value)| attribute(kind, value)));
    let length = 16 + 4 * header.len() + attributes.len();
    let mut message =
        [&(length as u32).to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]]
            .concat();
    message.extend(header.as_flattened());
    message.extend(attributes);
    rustix::io::write(kernel, &message)?;
    let mut answer = [0; 256];
    rustix::io::read(kernel, &mut answer)?;
    match i32::from_ne_bytes(answer.as_chunks().0[4]) {
        0 => Ok(()),
        error => Err(Errno::from_raw_os_error(-error).into()),
    }
}
