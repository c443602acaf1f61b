//! A further command for a running jail.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct ShellSpec {
    /// Empty for the jail's `$SHELL`.
    pub arguments: Vec<OsString>,
    /// `None` for the one in which the jail's own command started.
    pub directory: Option<OsString>,
    pub ignored_signals: Vec<i32>,
    pub has_terminal: bool,
    /// Its `TERM`. The jail may have started on another kind of terminal, or on none.
    pub terminal_kind: Option<String>,
    /// Whether the command starts in the foreground of that terminal.
    pub is_in_foreground: bool,
    /// Descriptors 0 to 2.
    pub streams: [Stream; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Stream {
    Terminal,
    Pipe,
    /// For stderr after `2>&1`. One pipe keeps the lines of the two in their order.
    SameAsOutput,
}
