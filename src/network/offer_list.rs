//! The ports that a run has offered, within limits, and those that the host serves.

use std::{
    collections::BTreeSet,
    mem::discriminant,
    net::SocketAddr,
    sync::Mutex,
    time::{Duration, Instant},
};

use super::tcp_sockets::TcpSockets;
use crate::{policy::request::Request, sys::lock};

/// How many offers of each kind may be open, so that a scan of ports cannot fill the screen.
const MAX_OPEN: usize = 10;
/// How often one port is offered, to a user whose tests start and stop the same server.
const MAX_REPEATS: usize = 3;
const MAX_MADE: usize = 100;
/// How long the list of the host's servers is believed.
const CACHE_TIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Offers {
    /// Each with whether it is still open.
    made: Mutex<Vec<(Request, bool)>>,
    served_by_host: Mutex<Option<(Instant, BTreeSet<u16>)>>,
}

impl Offers {
    /// Returns whether the offer is new, and within the limits.
    pub fn add(&self, request: &Request) -> bool {
        let mut made = lock(&self.made);
        let is_alike = |other: &Request| discriminant(other) == discriminant(request);
        let is_wanted = made.len() < MAX_MADE
            && !made.contains(&(request.clone(), true))
            && made.iter().filter(|(other, _)| other == request).count() < MAX_REPEATS
            && made.iter().filter(|(other, is_open)| *is_open && is_alike(other)).count()
                < MAX_OPEN;
        if is_wanted {
            made.push((request.clone(), true));
        }
        is_wanted
    }

    /// Returns whether the offer was open.
    pub fn remove(&self, request: &Request) -> bool {
        let mut made = lock(&self.made);
        let last = made.iter_mut().rfind(|(other, _)| other == request);
        last.is_some_and(|(_, is_open)| std::mem::take(is_open))
    }

    /// Those that were not withdrawn, whether or not the user has answered.
    pub fn open(&self) -> Vec<Request> {
        let made = lock(&self.made);
        made.iter().filter(|(_, is_open)| *is_open).map(|(request, _)| request.clone()).collect()
    }

    /// From the kernel's table, so that no server sees a connection.
    pub fn host_serves(&self, port: u16) -> bool {
        let mut known = lock(&self.served_by_host);
        known.take_if(|(since, _)| since.elapsed() >= CACHE_TIME);
        let (_, ports) = known.get_or_insert_with(|| {
            let listening = TcpSockets::of_host().and_then(|host| host.listening_on_localhost());
            (Instant::now(), listening.iter().flatten().map(SocketAddr::port).collect())
        });
        ports.contains(&port)
    }
}
