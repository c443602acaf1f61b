//! Answers one question: what may a jail, a record or Slurm be told?
//!
//! None of them gets a secret's value. A jail also learns nothing of what the host holds beyond
//! its view: not which variables are set, which credentials exist, or where a link leads.

use std::ffi::{OsStr, OsString};

use super::broker::Broker;
use crate::{
    host::{Host, packages::without_logins},
    plan::Plan,
    policy::{
        Policy,
        files::{Access, FileRule},
        secrets::{REDACTED, is_secret_name, is_secret_value, redact},
    },
};

/// The launcher's variables that Slurm's own commands need.
pub const SLURM_BASE: [&str; 8] = [
    "HOME",
    "USER",
    "LOGNAME",
    "LANG",
    "TZ",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_SACK_SOCKET",
];

/// Who asks `explain`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    User,
    Jail,
}

impl Audience {
    /// The host's variables, if their names may be listed.
    pub fn host_variables(self, host: &Host) -> impl Iterator<Item = (&OsString, &OsString)> {
        host.variables.iter().filter(move |_| self == Self::User)
    }

    /// The host's value of a variable, for a verdict on it. To a jail, one that was kept out
    /// looks unset.
    pub fn host_variable<'a>(
        self,
        host: &'a Host,
        plan: &Plan,
        name: &str,
    ) -> Option<&'a OsString> {
        let name = OsStr::new(name);
        let may_know = self == Self::User || plan.command.environment.contains_key(name);
        host.variables.get(name).filter(|_| may_know)
    }

    /// The `hide` rules to list. A jail gets them as they were written, because an untrusted
    /// project could otherwise have a link resolved, or a pattern matched, anywhere on the host.
    pub fn hide_rules<'a>(
        self,
        host: &Host,
        policy: &'a Policy,
        plan: &'a Plan,
    ) -> Vec<&'a FileRule> {
        let hides = |rule: &&FileRule| rule.access == Access::Hide;
        match self {
            Self::Jail => policy
                .files
                .iter()
                .filter(hides)
                .filter(|rule| !rule.source.is_built_in())
                .collect(),
            Self::User => plan
                .rules
                .iter()
                .filter(hides)
                .filter(|rule| plan.rules.decide(&rule.path) == Some(rule))
                .filter(|rule| !rule.source.is_built_in() || host.paths.entry(&rule.path).is_ok())
                .collect(),
        }
    }
}

/// A rule or a note, without the value of any secret that the broker keeps outside.
pub fn text(broker: &Broker, text: &str) -> String {
    broker.withheld.iter().fold(text.into(), |text, secret| secret.redact(text))
}

/// A command line without its secrets: the broker's, whatever looks like a token, and the values
/// of options with a secret's name.
pub fn command(broker: &Broker, arguments: &[OsString]) -> Vec<String> {
    let is_name = |name: &str| !name.contains(' ') && is_secret_name(name.as_bytes());
    let mut follows_name = false;
    let clean = |argument: &OsString| {
        let word = text(broker, &argument.to_string_lossy());
        let is_option = word.starts_with('-');
        let is_value = follows_name && !is_option;
        follows_name = is_option && !word.contains('=') && is_name(&word);
        let redacted = redact(word.as_bytes());
        match word.split_once('=') {
            _ if is_value => REDACTED.into(),
            Some((name, _)) if is_name(name) => format!("{name}={REDACTED}"),
            _ if *redacted == *word.as_bytes() && is_secret_value(&redacted) => REDACTED.into(),
            _ => String::from_utf8_lossy(&redacted).into_owned(),
        }
    };
    arguments.iter().map(clean).collect()
}

/// The launcher's variables that a job's payload carries, from which a node plans its jail.
/// Slurm stores them. So they are those that the jail got and a few of our own, less any secret.
pub fn variables_for_node<'a>(
    host: &'a Host,
    policy: &'a Policy,
    plan: &'a Plan,
) -> impl Iterator<Item = (&'a OsString, &'a OsString)> {
    host.variables.iter().filter(|(name, value)| {
        let (upper, text) = (name.to_string_lossy().to_uppercase(), value.to_string_lossy());
        let is_proxy = upper.contains("_PROXY");
        let is_needed = plan.command.environment.contains_key(*name)
            || SLURM_BASE.iter().any(|base| name == base)
            || upper.contains("XDG_")
            || is_proxy;
        // A URL's user may be a token, and a proxy's address may lack the scheme.
        let has_login = without_logins(&text) != text || (is_proxy && text.contains('@'));
        is_needed && !has_login && !is_secret_variable(policy, name, value)
    })
}

/// The values of the secrets that the user passed into the jail, which its jobs must not hand to Slurm.
pub fn passed_secrets<'a>(
    host: &'a Host,
    policy: &'a Policy,
    plan: &'a Plan,
) -> impl Iterator<Item = &'a OsString> {
    let set = policy.env.settings().map(|(name, setting)| (name, &setting.value));
    // What the user passed by name may come from an agent's own file.
    let is_named = |name: &OsString| {
        policy.env.rules.iter().any(|rule| !rule.blocks && *rule.pattern == *name)
    };
    let named = plan
        .command
        .environment
        .iter()
        .filter(move |(name, _)| is_named(name) && !host.variables.contains_key(*name));
    let passed = host.variables.iter().chain(set).chain(named).filter(|(name, value)| {
        is_secret_variable(policy, name, value)
            && plan.command.environment.get(*name) == Some(value)
    });
    passed.map(|(_, value)| value)
}

fn is_secret_variable(policy: &Policy, name: &OsStr, value: &OsStr) -> bool {
    policy.secrets.iter().any(|rule| rule.variables.iter().any(|own| **own == *name))
        || is_secret_name(name.as_encoded_bytes())
        || is_secret_value(value.as_encoded_bytes())
}
