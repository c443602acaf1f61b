//! Takes the secrets out of a `.env` file.

use std::ffi::OsStr;

use super::secrets::{is_secret_name, is_secret_value};

pub const MARKER: &str = "secret-hidden-by-agent-sandbox";
/// In files with these endings a secret's name holds an example, and only the value counts.
const EXAMPLES: [&str; 4] = [".example", ".sample", ".template", ".dist"];

pub fn is_named(name: &OsStr) -> bool {
    name == ".env" || name.as_encoded_bytes().starts_with(b".env.")
}

/// The text with a marker for each secret, or `None` if it has none.
pub fn masked(file_name: &OsStr, text: &str) -> Option<String> {
    let is_example =
        EXAMPLES.iter().any(|ending| file_name.as_encoded_bytes().ends_with(ending.as_bytes()));
    let (mut clean, mut has_secret, mut rest) = (String::new(), false, text);
    while !rest.is_empty() {
        let (entry, after) = rest.split_at(entry_length(rest));
        rest = after;
        // A commented-out setting often holds an old key.
        let (start, value) = entry.split_at(entry.find(['=', ':']).map_or(0, |at| at + 1));
        let name = start.trim_end_matches(['=', ':', ' ']).trim_start_matches(['#', ' ', '\t']);
        let name = name.strip_prefix("export ").unwrap_or(name).trim();
        let bare = value.trim().trim_matches(['"', '\'']);
        let is_reference =
            bare.starts_with("${") && bare.ends_with('}') && !bare.contains(['-', '=']);
        let is_setting = !name.contains(' ') && !is_secret_value(start.as_bytes());
        let by_name = is_setting
            && !is_example
            && !bare.is_empty()
            && !is_reference
            && is_secret_name(name.as_bytes());
        if by_name || is_secret_value(entry.as_bytes()) {
            has_secret = true;
            clean.extend([
                if is_setting && !name.is_empty() && !value.starts_with("//") {
                    start
                } else {
                    "# "
                },
                MARKER,
                "\n",
            ]);
        } else {
            clean.push_str(entry);
        }
    }
    has_secret.then_some(clean)
}

/// A line, and those after it while a quote or a key's armour is open.
fn entry_length(text: &str) -> usize {
    let line_end = |from: usize| text[from..].find('\n').map_or(text.len(), |at| from + at + 1);
    let line = &text[..line_end(0)];
    let value = line.split_once('=').map_or("", |(_, value)| value.trim_start());
    let start = line.len() - value.len();
    let closed = match value.chars().next() {
        Some(quote @ ('"' | '\'' | '`')) => {
            let mut quotes = text[start + 1..].match_indices(quote).map(|(at, _)| start + 1 + at);
            quotes.find(|&at| quote != '"' || !text[..at].ends_with('\\'))
        }
        _ if line.contains("-----BEGIN") => text.find("-----END").or(Some(text.len())),
        _ => None,
    };
    closed.map_or(line.len(), line_end)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_file_without_secrets_is_left_alone() {
        assert_eq!(
            masked(".env".as_ref(), "# The key: none\nPORT=1\nAPI_KEY=\nTOKEN=${OTHER}\n"),
            None
        );
        assert_eq!(masked(".env.example".as_ref(), "API_KEY=change-me\n"), None);
    }

    proptest! {
        #[test]
        fn no_spelling_keeps_a_secret(
            start in "(export |# ?| )?(API_KEY|db_password) ?= ?",
            value in r#"hunter2|"a\\"\nhunter2"|'hunter2' # note|-----BEGIN X\nhunter2\n-----END X"#,
            end in "\n|\r\n",
        ) {
            let text = format!("A=1{end}{start}{value}{end}URL=db://me:hunter2@host{end}B='2'");
            let clean = masked(".env".as_ref(), &text).unwrap();
            prop_assert!(!clean.contains("hunter2") && clean.starts_with("A=1") && clean.ends_with("\nB='2'"), "{}", clean);
        }

        #[test]
        fn any_text_is_survived(text in r#"[a-zKEY=:"'\\\né# ]{0,40}"#) {
            prop_assert!(masked(".env".as_ref(), &text).is_none_or(|clean| clean.contains(MARKER)));
        }
    }
}
