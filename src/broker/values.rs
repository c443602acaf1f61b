//! Fetches a secret's value from the host's variable, a file or a command.

use std::{
    io,
    process::{Command, Stdio},
};

use crate::{
    host::{Host, reach::Reachable},
    policy::credentials::SecretRule,
    sys::read::read_text,
    text::{command_line, shown},
};

/// The first value that the rule's sources give. With `is_dry`, a command is taken to give one.
pub fn fetch(
    host: &Host,
    reachable: &Reachable,
    rule: &SecretRule,
    is_dry: bool,
) -> Result<Option<String>, String> {
    let value = if let Some(value) = rule.variables.iter().find_map(|name| host.variable(name)) {
        value.to_string_lossy().into_owned()
    } else if let Some(file) = rule.file.as_ref().filter(|file| host.paths.exists(file)) {
        let real = host.paths.resolve(file);
        if let Some(link) = reachable.planted(&real) {
            return Err(format!(
                "its file lies behind {}, a link that a jail could have made",
                shown(&link.path)
            ));
        }
        read_text(&real.path).map_err(|error| format!("cannot read {}: {error}", shown(file)))?
    } else if rule.command.is_empty() {
        String::new()
    } else if is_dry {
        "-".repeat(40)
    } else {
        match output_of(host, reachable, &rule.command) {
            Err(_) if rule.optional => String::new(),
            output => output
                .map_err(|error| format!("`{}` failed: {error}", command_line(&rule.command)))?,
        }
    };
    match value.trim() {
        "" if rule.optional => Ok(None),
        "" => Err(format!("it has no value; {}", sources(rule))),
        value if value.bytes().all(|byte| matches!(byte, b' '..=b'~')) => Ok(Some(value.into())),
        _ => Err("its value is not one line of ASCII, so no header can carry it".into()),
    }
}

fn sources(rule: &SecretRule) -> String {
    let variables = rule.variables.iter().map(|name| format!("set ${}", shown(name)));
    let file = rule.file.iter().map(|file| format!("put it in {}", shown(file)));
    let command =
        rule.command.first().map(|_| format!("make `{}` print it", command_line(&rule.command)));
    variables.chain(file).chain(command).collect::<Vec<_>>().join(", or ")
}

/// Runs a command outside the jail, where nothing that a jail wrote can take its place.
fn output_of(host: &Host, reachable: &Reachable, words: &[String]) -> io::Result<String> {
    let path = host.trusted_path(reachable);
    let program = host.find_program(reachable, &words[0]).ok_or_else(|| {
        io::Error::other("it is not installed, or only where a jail could have written")
    })?;
    let mut command = Command::new(program);
    // On a node, ours would be the task's.
    command.env_clear().envs(&host.variables);
    command.args(&words[1..]).env("PATH", std::env::join_paths(path).map_err(io::Error::other)?);
    let output = command.current_dir("/").stdin(Stdio::null()).stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(io::Error::other(output.status.to_string()));
    }
    String::from_utf8(output.stdout).map_err(|_| io::Error::other("it printed no text"))
}
