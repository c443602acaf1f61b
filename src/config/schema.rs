//! The shape of a configuration file. Profiles and every layer share it.

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{
        self, IntoDeserializer, MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use toml::Spanned;

use crate::policy::{
    Filter,
    agent::{Approvals, StateScope},
    credentials::Login,
    files::Home,
    network::Mode,
    seed::Seed,
};

type Scalar<T> = Option<Spanned<T>>;
pub type Items<T> = Option<Spanned<List<T>>>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Layer {
    pub version: Scalar<i64>,
    pub description: Option<String>,
    pub extends: Items<String>,
    pub state_dir: Scalar<String>,
    pub files: Files,
    pub env: Env,
    pub network: Network,
    pub presets: BTreeMap<String, Items<String>>,
    pub secrets: BTreeMap<String, Spanned<Secret>>,
    pub git: Git,
    pub syscalls: Syscalls,
    pub agent: Agent,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    pub read: Items<TextOr<Moved>>,
    pub write: Items<TextOr<Moved>>,
    pub hide: Items<String>,
    pub protect: Items<String>,
    pub sockets: Items<String>,
    pub devices: Items<String>,
    pub home: Scalar<Home>,
}

/// A grant that the jail sees at another path.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Moved {
    pub from: String,
    pub at: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Env {
    pub pass: Items<String>,
    pub block: Items<String>,
    pub set: BTreeMap<String, Spanned<Word>>,
    pub clean: Scalar<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub mode: Scalar<Mode>,
    pub allow: Items<String>,
    pub deny: Items<String>,
    pub publish: Items<Word>,
    pub host_ports: Items<Word>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Secret {
    pub hosts: Items<String>,
    pub variable: Items<String>,
    pub file: Scalar<String>,
    pub command: Scalar<List<String>>,
    pub base_url: Items<String>,
    pub headers: Items<String>,
    pub exclusive: Option<bool>,
    pub optional: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Git {
    /// Pairs of a key and a value, for git inside the jail.
    pub settings: Vec<(String, String)>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Syscalls {
    pub filter: Scalar<Filter>,
    pub nested: Scalar<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub commands: Vec<String>,
    pub state: Scalar<StateScope>,
    pub host_state: Vec<String>,
    pub directories: Vec<String>,
    pub links: BTreeMap<String, String>,
    pub files: BTreeMap<String, String>,
    pub arguments: Vec<String>,
    pub subcommands: Vec<String>,
    pub seed: Vec<Seed>,
    pub login: Option<Login>,
    pub approvals: Option<Approvals>,
}

/// A list, for which a single item may stand.
pub enum List<T> {
    One(T),
    Many(Vec<Spanned<T>>),
}

impl<T> List<T> {
    /// Each item and its offset in the file, given the list's own.
    pub fn items(&self, start: usize) -> Vec<(&T, usize)> {
        match self {
            Self::One(item) => vec![(item, start)],
            Self::Many(items) => {
                items.iter().map(|item| (item.get_ref(), item.span().start)).collect()
            }
        }
    }
}

/// A string, or a table.
pub enum TextOr<T> {
    Text(String),
    Table(T),
}

/// A string, for which a number or a boolean may stand.
pub struct Word(pub String);

// Serde's `untagged` would lose both the line of a value and the cause of an error.
struct Reader<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Reader<List<T>> {
    type Value = List<T>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<List<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items)).map(List::Many)
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<List<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(table)).map(List::One)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<List<T>, E> {
        T::deserialize(text.into_deserializer()).map(List::One)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<List<T>, E> {
        T::deserialize(number.into_deserializer()).map(List::One)
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Reader<TextOr<T>> {
    type Value = TextOr<T>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a string or a table")
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<TextOr<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(table)).map(TextOr::Table)
    }

    fn visit_str<E>(self, text: &str) -> Result<TextOr<T>, E> {
        Ok(TextOr::Text(text.into()))
    }
}

impl Visitor<'_> for Reader<Word> {
    type Value = Word;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a string or a whole number")
    }

    fn visit_str<E>(self, text: &str) -> Result<Word, E> {
        Ok(Word(text.into()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Word, E> {
        Ok(Word(number.to_string()))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Word, E> {
        Ok(Word(flag.to_string()))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Reader::<Self>(PhantomData))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Reader::<Self>(PhantomData))
    }
}

impl<'de> Deserialize<'de> for Word {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Reader::<Self>(PhantomData))
    }
}
