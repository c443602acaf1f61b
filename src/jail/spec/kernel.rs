//! The kernel's protections that a jail gets.

use serde::{Deserialize, Serialize};

use crate::policy::{Backend, KernelLayer};

#[derive(Clone, Deserialize, Serialize)]
pub struct Kernel {
    pub backend: Backend,
    /// The Landlock ABI version, or 0 without Landlock.
    pub abi: u32,
    pub has_file_rules: bool,
    pub has_own_network: bool,
    /// Seccomp programs to load after the main one.
    pub addenda: Vec<Vec<u8>>,
    pub is_nested: bool,
}

impl Kernel {
    pub fn has(&self, layer: KernelLayer) -> bool {
        match layer {
            KernelLayer::Namespaces => self.backend == Backend::Namespaces,
            KernelLayer::Seccomp => true,
            KernelLayer::LandlockFiles => self.has_file_rules,
            KernelLayer::LandlockScopes => self.abi >= 6,
            KernelLayer::LandlockSockets => self.has_file_rules && self.abi >= 9,
        }
    }

    pub fn layer_names(&self) -> Vec<String> {
        let all = [
            KernelLayer::Namespaces,
            KernelLayer::Seccomp,
            KernelLayer::LandlockFiles,
            KernelLayer::LandlockScopes,
            KernelLayer::LandlockSockets,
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
