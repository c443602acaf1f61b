//! Decides whether one of the user's git settings may enter the jail.

use crate::{
    host::{git::config::Setting, packages::without_logins},
    policy::secrets::{is_secret_name, is_secret_value},
};

include!(concat!(env!("OUT_DIR"), "/git_settings.rs"));

/// A run of this many letters and digits is taken for a key.
const KEY_LENGTH: usize = 24;

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// With any login taken out of its addresses.
    Keep(Setting),
    Signing,
    Login,
    Secret,
    HostOnly,
}

pub fn is_signing(setting: &Setting) -> bool {
    setting.is_among(SIGNING) && setting.is_on()
}

/// Whether the setting is one that reveals nothing, from whichever file it is taken.
pub fn is_plain(setting: &Setting) -> bool {
    setting.is_among(PLAIN)
}

pub fn judge(setting: &Setting) -> Verdict {
    let clean = Setting { key: setting.key.clone(), value: without_logins(&setting.value) };
    if is_signing(setting) {
        Verdict::Signing
    } else if setting.is_among(HOST_ONLY) {
        Verdict::HostOnly
    } else if setting.is_among(LOGINS) {
        Verdict::Login
    } else if holds_secret(&clean) {
        Verdict::Secret
    } else {
        Verdict::Keep(clean)
    }
}

fn holds_secret(setting: &Setting) -> bool {
    let Setting { key, value } = setting;
    if *key != without_logins(key) || [key, value].iter().any(|it| is_secret_value(it.as_bytes())) {
        return true;
    }
    if passes_secret(key) || passes_secret(value) || passes_login(value) {
        return true;
    }
    let is_switch = ["true", "false", "yes", "no", "on", "off", "0", "1", ""].contains(&&**value);
    if is_switch || setting.is_among(FREE_NAMES) {
        return false;
    }
    let (section, name) = (key.split('.').next(), key.rsplit('.').next());
    section.into_iter().chain(name).any(|part| is_secret_name(part.as_bytes()))
        || (setting.is_among(SECRET_NAMES) && !setting.is_among(&["*.sortkey"]))
        || [key, value].iter().any(|text| has_random_word(text))
}

/// Whether a command or an address gives a literal value to a secret's name, as in `--token=x`,
/// `--token x`, `API_KEY=x` or `X-Api-Key: x`.
pub fn passes_secret(text: &str) -> bool {
    let is_literal = |value: &str| value.starts_with(|c: char| c.is_ascii_alphanumeric());
    let words = text.split(|c: char| c.is_whitespace() || "'\"?&;".contains(c));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    words.iter().enumerate().any(|(place, word)| {
        let next = words.get(place + 1).copied().unwrap_or_default();
        match word.split_once('=') {
            Some((name, "")) => is_secret_name(name.as_bytes()) && is_literal(next),
            // A dotted name is one of a tool's settings, as in `git -c credential.helper=store`.
            Some((name, value)) => {
                is_secret_name(name.rsplit('.').next().unwrap_or(name).as_bytes())
                    && is_literal(value)
            }
            None => {
                let last_part = word.rsplit('-').next().unwrap_or(word);
                (word.starts_with("--") || word.ends_with(':'))
                    && is_secret_name(last_part.as_bytes())
                    && !last_part.ends_with("keys")
                    && is_literal(next)
            }
        }
    })
}

/// Whether a command has a literal login, as in `curl -u me:password`. A key may stand alone before
/// the colon. Two numbers, or one name twice, are a user and a group.
pub fn passes_login(text: &str) -> bool {
    let words = text.split(|c: char| c.is_whitespace() || "'\",\\".contains(c));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    let is_option = |word: &str| match word.strip_prefix("--") {
        Some(name) => ["user", "proxy-user"].contains(&name),
        None => word.starts_with('-') && word.ends_with(['u', 'U']),
    };
    let is_login = |word: &str| {
        word.split_once(':').is_some_and(|(user, password)| {
            let secret = if password.is_empty() { user } else { password };
            !user.starts_with(['-', '+'])
                && !secret.is_empty()
                && user != password
                && !secret.starts_with(['$', '`', '{'])
                && !secret.starts_with("//")
                && [user, password].iter().any(|part| part.parse::<u32>().is_err())
        })
    };
    let has_attached = |word: &&str| {
        let options = ["--user=", "--proxy-user=", "-u", "-U"];
        options.iter().find_map(|option| word.strip_prefix(option)).is_some_and(is_login)
    };
    words.iter().any(has_attached)
        || words.windows(2).any(|pair| is_option(pair[0]) && is_login(pair[1]))
}

/// Paths are passed over, as those of package stores hold hashes.
fn has_random_word(text: &str) -> bool {
    let words = text.split(|c: char| c.is_whitespace() || "'\"!".contains(c));
    let runs = words
        .filter(|word| !word.starts_with(['/', '~']))
        .flat_map(|word| word.split(|c: char| !c.is_ascii_alphanumeric()));
    runs.filter(|run| run.len() >= KEY_LENGTH).any(|run| run.contains(|c: char| c.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_settings_are_kept_and_secrets_are_not() {
        for (key, value) in [
            ("alias.pass", "!pass git"),
            ("alias.root", "diff 4b825dc642cb6eb9a060e54bf8d69288fbee4904"),
            ("alias.api", "!GH_TOKEN=$(cat token) gh api"),
            ("interactive.singlekey", "true"),
            ("filter.nb.clean", "/nix/store/9a8b7c6d5e4f3a2b1c0d9e8f7a6b5c4d-nb/bin/nb -t"),
            ("filter.nb.clean", "nbstripout --extra-keys metadata.kernelspec"),
            ("filter.nb.extrakeys", "metadata.kernelspec"),
            ("diff.json.textconv", "jq --sort-keys ."),
            ("url.git@forge.test:.insteadof", "https://forge.test/"),
            ("secrets.providers", "git secrets --aws-provider"),
        ] {
            let setting = Setting::new(key, value);
            assert_eq!(judge(&setting), Verdict::Keep(setting.clone()));
        }
        for (key, value) in [
            ("github.token", "x"),
            ("sendemail.work.smtppass", "x"),
            ("jira.apikey", "x"),
            ("token.forge", "x"),
            ("tool.id", "9a8b7c6d5e4f3a2b1c0d9e8f7a6b5c4d"),
            ("alias.api", "!GH_TOKEN=x gh api"),
            ("alias.api", "!tool --api-token 'x'"),
            ("alias.api", "!curl -H \"X-Api-Key: x\" https://forge.test"),
            ("lfs.url", "https://forge.test/lfs?access_token=x"),
            ("url.https://x@forge.test/.insteadof", "forge:"),
        ] {
            assert_eq!(judge(&Setting::new(key, value)), Verdict::Secret, "{key} {value}");
        }
    }
}
