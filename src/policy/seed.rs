//! What a profile copies from the host into an agent's private state.

use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::wildcard::glob_matches;

/// One `[[agent.seed]]` table. In every pattern, `*` stands for any run of characters.
#[derive(Clone, Debug, Hash, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Seed {
    /// The host's file or tree.
    pub from: String,
    /// Where the jail sees the copy.
    pub to: HomePath,
    /// Patterns for the names in `from` to copy. Without any, all are.
    #[serde(default)]
    pub only: Vec<String>,
    /// Patterns for paths in `from` to leave out.
    #[serde(default)]
    pub except: Vec<String>,
    /// Patterns for paths in `from` of trees too large to check at each launch. They are compared
    /// when something else in this seed has changed.
    #[serde(default)]
    pub unwatched: Vec<String>,
    /// Patterns for paths deeper in `from` that are settings. A JSON, TOML or YAML file that
    /// `from` or `only` names always is.
    #[serde(default)]
    pub settings: Vec<String>,
    /// The keys of the settings to copy. Without any, all are.
    #[serde(default)]
    pub keep: Vec<KeyPattern>,
    /// Keys not to copy.
    #[serde(default)]
    pub drop: Vec<KeyPattern>,
    /// Tables whose keys are project paths, or keys that name a project in the items of a list.
    /// Only this project's entries are copied.
    #[serde(default)]
    pub by_project: Vec<KeyPattern>,
    /// Keys, at any depth, whose names only look secret. Their values are still checked.
    #[serde(default)]
    pub harmless: Vec<KeyPattern>,
    /// Laid over the host's settings, and written even if the host has none.
    #[serde(default)]
    pub set: Map<String, Value>,
    /// Present if `from` holds the conversations of all projects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub conversations: Option<Conversations>,
    /// Present if `from` is an SQLite database of conversations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub database: Option<Database>,
}

/// Which rows of a database are this project's.
#[derive(Clone, Debug, Hash, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Database {
    /// A query for the id and the directory of each conversation.
    pub conversations: String,
    /// The rows to copy, as `TABLE` or `TABLE WHERE CONDITION`. In a condition, the table `ours`
    /// holds the ids of this project's conversations. Tables that are not named start empty.
    pub rows: Vec<String>,
}

/// How to tell which conversations are this project's.
#[derive(Clone, Debug, Hash, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Conversations {
    pub layout: Layout,
    /// The files that say where a conversation took place: a pattern, which for
    /// [`Layout::ByPath`] may start with a directory; or for [`Layout::Labelled`] a name.
    pub file: String,
    /// Where in such a file, as a JSON pointer. Without it the file holds nothing but the path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub directory: Option<String>,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layout {
    /// Directories named after a project's path, with a JSON Lines file for each conversation.
    ByPath,
    /// Directories for year, month and day, with a JSON Lines file for each conversation.
    ByDate,
    /// Directories of any name, in each of which one file speaks for all.
    Labelled,
}

/// A path below the jail's home, written `~/…`.
#[derive(Clone, Debug, Hash, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct HomePath(String);

impl HomePath {
    pub fn relative(&self) -> &str {
        self.0["~/".len()..].trim_end_matches('/')
    }
}

impl TryFrom<String> for HomePath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_plain = |rest: &str| {
            !rest.is_empty()
                && !rest.contains('$')
                && Path::new(rest).components().all(|part| matches!(part, Component::Normal(_)))
        };
        match text.strip_prefix("~/") {
            Some(rest) if is_plain(rest) => Ok(Self(text)),
            _ => Err("expected a path below the home with no `..` or `$`, such as \"~/.agent\""),
        }
    }
}

/// Patterns for nested keys, joined by dots: `mcpServers.*.env`. The empty one is the top table.
#[derive(Clone, Debug, Hash, Deserialize, Serialize)]
pub struct KeyPattern(String);

impl KeyPattern {
    fn parts(&self) -> impl Iterator<Item = &str> {
        self.0.split_terminator('.')
    }

    /// Whether `keys` is this key, leads to it, or lies below it.
    pub fn overlaps(&self, keys: &[String]) -> bool {
        self.parts().zip(keys).all(|(part, key)| glob_matches(part.as_bytes(), key.as_bytes()))
    }

    pub fn matches(&self, keys: &[String]) -> bool {
        self.parts().count() == keys.len() && self.overlaps(keys)
    }

    pub fn matches_end(&self, keys: &[String]) -> bool {
        (0..keys.len()).any(|start| self.matches(&keys[start..]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_can_only_go_below_the_home() {
        assert_eq!(HomePath::try_from("~/.a/b/".to_owned()).unwrap().relative(), ".a/b");
        for text in ["~", "~/", "/etc", ".a", "~/../a", "~//etc", "~/.", "~/$NAME"] {
            assert!(HomePath::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
