//! This host's IPv4 addresses, which a jail with a relay to its Slurm jobs has as its own.

use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};

use ipnet::Ipv4Net;

use crate::{
    policy::address::{Reach, reach},
    sys::net::running_interfaces,
};

/// All of them must fit into the name of a file.
const MAX_ADDRESSES: usize = 8;

#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    /// The address, with the length of its network's prefix.
    pub network: Ipv4Net,
}

impl Interface {
    pub fn address(&self) -> Ipv4Addr {
        self.network.addr()
    }
}

/// Those by which another machine could reach this one. The address of the host's name comes first.
pub fn reachable() -> Vec<Interface> {
    let running = running_interfaces().unwrap_or_default().into_iter();
    let mut found = Vec::from_iter(running.filter_map(|(label, address, mask)| {
        // A further address of a device may have a label such as `eth0:1`.
        let name = label.split(':').next()?.into();
        let network = Ipv4Net::with_netmask(address, mask).ok()?;
        (reach(address.into()) != Reach::Local).then_some(Interface { name, network })
    }));
    if found.len() > 1 {
        let named = look_up(&super::node_name());
        found.sort_by_key(|interface| !named.contains(&interface.address()));
    }
    found.truncate(MAX_ADDRESSES);
    found
}

/// Asks the host's resolver, so the name must not be one that a jail made up.
pub fn look_up(name: &str) -> Vec<Ipv4Addr> {
    let found = (name, 0).to_socket_addrs().into_iter().flatten();
    Vec::from_iter(found.filter_map(|found| match found.ip() {
        IpAddr::V4(four) => Some(four),
        IpAddr::V6(_) => None,
    }))
}
