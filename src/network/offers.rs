//! Ports that the user is offered unasked: a server in the jail, and one of the host's that the
//! jail tried in vain.

use super::{context::Shared, live_policy::Approval};
use crate::{
    policy::{
        network::{Network, Published},
        request::Request,
    },
    sys::lock,
};

pub fn publishing(port: u16) -> Request {
    Request::Publish(Published { host_port: port, port })
}

/// The jail found nothing at `port` of its `localhost`. Nothing that it can see follows from this.
pub fn note_tried(shared: &Shared, port: u16) {
    let policy = shared.policy();
    if !policy.is_forwarded(port)
        && !policy.denies_localhost(port)
        // What the host serves there is this jail's own port.
        && policy.publish.iter().all(|open| open.value.host_port != port)
        && shared.offers.host_serves(port)
        && !lock(&shared.login_ports).contains(&port)
        // A client tries both of localhost's addresses, and a server may have only one.
        && !shared.servers_in_jail().contains(&port)
    {
        offer(shared, Request::HostPort(port));
    }
}

pub fn offer(shared: &Shared, request: Request) {
    let Shared { offers, requests, log, live_policy, .. } = shared;
    let may_be_granted =
        Approval::of(&request).is_some_and(|approval| live_policy.widened(&approval).is_ok());
    if !may_be_granted || !offers.add(&request) {
        return;
    }
    if requests.is_attended() {
        requests.raise(request, None);
    } else {
        log.requested(&request);
    }
}

/// Takes an offer back. What the jail has asked for in its own words stays.
pub fn withdraw(shared: &Shared, request: &Request) {
    if !shared.offers.remove(request) {
        return;
    }
    let pending = shared.requests.pending();
    if pending.iter().any(|pending| pending.request == *request && pending.reason.is_none()) {
        shared.requests.withdraw(request);
    }
}

/// The offers that were never answered, with the options that take them up.
pub fn unanswered(shared: &Shared) -> Option<String> {
    let (policy, requests) = (shared.policy(), &shared.requests);
    let open = shared.offers.open();
    let waiting = open.iter().filter(|open| !requests.is_attended() || requests.is_pending(open));
    let lines: Vec<_> = waiting.filter_map(|request| advice(&policy, request)).collect();
    (!lines.is_empty())
        .then(|| format!("the jail has a localhost of its own:\n{}", lines.join("\n")))
}

fn advice(policy: &Network, request: &Request) -> Option<String> {
    match *request {
        Request::HostPort(port) if !policy.is_forwarded(port) => Some(format!(
            "it tried port {port}, which the host serves; to let it through, put --host-port {port} before the command"
        )),
        Request::Publish(Published { port, .. }) if !policy.is_forwarded(port) => Some(format!(
            "it had a server on port {port}; to reach that from the host, put --publish {port} before the command"
        )),
        _ => None,
    }
}
