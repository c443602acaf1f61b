//! The small jail of the real `srun`. Tasks talk to `srun`, and can ask it to start another, so it
//! runs where there is none.
//!
//! A cell can be built before it is known what `srun` is to do.

use super::{
    Result,
    message::{Environment, LIMITS, Limits},
    payload::Pin,
};
use crate::{
    host::Host,
    jail::{Jail, Launch, channel::Order, network::SocketMaker},
    plan::{Command, Outline, Plan},
};

pub struct Cell {
    pub jail: Jail,
    command: Command,
    _maker: SocketMaker,
}

impl Cell {
    pub fn build(pin: &Pin) -> Result<Self> {
        let host = Host::observe()?;
        let outline = &Outline::for_srun(&host);
        let launch = Launch::new(outline)?;
        let started = Jail::start(&launch)?;
        let plan = Plan::for_srun(&host, outline, &pin.policy, &pin.clients, pin.base().to_map())?;
        let (jail, _maker) = Jail::build(started, &launch, &plan)?;
        Ok(Self { jail, command: plan.command, _maker })
    }

    /// Runs `srun` with our streams.
    pub fn start(
        &self,
        arguments: &[String],
        variables: &Environment,
        limits: Limits,
    ) -> Result<()> {
        let mut command = self.command.clone();
        command.arguments.extend(arguments.iter().map(Into::into));
        command.environment.extend(variables.to_map());
        self.jail.recast(&command, LIMITS.into_iter().zip(limits))?;
        self.jail.order(&Order::Proceed);
        Ok(())
    }
}
