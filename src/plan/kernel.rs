//! Chooses the kernel's protections for a jail on this host, and the filters that make up for a lack.

use super::error::PlanError;
use crate::{
    config::docker_seccomp::compile,
    jail::spec::{kernel::Kernel, limits::LimitSpec, namespaces::NamespaceSpec},
    policy::{KernelLayer, Policy, network::Mode, source::Source},
    sys::kernel::landlock_abi,
};

impl Kernel {
    pub(super) fn plan(
        policy: &Policy,
        namespaces: &NamespaceSpec,
        limits: &LimitSpec,
    ) -> Result<Self, PlanError> {
        let abi = if policy.omits_landlock() { 0 } else { landlock_abi() };
        let (backend, is_nested) = (policy.backend.value, policy.is_nested());
        let &NamespaceSpec { has_namespaces, network, has_own_network, .. } = namespaces;
        // Under file rules ABI 1 refuses renames between directories, and every ABI refuses `mount`.
        let has_file_rules = abi >= 2 && !is_nested;
        let mut kernel =
            Self { backend, abi, has_file_rules, has_own_network, addenda: Vec::new(), is_nested };
        let by_seccomp = network == Mode::None && !has_own_network;
        let are_sockets_open = if has_namespaces {
            by_seccomp && !kernel.has(KernelLayer::LandlockScopes)
        } else {
            !kernel.has(KernelLayer::LandlockSockets)
        };
        // What mounts and a PID namespace close otherwise.
        let lacks = |needed| !has_namespaces && abi < needed;
        let ours = [
            (limits.cpus.is_some(), include_str!("../../seccomp/addenda/fixed-cpus.json")),
            (by_seccomp, include_str!("../../seccomp/addenda/no-network.json")),
            (are_sockets_open, include_str!("../../seccomp/addenda/no-unix-sockets.json")),
            (!has_namespaces, include_str!("../../seccomp/addenda/no-host-ipc.json")),
            (lacks(3), include_str!("../../seccomp/addenda/no-truncation.json")),
            (lacks(5), include_str!("../../seccomp/addenda/no-unchecked-open.json")),
            (lacks(6), include_str!("../../seccomp/addenda/no-unchecked-signals.json")),
        ];
        let (ours, source) =
            (ours.into_iter().filter(|(is_needed, _)| *is_needed), Source::default());
        let users = policy.filter_file.iter().map(|file| (file.value.as_str(), &file.source));
        for (text, source) in ours.map(|(_, text)| (text, &source)).chain(users) {
            kernel
                .addenda
                .push(compile(text.as_bytes()).map_err(|error| {
                    PlanError::Unenforceable(source.clone(), error.to_string())
                })?);
        }
        match policy.site.layers.iter().find(|layer| !kernel.has(layer.value)) {
            Some(layer) => Err(PlanError::Unenforceable(
                layer.source.clone(),
                format!(
                    "this site requires {}, which this jail would lack; see `agent-sandbox doctor`",
                    layer.value
                ),
            )),
            None => Ok(kernel),
        }
    }
}
