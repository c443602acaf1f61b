//! The small jail of the real `srun`. A task can ask its `srun` to start another one (PMI2's
//! spawn), which would run unjailed. So `srun` runs where its own program cannot be found.

use crate::{
    host::Host,
    jail::{Jail, Launch, channel::Order, network::SocketMaker},
    plan::{Outline, Plan},
    slurm::{Result, payload::context::JobContext, variables::VariableList},
};

pub struct SrunJail {
    pub jail: Jail,
    _maker: SocketMaker,
}

impl SrunJail {
    /// Starts `srun` in a new jail, with this process's streams and resource limits.
    pub fn start(
        context: &JobContext,
        arguments: &[String],
        variables: &VariableList,
    ) -> Result<Self> {
        let host = Host::observe()?;
        let outline = &Outline::for_srun(&host);
        let launch = Launch::new(outline)?;
        let started = Jail::start(&launch)?;
        let mut environment = context.base().to_map();
        environment.extend(variables.to_map());
        let plan = Plan::for_srun(
            &host,
            outline,
            &context.policy,
            &context.clients,
            arguments,
            environment,
        )?;
        let (jail, _maker) = Jail::build(started, &launch, &plan)?;
        jail.order(&Order::Proceed);
        Ok(Self { jail, _maker })
    }
}
