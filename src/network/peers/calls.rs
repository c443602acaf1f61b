//! Which of the jail's connections are under way, and which servers it has reached or missed.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{SocketAddr, SocketAddrV4},
    sync::{Arc, Mutex},
};

use crate::{
    network::{event_log::EventLog, tcp_sockets::TcpSockets},
    policy::hosts::RemoteHost,
    sys::lock,
};

const REMEMBERED: usize = 4096;

#[derive(Default)]
pub struct Calls {
    claimed: Arc<Mutex<BTreeSet<(SocketAddr, SocketAddr)>>>,
    /// Held while we listen for one connection, as that listener hides any other on its port.
    pub listening: tokio::sync::Mutex<()>,
    outcomes: Mutex<BTreeMap<SocketAddrV4, Outcome>>,
}

enum Outcome {
    /// With the id of the peer, unless the jail served it itself.
    Reached(Option<u32>),
    /// With the host that the log names.
    Missed(RemoteHost),
}

/// While this lasts, further SYNs of one connection are ignored.
pub struct Claim {
    claimed: Arc<Mutex<BTreeSet<(SocketAddr, SocketAddr)>>>,
    ends: (SocketAddr, SocketAddr),
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.claimed).remove(&self.ends);
    }
}

impl Calls {
    /// `None` if the connection is claimed already.
    pub fn claim(&self, from: SocketAddr, to: SocketAddr) -> Option<Claim> {
        let is_new = lock(&self.claimed).insert((from, to));
        is_new.then(|| Claim { claimed: self.claimed.clone(), ends: (from, to) })
    }

    /// Whether a server listens at one of the jail's own addresses.
    pub async fn is_served(&self, sockets: Option<&TcpSockets>, at: SocketAddrV4) -> bool {
        let _turn = self.listening.lock().await;
        sockets.is_some_and(|sockets| sockets.is_listening(at.into()).unwrap_or(false))
    }

    /// Clients try again until their server is up, so an earlier refusal is no longer worth a word.
    pub fn reached(&self, log: &EventLog, to: SocketAddrV4, peer: Option<u32>) {
        let outcomes = &mut *lock(&self.outcomes);
        if let Some(Outcome::Missed(host)) = outcomes.remove(&to) {
            log.withdraw(&host, to.port());
        }
        if outcomes.len() < REMEMBERED {
            outcomes.insert(to, Outcome::Reached(peer));
        }
    }

    /// The id of the peer that took the last connection to `to`.
    pub fn last_peer(&self, to: SocketAddrV4) -> Option<u32> {
        match lock(&self.outcomes).get(&to) {
            Some(Outcome::Reached(peer)) => *peer,
            _ => None,
        }
    }

    /// Returns whether that is news. It is not once the server has been reached, and has ended.
    pub fn missed(&self, to: SocketAddrV4, host: &RemoteHost) -> bool {
        let outcomes = &mut *lock(&self.outcomes);
        let is_news = !matches!(outcomes.get(&to), Some(Outcome::Reached(_)));
        if is_news && outcomes.len() < REMEMBERED {
            outcomes.insert(to, Outcome::Missed(host.clone()));
        }
        is_news
    }
}
