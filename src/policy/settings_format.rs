//! The formats in which agents keep their settings.

use std::io;

use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub enum Format {
    /// With or without comments and trailing commas.
    Json,
    Toml,
    Yaml,
}

impl Format {
    pub fn of(path: &str) -> Option<Self> {
        match path.rsplit_once('.')?.1 {
            "json" | "jsonc" => Some(Self::Json),
            "toml" => Some(Self::Toml),
            "yaml" | "yml" => Some(Self::Yaml),
            _ => None,
        }
    }

    /// Gives a table or a list. It gives no cause, since a parser's message may quote a secret.
    pub fn parse(self, content: &[u8]) -> Option<Value> {
        let text = str::from_utf8(content).ok()?.trim_start_matches('\u{feff}');
        let value = match self {
            Self::Json => jsonc_parser::parse_to_serde_value(text, &Default::default()).ok()?,
            Self::Toml => toml::from_str(text).ok()?,
            Self::Yaml => serde_saphyr::from_str(text).ok()?,
        };
        match value {
            Value::Null => Some(json!({})),
            Value::Object(_) | Value::Array(_) => Some(value),
            _ => None,
        }
    }

    /// Comments are not kept: they often hold a key that is no longer in use.
    pub fn render(self, value: &Value) -> io::Result<Vec<u8>> {
        let text = match (self, value) {
            (Self::Toml, _) => {
                let table = toml::Value::deserialize(value).map_err(io::Error::other)?;
                toml::to_string(&table).map_err(io::Error::other)?
            }
            // JSON is YAML too. A key on each line leaves room for the agent to append more.
            (Self::Yaml, Value::Object(table)) if !table.is_empty() => {
                table.iter().map(|(key, value)| format!("{}: {value}\n", json!(key))).collect()
            }
            _ => format!("{value:#}\n"),
        };
        Ok(text.into_bytes())
    }

    /// Whether `content` has more signs of a comment than the strings in its `value` account for.
    pub fn has_comments(self, content: &[u8], value: &Value) -> bool {
        let sign = if matches!(self, Self::Json) { b'/' } else { b'#' };
        let count = |text: &[u8]| text.iter().filter(|&&byte| byte == sign).count();
        count(content) > count(value.to_string().as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_reads_back_what_it_wrote() {
        for (format, text) in [
            (Format::Json, "\u{feff}{ // why\n \"a\": [1, 2.5, \"//\",], \"b\": {\"c\": null} }"),
            (Format::Toml, "z = 1 # why\nday = 2024-05-01\n[[t.\"a.b\"]]\nx = 1.0\n"),
            (Format::Yaml, "# why\nmodel: a/b\nread:\n  - \"#x\"\ndark-mode: true\n"),
        ] {
            let value = format.parse(text.as_bytes()).unwrap();
            let written = format.render(&value).unwrap();
            assert_eq!(format.parse(&written).as_ref(), Some(&value), "{text}");
            assert!(format.has_comments(text.as_bytes(), &value), "{text}");
            assert!(!format.has_comments(&written, &value), "{text}");
            assert_eq!(format.parse(b""), Some(json!({})), "{text}");
        }
        let day = Format::Toml.parse(b"day = 2024-05-01").unwrap();
        assert_eq!(Format::Toml.render(&day).unwrap(), b"day = 2024-05-01\n");
    }

    #[test]
    fn a_file_made_to_exhaust_the_parser_is_refused() {
        let nested = "[".repeat(100_000);
        assert!(Format::Json.parse(nested.as_bytes()).is_none());
        assert!(Format::Toml.parse(format!("a = {nested}").as_bytes()).is_none());
        assert!(Format::Toml.parse(format!("{}a = 1", "a.".repeat(100_000)).as_bytes()).is_none());
        assert!(Format::Yaml.parse(nested.as_bytes()).is_none());
        let doubling = (0..64).map(|n| format!("a{}: &a{} [*a{n}, *a{n}]\n", n + 1, n + 1));
        let aliases = format!("a0: &a0 x\n{}", doubling.collect::<String>());
        assert!(Format::Yaml.parse(aliases.as_bytes()).is_none());
    }
}
