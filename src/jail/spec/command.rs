//! The command that a jail runs.

use std::{ffi::OsString, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::raw_path;
use crate::policy::expand::Variables;

#[derive(Clone, Deserialize, Serialize)]
pub struct Command {
    /// The program's name, then its arguments.
    pub arguments: Vec<OsString>,
    pub environment: Variables,
    #[serde(with = "raw_path")]
    pub directory: PathBuf,
}
