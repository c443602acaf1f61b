//! Cuts R or Lua into tokens, which is enough to find the strings that a script sets.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    Name(&'a str),
    /// A string on one line, with no escape in it.
    Text(&'a str),
    /// Any other string.
    OtherText,
    Sign(char),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    R,
    Lua,
}

/// Comments are left out. The tokens borrow from `script`, so no secret in it is copied.
pub fn tokens(script: &str, language: Language) -> Vec<Token<'_>> {
    let comment = if language == Language::R { "#" } else { "--" };
    let in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let (mut found, mut rest) = (Vec::new(), script.trim_start());
    while let Some(first) = rest.chars().next() {
        let long = |text| after_long_string(text).filter(|_| language == Language::Lua);
        rest = if let Some(text) = rest.strip_prefix(comment) {
            long(text).unwrap_or_else(|| text.split_once('\n').map_or("", |(_, next)| next))
        } else if let Some(next) = long(rest) {
            found.push(Token::OtherText);
            next
        } else if first == '"' || first == '\'' {
            let (text, next) = split_string(&rest[1..], first);
            let is_plain = !text.contains(|letter: char| letter == '\\' || letter.is_control());
            found.push(if is_plain { Token::Text(text) } else { Token::OtherText });
            next
        } else if in_name(first) {
            let (name, next) = rest.split_at(rest.find(|c| !in_name(c)).unwrap_or(rest.len()));
            found.push(Token::Name(name));
            next
        } else {
            found.push(Token::Sign(first));
            &rest[first.len_utf8()..]
        }
        .trim_start();
    }
    found
}

/// A string's content, and what follows its closing `quote`.
fn split_string(text: &str, quote: char) -> (&str, &str) {
    let mut is_escaped = false;
    for (at, letter) in text.char_indices() {
        if letter == quote && !is_escaped {
            return (&text[..at], &text[at + 1..]);
        }
        is_escaped = letter == '\\' && !is_escaped;
    }
    (text, "")
}

/// What follows the `[[...]]` or `[=[...]=]` with which `text` starts, if it does.
fn after_long_string(text: &str) -> Option<&str> {
    let opened = text.strip_prefix('[')?;
    let level = opened.len() - opened.trim_start_matches('=').len();
    let content = opened[level..].strip_prefix('[')?;
    Some(content.split_once(&format!("]{}]", &opened[..level])).map_or("", |(_, next)| next))
}
