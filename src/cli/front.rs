//! What the front ends share: options that they hand on, and what they add to a run.

use std::{
    ffi::OsString,
    path::{self, Path, PathBuf},
};

use clap::{ArgMatches, Args, Command, FromArgMatches, parser::ValueSource};

use crate::{config::options::Options, plan::Plan, policy::expand::Variables};

/// Policy options, with the words that give a later launch the same ones from any directory.
pub struct Forwarded {
    pub options: Options,
    pub words: Vec<OsString>,
}

impl FromArgMatches for Forwarded {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut words = Vec::new();
        for option in Options::augment_args(Command::new("")).get_arguments() {
            let (id, long) = (option.get_id().as_str(), option.get_long().unwrap_or_default());
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            for value in matches.get_raw(id).into_iter().flatten() {
                let is_path = matches.try_get_many::<PathBuf>(id).is_ok()
                    || (id == "seccomp" && value != "default" && value != "strict");
                let mut word = OsString::from(format!("--{long}"));
                if option.get_action().takes_values() {
                    let is_relative = is_path && !Path::new(value).starts_with("~");
                    word.push("=");
                    word.push(if is_relative { path::absolute(value)? } else { value.into() });
                }
                words.push(word);
            }
        }
        Ok(Self { options: Options::from_arg_matches(matches)?, words })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}

impl Args for Forwarded {
    fn augment_args(command: Command) -> Command {
        Options::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Options::augment_args_for_update(command)
    }
}

/// What a front end adds to a run. It may come from a stranger, so it is applied after planning,
/// where it changes only what the command could change by itself.
#[derive(Default)]
pub struct Guest {
    pub id: Option<String>,
    pub label: Option<String>,
    /// Where the command starts.
    pub directory: Option<PathBuf>,
    pub variables: Vec<(String, String)>,
    /// Variables in whose values `${NAME}` stands for a variable of the jail, never of the host.
    pub templates: Vec<(String, String)>,
}

impl Guest {
    pub fn amend(&self, mut plan: Plan) -> Plan {
        let environment = &mut plan.command.environment;
        let filled: Vec<_> = self
            .templates
            .iter()
            .map(|(name, text)| (name.into(), fill(text, environment)))
            .collect();
        environment.extend(filled);
        environment.extend(self.variables.iter().map(|(name, value)| (name.into(), value.into())));
        if let Some(directory) = &self.directory {
            environment.insert("PWD".into(), directory.into());
            plan.command.directory = directory.clone();
        }
        plan
    }
}

/// As Jupyter does it: `$NAME` and `${NAME}` are replaced if they are set, and `$$` is `$`.
fn fill(mut rest: &str, variables: &Variables) -> OsString {
    let mut filled = OsString::new();
    while let Some((before, after)) = rest.split_once('$') {
        filled.push(before);
        let end = after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let braced = after.strip_prefix('{').and_then(|inner| inner.split_once('}'));
        let (name, tail) = braced.unwrap_or(after.split_at(end.unwrap_or(after.len())));
        let value = variables.get(std::ffi::OsStr::new(name));
        filled.push(value.map_or("$".as_ref(), OsString::as_os_str));
        rest = if value.is_some() { tail } else { after.strip_prefix('$').unwrap_or(after) };
    }
    filled.push(rest);
    filled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_takes_only_what_is_set() {
        let variables = Variables::from([("A".into(), "1".into())]);
        assert_eq!(fill("$A:${A}x:$B:${B}:$$A:${A:$", &variables), "1:1x:$B:${B}:$A:${A:$");
    }
}
