//! The user's package-manager settings: the registries that they name, and copies for a jail.
//!
//! The files are INI, TOML and YAML. All are read line by line, which is enough to find URLs and
//! to leave settings out, and cannot fail on a dialect.
//!
//! They may be read before the jail's init is forked. So each buffer that can hold a token is
//! wiped, and is never grown, which would leave a copy in the heap that init inherits.

use std::{collections::BTreeSet, path::PathBuf};

use rustix::fs::FileType;
use secrecy::zeroize::Zeroizing;

use super::{Host, taint::Taint};
use crate::policy::{
    expand::expand,
    hosts::{HostPattern, Hosts},
    secrets::{is_secret_name, is_secret_value},
    wildcard::matches_any,
};

include!(concat!(env!("OUT_DIR"), "/packages.rs"));

#[derive(Default)]
pub struct Packages {
    pub registries: BTreeSet<HostPattern>,
    /// Each file's path in a jail, and its text less the secrets.
    pub copies: Vec<(PathBuf, String)>,
}

impl Packages {
    pub fn read(host: &Host, taint: &Taint) -> Self {
        let mut packages = Self::default();
        let listed = SETTINGS.iter().filter_map(|entry| {
            let (from, to) = entry.split_once(" => ").unzip();
            let from = expand(from.unwrap_or(entry), &host.variables).ok()?;
            Some((
                from,
                to.and_then(|to| expand(to, &host.variables).ok()).map(|to| host.home.join(to)),
            ))
        });
        let named = SETTINGS_VARIABLES.iter().filter_map(|name| host.variable(name));
        for (from, to) in listed.chain(named.map(|path| (path.into(), Some(path.into())))) {
            // A jail that wrote one of these files could otherwise allow itself a host.
            let Some(real) = taint.trusted(&from) else { continue };
            let is_file = host.paths.resolve(&real).is(FileType::RegularFile);
            let bytes = is_file.then(|| std::fs::read(&real).ok()).flatten().unwrap_or_default();
            let bytes = Zeroizing::new(bytes);
            let original = str::from_utf8(&bytes).unwrap_or_default();
            let text = without_secrets(original);
            let has_secret = || {
                original.lines().any(|line| {
                    line != *Zeroizing::new(without_logins(line))
                        || keys(line).any(|key| is_secret_name(key.as_bytes()))
                })
            };
            let to = to.or_else(|| has_secret().then(|| real.to_path_buf()));
            packages.registries.extend(text.lines().flat_map(registries));
            packages.copies.extend(to.map(|to| (to, text)));
        }
        for (_, value) in
            host.variables.iter().filter(|(name, _)| names_registry(name.as_encoded_bytes()))
        {
            packages.registries.extend(registries(&without_logins(&value.to_string_lossy())));
        }
        packages
    }
}

/// Whether a variable's value is the URL of a registry.
pub fn names_registry(variable: &[u8]) -> bool {
    matches_any(REGISTRY_VARIABLES, variable.to_ascii_uppercase())
}

/// The hosts of the web URLs in a text.
fn registries(text: &str) -> impl Iterator<Item = HostPattern> {
    let words = text.split(|c: char| c.is_whitespace() || ",|\"'".contains(c));
    words.filter_map(|word| {
        let start = word.find("https://").or_else(|| word.find("http://"))?;
        let pattern: HostPattern = word[start..].parse().ok()?;
        let is_one = match &pattern.hosts {
            Hosts::Network(range) => range.prefix_len() == range.max_prefix_len(),
            hosts => matches!(hosts, Hosts::Name(_)),
        };
        is_one.then_some(pattern)
    })
}

/// Leaves out comments, secret and dropped settings with what is indented below them, and the
/// logins in URLs.
fn without_secrets(text: &str) -> String {
    let mut clean = String::new();
    let mut dropped_at = None;
    for line in text.trim_start_matches('\u{feff}').lines() {
        let (content, depth) = (line.trim(), line.len() - line.trim_start().len());
        let is_below = |at| depth > at || (depth == at && content.starts_with("- "));
        if content.is_empty() || content.starts_with(['#', ';']) || dropped_at.is_some_and(is_below)
        {
            continue;
        }
        let line = Zeroizing::new(without_logins(line.split(" #").next().unwrap_or(line)));
        let is_dropped = keys(&line).any(is_dropped_key) || is_secret_value(line.as_bytes());
        dropped_at = is_dropped.then_some(depth);
        if !is_dropped {
            clean.extend([line.trim_end(), "\n"]);
        }
    }
    clean
}

/// The word before each `=`, and before each `:` that starts a YAML value.
fn keys(line: &str) -> impl Iterator<Item = &str> {
    let is_yaml = |at: usize| line[at + 1..].chars().next().is_none_or(char::is_whitespace);
    let ends = line.char_indices().filter(move |&(at, c)| c == '=' || (c == ':' && is_yaml(at)));
    ends.filter_map(|(at, _)| line[..at].trim_end().rsplit([' ', '{', ',', '?', '&']).next())
}

fn is_dropped_key(key: &str) -> bool {
    // The host in npm's `//host/:_authToken` and a scope's name say nothing.
    let name = key.trim_matches(['"', '\'']).rsplit('/').next().unwrap_or(key);
    let lower = name.to_ascii_lowercase();
    !KEPT_KEYS.contains(&lower.as_str())
        && (is_secret_name(name.as_bytes()) || matches_any(DROPPED_KEYS, &lower))
}

/// Takes `user:password@`, and conda's `/t/TOKEN`, out of each URL.
pub fn without_logins(text: &str) -> String {
    let mut parts = text.split("://");
    let mut clean = String::with_capacity(text.len());
    clean.push_str(parts.next().unwrap_or_default());
    for part in parts {
        let end =
            part.find(|c: char| c.is_whitespace() || "\"'/".contains(c)).unwrap_or(part.len());
        let (authority, mut rest) = part.split_at(end);
        if let Some(token) = rest.strip_prefix("/t/") {
            rest = token.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '-');
        }
        let keeps_user = clean.ends_with("ssh") && !authority.contains(':');
        let host = authority.rsplit('@').next().filter(|_| !keeps_user).unwrap_or(authority);
        clean.extend(["://", host, rest]);
    }
    clean
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_dialect_keeps_its_mirror_and_loses_its_secrets() {
        let text = "\
            # old: SECRET\nregistry=https://a.lab/\n//a.lab/:_authToken=SECRET\n_auth = SECRET\n\
            index-url = https://me:SECRET@b.lab:8443/simple\nproxy = http://proxy.lab\n\
            channels:\n  - https://c.lab/t/SECRET/main\nproxy_servers:\n  https: http://proxy.lab\n\
            scope = { url = \"https://d.lab\", token = \"SECRET\" }\nGOPROXY=https://e.lab,direct\n";
        let clean = without_secrets(text);
        assert!(!clean.contains("SECRET") && !clean.contains("proxy.lab"), "{clean}");
        assert!(clean.contains("  - https://c.lab/main\n"), "{clean}");
        let found: Vec<_> = clean.lines().flat_map(registries).map(String::from).collect();
        assert_eq!(found, ["a.lab", "b.lab:8443", "c.lab", "e.lab"]);
    }

    proptest! {
        #[test]
        fn no_login_survives(user in "[a-z]{0,4}", password in "[A-Z@:%]{1,8}", noise in "[a-z =:é]{0,9}") {
            let clean = without_secrets(&format!("{noise} https://{user}:{password}@a.lab/x"));
            prop_assert!(!clean.contains(|c: char| c.is_ascii_uppercase() || c == '@'), "{}", clean);
        }
    }
}
