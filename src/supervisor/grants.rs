//! Says where a request stands, and carries out one that the user has granted.

use super::{browser, context::Run};
use crate::{
    jail::Jail,
    network::{NetworkService, live_policy::Approval},
    policy::request::Request,
    workspace::guard::Guard,
};

/// The parts of a running jail that a grant changes.
pub struct Grants<'a, 'r> {
    pub run: &'a Run<'a>,
    pub jail: &'a Jail,
    pub network: &'a mut NetworkService,
    pub guard: &'a mut Guard<'r>,
}

#[derive(PartialEq)]
pub enum Standing {
    /// The jail has it already.
    Granted,
    /// Only the user's word is missing.
    NeedsAnswer,
}

impl Grants<'_, '_> {
    /// The error says why no answer could grant `request`. This changes nothing, and looks no name up.
    pub fn standing(&self, request: &Request) -> Result<Standing, String> {
        let network = self.network.policy.now();
        let is_granted = match request {
            Request::Host(pattern) => network.allows_already(pattern)?,
            Request::HostPort(port) => network.host_ports.iter().any(|open| open.value == *port),
            Request::Publish(ports) => {
                network.publish.iter().any(|open| open.value.port == ports.port)
            }
            Request::Read(_) | Request::Write(_) => false,
            Request::Open(address) => browser::check(self.run, &network, address).map(|_| false)?,
        };
        if is_granted {
            return Ok(Standing::Granted);
        }
        if let Some(approval) = Approval::of(request) {
            self.network.policy.widened(&approval).map_err(|error| error.to_string())?;
        }
        Ok(Standing::NeedsAnswer)
    }

    /// Gives the jail what the user has granted, and puts that on record. Returns anything more
    /// that the user and the jail should know, such as the port that was taken.
    pub fn carry_out(&mut self, request: &Request) -> Result<Option<String>, String> {
        match request {
            Request::Publish(asked) => {
                let got = self.network.publish_nearby(*asked).map_err(|error| error.to_string())?;
                let remark = format!(
                    "the host's port {} is taken, so the jail's port {} is at localhost:{got}",
                    asked.host_port, asked.port
                );
                Ok((got != asked.host_port).then_some(remark))
            }
            Request::Host(_) | Request::HostPort(_) => {
                let approval = Approval::of(request).unwrap_or_default();
                self.network.approve(&approval).map_err(|error| error.to_string())?;
                Ok(None)
            }
            Request::Read(_) | Request::Write(_) => {
                Err("a running jail takes no new path; start it again with --read or --write"
                    .into())
            }
            Request::Open(address) => browser::open(self.run, self.network, address).map(Some),
        }
    }
}
