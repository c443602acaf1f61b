//! Decides which variables enter a jail.

use std::{cell::LazyCell, collections::BTreeMap, ffi::OsString};

use serde::{Deserialize, Serialize};

use super::{
    secrets::{is_plain_value, is_secret_name, is_secret_value},
    source::{Authority, Source, Sourced},
    wildcard::{glob_matches, matches_any},
};

include!(concat!(env!("OUT_DIR"), "/variables.rs"));

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Environment {
    pub rules: Vec<VariableRule>,
    /// A job inherits these from the jail that submits it.
    #[serde(skip)]
    pub set: BTreeMap<OsString, Sourced<OsString>>,
    /// Whether only a minimal set, and what a rule passes, is inherited.
    pub clean: Sourced<bool>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct VariableRule {
    /// A name, in which `*` stands for any run of characters.
    pub pattern: String,
    pub blocks: bool,
    pub source: Source,
}

/// Why a variable of the host does or does not enter.
#[derive(Clone, Copy, Debug)]
pub enum Verdict<'a> {
    Ordinary,
    ByRule(&'a VariableRule),
    SecretName,
    SecretValue,
    NotMinimal,
}

impl Verdict<'_> {
    pub fn passes(self) -> bool {
        matches!(self, Self::Ordinary | Self::ByRule(VariableRule { blocks: false, .. }))
    }
}

impl VariableRule {
    /// Blocking ignores letter case, so that no spelling slips past it. Passing is exact.
    fn matches(&self, name: &[u8]) -> bool {
        let pattern = self.pattern.as_bytes();
        match (self.blocks, pattern.contains(&b'*')) {
            (false, _) => glob_matches(pattern, name),
            (true, false) => pattern.eq_ignore_ascii_case(name),
            (true, true) => glob_matches(&pattern.to_ascii_uppercase(), &name.to_ascii_uppercase()),
        }
    }

    fn rank(&self) -> impl Ord + use<> {
        let stars = self.pattern.matches('*').count();
        self.source.rank(self.blocks, (stars == 0, self.pattern.len() - stars))
    }
}

/// The rules, arranged so that a name is compared only with the patterns and with its own.
pub struct Judge<'a> {
    environment: &'a Environment,
    by_name: BTreeMap<Vec<u8>, Vec<(usize, &'a VariableRule)>>,
}

impl<'a> Judge<'a> {
    pub fn rule_for(&self, name: &[u8]) -> Option<&'a VariableRule> {
        let keys = [&name.to_ascii_uppercase()[..], b"*"].map(|key| self.by_name.get(key));
        let rules = keys.into_iter().flatten().flatten().filter(|(_, rule)| rule.matches(name));
        rules.max_by_key(|(place, rule)| (rule.rank(), *place)).map(|(_, rule)| *rule)
    }

    pub fn decide(&self, name: &[u8], value: &[u8]) -> Verdict<'a> {
        if let Some(rule) = self.rule_for(name) {
            Verdict::ByRule(rule)
        } else if is_secret_name(name) && !is_harmless(name, value) {
            Verdict::SecretName
        } else if is_secret_value(value) && !is_harmless(name, value) {
            Verdict::SecretValue
        } else if self.environment.clean.value && !matches_any(MINIMAL, name) {
            Verdict::NotMinimal
        } else {
            Verdict::Ordinary
        }
    }
}

/// Whether this is one of the variables that every jail needs.
pub fn is_minimal(name: &str) -> bool {
    matches_any(MINIMAL, name)
}

/// A proxy on this machine leads beyond it, so its password is a secret.
fn is_harmless(name: &[u8], value: &[u8]) -> bool {
    let is_proxy_login = name.to_ascii_uppercase().ends_with(b"PROXY") && value.contains(&b'@');
    is_plain_value(value) && !is_proxy_login
}

impl Environment {
    pub fn judge(&self) -> Judge<'_> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (place, rule) in self.rules.iter().enumerate() {
            let key = if rule.pattern.contains('*') { "*" } else { &rule.pattern };
            by_name.entry(key.as_bytes().to_ascii_uppercase()).or_default().push((place, rule));
        }
        Judge { environment: self, by_name }
    }

    /// What `set` gives, less what a rule with at least as much say blocks.
    pub fn settings(&self) -> impl Iterator<Item = (&OsString, &Sourced<OsString>)> {
        let judge = LazyCell::new(|| self.judge());
        self.set.iter().filter(move |(name, setting)| {
            let name = name.as_encoded_bytes();
            let own = setting.source.rank(false, (true, name.len()));
            !judge.rule_for(name).is_some_and(|rule| {
                rule.blocks
                    && rule.source.authority != Authority::BuiltIn
                    && rule.source.rank(true, (!rule.pattern.contains('*'), name.len())) > own
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_more_exact_rule_wins() {
        let rule = |pattern: &str, blocks, source| VariableRule {
            pattern: pattern.into(),
            blocks,
            source,
        };
        let rules = vec![
            rule("APP_*", false, Source::user("")),
            rule("app_inner_*", true, Source::user("")),
            rule("APP_SOCKET", true, Source::default()),
            rule("DISPLAY", true, Source::default()),
            rule("DISPLAY", false, Source::user("")),
        ];
        let environment = Environment { rules, ..Environment::default() };
        let passes = |name: &str| environment.judge().decide(name.as_bytes(), b"x").passes();
        assert!(passes("APP_TOKEN") && passes("DISPLAY") && passes("EDITOR"));
        assert!(!passes("APP_INNER_X") && !passes("APP_SOCKET") && !passes("OTHER_TOKEN"));
    }
}
