//! What decides on a jail's namespaces. It is worked out first, so that the kernel can make them
//! while the rest is planned.

use super::{error::PlanError, landlock_backend};
use crate::{
    host::{Host, accounts::STAND_IN, namespace_settings::is_switched_off, project::Project},
    jail::spec::namespaces::{Identity, NamespaceSpec},
    policy::{Backend, Policy, network::Mode},
    sys::{dir::Owner, users::Account},
};

impl NamespaceSpec {
    pub fn new(host: &Host, policy: &Policy, project: &Project) -> Result<Self, PlanError> {
        let has_namespaces = policy.backend.value == Backend::Namespaces;
        let network = if has_namespaces {
            policy.network.mode.value
        } else {
            landlock_backend::network(host, policy)?
        };
        let has_own_network = has_namespaces
            && (network == Mode::Allowlist || (network == Mode::None && !is_switched_off("net")));
        let identity = Identity::of(host, project);
        Ok(Self { identity, has_namespaces, network, has_own_network })
    }

    /// For the jail of the real `srun`: the caller, on the host's network.
    pub fn for_srun(host: &Host) -> Self {
        let caller = &host.accounts.caller;
        let identity = Identity { outside: caller.id, inside: caller.clone(), by_root: false };
        Self { identity, has_namespaces: true, network: Mode::Host, has_own_network: false }
    }
}

impl Identity {
    /// Root works as the project's owner. If that is root too, the command gets another uid inside,
    /// because programs behave differently as uid 0 and some agents refuse to run.
    pub fn of(host: &Host, project: &Project) -> Self {
        let caller = &host.accounts.caller;
        let by_root = caller.id.uid == 0;
        let (outside, mut inside) = match project.owner {
            _ if !by_root => (caller.id, caller.clone()),
            Owner { uid: 0, .. } => {
                let id = Owner { uid: 1000, gid: 1000 };
                (caller.id, Account { id, name: STAND_IN.into(), ..caller.clone() })
            }
            owner => {
                // Group 0 can read files that an ordinary group cannot, so it is not used.
                let id = Owner { gid: if owner.gid == 0 { owner.uid } else { owner.gid }, ..owner };
                (id, host.accounts.look_up(id))
            }
        };
        inside.home = host.home.clone();
        Self { outside, inside, by_root }
    }
}
