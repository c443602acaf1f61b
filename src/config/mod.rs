//! Reads the layers of configuration, in their order, into a [`Policy`].

mod document;
mod merge;
pub mod options;
pub mod profiles;
mod schema;
mod secrets;

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::{
    host::Host,
    policy::{
        Policy,
        source::{Authority, Source},
    },
    text::shown,
};
use document::Document;
use merge::Merger;
use options::Options;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {}: {}", shown(.0), .1)]
    Unreadable(PathBuf, io::Error),
    #[error("{0}: {1}")]
    Invalid(Source, String),
}

impl ConfigError {
    fn at(source: &Source, problem: impl ToString) -> Self {
        Self::Invalid(source.clone(), problem.to_string())
    }
}

/// The policy for running a command of this base name in `project`.
pub fn load(
    host: &Host,
    project: &Path,
    command: Option<&str>,
    options: &Options,
) -> Result<Policy, ConfigError> {
    let config_dir = host.xdg_dir("XDG_CONFIG_HOME", ".config");
    let catalogue = profiles::Catalogue::read(&config_dir)?;
    let mut merger = Merger::new(host, project, &catalogue, config_dir.clone());

    merger.add_profile("base", &Source::default())?;
    merger.hide_agent_state()?;
    for name in command.iter().flat_map(|command| catalogue.for_command(command)) {
        merger.add_profile(name, &Source::default())?;
    }
    for name in &options.profile {
        merger.add_profile(name, &Source::user("--profile"))?;
    }
    if let Some(user) = Document::read_if_present(&config_dir.join("config.toml"), Authority::User)?
    {
        merger.add_settings(&user)?;
    }
    for path in &options.config {
        merger.add_file(&Document::read(&host.directory.join(path), Authority::User)?)?;
    }
    options.apply(&mut merger)?;
    merger.finish()
}
