//! Decides where to listen in the jail, and serves each socket there.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::{Gate, MAX_CONNECTIONS, connection, dns, lock, relay::reset};
use crate::{
    jail::network::{OWN_ADDRESS, Socket},
    policy::{
        hosts::{Hosts, WEB_PORTS},
        network::{HostRule, Mode, Network},
    },
};

const MAX_LISTENERS: usize = 2048;
const ANY: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];
pub const LOOPBACK: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub type Listening = BTreeSet<Socket>;

/// Where a rule needs listeners before any name is looked up.
///
/// One on every address takes the port from servers in the jail. That costs nothing below 1024,
/// where they may not listen, and cannot be avoided for a range of addresses.
fn addresses_for(rule: &HostRule, port: u16) -> Vec<IpAddr> {
    match &rule.pattern.hosts {
        Hosts::Network(network) if network.addr().is_loopback() => Vec::new(),
        Hosts::Network(one) if one.prefix_len() == one.max_prefix_len() && port >= 1024 => {
            vec![one.addr()]
        }
        Hosts::Network(network) => vec![ANY[usize::from(network.addr().is_ipv6())]],
        Hosts::Any => ANY.into(),
        Hosts::Name(_) | Hosts::Below(_) if port < 1024 => vec![ANY[0]],
        Hosts::Name(_) | Hosts::Below(_) => Vec::new(),
    }
}

/// The sockets that a policy needs from the start.
pub fn needed(policy: &Network) -> Vec<Socket> {
    let mut addresses = BTreeSet::new();
    let mut sockets = Vec::new();
    for port in &policy.host_ports {
        addresses.extend(LOOPBACK.map(|address| SocketAddr::new(address, port.value)));
    }
    if policy.mode.value == Mode::Allowlist {
        sockets.extend([Socket::Dns, Socket::Resets]);
        for rule in policy.rules.iter().filter(|rule| rule.allows()) {
            for &port in rule.ports() {
                addresses.extend(
                    addresses_for(rule, port)
                        .into_iter()
                        .map(|address| SocketAddr::new(address, port)),
                );
            }
        }
        if policy.learn {
            addresses.extend(
                ANY.iter().flat_map(|&any| WEB_PORTS.map(|port| SocketAddr::new(any, port))),
            );
            addresses.insert(SocketAddr::new(ANY[0], 22));
        }
    }
    let is_needed = |address: &&SocketAddr| {
        address.ip().is_unspecified() || !addresses.contains(&widened(**address))
    };
    sockets.extend(addresses.iter().filter(is_needed).copied().map(Socket::Listener));
    sockets
}

/// The ports that servers in the jail could use, were it not for a listener of ours.
pub fn lost_ports(policy: &Network) -> BTreeSet<u16> {
    let named =
        policy.rules.iter().filter(|rule| rule.allows() && policy.mode.value == Mode::Allowlist);
    named.flat_map(HostRule::ports).copied().filter(|&port| port >= 1024).collect()
}

fn widened(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(ANY[usize::from(address.is_ipv6())], address.port())
}

/// Listens at `address`, unless a listener already covers it.
pub fn listen(gate: &Arc<Gate>, address: SocketAddr) -> io::Result<()> {
    let socket = Socket::Listener(address);
    let mut listening = lock(&gate.listeners);
    if listening.contains(&socket) || listening.contains(&Socket::Listener(widened(address))) {
        return Ok(());
    } else if listening.len() >= MAX_LISTENERS {
        return Err(io::Error::other("too many names are in use on ports above 1023"));
    }
    serve(gate, socket, lock(&gate.maker).make(socket)?)?;
    listening.insert(socket);
    Ok(())
}

/// The same, for a caller that can tell nobody of a failure.
pub fn ensure(gate: &Arc<Gate>, address: SocketAddr) {
    if let Some(error) = listen(gate, address).err().filter(|_| address.is_ipv4()) {
        let host = lock(&gate.names).host_at(address.ip());
        gate.ledger.unreachable(
            &host,
            address.port(),
            &format!("cannot listen for it in the jail: {error}"),
        );
    }
}

/// Listens where a widened policy needs it, for the names that clients have looked up too.
pub fn catch_up(gate: &Arc<Gate>, policy: &Network) {
    let fixed = needed(policy).into_iter().filter_map(|socket| {
        if let Socket::Listener(address) = socket { Some(address) } else { None }
    });
    let names = lock(&gate.names).all();
    let named = names.into_iter().flat_map(|(host, address)| {
        policy.open_ports(&host).into_iter().flatten().map(move |port| (address, port).into())
    });
    fixed.chain(named).for_each(|address| ensure(gate, address));
}

pub fn serve(gate: &Arc<Gate>, socket: Socket, fd: OwnedFd) -> io::Result<()> {
    let gate = gate.clone();
    match socket {
        Socket::Dns => drop(tokio::spawn(dns::serve(gate, UdpSocket::from_std(fd.into())?))),
        Socket::Resets => drop(tokio::spawn(note_resets(gate, UdpSocket::from_std(fd.into())?))),
        _ => accept(gate, fd.into(), connection::serve)?,
    }
    Ok(())
}

/// Serves each connection of a listener in a task of its own.
pub fn accept<F: Future<Output = ()> + Send + 'static>(
    gate: Arc<Gate>,
    listener: std::net::TcpListener,
    serve: impl Fn(Arc<Gate>, TcpStream) -> F + Send + 'static,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    tokio::spawn(async move {
        loop {
            let Ok((client, _)) = listener.accept().await else {
                // Out of descriptors, most likely. Some will come free.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let Ok(slot) = gate.slots.clone().try_acquire_owned() else {
                if let Ok(wanted) = client.local_addr() {
                    let reason = format!("a jail may have {MAX_CONNECTIONS} connections at once");
                    let host = lock(&gate.names).host_at(wanted.ip());
                    gate.ledger.rejected(&host, wanted.port(), &reason, false);
                }
                reset(&client);
                continue;
            };
            client.set_nodelay(true).ok();
            let served = serve(gate.clone(), client);
            tokio::spawn(async move {
                served.await;
                drop(slot);
            });
        }
    });
    Ok(())
}

/// Records the connections that the kernel refused, as no rule had us listen on their port.
async fn note_resets(gate: Arc<Gate>, socket: UdpSocket) {
    loop {
        let mut packet = [0; 24];
        let read = socket.recv(&mut packet).await;
        let [.., a, b, c, d, _, _, _, _, high, low, _, _] = packet;
        let (address, port) = (Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([high, low]));
        if read.is_err() || address == OWN_ADDRESS {
            continue;
        }
        let host = lock(&gate.names).host_at(address.into());
        match gate.policy().decide(&host, port) {
            Err(refusal) => gate.ledger.refused(&host, Some(port), &refusal),
            Ok(None) => gate.ledger.learnt(&host, port),
            Ok(Some(_)) => {}
        }
    }
}
