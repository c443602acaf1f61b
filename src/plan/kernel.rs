//! Which of the kernel's layers a jail gets on this host, and the filters that make up for a lack.

use serde::{Deserialize, Serialize};

use super::{Outline, PlanError, limits::Limits};
use crate::{
    config::docker_seccomp::compile,
    policy::{Backend, Layer, Policy, network::Mode, source::Source},
    sys::kernel::landlock_abi,
};

#[derive(Clone, Deserialize, Serialize)]
pub struct Kernel {
    pub backend: Backend,
    /// Landlock's, or 0 if there is none.
    pub abi: u32,
    pub has_file_rules: bool,
    pub has_own_network: bool,
    /// Seccomp programs to load after the main one.
    pub addenda: Vec<Vec<u8>>,
    pub is_nested: bool,
}

impl Kernel {
    pub(super) fn plan(
        policy: &Policy,
        outline: &Outline,
        limits: &Limits,
    ) -> Result<Self, PlanError> {
        let (abi, backend, is_nested) = (landlock_abi(), policy.backend.value, policy.nested.value);
        let &Outline { has_namespaces, network, has_own_network, .. } = outline;
        // Under file rules ABI 1 refuses renames between directories, and every ABI refuses `mount`.
        let has_file_rules = abi >= 2 && !is_nested;
        let mut kernel =
            Self { backend, abi, has_file_rules, has_own_network, addenda: Vec::new(), is_nested };
        let by_seccomp = network == Mode::None && !has_own_network;
        let are_sockets_open = if has_namespaces {
            by_seccomp && !kernel.has(Layer::LandlockScopes)
        } else {
            !kernel.has(Layer::LandlockSockets)
        };
        let ours = [
            (limits.cpus.is_some(), include_str!("../../seccomp/addenda/fixed-cpus.json")),
            (by_seccomp, include_str!("../../seccomp/addenda/no-network.json")),
            (are_sockets_open, include_str!("../../seccomp/addenda/no-unix-sockets.json")),
            (!has_namespaces, include_str!("../../seccomp/addenda/no-host-ipc.json")),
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

    pub fn has(&self, layer: Layer) -> bool {
        match layer {
            Layer::Namespaces => self.backend == Backend::Namespaces,
            Layer::Seccomp => true,
            Layer::LandlockFiles => self.has_file_rules,
            Layer::LandlockScopes => self.abi >= 6,
            Layer::LandlockSockets => self.has_file_rules && self.abi >= 9,
        }
    }

    pub fn layer_names(&self) -> Vec<String> {
        let all = [
            Layer::Namespaces,
            Layer::Seccomp,
            Layer::LandlockFiles,
            Layer::LandlockScopes,
            Layer::LandlockSockets,
        ];
        all.into_iter().filter(|&layer| self.has(layer)).map(|layer| layer.to_string()).collect()
    }

    /// What this jail lacks of the usual layers.
    pub fn weakness(&self) -> Option<&'static str> {
        match self.abi {
            0 => Some(
                "this kernel has no Landlock; namespaces and seccomp are in force (see `agent-sandbox doctor`)",
            ),
            1 => Some(
                "this kernel's Landlock is too old to use; namespaces and seccomp are in force (see `agent-sandbox doctor`)",
            ),
            _ if self.is_nested => Some(
                "--nested gives up Landlock's file rules, exposes more of the kernel, and lets a determined command \
                 replace read-only files in the project",
            ),
            _ => None,
        }
    }
}
