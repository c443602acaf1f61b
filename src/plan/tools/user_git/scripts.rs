//! Finds the secrets that are written into a script, and tells them from code that only names one.

use super::cleaning::{passes_login, passes_secret};
use crate::policy::secrets::{is_plain_value, is_secret_name, redact};

const QUOTES: [char; 2] = ['"', '\''];
/// A shorter "key" is that of a sort or a table.
const SHORTEST_KEY: usize = 8;
/// A name that ends so says where a secret is, or what one looks like.
const POINTING_ENDINGS: [&str; 6] = ["_FILE", "_PATH", "_DIR", "_PATTERN", "_PATTERNS", "_REGEX"];

/// Whether a text holds a token, a password or a private key. A hook that searches for private keys
/// names their header too, but not at the start of a line.
pub fn has_secret(content: &[u8]) -> bool {
    let is_secret = |line: &[u8]| {
        let names_header = line.windows(11).skip(1).any(|part| part == b"-----BEGIN ");
        (!names_header && redact(line) != line) || gives_secret(&String::from_utf8_lossy(line))
    };
    !content.contains(&0) && content.split(|&byte| byte == b'\n').any(is_secret)
}

/// Whether a line gives a literal value to a secret's name, to such an option, or to a login.
fn gives_secret(line: &str) -> bool {
    let words: Vec<_> = line.split_whitespace().collect();
    let is_option = |pair: &[&str]| {
        let is_reference = pair[1].trim_start_matches(QUOTES).starts_with('$');
        pair[0].starts_with("--")
            && !pair[0].contains('=')
            && !is_reference
            && (pair[0] != "--key" || pair[1].len() >= SHORTEST_KEY)
            && passes_secret(&pair.join(" "))
    };
    let is_netrc = |part: &[&str]| part[0] == "login" && part[2] == "password";
    line.match_indices(['=', ':']).any(|(at, sign)| assigns(&line[..at], sign, &line[at + 1..]))
        || words.windows(2).any(is_option)
        || (words.contains(&"machine") && words.windows(4).any(is_netrc))
        || passes_login(line)
}

/// Judges one `=` or `:` by the text on its two sides.
fn assigns(left: &str, sign: &str, right: &str) -> bool {
    let named = left.trim_end().trim_end_matches(['"', '\'', '\\', ']']);
    let before = named.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || "_-".contains(c));
    let name = &named[before.len()..];
    let upper = name.to_ascii_uppercase();
    if !is_secret_name(name.as_bytes()) || POINTING_ENDINGS.iter().any(|it| upper.ends_with(it)) {
        return false;
    }
    // As in `${TOKEN:-value}`, `TOKEN := value` and `token => "value"`.
    let default = right.strip_prefix(['-', '=']).filter(|_| sign == ":");
    let rest = default.or(right.strip_prefix('>')).unwrap_or(right).trim_start();
    let is_spaced = right.starts_with(char::is_whitespace);
    let quoted = rest.strip_prefix('\\').unwrap_or(rest).strip_prefix(QUOTES);
    let rest = quoted.unwrap_or(rest);
    let schemes = ["Bearer ", "bearer ", "Basic ", "basic ", "Token ", "token "];
    let after_scheme = schemes.iter().find_map(|scheme| rest.strip_prefix(scheme));
    let ends_value = |c: char| {
        c.is_whitespace() || QUOTES.contains(&c) || (quoted.is_none() && ";&,)}".contains(c))
    };
    let value = after_scheme.unwrap_or(rest).split(ends_value).next().unwrap_or_default();
    // As in `key="user.email"` and `JIRA_KEY=PROJ`.
    let is_label = match name {
        "key" => !value.contains(|c: char| c.is_ascii_digit()),
        _ => {
            upper.ends_with("_KEY")
                && value.len() < SHORTEST_KEY
                && value.chars().all(|c| c.is_ascii_uppercase())
        }
    };
    if is_label || !is_literal(value) {
        return false;
    }
    if quoted.is_some() || default.is_some() || after_scheme.is_some() {
        return true;
    }
    if value.contains(['(', '[']) {
        return false;
    }
    // What is left may be prose, as in `Found a secret: remove it`, or code, as in `key=len`.
    let most_hyphens = usize::from(sign == ":");
    let could_be_word =
        !value.contains(|c: char| c.is_ascii_digit()) && value.matches('-').count() <= most_hyphens;
    // A message goes on after its first word, or starts with a tool's name, as in `git-secrets: ok`.
    let is_last = rest[value.len()..].chars().next().is_none_or(|c| !c.is_whitespace());
    let is_field = name.contains(['-', '_']) && !upper.ends_with("SECRETS");
    !could_be_word
        || match sign {
            ":" => (is_field && is_last) || (before.trim().is_empty() && rest == value),
            _ if is_spaced => value.len() >= 8 && value.chars().all(|c| c.is_ascii_alphabetic()),
            _ => value.rsplit('.').next() != Some(name),
        }
}

/// Whether a value is neither a reference, a path, a switch nor a pattern to search for.
fn is_literal(value: &str) -> bool {
    let is_choice = value.contains('|')
        && value.chars().all(|c| c.is_ascii_alphabetic() || "|_-()".contains(c));
    let is_pattern =
        is_choice || ["A-Z", "a-z", "0-9]", ".*", "\\s"].iter().any(|it| value.contains(it));
    let is_long_number = value.len() >= 8 && value.bytes().all(|byte| byte.is_ascii_digit());
    value.starts_with(|c: char| c.is_alphanumeric() || "!@#_+".contains(c))
        && !is_pattern
        && (is_long_number || !is_plain_value(value.as_bytes()))
}
