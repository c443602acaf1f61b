//! Words and environment variables as bytes, in a form that JSON can hold.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
};

use serde::{Deserialize, Serialize};

use crate::policy::expand::Variables;

/// JSON holds these as a string if they are UTF-8, and otherwise as a list of numbers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum OsBytes {
    Text(String),
    Raw(Vec<u8>),
}

// A derived `untagged` would first buffer each byte as a value of about 30 bytes.
impl<'de> Deserialize<'de> for OsBytes {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        serde_bytes::deserialize(from).map(|bytes| Self::new(OsString::from_vec(bytes)))
    }
}

impl OsBytes {
    pub fn new(word: impl Into<OsString>) -> Self {
        word.into().into_string().map_or_else(|raw| Self::Raw(raw.into_vec()), Self::Text)
    }

    pub fn get(&self) -> &OsStr {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Raw(bytes) => OsStr::from_bytes(bytes),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct VariableList(pub Vec<(OsBytes, OsBytes)>);

impl VariableList {
    pub fn iter(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.0.iter().map(|(name, value)| (name.get(), value.get()))
    }

    pub fn to_map(&self) -> Variables {
        self.iter().map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// This process's variables that `base` lacks, or has another value for.
    pub fn added_to(base: &Self) -> Self {
        let base = base.to_map();
        std::env::vars_os().filter(|(name, value)| base.get(name) != Some(value)).collect()
    }
}

impl<N: Into<OsString>, V: Into<OsString>> FromIterator<(N, V)> for VariableList {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(
            pairs
                .into_iter()
                .map(|(name, value)| (OsBytes::new(name), OsBytes::new(value)))
                .collect(),
        )
    }
}
