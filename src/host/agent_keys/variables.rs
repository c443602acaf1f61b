//! Takes from a file the variables that its agent would set, and follows references in values.

use std::{collections::BTreeSet, time::Duration};

use serde_json::Value;

use super::{
    files::{Kind, SettingsFile},
    found::{Found, Helper, KeyValue, StandIn},
};
use crate::{
    host::Host,
    policy::{agent::Agent, agent_keys::select, wildcard::matches_any},
};

/// How long a helper's key is used where the settings do not say. Claude and Codex agree on it.
pub const HELPER_LIFETIME: Duration = Duration::from_secs(300);
/// Our own search for programs and files goes by these.
const NEVER_REPLACED: [&str; 2] = ["HOME", "PATH"];

/// What a value in a file stands for.
pub enum Meaning<'a> {
    Itself,
    /// A variable, and the text that follows it.
    Variable(&'a str, &'a str),
    Elsewhere(KeyValue),
}

pub fn meaning<'a>(host: &Host, file: &SettingsFile, text: &'a str) -> Meaning<'a> {
    let references = &file.fields.references;
    let inner = |forms: &[String]| {
        forms.iter().find_map(|form| {
            let (before, after) = form.split_once('*')?;
            let rest = text.strip_prefix(before)?;
            if after.is_empty() { Some((rest, "")) } else { rest.split_once(after) }
        })
    };
    let is_name =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if let Some((name, rest)) = inner(&references.variable).filter(|(name, _)| is_name(name)) {
        Meaning::Variable(name, rest)
    } else if let Some((path, _)) = inner(&references.file) {
        let dir = path.strip_prefix("~/").map(|below| (host.home.as_path(), below));
        let (dir, path) = dir.unwrap_or((file.path.parent().unwrap_or(&file.path), path));
        Meaning::Elsewhere(KeyValue::File(dir.join(path)))
    } else if let Some((line, _)) = inner(&references.command) {
        let helper =
            Helper { command: in_shell(line), lifetime: HELPER_LIFETIME, is_optional: true };
        Meaning::Elsewhere(KeyValue::Helper(helper))
    } else {
        Meaning::Itself
    }
}

pub fn in_shell(line: &str) -> Vec<String> {
    vec!["/bin/sh".into(), "-c".into(), line.into()]
}

struct Reader<'a> {
    found: &'a mut Found,
    host: &'a Host,
    file: &'a SettingsFile<'a>,
}

/// `in_project` names the variables that the agent will take from the project instead.
pub fn add(
    found: &mut Found,
    host: &Host,
    agent: &Agent,
    file: &SettingsFile,
    in_project: &BTreeSet<String>,
) {
    let (fields, mut reader) = (file.fields, Reader { found, host, file });
    if file.kind == Kind::Dotenv {
        for (name, value) in file.settings.as_object().into_iter().flatten() {
            // Other programs keep their variables in the home's own `.env` too.
            let is_read =
                file.path.parent() != Some(&host.home) || matches_any(&agent.keys.reads, name);
            if reader.set(name, value) && is_read && !in_project.contains(name) {
                reader.found.exported.insert(name.clone());
            }
        }
        return;
    }
    let in_env = fields.env.iter().map(|field| (format!("{field}.*"), "{name}"));
    let named = fields.variables.iter().map(|(field, name)| (field.clone(), name.as_str()));
    for (field, template) in in_env.chain(named) {
        let wildcard = field.split('.').position(|part| part == "*");
        for (keys, value) in select(&file.settings, &field) {
            let name = agent.keys.variable(template, wildcard.map_or("", |at| &keys[at]));
            reader.set(&name, value);
            reader.found.places.push((name, file.path.clone(), keys));
        }
    }
    for (field, template) in &fields.assignments {
        for (keys, list) in select(&file.settings, field) {
            let items = list.as_array().map_or(std::slice::from_ref(list), Vec::as_slice);
            for (name, value) in items.iter().filter_map(|item| item.as_str()?.split_once('=')) {
                let name = agent.keys.variable(template, name.trim());
                reader.set_text(&name, value.trim());
                reader.found.exported.insert(name);
            }
            let target = file.target(keys);
            reader.found.stand_ins.push(StandIn {
                target,
                template: Value::Null,
                keys: Vec::new(),
            });
        }
    }
}

impl Reader<'_> {
    fn set(&mut self, name: &str, value: &Value) -> bool {
        match value {
            Value::String(text) => self.set_text(name, text),
            Value::Number(_) | Value::Bool(_) => self.set_text(name, &value.to_string()),
            _ => false,
        }
    }

    /// Sets a variable, unless the shell or an earlier file has the say. Tells whether it did.
    fn set_text(&mut self, name: &str, text: &str) -> bool {
        let is_taken = self.found.variables.contains_key(name)
            || (!self.file.fields.outranks_shell && self.host.variable(name).is_some());
        let is_usable = !name.is_empty() && !name.contains(['=', '\0']) && !text.contains('\0');
        if is_taken || !is_usable || NEVER_REPLACED.contains(&name) {
            return false;
        }
        let value = match meaning(self.host, self.file, text) {
            Meaning::Itself => KeyValue::text(text),
            Meaning::Variable(other, rest) => match self.found.variable(self.host, other) {
                Some(value) => KeyValue::Text([value, rest].concat().into()),
                None => return false,
            },
            Meaning::Elsewhere(value) => value,
        };
        self.found.variables.insert(name.into(), value);
        true
    }
}
