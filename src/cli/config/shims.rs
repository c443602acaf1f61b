//! `config shims`: makes typing an agent's name start it jailed.

use std::{
    error::Error,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::{
    cli::output::outside_only,
    config::{self, profiles::Catalogue},
    host::{Host, shim, taint::Taint},
    sys::{dir::Dir, read::paths_in},
    text::{escaped, quoted, say, suggestion},
};

#[derive(clap::Subcommand)]
pub enum Shims {
    /// Write a shim for each agent [default: those that are installed]
    Install(Choice),
    /// Remove the shims of these agents [default: all]
    Remove(Choice),
}

#[derive(clap::Args)]
pub struct Choice {
    /// Where the shims are, which must come before the agents on PATH [default: ~/.local/share/agent-sandbox/shims]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// An agent's command, such as claude
    #[arg(value_name = "AGENT")]
    agents: Vec<String>,
}

impl Shims {
    pub fn run(&self, host: &Host) -> Result<(), Box<dyn Error>> {
        outside_only("config shims")?;
        let (Self::Install(choice) | Self::Remove(choice)) = self;
        let usual = || host.xdg_dir("XDG_DATA_HOME", ".local/share").join("shims");
        let dir = choice.dir.as_ref().map_or_else(usual, |dir| host.locate(dir));
        match self {
            Self::Install(_) => install(host, &dir, &choose(host, &choice.agents)?),
            Self::Remove(_) => remove(&dir, &choice.agents),
        }
    }
}

/// The commands that were named, each of which must have a profile, or else the installed agents.
fn choose(host: &Host, named: &[String]) -> Result<Vec<String>, Box<dyn Error>> {
    let catalogue = Catalogue::read(&config::user_dir(host))?;
    let agents = catalogue.agent_commands();
    let has_profile =
        |name: &&String| !name.contains('/') && !catalogue.for_command(name).is_empty();
    if let Some(name) = named.iter().find(|name| !has_profile(name)) {
        let nearest = suggestion(name, agents.iter().copied());
        let remedy = "see `agent-sandbox profiles`";
        return Err(format!(
            "no profile is for the command `{}`{nearest}; {remedy}",
            escaped(name)
        )
        .into());
    }
    let installed = agents.iter().filter(|name| host.programs(name.as_ref()).next().is_some());
    let installed = Vec::from_iter(installed.map(|&name| name.into()));
    match (named, &installed[..]) {
        ([], []) => {
            Err("no agent is on PATH; name some, as in `config shims install claude`".into())
        }
        ([], _) => Ok(installed),
        _ => Ok(named.into()),
    }
}

fn install(host: &Host, dir: &Path, agents: &[String]) -> Result<(), Box<dyn Error>> {
    let policy = config::load_settings(host)?;
    let taint = Taint::new(host, &policy, config::NO_PROJECT.as_ref());
    let real = taint
        .check(dir)
        .map_err(|why| format!("shims are not safe there, as {why}; choose another --dir"))?;
    let taken = agents
        .iter()
        .map(|agent| real.join(agent))
        .find(|path| path.symlink_metadata().is_ok() && !shim::is_shim(path));
    if let Some(path) = taken {
        let remedy = "choose a --dir that comes before it on PATH";
        return Err(format!("{} exists and is no shim; {remedy}", escaped(&path)).into());
    }
    let launcher = taint.lasting_launcher()?;
    let write = || {
        // A site's shims are for every user, whatever its administrator's umask.
        let missing = Vec::from_iter(real.ancestors().take_while(|dir| !dir.exists()));
        for dir in missing.into_iter().rev() {
            fs::create_dir(dir)?;
            fs::set_permissions(dir, Permissions::from_mode(0o755))?;
        }
        agents.iter().try_for_each(|agent| {
            Dir::open(&real)?.write(
                agent.as_ref(),
                shim::text(&launcher, agent).as_bytes(),
                0o755,
            )?;
            fs::set_permissions(real.join(agent), Permissions::from_mode(0o755))
        })
    };
    write().map_err(|error| format!("cannot write to {}: {error}", escaped(dir)))?;
    say(format_args!("wrote shims for {} in {}", agents.join(", "), escaped(dir)));

    let passed_over =
        Vec::from_iter(agents.iter().map(String::as_str).filter(|agent| !host.is_shimmed(agent)));
    if passed_over.is_empty() {
        say(
            "they are in force in new shells, and in this one after `hash -r`; an alias of the same name goes round them",
        );
    } else {
        say(format_args!(
            "{} will still start UNJAILED, until that directory is first on PATH. {}",
            passed_over.join(", "),
            path_advice(host, dir)
        ));
    }
    Ok(())
}

fn path_advice(host: &Host, dir: &Path) -> String {
    let shell = host.variable("SHELL").and_then(|shell| Path::new(shell).file_name()?.to_str());
    let dir = quoted(dir);
    let (file, line) = match shell {
        Some("fish") => ("~/.config/fish/config.fish", format!("set -gx PATH {dir} $PATH")),
        Some("csh" | "tcsh") => ("~/.cshrc", format!("set path = ({dir} $path)")),
        Some("zsh") => ("~/.zshrc", format!("export PATH={dir}:\"$PATH\"")),
        _ => ("~/.bashrc", format!("export PATH={dir}:\"$PATH\"")),
    };
    format!("Run this, and make it the last line of {file}:\n{line}")
}

fn remove(dir: &Path, agents: &[String]) -> Result<(), Box<dyn Error>> {
    let is_wanted =
        |path: &PathBuf| agents.is_empty() || agents.iter().any(|agent| path.ends_with(agent));
    let mut shims =
        Vec::from_iter(paths_in(dir).filter(is_wanted).filter(|path| shim::is_shim(path)));
    shims.sort();
    if shims.is_empty() {
        say(format_args!(
            "there is no such shim in {}; --dir names another directory",
            escaped(dir)
        ));
    }
    for path in shims {
        fs::remove_file(&path)
            .map_err(|error| format!("cannot remove {}: {error}", escaped(&path)))?;
        say(format_args!("removed {}", escaped(&path)));
    }
    Ok(())
}
