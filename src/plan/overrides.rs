//! What a front end changes in the command of a run.

use std::{ffi::OsString, path::PathBuf};

use crate::{jail::spec::command::Command, policy::expand::Variables};

/// These may come from a stranger, so they are applied as the last step of planning, where they
/// change only what the command could change by itself.
#[derive(Default)]
pub struct Overrides {
    /// Where the command starts.
    pub directory: Option<PathBuf>,
    pub variables: Vec<(String, String)>,
    /// Variables in whose values `${NAME}` stands for a variable of the jail, never of the host.
    pub templates: Vec<(String, String)>,
}

impl Overrides {
    pub(super) fn apply(&self, command: &mut Command) {
        let environment = &mut command.environment;
        let filled: Vec<_> = self
            .templates
            .iter()
            .map(|(name, text)| (name.into(), fill(text, environment)))
            .collect();
        environment.extend(filled);
        environment.extend(self.variables.iter().map(|(name, value)| (name.into(), value.into())));
        if let Some(directory) = &self.directory {
            environment.insert("PWD".into(), directory.into());
            command.directory = directory.clone();
        }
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
