//! Reads the providers that a file describes: their addresses, and the keys that belong to each.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    files::SettingsFile,
    found::{Found, Helper, KeyValue, Provider, StandIn},
    variables::{HELPER_LIFETIME, Meaning, in_shell, meaning},
};
use crate::{
    host::Host,
    policy::{
        agent::Agent,
        agent_keys::{ProviderFields, select, variable_name},
        environment::is_minimal,
        secrets::{is_secret_header, is_secret_name, without_scheme},
    },
};

struct Reader<'a> {
    found: &'a mut Found,
    host: &'a Host,
    agent: &'a Agent,
    file: &'a SettingsFile<'a>,
    fields: &'a ProviderFields,
    /// The provider's table, the keys that lead to it, and its name if it has one.
    table: &'a Value,
    at: &'a [String],
    name: &'a str,
    provider: Provider,
}

pub fn add(found: &mut Found, host: &Host, agent: &Agent, file: &SettingsFile) {
    for fields in &file.fields.provider {
        let wildcard = fields.at.split('.').position(|part| part == "*");
        for (at, table) in select(&file.settings, &fields.at) {
            let (at, name) = (&at, wildcard.map_or("", |index| &at[index]));
            let provider = Provider::default();
            Reader { found, host, agent, file, fields, table, at, name, provider }.read();
        }
    }
}

impl<'a> Reader<'a> {
    fn read(mut self) {
        let fields = self.fields;
        self.read_urls();
        self.read_key();
        self.read_helper();
        let is_asked = |field| select(self.table, field).iter().any(|(_, on)| **on == true);
        if self.provider.keys.is_empty() && fields.default_if.as_deref().is_none_or(is_asked) {
            self.use_defaults();
        }
        self.read_headers();
        self.read_header_list();
        if self.provider.urls.is_some() || !self.provider.keys.is_empty() {
            self.provider.hosts_of = self.variables(&fields.hosts_of);
            self.provider.agent = self.agent.name.clone();
            self.provider.origin = self.file.path.to_string_lossy().into();
            self.found.providers.push(self.provider);
        }
    }

    fn variables(&self, templates: &[String]) -> Vec<String> {
        templates.iter().map(|template| self.agent.keys.variable(template, self.name)).collect()
    }

    /// The texts that a field of this provider holds, with their keys from the top of the file.
    fn texts(&self, field: Option<&str>) -> Vec<(Vec<String>, &'a str)> {
        let values = field.into_iter().flat_map(|field| select(self.table, field));
        let texts = values.filter_map(|(keys, value)| Some((keys, value.as_str()?.trim())));
        let given = texts.filter(|(_, text)| !text.is_empty());
        given.map(|(keys, text)| ([self.at, &keys].concat(), text)).collect()
    }

    fn keys_of(&self, field: &str) -> Vec<String> {
        self.at.iter().cloned().chain(field.split('.').map(String::from)).collect()
    }

    fn read_urls(&mut self) {
        for field in &self.fields.base_url {
            if let Some(variable) = field.strip_prefix('$') {
                if let Some(url) = self.found.variable(self.host, variable) {
                    self.provider.urls.get_or_insert_default().push(url.into());
                }
                continue;
            }
            for (_, text) in self.texts(Some(field)) {
                self.provider.is_in_file = true;
                let url = match meaning(self.host, self.file, text) {
                    Meaning::Itself => Some(text.into()),
                    Meaning::Variable(name, rest) => {
                        self.found.variable(self.host, name).map(|start| [start, rest].concat())
                    }
                    Meaning::Elsewhere(_) => None,
                };
                self.provider.urls.get_or_insert_default().extend(url);
            }
        }
    }

    fn read_key(&mut self) {
        for (_, name) in self.texts(self.fields.key_variable.as_deref()) {
            self.use_variable(name, None);
        }
        for (keys, text) in self.texts(self.fields.key.as_deref()) {
            // A local server takes any key, and its manual suggests its name.
            let letters = |text: &str| variable_name(text).replace('_', "");
            if letters(text) == letters(self.name) {
                self.stand_in(keys, text.into(), Vec::new());
            } else {
                self.use_value(keys, text, None);
            }
        }
    }

    fn read_helper(&mut self) {
        let ProviderFields { helper, helper_arguments, helper_lifetime, .. } = self.fields;
        let Some((keys, program)) = self.texts(helper.as_deref()).pop() else { return };
        let command = match helper_arguments {
            Some(field) => {
                let listed = select(self.table, &format!("{field}.*")).into_iter();
                let words = listed.filter_map(|(_, word)| word.as_str());
                [program].into_iter().chain(words).map(String::from).collect()
            }
            None => in_shell(program),
        };
        let stated = helper_lifetime.as_ref().and_then(|field| match field.strip_prefix('$') {
            Some(variable) => self.found.variable(self.host, variable)?.trim().parse().ok(),
            None => select(self.table, field).first()?.1.as_u64(),
        });
        let lifetime = stated.map_or(HELPER_LIFETIME, Duration::from_millis);
        let helper = Helper { command, lifetime, is_optional: !self.name.is_empty() };
        let name = self.new_key(&keys, KeyValue::Helper(helper), None);
        match helper_arguments {
            Some(field) => {
                self.stand_in(keys, "echo".into(), vec![name.clone()]);
                self.stand_in(self.keys_of(field), json!([format!("{{{name}}}")]), vec![name]);
            }
            None => self.stand_in(keys, format!("echo {{{name}}}").into(), vec![name]),
        }
    }

    fn use_defaults(&mut self) {
        self.provider.gets_login = self.fields.default_login;
        self.provider.default_keys = self.variables(&self.fields.default_keys);
        // The agent would join this provider with the key in its file of logins, which the jail lacks.
        let saved =
            self.provider.default_keys.iter().find(|name| self.found.variables.contains_key(*name));
        if let Some((name, field)) = saved.cloned().zip(self.fields.key.as_ref()) {
            self.use_variable(&name, None);
            self.stand_in(self.keys_of(field), format!("{{{name}}}").into(), vec![name]);
        }
    }

    fn read_headers(&mut self) {
        let entries = |field: &Option<String>| {
            self.texts(field.as_ref().map(|field| format!("{field}.*")).as_deref())
        };
        let (values, variables) =
            (entries(&self.fields.headers), entries(&self.fields.header_variables));
        for (keys, text) in values {
            let header = keys.last().cloned().unwrap_or_default();
            let is_secret = match meaning(self.host, self.file, without_scheme(text)) {
                Meaning::Itself => is_secret_header(&header, text),
                Meaning::Variable(name, _) => self.is_secret_variable(&header, name),
                Meaning::Elsewhere(_) => true,
            };
            if is_secret {
                self.use_value(keys, text, Some(header));
            }
        }
        for (mut keys, name) in variables {
            if let Some(header) = keys.pop().filter(|header| self.is_secret_variable(header, name))
            {
                self.use_variable(name, Some(header));
            }
        }
    }

    fn is_secret_variable(&self, header: &str, name: &str) -> bool {
        let value = self.found.variable(self.host, name).unwrap_or_default();
        is_secret_name(name.as_bytes()) || is_secret_header(header, value)
    }

    fn read_header_list(&mut self) {
        let Some((field, separator)) = &self.fields.header_list else { return };
        for (keys, text) in self.texts(Some(field)) {
            let (mut entries, mut names) = (Vec::new(), Vec::new());
            // In a shell's double quotes, a line break is often written as these two characters.
            for entry in text.split(separator).flat_map(|entry| entry.split("\\n")) {
                match entry.split_once(':').map(|(header, value)| (header.trim(), value.trim())) {
                    Some((header, value)) if is_secret_header(header, value) => {
                        let secret = without_scheme(value);
                        let (place, own) = ([header.into()], Some(header.into()));
                        let name = self.new_key(&place, KeyValue::text(secret), own);
                        let scheme = &value[..value.len() - secret.len()];
                        entries.push(format!("{header}: {scheme}{{{name}}}"));
                        names.push(name);
                    }
                    _ => entries.push(entry.into()),
                }
            }
            if !names.is_empty() {
                self.stand_in(keys, entries.join(separator).into(), names);
            }
        }
    }

    /// Takes the value at `keys` for a key of this provider.
    fn use_value(&mut self, keys: Vec<String>, text: &str, header: Option<String>) {
        let secret = without_scheme(text);
        let value = match meaning(self.host, self.file, secret) {
            Meaning::Variable(name, _) => return self.use_variable(name, header),
            Meaning::Itself => KeyValue::text(secret),
            Meaning::Elsewhere(value) => value,
        };
        let name = self.new_key(&keys, value, header);
        let scheme = &text[..text.len() - secret.len()];
        self.stand_in(keys, format!("{scheme}{{{name}}}").into(), vec![name]);
    }

    fn use_variable(&mut self, name: &str, header: Option<String>) {
        // For a server that takes any key, people name a variable that is always set.
        if !is_minimal(name) {
            self.provider.keys.push((name.into(), header));
        }
    }

    /// Gives a key a variable's name that no other has, so that it goes to no other's host.
    fn new_key(&mut self, keys: &[String], value: KeyValue, header: Option<String>) -> String {
        let parts = [self.agent.name.as_str(), self.name, keys.last().map_or("", String::as_str)];
        let parts = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty()));
        let mut name = variable_name(&parts.join("_"));
        while self.found.variables.contains_key(&name) || self.host.variable(&name).is_some() {
            name.push('_');
        }
        self.found.variables.insert(name.clone(), value);
        self.provider.keys.push((name.clone(), header));
        name
    }

    fn stand_in(&mut self, place: Vec<String>, template: Value, keys: Vec<String>) {
        self.found.stand_ins.push(StandIn { target: self.file.target(place), template, keys });
    }
}
