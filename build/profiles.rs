//! Embeds the profiles, with an index, so that a launch parses only those that it uses.

use std::{error::Error, fmt::Write, fs, path::Path};

use serde::Deserialize;

#[derive(Deserialize)]
struct Profile {
    #[serde(default)]
    agent: Agent,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Agent {
    commands: Vec<String>,
    host_state: Vec<String>,
}

pub fn embed(out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=agent-profiles");
    let mut paths = Vec::new();
    for entry in fs::read_dir("agent-profiles")? {
        paths.push(entry?.path());
    }
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    paths.sort();

    let mut table = String::from("&[");
    for path in paths {
        let text = fs::read_to_string(&path)?;
        let Profile { agent: Agent { commands, host_state } } =
            toml::from_str(&text).map_err(|error| format!("{}: {error}", path.display()))?;
        let name = path.file_stem().unwrap_or_default();
        write!(
            table,
            "BuiltIn {{ name: {name:?}, commands: &{commands:?}, host_state: &{host_state:?}, text: {text:?} }},"
        )?;
    }
    Ok(fs::write(out.join("profiles.rs"), table + "]")?)
}
