//! What a profile knows about its agent.

use std::{collections::BTreeMap, ffi::OsString};

use serde::{Deserialize, Serialize};

use super::{
    agent_keys::AgentKeys,
    agent_options::SandboxOption,
    credentials::Login,
    seed::{HomePath, Seed},
};

/// A profile's `[agent]` table. Paths are as written: `~` is the jail's home.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Agent {
    /// The profile's name, which also names the state.
    pub name: String,
    pub commands: Vec<String>,
    /// Private directories that persist.
    pub directories: Vec<String>,
    pub links: BTreeMap<String, String>,
    /// Generated files, and their content.
    pub files: BTreeMap<String, String>,
    pub arguments: Vec<String>,
    pub subcommands: Vec<String>,
    pub seeds: Vec<Seed>,
    pub login: Option<Login>,
    pub keys: AgentKeys,
    pub options: Vec<SandboxOption>,
    pub probes: Vec<Probe>,
    pub approvals: Option<Approvals>,
}

/// A host that an agent looks up by itself and does without, but that the user's work may need.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Probe {
    /// A name, in which `*` stands for any run of characters.
    pub host: String,
    /// Patterns for the process that asks: its base name and arguments, with a space after each.
    pub by: Vec<String>,
    /// Whether later look-ups by that process are the user's work.
    pub once: bool,
    /// Arguments with which the agent does not probe.
    pub unless: Vec<String>,
}

/// Where an agent saves what the user always allows.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Approvals {
    /// A JSON file, relative to the project.
    pub from: String,
    /// A JSON pointer to the list in it.
    pub list: String,
    /// The private settings that take the same list.
    pub to: HomePath,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum StateScope {
    /// Each project has its own.
    #[default]
    Project,
    /// All projects use the same.
    Shared,
}

impl Agent {
    /// What to put between the command's name and the user's `arguments`.
    pub fn arguments_for(&self, command: &str, arguments: &[OsString]) -> &[String] {
        let first_word = arguments.iter().find(|word| !word.as_encoded_bytes().starts_with(b"-"));
        let is_subcommand = |word: &OsString| self.subcommands.iter().any(|name| **name == *word);
        if self.commands.iter().any(|name| name == command)
            && !first_word.is_some_and(is_subcommand)
        {
            &self.arguments
        } else {
            &[]
        }
    }
}
