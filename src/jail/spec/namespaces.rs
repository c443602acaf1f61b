//! What init needs to make the jail's namespaces.

use serde::{Deserialize, Serialize};

use crate::{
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
