//! `run`, `shell`, and the main job without a subcommand.

use std::{
    error::Error,
    ffi::OsString,
    io::IsTerminal,
    os::fd::RawFd,
    path::{Path, PathBuf},
};

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::{Outcome, explain, front::Guest, hints, print};
use crate::{
    broker::Broker,
    config::{self, options::Options},
    explain::Question,
    host::{Host, jobserver::Jobserver, project::Project, reach::Reachable},
    limits::Cgroup,
    plan::{Outline, Plan, Request},
    policy::Policy,
    records,
    supervisor::{self, End, Voice},
    sys::signals,
    text::say,
};

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    settings: Settings,
    /// The command and its arguments. Its base name picks the profile
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(Default, clap::Args)]
pub struct Settings {
    #[command(flatten)]
    options: Options,
    /// Pass in an open file descriptor, besides 0, 1 and 2
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(RawFd).range(0..), help_heading = "Run")]
    keep_fd: Vec<RawFd>,
    /// Write a summary of the run to this file, as JSON
    #[arg(long, value_name = "FILE", help_heading = "Run")]
    report: Option<PathBuf>,
    /// Print the policy, as `explain` does, and run nothing
    #[arg(long, help_heading = "Run")]
    dry_run: bool,
    /// Print only errors, warnings, and files that were moved aside
    #[arg(short, long, overrides_with = "verbose", help_heading = "Run")]
    quiet: bool,
    /// Print the opening summary even without a terminal, and add the run's id and kernel layers
    #[arg(short, long, help_heading = "Run")]
    verbose: bool,
}

impl Run {
    pub fn plain(command: Vec<OsString>) -> Self {
        Self { settings: Settings::default(), command }
    }

    pub fn run(&self) -> Outcome {
        if self.command.is_empty() && !self.settings.dry_run {
            return Err(
                "no command was given; try `agent-sandbox shell`, or see agent-sandbox --help"
                    .into(),
            );
        }
        self.settings.run(&Host::observe()?, &self.command)
    }
}

impl Settings {
    pub fn run_shell(&self) -> Outcome {
        let host = Host::observe()?;
        let shell = host.variable("SHELL").unwrap_or("/bin/sh".as_ref());
        self.run(&host, &[shell.into()])
    }

    fn run(&self, host: &Host, command: &[OsString]) -> Outcome {
        if self.dry_run {
            print(
                &explain::work_out(host, &self.options, command, &Question::Summary)?.to_string(),
            )?;
            return Ok(0);
        }
        let (project, policy) = &policy(host, &self.options, command)?;
        let voice = match (self.quiet, self.verbose) {
            (true, _) => Voice::Quiet,
            (_, true) => Voice::Verbose,
            _ => Voice::Usual,
        };
        let keep_fds = &[&self.keep_fd, Jobserver::find(host, policy).descriptors()].concat();
        let guest = &Guest::default();
        let wish =
            Wish { command, keep_fds, voice, report: self.report.as_deref(), guest, mark: None };
        let end = launch(host, policy, project, &wish)?;
        if matches!(end, End::Exited(1..)) && !self.quiet && std::io::stderr().is_terminal() {
            hints::on_failure(command).into_iter().for_each(say);
        }
        pass_on(end)
    }
}

/// What a launch needs beside its policy.
pub struct Wish<'a> {
    pub command: &'a [OsString],
    pub keep_fds: &'a [RawFd],
    pub voice: Voice,
    pub report: Option<&'a Path>,
    /// For the jail of a Slurm job: what marks the jobs of the jail that submitted it.
    pub mark: Option<&'a Path>,
    pub guest: &'a Guest,
}

pub fn launch(
    host: &Host,
    policy: &Policy,
    project: &Project,
    wish: &Wish,
) -> Result<End, Box<dyn Error>> {
    let &Wish { command, keep_fds, voice, report, guest, mark } = wish;
    // While this is the only process that a new cgroup would have to take.
    let cgroup = Cgroup::make(host, &Reachable::new(host, policy, &project.path), &policy.limits);
    let outline = &Outline::new(host, policy, project)?;
    let begun = supervisor::Begun::new(host, policy, outline, keep_fds, cgroup.as_ref())?;
    supervisor::settle(host, policy, project)?;
    let (broker, stand_ins) = Broker::prepare(host, policy, &project.path, command, false)?;
    let in_cgroup = cgroup.as_ref().map_or(&[][..], |cgroup| &cgroup.held);
    let id = &guest.id.clone().map_or_else(records::new_id, Ok)?;
    let request = &Request { id, outline, command, stand_ins: &stand_ins, in_cgroup };
    let plan = &guest.amend(Plan::new(host, policy, project, request)?);
    Ok(supervisor::Run {
        host,
        policy,
        plan,
        request,
        broker: broker.into(),
        voice,
        cgroup: cgroup.as_ref(),
        mark,
        report,
        label: guest.label.as_deref(),
    }
    .run(begun)?)
}

/// Ends as the command did.
pub fn pass_on(end: End) -> Outcome {
    match end {
        End::Exited(status) => Ok(status),
        End::Killed { signal, typed } => {
            // A core of ours would hold the keys, and could take the place of the command's.
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
            signals::suffer(if typed { 0 } else { std::process::id() as i32 }, signal)?;
            // PID 1 of a container survives its own signals.
            Ok(128 + signal as u8)
        }
    }
}

/// From the user's words to a policy. `explain` takes the same way, so it cannot disagree with a launch.
pub fn policy(
    host: &Host,
    options: &Options,
    command: &[OsString],
) -> Result<(Project, Policy), Box<dyn Error>> {
    let project = Project::find(host, options.project_dir.as_deref())?;
    let name = command.first().and_then(|program| Path::new(program).file_name()?.to_str());
    let mut policy = config::load(host, &project.path, name, options)?;
    policy.files.extend(Jobserver::find(host, &policy).grant());
    Ok((project, policy))
}
