//! `--ask`: a connection to an unlisted public host waits for the user's answer.
//!
//! The name gets its address in the jail at once, as clients give up on DNS after a few seconds. Nothing
//! is looked up or dialled on the host until the answer is yes.

use std::time::Duration;

use super::context::Shared;
use crate::policy::{
    address::{Reach, reach},
    hosts::RemoteHost,
    network::NetworkRefusal,
    request::Request,
};

const HOLD_TIME: Duration = Duration::from_secs(60);

/// Whether a connection to `host` waits, in place of being refused for this reason.
pub fn applies(shared: &Shared, host: &RemoteHost, refusal: &NetworkRefusal) -> bool {
    let is_near = matches!(host, RemoteHost::Address(address) if reach(*address) != Reach::Public);
    shared.policy().ask.value
        && shared.requests.is_attended()
        && refusal.can_be_asked(host)
        && !is_near
}

/// Returns when the policy has its last word on this connection.
pub async fn until_answered(shared: &Shared, host: &RemoteHost, port: u16) {
    let Err(refusal) = shared.policy().decide(host, port).map(drop) else { return };
    let request = Request::Host(host.rule(Some(port)));
    if applies(shared, host, &refusal) && shared.requests.raise(request.clone(), None) {
        tokio::time::timeout(HOLD_TIME, shared.requests.until_settled(&request)).await.ok();
    }
}
