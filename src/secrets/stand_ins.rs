//! Gives an agent placeholders where its own settings hold keys, and tells the user what it will
//! not find in the jail.

use std::ffi::OsStr;

use serde_json::Value;

use crate::{
    host::{
        Host,
        agent_keys::{Found, KeyValue, StandIn, Target},
    },
    plan::Placeholders,
    policy::{
        Policy,
        agent_keys::{Hint, SettingsEdit},
        environment::Verdict,
        expand::expand,
        network::Mode,
        secrets::may_only_look_secret,
        wildcard::matches_any,
    },
    text::escaped,
};

/// Adds the variables that come from the agent's files. Returns what changes in its settings.
pub fn place(policy: &Policy, found: &Found, placeholders: &mut Placeholders) -> Vec<SettingsEdit> {
    let judge = policy.env.judge();
    let own_rule =
        |name: &str| judge.rule_for(name.as_bytes()).filter(|rule| !rule.source.is_built_in());
    let is_passed = |name: &str| own_rule(name).is_some_and(|rule| !rule.blocks);
    for (name, value) in &found.variables {
        // A pattern that was written for the shell's variables does not open a file's secrets.
        let is_named = own_rule(name).is_some_and(|rule| !rule.blocks && rule.pattern == *name);
        if let KeyValue::Text(text) = value
            && (found.exported.contains(name) || is_named)
        {
            placeholders.from_files.insert(name.into(), text.as_str().into());
        }
    }
    let mut edits = Vec::new();
    for stand_in in &found.stand_ins {
        let value = filled(stand_in, placeholders);
        match stand_in.target.clone() {
            Target::Setting(file, keys) => edits.push(SettingsEdit { file, keys, value }),
            Target::Variable(name) if is_passed(&name) => {}
            Target::Variable(name) => {
                let text =
                    value.as_ref().and_then(Value::as_str).filter(|_| own_rule(&name).is_none());
                placeholders.variables.extend(text.map(|text| (name.clone(), text.into())));
                placeholders.withheld.push(name.into());
            }
        }
    }
    for (name, file, keys) in &found.places {
        // The supervisor talks to the proxy. Left in the settings, each of these would replace
        // what the jail is given.
        let is_proxy = name.to_ascii_uppercase().ends_with("_PROXY")
            && judge.rule_for(name.as_bytes()).is_some_and(|rule| rule.blocks)
            && policy.network.mode.value != Mode::Host;
        let is_ours = placeholders.variables.iter().any(|(own, _)| own == name)
            || placeholders.withheld.iter().any(|own| own == name.as_str())
            || (is_passed(name) && placeholders.from_files.contains_key(OsStr::new(name)));
        if is_proxy || is_ours {
            edits.push(SettingsEdit { file: file.clone(), keys: keys.clone(), value: None });
        }
    }
    edits
}

/// `None` if one of its keys is neither brokered nor passed.
fn filled(stand_in: &StandIn, placeholders: &Placeholders) -> Option<Value> {
    let mut template = stand_in.template.clone();
    for name in &stand_in.keys {
        let brokered = placeholders.variables.iter().find(|(own, _)| own == name);
        let passed = || {
            let is_withheld = placeholders.withheld.iter().any(|own| own == name.as_str());
            placeholders.from_files.get(OsStr::new(name)).filter(|_| !is_withheld)?.to_str()
        };
        let value = brokered.map(|(_, placeholder)| placeholder.as_str()).or_else(passed)?;
        let texts = match &mut template {
            Value::Array(items) => items.as_mut_slice(),
            one => std::slice::from_mut(one),
        };
        for text in texts {
            *text = text.as_str()?.replace(&format!("{{{name}}}"), value).into();
        }
    }
    Some(template).filter(|template| !template.is_null())
}

/// Names the variables that stay outside for their looks alone, where the agent may need them,
/// and gives the profile's hints.
pub fn advise(host: &Host, policy: &Policy, placeholders: &mut Placeholders) {
    let judge = policy.env.judge();
    let is_given = |name: &str| {
        placeholders.variables.iter().any(|(own, _)| own == name)
            || policy.env.settings().any(|(own, _)| own == name)
    };
    let verdict = |name: &OsStr, value: &OsStr| {
        judge.decide(name.as_encoded_bytes(), value.as_encoded_bytes())
    };
    let (mut advice, mut notices) = (Vec::new(), Vec::new());
    for agent in &policy.agents {
        let dropped = host.variables.iter().filter(|(name, value)| {
            let (bytes, value_bytes) = (name.as_encoded_bytes(), value.as_encoded_bytes());
            matches!(verdict(name, value), Verdict::SecretName | Verdict::SecretValue)
                && (matches_any(&agent.keys.reads, bytes)
                    || may_only_look_secret(bytes, value_bytes))
                && !is_given(&name.to_string_lossy())
                && !placeholders.withheld.contains(name)
        });
        advice.extend(dropped.map(|(name, _)| {
            format!(
                "{0} looks secret, so {1} does not get it; --env {0} passes it, and --secret {0}=HOST brokers it",
                escaped(name),
                escaped(&agent.name)
            )
        }));
        let arrives = |name: &String| {
            let passes = |value| verdict(name.as_ref(), value).passes();
            is_given(name) || host.variable(name).is_some_and(passes)
        };
        for hint in agent.keys.hint.iter().filter(|hint| applies(host, hint)) {
            if !hint.unless.iter().any(arrives) {
                let told = if hint.when.is_empty() { &mut advice } else { &mut notices };
                told.push(escaped(&hint.say).to_string());
            }
        }
    }
    placeholders.advice.extend(advice);
    placeholders.notices.extend(notices);
}

fn applies(host: &Host, hint: &Hint) -> bool {
    let is_on = |name: &String| {
        host.variable(name)
            .is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    };
    let is_installed = |name: &String| {
        expand(name, &host.variables).is_ok_and(|name| host.programs(&name).next().is_some())
    };
    (hint.when.is_empty() || hint.when.iter().any(is_on))
        && !hint.unless_program.iter().any(is_installed)
}
