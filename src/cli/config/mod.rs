//! `config`: the configuration files.

mod allow;
mod import;
mod refusals;
mod registries;

use std::{error::Error, fmt::Write, io::IsTerminal, path::PathBuf};

use super::{
    explain,
    output::{Outcome, outside_only, print},
};
use crate::{
    config::{
        self,
        options::Options,
        profiles::Catalogue,
        project::{NAME, ProjectFile},
    },
    explain::Question,
    host::{Host, project::Project},
    policy::source::Authority,
    supervisor::confirms,
    sys::dir::Dir,
    text::{say, shown},
};

const TEMPLATE: &str = include_str!("../../../agent-profiles/data/config.template");

#[derive(clap::Subcommand)]
pub enum Config {
    /// Write a short, commented config.toml, by default in ~/.config/agent-sandbox
    Init {
        /// Allow the registries that your package managers report, without asking
        #[arg(short, long)]
        yes: bool,
    },
    /// Check the site's, your own and the project's configuration, without running anything
    Validate {
        /// Further files to check
        files: Vec<PathBuf>,
    },
    /// Show what the project's .agent-sandbox.toml grants, and accept it until it is edited
    Trust {
        /// Do not ask; without a terminal it never does
        #[arg(short, long)]
        yes: bool,
        /// Stop trusting it
        #[arg(long)]
        revoke: bool,
    },
    /// Save a host or a path in your configuration, and open the host for running jails
    Allow(allow::Allow),
    /// Convert the settings of another sandbox
    Import(import::Import),
    /// Print a JSON Schema of the configuration, for editors
    Schema,
}

impl Config {
    pub fn run(&self) -> Outcome {
        let host = Host::observe()?;
        match self {
            Self::Init { yes } => init(&host, *yes)?,
            Self::Validate { files } => validate(&host, files)?,
            Self::Trust { yes, revoke } => return trust(&host, *yes, *revoke),
            Self::Allow(allow) => return allow.run(&host),
            Self::Import(import) => import.run(&host)?,
            Self::Schema => print(&(serde_json::to_string_pretty(&config::json_schema())? + "\n"))?,
        }
        Ok(0)
    }
}

fn is_attended() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

fn init(host: &Host, yes: bool) -> Result<(), Box<dyn Error>> {
    outside_only("config init")?;
    let file = config::user_file(host);
    if file.symlink_metadata().is_ok() {
        return Err(format!(
            "{} exists already; edit it, or add to it with `agent-sandbox config allow`",
            shown(&file)
        )
        .into());
    }
    let found: Vec<_> = registries::ask(host).iter().map(ToString::to_string).collect();
    let question = format!(
        "your package managers use {}\nlet agents and package managers reach them? [y/N]",
        found.join(", ")
    );
    let is_wanted = !found.is_empty() && (yes || (is_attended() && confirms(&question)));
    let line = format!("{}packages = {found:?}", if is_wanted { "" } else { "# " });
    write_new(&file, &TEMPLATE.replace("{packages}", &line))
}

fn write_new(file: &std::path::Path, text: &str) -> Result<(), Box<dyn Error>> {
    let created = Dir::create(file.parent().unwrap_or(file))
        .and_then(|dir| dir.create_new(file.file_name().unwrap_or_default(), 0o600));
    created
        .and_then(|mut file| std::io::Write::write_all(&mut file, text.as_bytes()))
        .map_err(|error| format!("cannot create {}: {error}", shown(file)))?;
    say(format_args!("wrote {}", shown(file)));
    Ok(())
}

fn validate(host: &Host, files: &[PathBuf]) -> Result<(), Box<dyn Error>> {
    // Where no project could be, the other layers are still checked.
    let Ok(project) = Project::find(host, None) else {
        config::check_all(host, &host.directory, files)?;
        return Ok(print("the configuration is valid\n")?);
    };
    let extra = config::check_all(host, &project.path, files)?;
    explain::work_out(
        host,
        &Options { config: extra, ..Options::default() },
        &[],
        &Question::Summary,
    )?;
    for name in Catalogue::read(&config::user_dir(host))?.own_names() {
        explain::work_out(
            host,
            &Options { profile: vec![name.into()], ..Options::default() },
            &[],
            &Question::Summary,
        )?;
    }
    Ok(print("the configuration is valid\n")?)
}

fn trust(host: &Host, yes: bool, revoke: bool) -> Outcome {
    outside_only("config trust")?;
    let project = Project::find(host, None)?;
    let file = ProjectFile::read(&project.path)?
        .ok_or_else(|| format!("{} has no {NAME} to trust", shown(&project.path)))?;
    let state_dir = config::load_settings(host)?.state_dir.clone();
    if !revoke {
        file.parse(Authority::User)?.forbid_all_but(&[])?;
        let grants = file.grants();
        let mut out = format!(
            "{} grants{}\n",
            shown(&file.path),
            if grants.is_empty() { " nothing" } else { ":" }
        );
        for (key, value) in grants {
            let warning = if key.starts_with("secrets.") && key.ends_with(".command") {
                "  (runs OUTSIDE the jail)"
            } else {
                ""
            };
            writeln!(out, "  {} = {}{warning}", shown(&key), shown(&value))?;
        }
        print(&out)?;
        if !yes && is_attended() && !confirms("trust it, until it is edited? [y/N]") {
            return Ok(1);
        }
    }
    file.set_trusted(&state_dir, !revoke)
        .map_err(|error| format!("cannot write in {}: {error}", shown(&state_dir)))?;
    let state = if revoke { "no longer trusted" } else { "trusted, until it is edited" };
    say(format_args!("{NAME} is {state}"));
    Ok(0)
}
