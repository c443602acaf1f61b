//! Network calls that neither std nor rustix offers.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, TcpListener},
    os::fd::{AsFd, AsRawFd},
};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use tokio::io::{Interest, unix::AsyncFd};

/// Lets a task wait for a listener's next connection without accepting it.
pub fn watch_listener(listener: TcpListener) -> io::Result<AsyncFd<TcpListener>> {
    // SAFETY: A `TcpListener` owns one descriptor for all its life. No caller replaces the listener.
    Ok(unsafe { AsyncFd::register_with_interest(listener, Interest::READABLE) }?)
}

/// Lets a socket use an address that is not local. It takes `CAP_NET_ADMIN` over the socket's network,
/// which a supervisor has over its jail's, as the owner of the user namespace.
pub fn allow_any_address(socket: impl AsFd) -> io::Result<()> {
    Ok(setsockopt(&socket, sockopt::IpTransparent, &true)?)
}

/// Lets a TCP socket listen on a port that is in use. Only the mode for restoring sockets allows that,
/// and each accepted connection has to leave it by [`stop_sharing_port`]. It takes `CAP_NET_ADMIN` too.
pub fn share_port(socket: impl AsFd) -> io::Result<()> {
    Ok(setsockopt(&socket, sockopt::TcpRepair, &1)?)
}

pub fn stop_sharing_port(socket: impl AsFd) -> io::Result<()> {
    setsockopt(&socket, sockopt::TcpRepair, &0)?;
    // So that a server can still start on this port.
    Ok(setsockopt(&socket, sockopt::ReuseAddr, &true)?)
}

/// The addresses of this host's interfaces.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        let four = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        four.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
    });
    Ok(addresses.collect())
}

/// The label, the address and the mask of each IPv4 address on a device that is up and connected.
pub fn running_interfaces() -> io::Result<Vec<(String, Ipv4Addr, Ipv4Addr)>> {
    use nix::net::if_::InterfaceFlags;
    let all = nix::ifaddrs::getifaddrs()?;
    let running = all.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_RUNNING));
    Ok(Vec::from_iter(running.filter_map(|entry| {
        let [address, mask] =
            [entry.address, entry.netmask].map(|it| Some(it?.as_sockaddr_in()?.ip()));
        Some((entry.interface_name, address?, mask?))
    })))
}

/// Receives one datagram on an IPv4 socket with `IP_PKTINFO`, and sends back what `answer` gives
/// for it and its source port. The reply comes from the address that the client asked, since clients accept no other.
pub fn answer_datagram(
    socket: impl AsFd,
    answer: impl FnOnce(&[u8], u16) -> Option<Vec<u8>>,
) -> io::Result<()> {
    let (fd, flags) = (socket.as_fd().as_raw_fd(), MsgFlags::empty());
    let mut datagram = [0; 1500];
    let mut space = nix::cmsg_space!(libc::in_pktinfo);
    let mut buffers = [IoSliceMut::new(&mut datagram)];
    let received = recvmsg::<SockaddrIn>(fd, &mut buffers, Some(&mut space), flags)?;
    let (length, client) = (received.bytes, received.address);
    let asked = received.cmsgs()?.find_map(|message| match message {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(libc::in_pktinfo { ipi_spec_dst: info.ipi_addr, ..info })
        }
        _ => None,
    });
    let port = client.map_or(0, |client| client.port());
    if let (Some(reply), Some(asked)) = (answer(&datagram[..length], port), asked) {
        let from = [ControlMessage::Ipv4PacketInfo(&asked)];
        // A reply that cannot be sent is lost like any datagram.
        sendmsg(fd, &[IoSlice::new(&reply)], &from, flags, client.as_ref()).ok();
    }
    Ok(())
}
