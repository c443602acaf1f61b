//! What the user hears before and after a run.

use std::io::{self, IsTerminal};

use super::{Run, Voice};
use crate::{
    egress::ledger::Ledger,
    policy::network::Mode,
    text::{say, shown},
};

impl Run<'_> {
    /// Whether somebody is watching, who wants more than warnings.
    fn is_chatty(&self) -> bool {
        self.voice == Voice::Verbose || (self.voice == Voice::Usual && io::stderr().is_terminal())
    }
}

pub fn at_start(run: &Run, notices: &[String]) {
    let Run { plan, policy, .. } = run;
    if run.is_chatty() {
        let rules = policy.network.rules.iter().filter(|rule| rule.allows());
        let network = match (plan.network, rules.count()) {
            (Mode::Host, _) => "the host's network".into(),
            (Mode::Allowlist, _) if policy.network.learn => "public hosts open".into(),
            (Mode::None, _) => "no network".into(),
            (Mode::Allowlist, 0) => "no host allowed".into(),
            (Mode::Allowlist, 1) => "1 host allowed".into(),
            (Mode::Allowlist, count) => format!("{count} hosts allowed"),
        };
        let profiles: String =
            policy.profiles.iter().map(|name| format!("{}, ", shown(name))).collect();
        say(format_args!("jailed in {} ({profiles}{network})", shown(&plan.project)));
    }
    if run.voice == Voice::Verbose {
        say(format_args!("run {}, with {}", run.request.id, plan.layers().join(", ")));
    }
    if policy.network.learn && plan.network == Mode::Allowlist {
        say("learning: every public host is open for this run");
    }
    if run.voice != Voice::Quiet {
        plan.weakness().into_iter().for_each(say);
        plan.notices.iter().chain(notices).for_each(say);
    }
}

pub fn at_end(run: &Run, ledger: &Ledger) {
    if run.voice != Voice::Quiet {
        ledger.refusals().into_iter().for_each(say);
    }
    if run.is_chatty() {
        ledger.failures().into_iter().for_each(say);
    }
    if run.policy.network.learn && run.plan.network == Mode::Allowlist {
        say(ledger.lesson());
    }
}
