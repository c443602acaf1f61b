//! Blanks out the secrets in a text: those known by their shape, and those that follow a secret's
//! name, as in `API_KEY=…`, `"token": "…"` and `--password …`.

use std::{borrow::Cow, ops::Range};

use crate::policy::secrets::{REDACTED, is_secret_name, redact};

#[derive(Clone, Copy, PartialEq)]
pub enum Strictness {
    /// Instructions, scripts and conversations, which are full of `key=name`. A value must look
    /// generated, or be given to a password's name in quotes or as a variable.
    Prose,
    /// A string in the settings, such as a command or a URL. Any value counts.
    Setting,
}

/// Gives the clean text, or nothing if it was clean. JSON stays valid.
pub fn scrub(text: &[u8], strictness: Strictness) -> Option<Vec<u8>> {
    let text = redact(text);
    let mut clean = Vec::new();
    let (mut done, mut start) = (0, 0);
    while start < text.len() {
        let end = start + run(&text[start..], is_in_name);
        match assigned_secret(&text, start..end, strictness) {
            Some(secret) => {
                clean.extend_from_slice(&text[done..secret.start]);
                clean.extend_from_slice(REDACTED.as_bytes());
                (done, start) = (secret.end, secret.end);
            }
            None => start = end + 1,
        }
    }
    (done > 0 || matches!(text, Cow::Owned(_))).then(|| [&clean, &text[done..]].concat())
}

/// Whether a value only says where a secret is: `$NAME`, `Bearer ${NAME}`, `{env:NAME}`,
/// `{file:PATH}`, a path, or a variable's bare name.
pub fn is_reference(value: &[u8]) -> bool {
    let is_variable = |name: &[u8]| {
        name.first().is_some_and(u8::is_ascii_uppercase)
            && name.iter().all(|b| b.is_ascii_uppercase() || b.is_ascii_digit() || *b == b'_')
    };
    match &value[scheme_length(value)..] {
        [b'$', b'{', name @ .., b'}'] => {
            let name = name.strip_prefix(b"env:").or(name.strip_suffix(b":-")).unwrap_or(name);
            name.iter().all(|&byte| is_in_name(byte))
        }
        [b'$', name @ ..] => is_variable(name),
        // Base64 can start with a slash too, but not without capitals.
        path @ ([b'/', ..] | [b'~' | b'.', b'/', ..]) => {
            !path.iter().any(u8::is_ascii_uppercase) && !is_generated(path)
        }
        [b'{', inner @ .., b'}'] => inner.starts_with(b"env:") || inner.starts_with(b"file:"),
        name => {
            is_variable(name) && name.contains(&b'_') && is_secret_name(name) && !is_generated(name)
        }
    }
}

/// The secret that follows the word at `name`, if there is one.
fn assigned_secret(
    text: &[u8],
    name: Range<usize>,
    strictness: Strictness,
) -> Option<Range<usize>> {
    let is_quote = |byte| b"\"'\\".contains(&byte);
    let (word, mut at) = (&text[name.clone()], name.end);
    let mut skip = |is_part: &dyn Fn(u8) -> bool| {
        let start = at;
        at += run(&text[at..text.len().min(at + 8)], is_part);
        &text[start..at]
    };
    if word.len() < 2 {
        return None;
    }
    skip(&is_quote);
    let is_spaced = !skip(&|byte| byte == b' ').is_empty();
    let sign = skip(&|byte| byte == b'=' || byte == b':');
    let is_option =
        is_spaced && sign.is_empty() && word.starts_with(b"--") && !word.starts_with(b"--no-");
    if !(sign.len() == 1 || is_option) {
        return None;
    }
    let is_tight = skip(&|byte| byte == b' ').is_empty() && !is_spaced;
    let quote = skip(&is_quote);
    // A lone backslash starts an escape such as `\n`, and the value has ended there.
    if quote.ends_with(b"\\") || !is_secret_name(word) {
        return None;
    }
    let scheme = scheme_length(&text[at..]);
    let start = at + scheme;
    let is_stated = is_option || (sign == b"=" && (is_tight || !quote.is_empty()));
    let upper = word.to_ascii_uppercase();
    let is_password = upper.ends_with(b"PASSWORD") || upper.ends_with(b"PASSWD");

    let is_certain = match strictness {
        Strictness::Setting => is_stated || scheme > 0 || word.contains(&b'-'),
        Strictness::Prose => is_password && (!quote.is_empty() || (is_stated && upper == word)),
    };
    let rest = &text[start..];
    let is_weak = matches!(word, b"key" | b"keys") && !text[..name.start].ends_with(b"?");
    let length = (is_certain.then(|| literal_length(rest, !quote.is_empty())).flatten())
        .or_else(|| generated_length(rest).filter(|_| !is_weak))?;
    (!rest.starts_with(REDACTED.as_bytes())).then_some(start..start + length)
}

/// The length of the value that a text starts with, unless that is a reference, a placeholder, the
/// next option, or the code after a closing quote.
fn literal_length(text: &[u8], is_quoted: bool) -> Option<usize> {
    let ends: &[u8] = if is_quoted { b"\"'\\\r\n" } else { b"\"'\\\r\n`&;) \t" };
    let value = &text[..run(text, |byte| !ends.contains(&byte))];
    (!b"$<{%-,:)]}+. ".contains(value.first()?) && !is_reference(value)).then_some(value.len())
}

/// The length of the generated value that a text starts with, unless that is a function's name.
fn generated_length(text: &[u8]) -> Option<usize> {
    let length = run(text, |byte| is_in_name(byte) || b"+/=.~".contains(&byte));
    let is_code = matches!(text.get(length), Some(b'(' | b'['));
    (!is_code && is_generated(&text[..length])).then_some(length)
}

/// Whether a value mixes letters and digits as no word, path or number does.
fn is_generated(value: &[u8]) -> bool {
    let is_mixed = |part: &[u8]| {
        let turns =
            part.windows(2).filter(|two| two[0].is_ascii_digit() != two[1].is_ascii_digit());
        part.len() >= 8 && turns.count() >= 3
    };
    value.split(|byte| !byte.is_ascii_alphanumeric() && !b"-+".contains(byte)).any(|part| {
        is_mixed(part) && part.iter().filter(|byte| byte.is_ascii_alphabetic()).count() >= 2
    })
}

/// The length of the word that precedes the secret in an `Authorization` header.
fn scheme_length(value: &[u8]) -> usize {
    let starts = |scheme: &&str| {
        value.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme.as_bytes()))
    };
    ["bearer ", "basic ", "token "].into_iter().find(starts).map_or(0, str::len)
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-'
}

fn run(text: &[u8], is_part: impl Fn(u8) -> bool) -> usize {
    text.iter().take_while(|&&byte| is_part(byte)).count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn scrubbed(text: &str, strictness: Strictness) -> Option<String> {
        let clean = String::from_utf8(scrub(text.as_bytes(), strictness)?).unwrap();
        Some(clean.replace(REDACTED, "#"))
    }

    #[test]
    fn prose_loses_its_secrets() {
        for (form, secret) in [
            ("use # here", "ghp_0123456789"),
            ("export LAB_API_KEY=#\n", "f3a9c27be41d"),
            (r##"{"out":"a\napi_key: \"#\"\n"}"##, "0b1c2d3e-aa11-4f00"),
            ("curl -H 'Authorization: Bearer #' host", "Zm9v0Ym4Fy+/x=="),
            ("https://host/?key=#&q=1", "a1b2c3d4e5"),
            ("PGPASSWORD=# psql", "swordfish"),
            ("password = \"#\"", "two words"),
        ] {
            assert_eq!(scrubbed(&form.replace('#', secret), Strictness::Prose).unwrap(), form);
        }
    }

    #[test]
    fn code_and_ordinary_prose_stay_as_they_are() {
        for text in [
            "items.sort(key=len); token = response2.token",
            "secret = b64decode(text); connect(password=password)",
            "TOKEN_URL = \"https://host/oauth2/v1/token\"",
            "export API_KEY=$LAB_KEY PGPASSWORD=\"$1\"",
            "Key: be brief. Pass --token when asked.",
            r#"{"input_tokens":123456789,"key":"a1b2c3d4e5","password":"","x":1}"#,
            r#"{"prompt":"Enter your password:","x":1}"#,
        ] {
            assert_eq!(scrubbed(text, Strictness::Prose), None, "{text}");
        }
    }

    #[test]
    fn in_a_setting_any_value_of_a_secret_name_goes() {
        for form in ["A_KEY=# run --token # x", "Authorization: Bearer #", "X-Api-Key: #"] {
            assert_eq!(scrubbed(&form.replace('#', "abc"), Strictness::Setting).unwrap(), form);
        }
        assert_eq!(
            scrubbed("A_KEY=$B run --no-auth x --key ~/id --auth -v", Strictness::Setting),
            None
        );
    }

    proptest! {
        #[test]
        fn scrubbed_json_is_still_json(
            texts in prop::collection::vec(
                "(password|PASSWORD|--token|a1b2c3d4|Bearer |[ =:\"'\\\\\n,é]){0,8}",
                4,
            )
        ) {
            let text = json!({&texts[0]: texts[1], &texts[2]: [texts[3], 1.5e30]}).to_string();
            if let Some(clean) = scrub(text.as_bytes(), Strictness::Prose) {
                prop_assert!(serde_json::from_slice::<Value>(&clean).is_ok(), "{text}");
            }
        }
    }
}
