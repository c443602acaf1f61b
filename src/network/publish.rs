//! Shows a port of the jail on the host's loopback. Login nodes are shared, so only connections
//! of the caller's own processes are taken.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr, TcpListener},
    sync::Arc,
};

use tokio::{net::TcpSocket, task::AbortHandle};

use super::{
    accept::{Client, accept},
    context::Shared,
    error::NetworkError,
    relay::{relay, reset},
    tcp_sockets::Ends,
};
use crate::{
    jail::network::Socket,
    policy::{
        address::LOOPBACK,
        hosts::RemoteHost,
        network::{Network, Published},
        source::Sourced,
    },
    sys::lock,
};

/// How many ports above a taken one are tried.
const NEARBY_PORTS: usize = 100;

/// Refuses a port that would be forwarded in both directions.
pub fn check(policy: &Network) -> Result<(), NetworkError> {
    for Sourced { value, source } in &policy.publish {
        if let Some(other) = policy.host_ports.iter().find(|other| other.value == value.port) {
            return Err(NetworkError::Loop(value.port, source.clone(), other.source.clone()));
        }
    }
    Ok(())
}

/// Each listener on the host comes with its port in the jail.
pub type Listeners = Vec<(TcpListener, u16)>;

/// Binds the published ports that are not `open` yet.
pub fn listen(policy: &Network, open: &[Sourced<Published>]) -> Result<Listeners, NetworkError> {
    let mut done = Vec::from_iter(open.iter().map(|open| open.value));
    let mut listeners = Vec::new();
    for ports in policy.publish.iter().map(|ports| ports.value) {
        if !done.contains(&ports) {
            let failed = |error| NetworkError::Publish(ports.host_port, error, ports.port);
            listeners.extend(bind(ports).map_err(failed)?);
            done.push(ports);
        }
    }
    Ok(listeners)
}

#[derive(Default)]
pub struct Opened {
    pub listeners: Listeners,
    /// With the numbers that they got.
    pub ports: Vec<Sourced<Published>>,
    pub notices: Vec<String>,
}

/// Binds the policy's ports. One that an option names must be had. One that a file names serves
/// every jail of the project, so it may get another number, or none.
pub fn listen_at_launch(policy: &Network) -> Result<Opened, NetworkError> {
    let (mut opened, mut done) = (Opened::default(), Vec::new());
    let is_from_file = |ports: &&Sourced<Published>| ports.source.line.is_some();
    let (from_files, from_options): (Vec<_>, Vec<_>) =
        policy.publish.iter().partition(is_from_file);
    for asked in from_options.into_iter().chain(from_files) {
        let (Published { host_port, port }, source) = (asked.value, &asked.source);
        if done.contains(&asked.value) {
            continue;
        }
        done.push(asked.value);
        let (value, listeners) = match bind(asked.value) {
            Ok(listeners) => (asked.value, listeners),
            Err(error) if !is_from_file(&asked) => {
                return Err(NetworkError::Publish(host_port, error, port));
            }
            Err(error) => {
                let cause =
                    format!("the host's port {host_port} ({source}) cannot be had: {error}");
                let Some((other, listeners)) = bind_above(policy, asked.value) else {
                    opened.notices.push(format!(
                        "port {port} is not published, as {cause}; choose another with --publish HOST_PORT:{port}"
                    ));
                    continue;
                };
                let address = format!("localhost:{}", other.host_port);
                opened.notices.push(format!("this jail's port {port} is at {address}, as {cause}"));
                (other, listeners)
            }
        };
        opened.listeners.extend(listeners);
        opened.ports.push(Sourced { value, source: source.clone() });
    }
    Ok(opened)
}

/// The port that was asked for if the host has it free, or else the next that is.
pub fn free_nearby(policy: &Network, asked: Published) -> Published {
    let other = bind(asked).err().and_then(|_| bind_above(policy, asked));
    other.map_or(asked, |(other, _)| other)
}

/// Binds the next free port of the host that the policy has no other use for.
fn bind_above(policy: &Network, asked: Published) -> Option<(Published, Listeners)> {
    let is_unused = |port: &u16| {
        policy.publish.iter().all(|other| other.value.host_port != *port)
            && policy.host_ports.iter().all(|other| other.value != *port)
    };
    let mut candidates = (asked.host_port..=u16::MAX).skip(1).take(NEARBY_PORTS).filter(is_unused);
    candidates.find_map(|host_port| {
        let ports = Published { host_port, ..asked };
        Some((ports, bind(ports).ok()?))
    })
}

pub fn bind(Published { host_port, port }: Published) -> io::Result<Listeners> {
    let mut listeners = Vec::new();
    for address in LOOPBACK {
        match TcpListener::bind((address, host_port))
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        {
            Ok(listener) => listeners.push((listener, port)),
            // A host may lack IPv6. A port in use there is an error: its owner would get our clients.
            Err(error) if address.is_ipv6() && error.kind() != io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(error),
        }
    }
    Ok(listeners)
}

pub fn serve(shared: &Arc<Shared>, listener: TcpListener, port: u16) -> io::Result<AbortHandle> {
    accept(shared.clone(), listener, move |shared, client| async move {
        if carry(&shared, &client, port).await.is_err() {
            reset(&client.stream);
        }
    })
}

async fn carry(shared: &Shared, client: &Client, port: u16) -> io::Result<()> {
    let (theirs, ours) = (client.peer, client.local);
    // The kernel's tables can skip a line while they change.
    let owner =
        tokio::task::spawn_blocking(move || (0..3).find_map(|_| owner_of(theirs, ours))).await?;
    if owner != Some(rustix::process::geteuid().as_raw()) {
        if let Some(uid) = owner {
            let reason = format!("a published port takes no connection from uid {uid}");
            shared.log.rejected(&RemoteHost::Address(ours.ip()), ours.port(), &reason, false);
        }
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    for address in LOOPBACK {
        let socket =
            TcpSocket::from_std_stream(lock(&shared.maker).make(Socket::Client(address))?.into());
        if let Ok(server) = socket.connect((address, port).into()).await {
            server.set_nodelay(true)?;
            let ends = Ends { jails: (address, port).into(), ours: server.local_addr()? };
            client.slot.ends.get_or_init(|| ends);
            return relay(shared, &client.slot, &server, &client.stream).await;
        }
    }
    Err(io::ErrorKind::ConnectionRefused.into())
}

/// Who holds the socket that is connected from `local` to `remote`.
fn owner_of(local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"].into_iter();
    tables.filter_map(|table| fs::read_to_string(table).ok()).find_map(|table| {
        table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            // A socket that nobody holds any more has no inode, and shows as root's.
            [_, from, to, _, _, _, _, uid, _, inode, ..]
                if inode != "0" && endpoint(from)? == local && endpoint(to)? == remote =>
            {
                uid.parse().ok()
            }
            _ => None,
        })
    })
}

/// Reads `0100007F:1F90`: the address in 32-bit words of this machine's byte order, and the port.
fn endpoint(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let four = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let address = four.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(address.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn an_endpoint_reads_as_the_kernel_prints_it(address: IpAddr, port: u16) {
            let octets = match address {
                IpAddr::V4(four) => four.octets().to_vec(),
                IpAddr::V6(six) => six.octets().to_vec(),
            };
            let words: String = octets.as_chunks().0.iter().map(|&word| format!("{:08X}", u32::from_ne_bytes(word))).collect();
            prop_assert_eq!(endpoint(&format!("{words}:{port:04X}")), Some((address.to_canonical(), port).into()));
        }
    }
}
