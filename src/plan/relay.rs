//! Decides whether a jail gets a relay to its Slurm jobs, and with it the host's addresses.

use super::context::Context;
use crate::{
    host::{
        hosts_file::HOSTS_FILE,
        interfaces::{self, Interface},
        node_name,
    },
    jail::spec::{
        namespaces::NamespaceSpec,
        view::{Node, View},
    },
    policy::network::Mode,
};

/// Returns the addresses, or none for a jail without a relay.
pub(super) fn add(
    Context { host, policy, .. }: &Context,
    view: &mut View,
    namespaces: &NamespaceSpec,
    has_slurm: bool,
) -> Vec<Interface> {
    let is_filtered = namespaces.has_own_network && namespaces.network == Mode::Allowlist;
    if !has_slurm || !is_filtered || !policy.slurm.has_relay() {
        return Vec::new();
    }
    let interfaces = interfaces::reachable();
    // Programs tell each other the address of their host's name, so that must not be loopback.
    if let Some(address) = interfaces.first().map(Interface::address) {
        let machine = node_name();
        let short = machine.split('.').next().unwrap_or_default();
        let hosts = format!("127.0.0.1 localhost\n::1 localhost\n{address} {machine} {short}\n");
        view.put(host.paths.resolve(HOSTS_FILE.as_ref()).path, Node::Generated(hosts.into()));
    }
    interfaces
}
