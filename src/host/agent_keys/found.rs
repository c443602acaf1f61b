//! What the user's settings for an agent were found to hold. Some of it is secret, so none of it
//! can be printed.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use secrecy::zeroize::Zeroizing;
use serde_json::Value;

use crate::{host::Host, policy::expand::Variables};

#[derive(Default)]
pub struct Found {
    /// What the files add to the caller's variables, or replace there. A key that the settings
    /// hold under no variable's name is given one.
    pub variables: BTreeMap<String, KeyValue>,
    /// The variables that the agent would find in a file of which the jail has no copy.
    pub exported: BTreeSet<String>,
    /// Where each variable stands in a settings file.
    pub places: Vec<(String, PathBuf, Vec<String>)>,
    pub providers: Vec<Provider>,
    pub stand_ins: Vec<StandIn>,
    pub notices: Vec<String>,
}

pub enum KeyValue {
    Text(Zeroizing<String>),
    File(PathBuf),
    Helper(Helper),
}

/// A command that prints a key.
#[derive(Clone)]
pub struct Helper {
    pub command: Vec<String>,
    pub lifetime: Duration,
    /// Whether it is one provider's among several, which the run may never use.
    pub is_optional: bool,
}

/// Somewhere that the agent sends prompts.
#[derive(Default)]
pub struct Provider {
    pub agent: String,
    /// Where it is described, for `explain`.
    pub origin: String,
    /// `None` if it has no address of its own. Empty if it has one that could not be worked out.
    pub urls: Option<Vec<String>>,
    /// Whether an address is written in the file, and not only in a variable.
    pub is_in_file: bool,
    pub hosts_of: Vec<String>,
    /// The variables of its keys, and the header that carries one if that is not the usual.
    pub keys: Vec<(String, Option<String>)>,
    pub default_keys: Vec<String>,
    pub gets_login: bool,
}

/// What the jail gets in place of a value that holds keys.
pub struct StandIn {
    pub target: Target,
    /// `{NAME}` in its strings stands for the placeholder of that key. Null leaves nothing.
    pub template: Value,
    pub keys: Vec<String>,
}

#[derive(Clone)]
pub enum Target {
    Variable(String),
    Setting(PathBuf, Vec<String>),
}

impl KeyValue {
    pub fn text(text: &str) -> Self {
        Self::Text(Zeroizing::new(text.into()))
    }
}

impl Found {
    /// The value that the agent would see, unless it is empty.
    pub fn variable<'a>(&'a self, host: &'a Host, name: &str) -> Option<&'a str> {
        match self.variables.get(name) {
            Some(KeyValue::Text(text)) => Some(text.as_str()).filter(|text| !text.is_empty()),
            _ => host.variable(name)?.to_str(),
        }
    }

    pub fn has_value(&self, host: &Host, name: &str) -> bool {
        self.variable(host, name).is_some()
            || matches!(self.variables.get(name), Some(KeyValue::File(_) | KeyValue::Helper(_)))
    }

    /// The caller's variables with the files' laid over them, if those have any.
    pub fn laid_over(&self, host: &Host) -> Option<Variables> {
        let mut variables = (!self.variables.is_empty()).then(|| host.variables.clone())?;
        for (name, value) in &self.variables {
            match value {
                KeyValue::Text(text) => variables.insert(name.into(), text.as_str().into()),
                KeyValue::File(_) | KeyValue::Helper(_) => {
                    variables.remove(name.as_ref() as &std::ffi::OsStr)
                }
            };
        }
        Some(variables)
    }
}
