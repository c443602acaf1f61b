//! The command line: words errors and picks the exit status.

mod api;
mod command_policy;
mod config;
mod doctor;
mod explain;
mod forwarded_options;
mod hints;
mod internal_jail;
mod jails;
mod kernels;
mod output;
mod profiles;
mod run;
mod slurm;

use std::{ffi::OsString, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};

use crate::{
    supervisor::{RunError, stopped_watcher},
    text::{say, shown},
};
use output::{Outcome, print};

/// The status of every failure of our own.
const FAILURE: u8 = 125;

/// Words that are never run as a program, although they are no subcommand yet.
const RESERVED: &[&str] = &["changes", "images"];

/// Runs a command in a jail, where it can write only the project, sees no credential, and reaches
/// only allowed hosts.
#[derive(Parser)]
#[command(
    name = "agent-sandbox",
    version,
    override_usage = "agent-sandbox [OPTIONS] [--] COMMAND [ARG]...\n       agent-sandbox SUBCOMMAND ...",
    subcommand_help_heading = "Subcommands",
    disable_help_subcommand = true,
    args_conflicts_with_subcommands = true,
    after_help = "Exit status: the command's own; 124 time limit, 125 agent-sandbox failed, 126 not executable, 127 not found."
)]
struct Cli {
    #[command(subcommand)]
    subcommand: Option<Action>,
    #[command(flatten)]
    run: run::Run,
}

// Deferred, so that a launch does not pay for the options of every subcommand.
#[derive(Subcommand)]
#[command(defer = true)]
enum Action {
    /// Run a command in a jail, as without a subcommand
    Run(run::Run),
    /// Run $SHELL in a jail
    Shell(run::Settings),
    /// Show what a jail allows and why, or check one path, host or variable
    Explain(explain::Explain),
    /// Check what this host can enforce, and how to add what it lacks
    Doctor(doctor::Doctor),
    /// Create, check, trust, extend and import configuration files
    #[command(subcommand)]
    Config(config::Config),
    /// List, follow, change and stop jails
    #[command(subcommand)]
    Jails(jails::Jails),
    /// Add, list and remove jailed Jupyter kernels
    #[command(subcommand)]
    Kernels(kernels::Kernels),
    /// Run code for other programs, each time in a fresh jail
    #[command(subcommand)]
    Api(api::Api),
    #[command(name = "__kernel", hide = true)]
    Kernel(kernels::Kernel),
    #[command(name = "__execute", hide = true)]
    Execute(api::Execute),
    #[command(name = "__sentry", hide = true)]
    Sentry { supervisor: i32 },
    /// Print the completion script for a shell
    Completions {
        /// The shell that will load the script
        shell: clap_complete::Shell,
    },
    /// List the profiles and network presets, or print one profile
    Profiles(profiles::Profiles),
    /// Write the man pages into a directory, for packagers
    #[command(name = "__man", hide = true)]
    Man { directory: std::path::PathBuf },
}

/// Runs the program with this process's arguments.
pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    let outcome = slurm::run(&words).unwrap_or_else(|| dispatch(words));
    ExitCode::from(outcome.unwrap_or_else(|error| {
        let hint = hints::on_error(&*error, &Cli::command()).map(|hint| format!("; {hint}"));
        say(format_args!("{error}{}", hint.unwrap_or_default()));
        error.downcast_ref().map_or(FAILURE, RunError::status)
    }))
}

fn dispatch(words: Vec<OsString>) -> Outcome {
    match parse(words) {
        Ok(Action::Run(run)) => run.run(),
        Ok(Action::Shell(settings)) => settings.run_shell(),
        Ok(Action::Explain(explain)) => explain.run(),
        Ok(Action::Doctor(doctor)) => doctor.run(),
        Ok(Action::Config(config)) => config.run(),
        Ok(Action::Jails(jails)) => jails.run(),
        Ok(Action::Kernels(kernels)) => kernels.run(),
        Ok(Action::Api(api)) => api.run(),
        Ok(Action::Kernel(kernel)) => kernel.run(),
        Ok(Action::Execute(execute)) => execute.run(),
        Ok(Action::Sentry { supervisor }) => Ok(stopped_watcher::serve(supervisor)?),
        Ok(Action::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "agent-sandbox", &mut script);
            print(&String::from_utf8_lossy(&script)).map(|()| 0).map_err(Into::into)
        }
        Ok(Action::Profiles(profiles)) => profiles.run(),
        Ok(Action::Man { directory }) => clap_mangen::generate_to(Cli::command(), &directory)
            .map(|()| 0)
            .map_err(|error| format!("cannot write to {}: {error}", shown(&directory)).into()),
        Err(error) if !error.use_stderr() => error.print().map(|()| 0).map_err(Into::into),
        Err(error) => Err(usage_message(&error).into()),
    }
}

/// Options end at the first other word. That word may be a subcommand, unless `--` is before it.
fn parse(mut words: Vec<OsString>) -> Result<Action, clap::Error> {
    // Without an option there is nothing to parse, and building the parser is a tenth of our own work.
    let is_program = |word: &str| !word.starts_with('-') && !Action::has_subcommand(word);
    let Cli { subcommand, run } = match words.get(1).and_then(|word| word.to_str()) {
        Some(word) if is_program(word) => {
            Cli { subcommand: None, run: run::Run::plain(words[1..].into()) }
        }
        _ => Cli::try_parse_from(&words)?,
    };
    if let Some(action) = subcommand {
        return Ok(action);
    }
    let position = words.len() - run.command.len();
    let Some(name) =
        run.command.first().and_then(|name| name.to_str()).filter(|_| words[position - 1] != "--")
    else {
        return Ok(Action::Run(run));
    };
    if position > 1 && Action::has_subcommand(name) {
        words[1..=position].rotate_right(1);
        parse(words)
    } else if RESERVED.contains(&name) || name.starts_with("__") {
        let message = format!(
            "`{name}` is a reserved word; to run a program of that name, put `--` before it"
        );
        Err(Cli::command().error(ErrorKind::InvalidSubcommand, message))
    } else {
        Ok(Action::Run(run))
    }
}

/// Clap's message and tips, without its usage text.
fn usage_message(error: &clap::Error) -> String {
    let text = error.to_string();
    if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        return format!("a subcommand is needed\n{text}");
    }
    let lines = text
        .lines()
        .map(str::trim)
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let lines: Vec<_> =
        lines.filter(|line| !line.is_empty() && !line.starts_with("tip: to pass")).collect();
    format!("{}\nsee agent-sandbox --help", lines.join("\n").trim_start_matches("error: "))
}
