//! Notices a server that starts to listen in the jail.
//!
//! The kernel tells an ordinary user of no `listen`. But a server says that it has started, or an
//! agent does. So we look after the terminal was used, ever more rarely, and then not at all.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use super::{
    context::Shared,
    offers::{offer, publishing, withdraw},
};
use crate::{
    policy::{request::Request, web_address::WebAddress},
    sys::lock,
};

/// The shortest time between two looks.
const INTERVAL: Duration = Duration::from_secs(1);
/// The looks stop when the terminal has been still for this long.
const LAST_LOOK: Duration = Duration::from_secs(15);
/// A server is offered when it has listened for this long, and withdrawn when it is gone as long.
const SETTLING: Duration = Duration::from_millis(1900);
/// From these the kernel picks for a server that asks for any port, as tests and tools' own
/// helpers do. Every new network namespace starts with this range.
const ANY_PORT: RangeInclusive<u16> = 32768..=60999;

#[derive(Default)]
pub struct ServerWatch {
    last_use: Option<Instant>,
    pub due: Option<Instant>,
    /// The servers that have stayed.
    settled: BTreeSet<u16>,
    /// Since when each port has differed from that.
    changing: BTreeMap<u16, Instant>,
    /// The ports at which logins were seen to wait for their browser.
    logins: BTreeSet<u16>,
}

impl ServerWatch {
    pub fn note_use(&mut self) {
        let now = Instant::now();
        self.last_use = Some(now);
        self.due = self.due.into_iter().chain([now + INTERVAL]).min();
    }

    pub fn look_if_due(&mut self, shared: &Shared) {
        let Some(last_use) = self.last_use.filter(|_| self.due <= Some(Instant::now())) else {
            return;
        };
        self.look(shared);
        let still = last_use.elapsed();
        let pause = if self.changing.is_empty() { still.max(INTERVAL) } else { INTERVAL };
        self.due = Some(Instant::now() + pause);
        if self.changing.is_empty() && still >= LAST_LOOK {
            (self.due, self.last_use) = (None, None);
        }
    }

    fn look(&mut self, shared: &Shared) {
        let listening = servers(shared);
        let differing = BTreeSet::from_iter(listening.symmetric_difference(&self.settled).copied());
        self.changing.retain(|port, _| differing.contains(port));
        for port in differing {
            if self.changing.entry(port).or_insert_with(Instant::now).elapsed() < SETTLING {
                continue;
            }
            self.changing.remove(&port);
            if self.settled.remove(&port) {
                withdraw(shared, &publishing(port));
            } else {
                self.settled.insert(port);
                offer_server(shared, port);
            }
        }
        // The jail was waiting for a server of its own, and not for the host's.
        listening.iter().for_each(|&port| withdraw(shared, &Request::HostPort(port)));
        self.withdraw_ended_logins(shared);
    }

    /// A login that was given up, or finished with a pasted code, needs no browser.
    fn withdraw_ended_logins(&mut self, shared: &Shared) {
        let waiting = std::mem::take(&mut self.logins);
        for pending in shared.requests.pending() {
            let Request::Open(address) = &pending.request else { continue };
            let address = address.parse::<WebAddress>().ok();
            let Some(port) = address.and_then(|address| address.callback_port()) else { continue };
            if shared.may_serve_in_jail(port) {
                self.logins.insert(port);
            } else if waiting.contains(&port) {
                shared.requests.withdraw(&pending.request);
            }
        }
    }
}

/// Offers every server at once. For a run with no terminal, which is about to be ended.
pub fn last_look(shared: &Shared) {
    servers(shared).into_iter().for_each(|port| offer_server(shared, port));
}

fn servers(shared: &Shared) -> BTreeSet<u16> {
    shared.servers_in_jail().into_iter().filter(|port| !ANY_PORT.contains(port)).collect()
}

fn offer_server(shared: &Shared, port: u16) {
    // A yes to the address publishes the port.
    let comes_with_address = shared.requests.pending().iter().any(|pending| {
        let Request::Open(address) = &pending.request else { return false };
        address.parse().is_ok_and(|address: WebAddress| {
            address.callback_port() == Some(port)
                || (address.host.is_localhost() && address.port == port)
        })
    });
    if !comes_with_address
        && !shared.policy().is_forwarded(port)
        && !lock(&shared.login_ports).contains(&port)
    {
        offer(shared, publishing(port));
    }
}
