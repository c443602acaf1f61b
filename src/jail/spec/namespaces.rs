//! What init needs to make the jail's namespaces.

use serde::{Deserialize, Serialize};

use crate::{
    host::cgroups,
    policy::network::Mode,
    sys::{dir::Owner, users::Account},
};

#[derive(Clone, Deserialize, Serialize)]
pub struct NamespaceSpec {
    pub identity: Identity,
    pub has_namespaces: bool,
    pub network: Mode,
    pub has_own_network: bool,
}

impl NamespaceSpec {
    /// Without a network of its own, the jail inherits the host's mounts of cgroups, under our cover. A
    /// namespace would give those of version 1 a root by which the JVM finds no limit.
    pub fn has_cgroup_namespace(&self) -> bool {
        self.has_own_network || !cgroups::is_version_1()
    }
}

/// The user that the command runs as.
#[derive(Clone, Deserialize, Serialize)]
pub struct Identity {
    /// As the host sees it.
    pub outside: Owner,
    /// As the command sees it.
    pub inside: Account,
    /// Whether the caller is root.
    pub by_root: bool,
}

impl Identity {
    /// The project's owner, if root started the jail in another user's project.
    pub fn works_for(&self) -> Option<Owner> {
        Some(self.outside).filter(|owner| self.by_root && owner.uid != 0)
    }
}
