//! What an answer is worked out from.

use crate::{
    host::Host,
    plan::Plan,
    policy::{Policy, network::Network},
    records::event::Refused,
    secrets::{Broker, disclosure::Audience},
};

pub struct Explainer<'a> {
    pub host: &'a Host,
    pub policy: &'a Policy,
    /// With what was approved since the start.
    pub network: &'a Network,
    pub plan: &'a Plan,
    pub broker: &'a Broker,
    /// When the jail itself asks: its refusals so far.
    pub inside: Option<Vec<Refused>>,
}

impl Explainer<'_> {
    pub(super) fn audience(&self) -> Audience {
        if self.inside.is_some() { Audience::Jail } else { Audience::User }
    }
}
