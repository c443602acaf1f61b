//! Compares a ledger with the limits, and says what is left.

use std::fmt;

use serde::Serialize;

use super::{
    demand::Cost,
    ledger::{Ledger, Usage},
    words::UNLIMITED,
};
use crate::{
    policy::budget::{Allowance, Budget, BudgetLimit, HOUR, describe_period, hours},
    text::{escaped, quoted},
};

#[derive(Debug, thiserror::Error)]
#[error("{reasons}\n{remedy}")]
pub struct Refusal {
    pub reasons: String,
    remedy: String,
    /// The limits with which the call would pass. Empty if one of the site's stands in the way.
    pub wanted: Vec<Allowance>,
}

/// What a call, or a job that starts, adds to the project's unfinished work.
#[derive(Default)]
pub struct Addition<'a> {
    pub usage: Usage,
    /// The cost of its longest job.
    pub each: Cost,
    pub partitions: Vec<&'a str>,
}

/// The state of a budget at one moment.
pub struct Standing<'a> {
    pub budget: &'a Budget,
    pub ledger: &'a Ledger,
    /// What counts of the unfinished jobs, without the addition.
    pub reserved: Usage,
    pub now: u64,
}

/// One limit on an amount, in seconds or in jobs.
struct Balance {
    allowed: u64,
    used: u64,
    reserved: u64,
}

impl Balance {
    fn left(&self) -> u64 {
        self.allowed.saturating_sub(self.used.saturating_add(self.reserved))
    }
}

/// The part of `usage` that this key limits.
fn part(allowance: &Allowance, usage: Usage) -> u64 {
    match allowance {
        Allowance::CpuSeconds(_) => usage.cpu_seconds,
        Allowance::GpuSeconds(_) => usage.gpu_seconds,
        Allowance::Jobs(_) => usage.jobs,
        Allowance::Partitions(_) => 0,
    }
}

fn in_its_unit(allowance: &Allowance, amount: u64) -> f64 {
    if allowance.is_hours() { hours(amount) } else { amount as f64 }
}

impl Standing<'_> {
    fn balance(&self, limit: &BudgetLimit) -> Option<Balance> {
        let (Allowance::CpuSeconds(allowed)
        | Allowance::GpuSeconds(allowed)
        | Allowance::Jobs(allowed)) = limit.allowance
        else {
            return None;
        };
        let used = self.ledger.used(self.now.saturating_sub(self.budget.period_of(limit)));
        let [used, reserved] = [used, self.reserved].map(|usage| part(&limit.allowance, usage));
        Some(Balance { allowed, used, reserved })
    }

    /// Only a limit that the addition draws on can refuse it.
    pub fn check(&self, added: &Addition) -> Result<(), Refusal> {
        let (mut lines, mut wanted, mut is_sites) = (Vec::new(), Vec::<Allowance>::new(), false);
        for limit in &self.budget.limits {
            if limit.allowance.is_hours()
                && part(&limit.allowance, added.usage) > 0
                && added.each.seconds >= UNLIMITED
            {
                let reasons = format!(
                    "a job that can run without end cannot be counted against slurm.limits.{} ({})",
                    limit.allowance, limit.source
                );
                let remedy =
                    "give it a --time, in a partition whose OverTimeLimit is not UNLIMITED".into();
                return Err(Refusal { reasons, remedy, wanted: Vec::new() });
            }
            let Some((line, needed)) = self.objection(limit, added) else { continue };
            lines.push(line);
            is_sites |= limit.is_sites();
            wanted.retain(|earlier| !earlier.is_below(&needed));
            if wanted.iter().all(|earlier| earlier.key() != needed.key()) {
                wanted.push(needed);
            }
        }
        if lines.is_empty() {
            return Ok(());
        }
        let options = String::from_iter(
            wanted.iter().map(|it| format!(" --slurm {}", quoted(&it.to_string()))),
        );
        let more = match is_sites {
            true => "only the site's administrator can allow more".into(),
            false => format!(
                "the user can allow more, and this asks them and waits: agent-sandbox jails ask{options} --why TEXT"
            ),
        };
        let less = match wanted[..] {
            [Allowance::Partitions(_)] => "name an allowed one with --partition",
            _ => "ask for less, or wait for jobs to end",
        };
        wanted.retain(|_| !is_sites);
        Err(Refusal { reasons: lines.join("\n"), remedy: format!("{less}; {more}"), wanted })
    }

    /// Why this limit refuses, if it does, and the value with which it would not.
    fn objection(&self, limit: &BudgetLimit, added: &Addition) -> Option<(String, Allowance)> {
        let BudgetLimit { allowance, source, .. } = limit;
        let rule = format!("slurm.limits.{allowance} ({source})");
        if let Allowance::Partitions(_) = allowance {
            let needed =
                Allowance::Partitions(added.partitions.iter().map(|&name| name.into()).collect());
            let line = format!(
                "the partition {} is not among {rule}",
                escaped(&added.partitions.join(","))
            );
            return allowance.is_below(&needed).then_some((line, needed));
        }
        let (balance, asked) = (self.balance(limit)?, part(allowance, added.usage));
        if asked <= balance.left() {
            return None;
        }
        let total = asked.saturating_add(balance.used).saturating_add(balance.reserved);
        let [asked, left, used, reserved] = [asked, balance.left(), balance.used, balance.reserved]
            .map(|it| in_its_unit(allowance, it));
        let (needed, unit, width): (fn(u64) -> Allowance, _, _) = match allowance {
            Allowance::CpuSeconds(_) => (Allowance::CpuSeconds, "CPU", added.each.cpus),
            Allowance::GpuSeconds(_) => (Allowance::GpuSeconds, "GPU", added.each.gpus),
            _ => {
                let line = format!(
                    "this would queue {asked} more, and {left} are left of {rule}: {reserved} are queued or running"
                );
                return Some((line, Allowance::Jobs(total)));
            }
        };
        let line = format!(
            "this could take {asked} {unit}-hours (up to {width} for {} in each job), and {left} are left of {rule}: {used} were used in the last {}, and {reserved} are reserved",
            describe_period(added.each.seconds),
            describe_period(self.budget.period_of(limit))
        );
        // Whole hours, or hundredths where the site would not allow those.
        let [whole, close] =
            [HOUR, HOUR / 100].map(|unit| needed(total.div_ceil(unit).saturating_mul(unit)));
        Some((line, if self.budget.standing(&whole).is_ok() { whole } else { close }))
    }

    pub fn report(&self) -> Report {
        let row = |limit: &BudgetLimit| {
            let (allowance, balance) = (&limit.allowance, self.balance(limit));
            let amount =
                |of: fn(&Balance) -> u64| balance.as_ref().map(|it| in_its_unit(allowance, of(it)));
            Row {
                key: allowance.key(),
                limit: match allowance {
                    Allowance::Partitions(names) => names.clone().into(),
                    _ => amount(|it| it.allowed).into(),
                },
                period_seconds: allowance.is_hours().then(|| self.budget.period_of(limit)),
                used: amount(|it| it.used).filter(|_| allowance.is_hours()),
                reserved: amount(|it| it.reserved),
                left: amount(Balance::left),
                enforced: limit.is_sites(),
                source: limit.source.to_string(),
            }
        };
        Report { version: 1, limits: self.budget.limits.iter().map(row).collect() }
    }
}

/// What `jails budget` prints.
#[derive(Serialize)]
pub struct Report {
    version: u32,
    limits: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    key: &'static str,
    limit: serde_json::Value,
    period_seconds: Option<u64>,
    used: Option<f64>,
    reserved: Option<f64>,
    left: Option<f64>,
    enforced: bool,
    source: String,
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.limits.is_empty() {
            return writeln!(out, "This project has no [slurm.limits].");
        }
        let mut line = |cells: [&str; 7]| {
            let [key, limit, period, used, reserved, left, source] = cells;
            writeln!(
                out,
                "{key:<11} {limit:<10} {period:<7} {used:<10} {reserved:<10} {left:<10} {source}"
            )
        };
        line(["KEY", "LIMIT", "PERIOD", "USED", "RESERVED", "LEFT", "SET BY"])?;
        for row in &self.limits {
            let shown =
                |amount: Option<f64>| amount.map_or("-".into(), |amount| amount.to_string());
            let names = row
                .limit
                .as_array()
                .map(|names| Vec::from_iter(names.iter().filter_map(|it| it.as_str())).join(","));
            let limit =
                names.map_or(shown(row.limit.as_f64()), |names| escaped(&names).to_string());
            let period = row.period_seconds.map_or("-".into(), describe_period);
            line([
                row.key,
                &limit,
                &period,
                &shown(row.used),
                &shown(row.reserved),
                &shown(row.left),
                &row.source,
            ])?;
        }
        Ok(())
    }
}
