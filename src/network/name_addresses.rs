//! Gives each allowed name an address of its own, by which its connections are recognised.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
};

use crate::{
    jail::network::OWN_ADDRESS,
    policy::hosts::{HostName, RemoteHost},
};

/// The addresses follow the jail's own, in 198.18.0.0/15, which is set aside for benchmarks.
const FIRST: u32 = OWN_ADDRESS.to_bits() + 1;
pub const MAX_NAMES: usize = 65_000;

#[derive(Default)]
pub struct Names {
    addresses: HashMap<HostName, Ipv4Addr>,
    names: Vec<HostName>,
}

impl Names {
    /// The name's address, unless all are given out. None is ever reused.
    pub fn address_of(&mut self, name: &HostName) -> Option<Ipv4Addr> {
        if !self.addresses.contains_key(name) && self.names.len() < MAX_NAMES {
            self.addresses
                .insert(name.clone(), Ipv4Addr::from_bits(FIRST + self.names.len() as u32));
            self.names.push(name.clone());
        }
        self.addresses.get(name).copied()
    }

    pub fn all(&self) -> Vec<(RemoteHost, Ipv4Addr)> {
        self.addresses
            .iter()
            .map(|(name, address)| (RemoteHost::Name(name.clone()), *address))
            .collect()
    }

    /// What the jail meant by connecting to `address`.
    pub fn host_at(&self, address: IpAddr) -> RemoteHost {
        let name = match address {
            IpAddr::V4(four) => self.names.get(four.to_bits().wrapping_sub(FIRST) as usize),
            IpAddr::V6(_) => None,
        };
        name.cloned().map_or(RemoteHost::Address(address), RemoteHost::Name)
    }
}
