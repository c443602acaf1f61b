//! The names that the host's `/etc/hosts` gives addresses to.

use std::{
    collections::BTreeMap,
    fs::File,
    net::{IpAddr, Ipv4Addr},
};

use crate::{policy::hosts::HostName, sys::read::read_bounded};

pub const HOSTS_FILE: &str = "/etc/hosts";
/// Lists that block advertisers reach several megabytes.
const MAX_SIZE: u64 = 32 << 20;

/// Each name's first IPv4 address, or else its first IPv6 one.
#[derive(Default)]
pub struct HostsFile(BTreeMap<HostName, IpAddr>);

impl HostsFile {
    /// A file that cannot be read names nothing, as for the C library.
    pub fn read() -> Self {
        let bytes = File::open(HOSTS_FILE).and_then(|file| read_bounded(file, MAX_SIZE));
        Self::parse(&String::from_utf8_lossy(&bytes.unwrap_or_default()))
    }

    fn parse(text: &str) -> Self {
        let mut names = BTreeMap::new();
        for line in text.trim_start_matches('\u{feff}').lines() {
            let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
            let Some(Ok(address)) = words.next().map(str::parse::<IpAddr>) else { continue };
            for name in words.flat_map(str::parse) {
                let known = names.entry(name).or_insert(address.to_canonical());
                if known.is_ipv6() && address.is_ipv4() {
                    *known = address;
                }
            }
        }
        Self(names)
    }

    pub fn address_of(&self, name: &HostName) -> Option<IpAddr> {
        self.0.get(name).copied()
    }

    /// The names that stand for loopback, each with the address that it has in a jail.
    pub fn loopback_names(&self) -> impl Iterator<Item = (&HostName, Ipv4Addr)> {
        self.0.iter().filter_map(|(name, &address)| Some((name, loopback_in_jail(address)?)))
    }
}

/// What a jail is told for a name at this address, if a connection to it goes to loopback.
pub fn loopback_in_jail(address: IpAddr) -> Option<Ipv4Addr> {
    match address {
        _ if !address.is_loopback() && !address.is_unspecified() => None,
        IpAddr::V4(four) => Some(four),
        IpAddr::V6(_) => Some(Ipv4Addr::LOCALHOST),
    }
}
