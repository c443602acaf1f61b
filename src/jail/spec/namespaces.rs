//! What init needs to make the jail's namespaces.

use crate::{host::accounts::Account, policy::network::Mode, sys::dir::Owner};

pub struct NamespaceSpec {
    pub identity: Identity,
    pub has_namespaces: bool,
    pub network: Mode,
    pub has_own_network: bool,
}

/// Who the command is.
#[derive(Clone)]
pub struct Identity {
    /// To the host.
    pub outside: Owner,
    /// To itself.
    pub inside: Account,
    /// Whether the caller is root.
    pub by_root: bool,
}

impl Identity {
    /// Whom root works for, if for another.
    pub fn works_for(&self) -> Option<Owner> {
        Some(self.outside).filter(|owner| self.by_root && owner.uid != 0)
    }
}
