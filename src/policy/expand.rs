//! Expands `~`, `$VAR`, `${VAR}` and `${VAR:-default}` in a path.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::PathBuf,
};

/// A process environment.
pub type Variables = BTreeMap<OsString, OsString>;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExpandError {
    #[error("${0} is unset or empty; set it, or give a default as in ${{{0}:-/some/path}}")]
    Unset(String),
    #[error("a `$` starts no variable; write $NAME or ${{NAME}}, or $$ for a dollar sign")]
    Malformed,
    #[error("`~` stands only for your own home; write the full path")]
    OtherHome,
}

/// Expands `text`. `~` is `$HOME`, and `$$` a dollar sign.
pub fn expand(text: &str, variables: &Variables) -> Result<PathBuf, ExpandError> {
    let lookup = |name: &str| {
        let value = variables.get(OsStr::new(name)).filter(|value| !value.is_empty());
        value.map(|value| value.as_bytes()).ok_or_else(|| ExpandError::Unset(name.into()))
    };
    let mut path = Vec::with_capacity(text.len() + 32);
    let mut rest = text;
    if let Some(after) = text.strip_prefix('~') {
        if !after.is_empty() && !after.starts_with('/') {
            return Err(ExpandError::OtherHome);
        }
        path.extend(lookup("HOME")?);
        rest = after;
    }
    while let Some((before, after)) = rest.split_once('$') {
        path.extend(before.as_bytes());
        if let Some(after) = after.strip_prefix('$') {
            path.push(b'$');
            rest = after;
            continue;
        }
        let (name, default, after) = split_reference(after)?;
        match (lookup(name), default) {
            (Err(_), Some(default)) => {
                path.extend(expand(default, variables)?.as_os_str().as_bytes())
            }
            (value, _) => path.extend(value?),
        }
        rest = after;
    }
    path.extend(rest.as_bytes());
    Ok(OsString::from_vec(path).into())
}

/// The names of the variables in `text`, as far as it is well formed.
pub fn variables_in(mut text: &str) -> Vec<&str> {
    let mut names = Vec::new();
    while let Some((_, after)) = text.split_once('$') {
        if let Some(after) = after.strip_prefix('$') {
            text = after;
            continue;
        }
        let Ok((name, default, after)) = split_reference(after) else { break };
        names.push(name);
        names.extend(default.into_iter().flat_map(variables_in));
        text = after;
    }
    names
}

/// Splits what follows a `$` into the name, the default and the remaining text.
fn split_reference(text: &str) -> Result<(&str, Option<&str>, &str), ExpandError> {
    let in_name = |character: char| character.is_ascii_alphanumeric() || character == '_';
    let (name, default, after) = if let Some(braced) = text.strip_prefix('{') {
        let (inside, after) = braced.split_once('}').ok_or(ExpandError::Malformed)?;
        inside.split_once(":-").map_or((inside, None, after), |(name, or)| (name, Some(or), after))
    } else {
        let (name, after) = text.split_at(text.find(|c| !in_name(c)).unwrap_or(text.len()));
        (name, None, after)
    };
    if name.is_empty() || !name.chars().all(in_name) {
        return Err(ExpandError::Malformed);
    }
    Ok((name, default, after))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> Result<PathBuf, ExpandError> {
        let pairs = [("HOME", "/h"), ("USER", "me"), ("EMPTY", "")];
        expand(text, &pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    #[test]
    fn every_form_expands() {
        assert_eq!(expanded("~/$USER/${USER}x/$$/~"), Ok("/h/me/mex/$/~".into()));
        assert_eq!(expanded("${EMPTY:-~/.config}/x"), Ok("/h/.config/x".into()));
        assert_eq!(expanded("${USER:-other}"), Ok("me".into()));
    }

    #[test]
    fn every_variable_is_listed() {
        assert_eq!(variables_in("~/$A/$$B/${C:-/x/$D}/${E}"), ["A", "C", "D", "E"]);
    }

    #[test]
    fn nothing_expands_to_nothing() {
        assert_eq!(expanded("/a/$EMPTY"), Err(ExpandError::Unset("EMPTY".into())));
        assert_eq!(expanded("/a/${NONE}"), Err(ExpandError::Unset("NONE".into())));
        assert_eq!(expanded("/a/$/b"), Err(ExpandError::Malformed));
        assert_eq!(expanded("/a/${USER"), Err(ExpandError::Malformed));
        assert_eq!(expanded("~other"), Err(ExpandError::OtherHome));
    }
}
