//! The relay through which a jail and its Slurm jobs reach each other.
//!
//! Each of these jails has its machine's addresses. When one connects to an address and port that
//! it does not serve itself, the kernel leaves the SYN unanswered (`routes`), and we see it
//! (`outward`). We find the supervisors at that address (`directory`), and ask each whether its jail
//! listens on the port (`handshake`, `inward`). Only then is the SYN accepted, and otherwise refused.

mod calls;
mod directory;
mod handshake;
mod inward;
mod names;
mod node_list;
mod outward;
mod routes;
pub(super) mod state;
pub(super) mod syn;

use std::{
    io,
    os::fd::OwnedFd,
    path::Path,
    sync::{Arc, Mutex},
};

use super::{context::Shared, tcp_sockets::TcpSockets};
use crate::{
    host::{Host, interfaces::Interface},
    jail::network::{Socket, SocketMaker},
    plan::Plan,
    policy::{
        Policy,
        address::LOOPBACK,
        slurm::{PortRange, SlurmScope},
    },
    sys::{lock, net::allow_any_address},
    text::say,
};
use directory::{Directory, Member};
pub(super) use inward::serve as serve_peers;
pub(super) use names::{address_for_jail, name_for_jail};
use node_list::NodeNames;
pub(super) use outward::serve as serve_syns;
use state::Peers;

/// What the relay needs to know of a run.
pub struct RelayConfig {
    interfaces: Vec<Interface>,
    directory: Directory,
    ports: Option<PortRange>,
    nodes: NodeNames,
}

impl RelayConfig {
    /// `None` for a jail that has no relay. `job_dir` is given if the jail runs a job.
    pub fn new(
        (host, policy, plan): (&Host, &Policy, &Plan),
        id: &str,
        job_dir: Option<&Path>,
    ) -> Option<Self> {
        let clients = plan.slurm.as_ref().filter(|_| !plan.interfaces.is_empty())?;
        let job = job_dir.map(|_| {
            let id = host.variable("SLURM_JOB_ID").and_then(|id| id.to_str()?.parse().ok());
            id.unwrap_or_default()
        });
        let own_job_dir = plan.state_dir.join(plan.storage.jobs()).join(id);
        let job_dir = job_dir.unwrap_or(&own_job_dir);
        let addresses = plan.interfaces.iter().map(Interface::address).collect();
        let is_apart = policy.slurm.scope.value == SlurmScope::Jail;
        let member = Member::new(job_dir, job, is_apart, addresses);
        Some(Self {
            interfaces: plan.interfaces.clone(),
            directory: Directory::new(job_dir.parent()?.with_file_name("relay"), member),
            ports: policy.slurm.relay_ports,
            nodes: NodeNames::new(host, clients),
        })
    }

    pub(super) fn is_for_job(&self) -> bool {
        self.directory.own.job.is_some()
    }

    /// Takes the two further sockets that init made, and sets the jail's network up for the relay.
    /// Adds to `sockets` the one on which its SYNs arrive. After an error the jail has no relay.
    pub(super) fn attach(
        self,
        maker: &SocketMaker,
        sockets: &mut Vec<(Socket, OwnedFd)>,
        diagnostics: Option<&TcpSockets>,
    ) -> io::Result<Arc<Peers>> {
        let (syns, routing) = (maker.take(), maker.take());
        let routing = routing?;
        // First, as MPI on this one node needs them whatever else fails.
        let devices = routes::add_addresses(&routing, &self.interfaces)?;
        let syns = syns?;
        if !diagnostics.is_some_and(TcpSockets::is_supported) {
            return Err(io::Error::other("the kernel lacks tcp_diag"));
        }
        for (socket, fd) in &*sockets {
            if matches!(socket, Socket::Listener(_) | Socket::Dns) {
                allow_any_address(fd)?;
            }
        }
        routes::configure(&routing, &self.interfaces, &devices)?;
        sockets.push((Socket::Syns, syns));
        let Self { directory, ports, nodes, .. } = self;
        Ok(Arc::new(Peers {
            directory,
            ports,
            nodes,
            entry: Mutex::default(),
            calls: Default::default(),
        }))
    }
}

pub(super) fn failure(error: &io::Error) -> String {
    format!(
        "this jail is cut off from the project's jobs, as its relay failed: {error}\n\
         jobs that connect only to each other can do without it, with `slurm.job_network = \"host\"`"
    )
}

/// For a jail without a relay. A scheduler such as dask's listens before it submits its workers, and
/// would wait for them for ever.
pub(super) fn say_if_serving(shared: &Shared) {
    let listening = shared.jail_sockets.iter().flat_map(|sockets| sockets.listening()).flatten();
    let mut servers = listening.filter(|at| {
        at.port() >= 1024
            && !LOOPBACK.contains(&at.ip())
            && !lock(&shared.listeners).contains(&Socket::Listener(*at))
    });
    if let Some(server) = servers.next() {
        say(format_args!(
            "no job can connect to this jail's port {}; that needs `slurm.relay = true` and \
             `slurm.job_network = \"inherit\"`, or else --network host",
            server.port()
        ));
    }
}
