//! What a jail gets in place of the secrets that stay outside.

use std::{ffi::OsString, path::PathBuf};

use crate::jail::spec::view::Node;

#[derive(Default)]
pub struct Placeholders {
    pub variables: Vec<(String, String)>,
    pub files: Vec<(PathBuf, Node)>,
    /// Variables of the host that hold a secret's value.
    pub withheld: Vec<OsString>,
    pub notices: Vec<String>,
}
