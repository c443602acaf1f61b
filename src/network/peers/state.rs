//! What the relay's tasks share, and its port on the host.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    sync::Mutex,
};

use super::{
    calls::Calls,
    directory::{Directory, Entry},
    node_list::NodeNames,
};
use crate::{
    policy::slurm::PortRange,
    sys::{lock, random},
};

/// One jail's end of the relay.
pub struct Peers {
    pub directory: Directory,
    pub ports: Option<PortRange>,
    pub nodes: NodeNames,
    /// Set while the others can find this jail.
    pub entry: Mutex<Option<Entry>>,
    pub calls: Calls,
}

impl Peers {
    /// Whether jobs are running that may connect to this jail.
    pub fn has_jobs(&self) -> bool {
        !self.directory.reachable().is_empty()
    }

    /// Opens a port on the host, and tells the others of it. `None` if that is done already.
    pub fn open(&self) -> io::Result<Option<TcpListener>> {
        let entry = &mut *lock(&self.entry);
        if entry.is_some() {
            return Ok(None);
        }
        let listener = listen(self.ports)?;
        listener.set_nonblocking(true)?;
        // All the workers of a job may call at once.
        rustix::net::listen(&listener, 4096)?;
        *entry = Some(self.directory.enter(listener.local_addr()?.port())?);
        Ok(Some(listener))
    }

    pub fn close(&self) {
        *lock(&self.entry) = None;
    }

    pub fn is_own(&self, address: Ipv4Addr) -> bool {
        self.directory.own.addresses.contains(&address)
    }
}

fn listen(ports: Option<PortRange>) -> io::Result<TcpListener> {
    let bind = |port| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
    let Some(range) = ports else { return bind(0) };
    // From a random one on, so that the tasks of an array do not all try the same ports first.
    let ports = range.ports();
    let start = usize::from(u16::from_ne_bytes(random()?)) % ports.len();
    let mut candidates = ports.clone().cycle().skip(start).take(ports.len());
    candidates.find_map(|port| bind(port).ok()).ok_or_else(|| {
        io::Error::other(format!("no port of `slurm.relay_ports` ({range}) is free; widen it"))
    })
}
