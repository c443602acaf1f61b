//! `explain` and `--dry-run`.

use std::{
    ffi::OsString,
    fmt::{self, Write},
};

use super::{Outcome, print, run::policy};
use crate::{
    broker::Broker,
    config::options::Options,
    host::Host,
    plan::{Plan, Request, view::Node},
    policy::{Policy, environment::Verdict, files::Access, network::Mode},
    records::without_secrets,
    text::{quoted, shown},
};

#[derive(clap::Args)]
pub struct Explain {
    #[command(flatten)]
    options: Options,
    /// The command whose jail to explain
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Explain {
    pub fn run(&self) -> Outcome {
        let host = Host::observe()?;
        let (project, policy) = policy(&host, &self.options, &self.command)?;
        let (broker, stand_ins) =
            Broker::prepare(&host, &policy, &project.path, &self.command, true)?;
        let request =
            Request { id: "RUN", command: &self.command, keep_fds: &[], stand_ins: &stand_ins };
        let plan = Plan::new(&host, &policy, &project, &request)?;
        print_plan(&host, &policy, &plan, &broker)
    }
}

pub fn print_plan(host: &Host, policy: &Policy, plan: &Plan, broker: &Broker) -> Outcome {
    let mut out = String::new();
    let command: Vec<_> = without_secrets(&plan.command.arguments).iter().map(quoted).collect();
    writeln!(out, "Command   {}", command.join(" "))?;
    writeln!(out, "Project   {}", shown(&plan.project))?;
    writeln!(
        out,
        "Profiles  {}",
        shown(&[&["base".into()], &policy.profiles[..]].concat().join(", "))
    )?;
    writeln!(out, "Layers    {}", plan.layers().join(", "))?;
    describe_files(&mut out, host, plan)?;
    describe_network(&mut out, policy)?;
    describe_environment(&mut out, host, policy)?;
    for rule in broker.keys() {
        let hosts: Vec<_> = rule.hosts.iter().map(ToString::to_string).collect();
        row(
            &mut out,
            "broker",
            shown(&rule.name),
            format_args!("{}, for {}", rule.source, hosts.join(", ")),
        )?;
    }
    for account in &broker.accounts {
        row(
            &mut out,
            "broker",
            shown(&account.file),
            format_args!("{}'s login", shown(&account.name)),
        )?;
    }
    for notice in plan
        .weakness()
        .into_iter()
        .chain(plan.warnings.iter().chain(&plan.notices).map(String::as_str))
    {
        writeln!(out, "\nNote: {notice}")?;
    }
    print(&out)?;
    Ok(0)
}

fn row(
    out: &mut String,
    verb: &str,
    subject: impl fmt::Display,
    why: impl fmt::Display,
) -> fmt::Result {
    writeln!(out, "{}", format!("  {verb:<10}{:<40}  {why}", subject.to_string()).trim_end())
}

fn describe_files(out: &mut String, host: &Host, plan: &Plan) -> fmt::Result {
    writeln!(out, "\nFiles (nothing else exists)")?;
    for (path, node) in plan.view.iter() {
        match node {
            Node::Host { source, access } => match plan.rules.decide(source) {
                Some(rule) if rule.path == *path => {
                    row(out, access.word(), shown(path), &rule.source)?
                }
                _ if source != path => {
                    row(out, access.word(), shown(path), format_args!("from {}", shown(source)))?
                }
                _ => {}
            },
            Node::Private { source } => {
                row(out, "private", shown(path), format_args!("kept in {}", shown(source)))?
            }
            Node::Temporary(_) => row(out, "temporary", shown(path), "")?,
            Node::Generated(content) if !content.is_empty() => {
                row(out, "generated", shown(path), "")?
            }
            _ => {}
        }
    }
    for rule in plan.rules.iter().filter(|rule| rule.access == Access::Hide) {
        if host.paths.entry(&rule.path).is_ok() && plan.rules.decide(&rule.path) == Some(rule) {
            row(out, "hide", shown(&rule.path), &rule.source)?;
        }
    }
    Ok(())
}

fn describe_network(out: &mut String, policy: &Policy) -> fmt::Result {
    let network = &policy.network;
    let mode = match network.mode.value {
        Mode::None => "none",
        Mode::Allowlist => "allowlist",
        Mode::Host => "the host's, unfiltered",
    };
    writeln!(out, "\nNetwork: {mode} ({})", network.mode.source)?;
    for rule in network.rules.iter().filter(|_| network.mode.value == Mode::Allowlist) {
        if rule.allows() || !rule.source.is_built_in() {
            row(out, if rule.allows() { "allow" } else { "deny" }, &rule.pattern, &rule.source)?;
        }
    }
    for ports in &network.publish {
        row(
            out,
            "publish",
            format_args!("{}:{}", ports.value.host_port, ports.value.port),
            &ports.source,
        )?;
    }
    for port in crate::egress::lost_ports(network) {
        row(
            out,
            "taken",
            format_args!("port {port}"),
            "a server in the jail cannot listen on all addresses there",
        )?;
    }
    network.host_ports.iter().try_for_each(|port| row(out, "host port", port.value, &port.source))
}

fn describe_environment(out: &mut String, host: &Host, policy: &Policy) -> fmt::Result {
    writeln!(out, "\nEnvironment (other variables are inherited)")?;
    for (name, value) in &host.variables {
        let name_shown = shown(name);
        match policy.env.decide(name.as_encoded_bytes(), value.as_encoded_bytes()) {
            Verdict::Ordinary => {}
            Verdict::ByRule(rule) => {
                row(out, if rule.blocks { "block" } else { "pass" }, name_shown, &rule.source)?
            }
            Verdict::SecretName => row(out, "block", name_shown, "its name looks secret")?,
            Verdict::SecretValue => row(out, "block", name_shown, "its value looks secret")?,
            Verdict::NotMinimal => row(out, "block", name_shown, &policy.env.clean.source)?,
        }
    }
    policy
        .env
        .settings()
        .try_for_each(|(name, setting)| row(out, "set", shown(name), &setting.source))
}
