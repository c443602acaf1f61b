//! `jails budget`: what is left of a project's Slurm limits.

use super::{
    command_policy,
    output::{Outcome, has_jail_variables, print},
};
use crate::{
    config::options::Options,
    host::Host,
    launch::{self, RunRequest},
    slurm::{broker::config::BrokerConfig, budget::report},
};

#[derive(clap::Args)]
pub struct Budget {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
}

impl Budget {
    pub fn run(&self) -> Outcome {
        if has_jail_variables() {
            if self.options != Options::default() {
                return Err("inside a jail, `jails budget` shows that jail's limits; leave out all options but --json".into());
            }
            return Ok((!report::ask_broker(self.json)?).into());
        }
        let host = Host::observe()?;
        let (project, policy) = command_policy::load(&host, &self.options, &[])?;
        let run = launch::preview(&host, &policy, &project, &RunRequest::default())?;
        if run.plan.slurm.is_none() && !policy.slurm.budget.limits.is_empty() {
            return Err(
                "a jail here cannot use Slurm; see `slurm.enabled`, and put sbatch on PATH".into(),
            );
        }
        let mut config = BrokerConfig::new(&host, &policy, &run.plan, &run.broker, "budget", None);
        config.context.token = config.token.take();
        print(&report::text(&config.context, self.json)?)?;
        Ok(0)
    }
}
