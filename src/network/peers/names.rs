//! Gives a jail the real addresses of the cluster's nodes, and of no other machine.
//!
//! A name is looked up on the host only if Slurm has named it, so a jail cannot send data out in one.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use tokio::{task::spawn_blocking, time::timeout};

use super::{Peers, directory::Member};
use crate::{
    host::{Host, interfaces::look_up},
    network::context::Shared,
    policy::{
        address::{Reach, reach},
        hosts::{HostName, Hosts, RemoteHost},
    },
    secrets::disclosure::SLURM_BASE,
    sys::lock,
};

/// The jail's other queries wait meanwhile, and a resolver asks again after five seconds.
const SEARCH_TIME: Duration = Duration::from_secs(4);

pub struct NodeNames {
    /// Lists such as `n[1-4],gpu7`: the nodes of this job, and of the whole cluster.
    of_job: String,
    of_cluster: OnceLock<String>,
    sinfo: PathBuf,
    variables: Vec<(&'static str, OsString)>,
    /// The names that the jail has been told an address for.
    given: Mutex<BTreeMap<HostName, Ipv4Addr>>,
}

impl NodeNames {
    pub fn new(host: &Host, clients: &Path) -> Self {
        let variable = |&name| Some((name, host.variable(name)?.into()));
        Self {
            of_job: std::env::var("SLURM_JOB_NODELIST").unwrap_or_default().to_ascii_lowercase(),
            of_cluster: OnceLock::new(),
            sinfo: clients.join("sinfo"),
            variables: SLURM_BASE.iter().filter_map(variable).collect(),
            given: Mutex::default(),
        }
    }

    pub fn name_of(&self, address: Ipv4Addr) -> Option<HostName> {
        lock(&self.given).iter().find(|(_, given)| **given == address).map(|(name, _)| name.clone())
    }

    fn includes(&self, name: &str) -> bool {
        is_in_list(name, &self.of_job)
            || is_in_list(name, self.of_cluster.get_or_init(|| self.ask_slurm()))
    }

    fn ask_slurm(&self) -> String {
        let output = Command::new(&self.sinfo)
            .args(["--all", "--noheader", "--format=%N"])
            .env_clear()
            .envs(self.variables.iter().cloned())
            .env("PATH", "/usr/bin:/bin")
            .current_dir("/")
            .stdin(Stdio::null())
            .output();
        let text = output.map(|output| output.stdout).unwrap_or_default();
        String::from_utf8_lossy(&text).trim().replace('\n', ",").to_ascii_lowercase()
    }
}

/// What our name server says for a node. A name that a rule speaks of goes the usual way, unless
/// that rule is `*`.
pub async fn address_for_jail(shared: &Arc<Shared>, name: &HostName) -> Option<Ipv4Addr> {
    let (peers, host) = (shared.peers.as_ref()?, RemoteHost::Name(name.clone()));
    let has_rule = shared.policy().rules.iter().any(|rule| {
        let hosts = &rule.pattern.hosts;
        *hosts != Hosts::Any && hosts.specificity(&host).is_some()
    });
    if has_rule || name.is_localhost() { None } else { address_of(shared, peers, name).await }
}

/// The name of a node that the jail has looked up, or of a machine on which a peer runs.
pub async fn name_for_jail(shared: &Shared, address: Ipv4Addr) -> Option<HostName> {
    let peers = shared.peers.clone()?;
    let search = spawn_blocking(move || {
        let member = members(&peers).find(|member| member.addresses.contains(&address));
        member.and_then(|member| member.host.parse().ok()).or_else(|| peers.nodes.name_of(address))
    });
    timeout(SEARCH_TIME, search).await.ok()?.ok()?
}

/// This jail, and those that it may reach.
fn members(peers: &Peers) -> impl Iterator<Item = Member> {
    let others = peers.directory.reachable().into_iter().map(|peer| peer.member);
    [peers.directory.own.clone()].into_iter().chain(others)
}

/// The real address of a node, or of a machine on which a peer runs.
pub async fn address_of(
    shared: &Arc<Shared>,
    peers: &Arc<Peers>,
    name: &HostName,
) -> Option<Ipv4Addr> {
    if let Some(address) = lock(&peers.nodes.given).get(name) {
        return Some(*address);
    }
    let (shared, peers, name) = (shared.clone(), peers.clone(), name.clone());
    let search = spawn_blocking(move || {
        let listed = match shared.resolver.listed_address(&name) {
            Some(IpAddr::V4(address)) => Some(address),
            _ => None,
        };
        let address = search(&peers, name.as_str(), listed)?;
        lock(&peers.nodes.given).insert(name, address);
        Some(address)
    });
    timeout(SEARCH_TIME, search).await.ok()?.ok()?
}

/// `listed` is the address that the host's `/etc/hosts` gives the name.
fn search(peers: &Peers, name: &str, listed: Option<Ipv4Addr>) -> Option<Ipv4Addr> {
    // Slurm may only be installed, and then `sinfo` takes long to fail.
    if !peers.directory.exists() {
        return None;
    }
    let own = &peers.directory.own;
    for member in members(peers) {
        if member.is_named(name) {
            return member.addresses.first().copied();
        } else if listed.is_some_and(|address| member.addresses.contains(&address)) {
            return listed;
        }
    }
    // A node on which no peer runs yet. A client must be refused there, so that it tries again.
    let (short, domain) = name.split_once('.').unwrap_or((name, ""));
    let is_local =
        domain.is_empty() || own.host.split_once('.').is_some_and(|(_, own)| own == domain);
    let is_node = (is_local || listed.is_some())
        && (peers.nodes.includes(short) || peers.nodes.includes(name));
    let address = is_node.then(|| listed.or_else(|| look_up(name).first().copied()))??;
    (reach(address.into()) != Reach::Local).then_some(address)
}

/// Whether one of Slurm's lists of hosts, such as `n[01-04,7],rack[1-2]gpu`, has this name.
fn is_in_list(name: &str, list: &str) -> bool {
    let mut is_in_brackets = false;
    let mut patterns = list.split(|character| {
        is_in_brackets = (is_in_brackets || character == '[') && character != ']';
        character == ',' && !is_in_brackets
    });
    patterns.any(|pattern| fits(name, pattern))
}

fn fits(name: &str, pattern: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('[') else { return name == pattern };
    let (Some(name), Some((ranges, rest))) = (name.strip_prefix(prefix), rest.split_once(']'))
    else {
        return false;
    };
    let digits = name.bytes().take_while(u8::is_ascii_digit).count();
    let is_listed =
        |number| ranges.split(',').any(|range| is_in_range(number, range) == Some(true));
    (1..=digits).any(|length| is_listed(&name[..length]) && fits(&name[length..], rest))
}

/// The numbers of a range are padded to the width of its first.
fn is_in_range(text: &str, range: &str) -> Option<bool> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (number, width): (u64, _) = (text.parse().ok()?, first.len());
    Some(
        (first.parse().ok()?..=last.parse().ok()?).contains(&number)
            && format!("{number:0width$}") == text,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_the_names_that_slurm_expands_it_to() {
        let has = |name| is_in_list(name, "n[08-11,7],login,r[1-2]g[9-10]x");
        assert!("n08 n11 n7 login r1g9x r2g10x".split(' ').all(has));
        assert!(!"n8 n12 n07 n008 n n08x log r3g9x r1g9 7".split(' ').any(has));
    }
}
