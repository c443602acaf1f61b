//! Looks up names, and this host's own addresses, on the host.

use std::{
    collections::HashMap,
    fs, io,
    net::IpAddr,
    os::unix::fs::MetadataExt,
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::{
    host::hosts_file::{HOSTS_FILE, HostsFile},
    policy::{
        address::unwrapped,
        hosts::{HostName, RemoteHost},
    },
    sys::{lock, net::own_addresses},
};

/// How long what the host said about names and about its own addresses is believed.
const CACHE_TIME: Duration = Duration::from_secs(5);
const CACHED_NAMES: usize = 256;

type Dated = (Instant, Vec<IpAddr>);
/// A file's inode, size and time of change.
type Stamp = (u64, u64, i64, i64);

/// The host's recent answers.
#[derive(Default)]
pub struct HostResolver {
    names: Mutex<HashMap<RemoteHost, Dated>>,
    own: Mutex<Option<Dated>>,
    hosts_file: Mutex<(Option<Stamp>, HostsFile)>,
}

fn if_fresh(dated: &Dated) -> Option<&Vec<IpAddr>> {
    (dated.0.elapsed() < CACHE_TIME).then_some(&dated.1)
}

impl HostResolver {
    pub async fn resolve(&self, host: &RemoteHost) -> io::Result<Vec<IpAddr>> {
        let name = match host {
            RemoteHost::Address(address) => return Ok(vec![*address]),
            RemoteHost::Name(name) => name,
        };
        if let Some(addresses) = lock(&self.names).get(host).and_then(if_fresh) {
            return Ok(addresses.clone());
        }
        let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
        let addresses: Vec<_> = found.map(|address| address.ip().to_canonical()).collect();
        let mut names = lock(&self.names);
        if names.len() >= CACHED_NAMES {
            names.clear();
        }
        names.insert(host.clone(), (Instant::now(), addresses.clone()));
        Ok(addresses)
    }

    /// The address that `/etc/hosts` now gives `name`. This asks no name server.
    pub fn listed_address(&self, name: &HostName) -> Option<IpAddr> {
        let found = fs::metadata(HOSTS_FILE).ok()?;
        let stamp = Some((found.ino(), found.len(), found.ctime(), found.ctime_nsec()));
        let mut known = lock(&self.hosts_file);
        if known.0 != stamp {
            *known = (stamp, HostsFile::read());
        }
        known.1.address_of(name)
    }

    pub fn is_own(&self, address: IpAddr) -> io::Result<bool> {
        let mut own = lock(&self.own);
        if own.as_ref().and_then(if_fresh).is_none() {
            *own = Some((Instant::now(), own_addresses()?));
        }
        Ok(own
            .iter()
            .flat_map(|(_, own)| own)
            .any(|own| *own == address || *own == unwrapped(address)))
    }
}
