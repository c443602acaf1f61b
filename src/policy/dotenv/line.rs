//! Judges one line alone.

use crate::policy::secrets::{holds_remote_password, holds_token, is_plain_value, is_secret_name};

const QUOTES: [char; 3] = ['"', '\'', '`'];
const HEADERS: [&str; 2] = ["authorization: basic ", "authorization: bearer "];

/// A line that holds a secret. Positions are offsets into it.
pub struct Secret {
    /// How much of the line's start may be shown.
    pub kept: usize,
    /// Where the values of its secret names start.
    pub values: Vec<usize>,
}

/// `NAME=` or `NAME:` anywhere in a line.
struct Assignment<'a> {
    name: &'a str,
    /// All that stands before the name.
    before: &'a str,
    /// The rest of the line, from the value's start.
    value: &'a str,
    has_colon: bool,
    is_spaced: bool,
}

/// Comments are judged too, as a setting that was commented out often holds an old key.
pub fn find_secret(line: &str, is_example: bool) -> Option<Secret> {
    let secret = assignments(line).filter(|it| it.is_secret() && !(is_example && it.is_first()));
    let secret = Vec::from_iter(secret);
    if secret.is_empty() && !holds_secret_value(line) {
        return None;
    }
    let values = Vec::from_iter(secret.iter().map(|it| line.len() - it.value.len()));
    // In `export A=1 TOKEN=x` the first setting can stay.
    let is_own_word =
        |it: &&Assignment| !it.has_colon && it.before.ends_with(' ') && !it.before.contains(QUOTES);
    let up_to_secret = secret.first().filter(is_own_word).map(|_| values[0]);
    let mut choices = up_to_secret.into_iter().chain([name_length(line)]);
    let kept = choices.find(|&kept| !holds_secret_value(&line[..kept])).unwrap_or(0);
    Some(Secret { kept, values })
}

/// The length of `export NAME=` at the line's start, or 0 if the line is no setting.
pub fn name_length(line: &str) -> usize {
    let first = assignments(line).next().filter(Assignment::is_first);
    first.map_or(0, |first| line.len() - first.value.len())
}

fn holds_secret_value(text: &str) -> bool {
    let lower = text.to_ascii_lowercase();
    let has_header = |header: &&str| lower.split(header).skip(1).any(|rest| !rest.starts_with('$'));
    holds_token(text.as_bytes())
        || holds_remote_password(text.as_bytes())
        || HEADERS.iter().any(has_header)
}

fn assignments(line: &str) -> impl Iterator<Item = Assignment<'_>> {
    line.match_indices(['=', ':']).filter_map(|(at, sign)| {
        let (left, right) = (&line[..at], &line[at + 1..]);
        let named = left.trim_end().trim_end_matches(['"', '\'', '\\']);
        let before = named.trim_end_matches(|c: char| c.is_alphanumeric() || "_.-".contains(c));
        let assignment = Assignment {
            name: &named[before.len()..],
            before,
            value: right.trim_start(),
            has_colon: sign == ":",
            is_spaced: right.starts_with(char::is_whitespace),
        };
        // Other colons belong to addresses, such as `auth:8080`.
        let is_assignment = !assignment.has_colon
            || assignment.is_spaced
            || named.len() < left.len()
            || right.starts_with(QUOTES)
            || (assignment.is_first() && !right.starts_with("//"));
        (is_assignment && !assignment.name.is_empty()).then_some(assignment)
    })
}

impl Assignment<'_> {
    /// Whether it is the setting with which the line starts.
    fn is_first(&self) -> bool {
        let is_margin = |c: char| c.is_whitespace() || c == '#' || c == '\u{feff}';
        let before = self.before.trim_start_matches(is_margin);
        before.strip_prefix("export").unwrap_or(before).trim_start().is_empty()
    }

    fn is_secret(&self) -> bool {
        is_secret_name(self.name.as_bytes()) && !self.is_prose() && !self.is_harmless()
    }

    /// As in `# Get your key: see the wiki`. One word after the colon could be the key itself.
    fn is_prose(&self) -> bool {
        let follows_word = self.before.trim_end().ends_with(char::is_alphanumeric);
        self.has_colon
            && self.before.trim_start().starts_with('#')
            && !self.value.starts_with(QUOTES)
            && (self.value.starts_with("https://")
                || (follows_word && self.value.trim_end().contains(' ')))
    }

    fn is_harmless(&self) -> bool {
        if self.is_spaced && self.value.starts_with('#') {
            return true;
        }
        // Within another value, as in JSON or a connection string, more characters end this one.
        let is_inner_end = |c: char| !self.is_first() && ",;&}\"'".contains(c);
        let (value, rest) = match self.value.chars().next() {
            Some(quote) if QUOTES.contains(&quote) => match self.value[1..].split_once(quote) {
                Some(parts) => parts,
                None => return false,
            },
            _ => {
                let reference = self.value.find('}').filter(|_| self.value.starts_with("${"));
                let from = reference.map_or(0, |at| at + 1);
                let length =
                    self.value[from..].find(|c: char| c.is_whitespace() || is_inner_end(c));
                self.value.split_at(length.map_or(self.value.len(), |length| from + length))
            }
        };
        let next_word = rest.split_whitespace().next();
        let has_ended = rest.starts_with(is_inner_end)
            || next_word.is_none_or(|word| {
                rest.starts_with(char::is_whitespace) && (word.starts_with('#') || is_setting(word))
            });
        has_ended && (is_plain_value(value.as_bytes()) || is_reference(value))
    }
}

fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn is_setting(word: &str) -> bool {
    word.split_once('=').is_some_and(|(name, _)| is_variable_name(name))
}

/// `${NAME}` and `$NAME` name a secret and are none. A password can start with `$` too, so the
/// second form must be in capitals and have no digit.
fn is_reference(value: &str) -> bool {
    let braced = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
    let is_capitals =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
    braced.is_some_and(is_variable_name) || value.strip_prefix('$').is_some_and(is_capitals)
}
