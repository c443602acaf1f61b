//! Reads the variables of a dotenv file, as far as agents' own readers agree.

/// Each name with its value. Nothing is expanded, and a line that sets nothing is passed over.
pub fn values(text: &str) -> Vec<(&str, String)> {
    let (mut found, mut rest) = (Vec::new(), text.trim_start_matches('\u{feff}'));
    while !rest.is_empty() {
        let line = rest.split(['\n', '\r']).next().unwrap_or(rest);
        let mut length = line.len();
        if let Some((name, value)) = assignment(line) {
            let start = line.len() - value.len();
            let (value, used) = quoted(&rest[start..]).unwrap_or_else(|| (bare(value).into(), 0));
            found.push((name, value));
            length = length.max(start + used);
        }
        rest = rest[length..].trim_start_matches(['\n', '\r']);
    }
    found
}

fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let name = name.trim();
    let name = name.strip_prefix("export ").unwrap_or(name).trim_start();
    let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    (is_name && !name.is_empty()).then_some((name, value.trim_start()))
}

/// A value in quotes, which may span lines, and its length with them.
fn quoted(text: &str) -> Option<(String, usize)> {
    let quote = text.chars().next().filter(|first| ['"', '\'', '`'].contains(first))?;
    let mut closings = text.match_indices(quote).skip(1).map(|(at, _)| at);
    let end = closings.find(|&at| !text[..at].ends_with('\\'))?;
    let inner = &text[1..end];
    let value = match quote {
        '"' if inner.contains('\\') => inner.replace("\\n", "\n").replace("\\\"", "\""),
        _ => inner.into(),
    };
    Some((value, end + 1))
}

fn bare(value: &str) -> &str {
    let mut marks = value.match_indices('#').map(|(at, _)| at);
    let comment = marks.find(|&at| at == 0 || value[..at].ends_with([' ', '\t']));
    value[..comment.unwrap_or(value.len())].trim_end()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_is_read_as_people_save_it() {
        let text = "\u{feff}A=1\r\n# B=2\r\nexport C = \"x # y\" # note\r\n\r\nD='two\nE=lines'\n\
                    F=a#b  # note\nnot a line\nG=\nH=\"open";
        let found = super::values(text).into_iter().map(|(name, value)| format!("{name}:{value}"));
        let expected = ["A:1", "C:x # y", "D:two\nE=lines", "F:a#b", "G:", "H:\"open"];
        assert_eq!(Vec::from_iter(found), expected);
    }
}
