//! Looks up names, and this host's own addresses, on the host.

use std::{
    collections::HashMap,
    io,
    net::IpAddr,
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::{
    policy::{address::unwrapped, hosts::RemoteHost},
    sys::{lock, net::own_addresses},
};

/// How long what the host said about names and about its own addresses is believed.
const CACHE_TIME: Duration = Duration::from_secs(5);
const CACHED_NAMES: usize = 256;

type Dated = (Instant, Vec<IpAddr>);

/// The host's recent answers.
#[derive(Default)]
pub struct HostResolver {
    names: Mutex<HashMap<RemoteHost, Dated>>,
    own: Mutex<Option<Dated>>,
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
