//! Converts the settings of other sandboxes. What has no counterpart is listed, never dropped.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::policy::{
    hosts::{HostPattern, Hosts},
    json_pointer::set_at,
    limits::Limit,
};

include!(concat!(env!("OUT_DIR"), "/imports.rs"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Tool {
    /// sandbox.conf of katosh/agent_sandbox
    AgentSandbox,
    /// Agentfile of agentbox
    Agentbox,
    /// config.yaml of servusdei2018/sandbox
    Sandbox,
    /// .srt-settings.json of sandbox-runtime
    SandboxRuntime,
}

#[derive(Default)]
pub struct Conversion {
    pub config: Value,
    /// Each setting that was not carried over, or not exactly, with the reason.
    pub left: Vec<String>,
}

impl Tool {
    pub fn by_name(file_name: &str) -> Option<Self> {
        match file_name.rsplit('.').next()? {
            "conf" => Some(Self::AgentSandbox),
            "json" => Some(Self::SandboxRuntime),
            _ if file_name.starts_with("Agentfile") => Some(Self::Agentbox),
            "yaml" | "yml" => Some(Self::Sandbox),
            _ => None,
        }
    }

    /// `exists` tells whether a path, as we write it, is there. A rule for a missing one would stop every run.
    pub fn convert(self, settings: &Value, exists: &dyn Fn(&str) -> bool) -> Conversion {
        let table = match self {
            Self::AgentSandbox => AGENT_SANDBOX,
            Self::Agentbox => AGENTBOX,
            Self::Sandbox => SANDBOX,
            Self::SandboxRuntime => SANDBOX_RUNTIME,
        };
        let mut conversion = Conversion { config: json!({}), left: Vec::new() };
        for (key, item) in leaves(String::new(), settings) {
            let text = item.as_str().map_or_else(|| item.to_string(), String::from);
            let rule = |subject: &str| {
                table.iter().find_map(|rule| rule.strip_prefix(subject)?.strip_prefix(" -> "))
            };
            let outcome = match rule(&format!("{key}={text}")).or_else(|| rule(&key)) {
                Some(rule) => conversion.apply(rule, &text, item, exists),
                None => Err("there is no such setting here".into()),
            };
            // Leave the value out, as it may be a secret.
            let text = if key.contains("ENV") || key.contains("env") {
                text.split('=').next().unwrap_or_default()
            } else {
                &text
            };
            conversion.left.extend(outcome.err().map(|reason| format!("{key} = {text}: {reason}")));
        }
        conversion
    }
}

/// Each scalar, and each item of a list, with its dotted key.
fn leaves(key: String, value: &Value) -> Vec<(String, &Value)> {
    match value {
        Value::Object(table) => table
            .iter()
            .flat_map(|(name, value)| {
                leaves(format!("{key}.{name}").trim_start_matches('.').into(), value)
            })
            .collect(),
        Value::Array(items) => items.iter().map(|item| (key.clone(), item)).collect(),
        Value::Null => Vec::new(),
        Value::String(text) if text.is_empty() => Vec::new(),
        _ => vec![(key, value)],
    }
}

impl Conversion {
    fn push(&mut self, key: &str, item: Value) {
        let pointer = format!("/{}", key.replace('.', "/"));
        let mut list =
            self.config.pointer(&pointer).and_then(Value::as_array).cloned().unwrap_or_default();
        list.extend((!list.contains(&item)).then_some(item));
        set_at(&mut self.config, &pointer, Some(list.into()));
    }

    fn set(&mut self, key: &str, value: Value) {
        set_at(&mut self.config, &format!("/{}", key.replace('.', "/")), Some(value));
    }

    /// A rule is a verb and its words, as the table's comment describes.
    fn apply(
        &mut self,
        rule: &str,
        text: &str,
        item: &Value,
        exists: &dyn Fn(&str) -> bool,
    ) -> Result<(), String> {
        let (verb, words) = rule.split_once(' ').unwrap_or((rule, ""));
        let path = |text: &str| match text.replace('$', "$$") {
            path if path.contains('*') => Err("a path cannot be a pattern; name each".to_owned()),
            path if !exists(&path) => Err("it does not exist on this host".into()),
            path => Ok(path),
        };
        match verb {
            "default" => {}
            "drop" => return Err(words.into()),
            "fixed" => {
                let fixed: BTreeMap<String, BTreeMap<String, Value>> =
                    toml::from_str(&words.replace("; ", "\n"))
                        .map_err(|error| error.to_string())?;
                for (key, value) in fixed.iter().flat_map(|(table, keys)| {
                    keys.iter().map(move |(key, value)| (format!("{table}.{key}"), value))
                }) {
                    match value.as_array() {
                        Some(items) => items.iter().for_each(|item| self.push(&key, item.clone())),
                        None => self.set(&key, value.clone()),
                    }
                }
            }
            "path" => self.push(words, path(text)?.into()),
            "home" => self.push(words, path(&format!("~/{text}"))?.into()),
            "mount" => {
                let from = path(item["source"].as_str().unwrap_or_default())?;
                let at = item["target"]
                    .as_str()
                    .map_or(from.clone(), |target| target.replacen("/home/agent", "~", 1));
                let list = if item["readonly"] == true { "files.read" } else { "files.write" };
                self.push(
                    list,
                    if at == from { from.into() } else { json!({ "from": from, "at": at }) },
                );
            }
            "name" if text.contains(['?', '[', ' ', '$', '=']) => {
                return Err("a name's pattern can hold only `*`".into());
            }
            "name" => self.push(words, text.trim_end_matches("/i").into()),
            "assignment" => {
                let (name, value) = text
                    .split_once('=')
                    .filter(|(name, _)| !name.contains(['/', '.']))
                    .ok_or("it is not NAME=VALUE")?;
                self.set(&format!("env.set.{name}"), value.into());
            }
            "preset" => self.push("network.allow", format!("@{text}").into()),
            "limit" => {
                let limit: Limit =
                    serde_json::from_value(words.into()).map_err(|error| error.to_string())?;
                self.set(&format!("limits.{limit}"), limit.describe(limit.parse(text)?).into());
            }
            "quota" => self.set(
                "limits.cpus",
                Limit::Cpus
                    .describe(
                        item.as_u64()
                            .filter(|&quota| quota >= 1000)
                            .ok_or("it is not a CPU quota")?
                            / 100,
                    )
                    .into(),
            ),
            _ => {
                let spelled =
                    if text.parse::<u16>().is_ok() { format!("*:{text}") } else { text.into() };
                let pattern: HostPattern = spelled.parse().map_err(|error| format!("{error}"))?;
                if pattern.hosts == Hosts::Any && pattern.port.is_none() && words == "network.deny"
                {
                    // The allowlist refuses the rest by itself.
                    self.config
                        .pointer_mut("/network/allow")
                        .and_then(Value::as_array_mut)
                        .into_iter()
                        .for_each(|list| list.retain(|rule| rule != "*"));
                    self.set("network.mode", "allowlist".into());
                    return Ok(());
                }
                self.push(words, pattern.to_string().into());
                if pattern.port.is_none() && words == "network.allow" {
                    return Err(
                        "carried over for ports 80 and 443 only; add :PORT for another".into()
                    );
                }
            }
        }
        Ok(())
    }
}
