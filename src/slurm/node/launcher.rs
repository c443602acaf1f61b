//! What a shim needs from `launch` and `supervisor`, which lie above this module.

use std::{
    ffi::OsString,
    os::fd::{BorrowedFd, OwnedFd, RawFd},
    process::ExitStatus,
};

use crate::{
    jail::spec::{shell::ShellSpec, view::OWN_DIR},
    slurm::{Result, payload::context::JobContext},
};

/// Starts a task as this specification says, and returns the connection to its parent.
pub type StartShell<'a> = &'a mut dyn FnMut(&ShellSpec) -> Result<OwnedFd>;

#[derive(Clone, Copy)]
pub struct Launcher {
    /// Starts a jail, and supervises it to its end.
    pub supervise: fn(&JobContext, &NodeJail) -> Result<ExitStatus>,
    /// Joins this process's terminal to a task with these arguments, until that ends.
    pub relay_terminal: fn(Vec<OsString>, StartShell) -> Result<ExitStatus>,
}

pub struct NodeJail<'a> {
    pub command: &'a [OsString],
    pub keep_fds: &'a [RawFd],
    /// For a jail that tasks join: init's connection to the keeper. The command is then not run.
    pub keeper: Option<BorrowedFd<'a>>,
    /// The supervisor's connection to the keeper.
    pub step_ends: Option<BorrowedFd<'a>>,
}

/// The words that start [`super::task::exec`] in a jail, with its descriptors.
pub fn exec_words(descriptors: &[RawFd]) -> Vec<OsString> {
    let words = [format!("{OWN_DIR}/bin/agent-sandbox"), "__exec".into()];
    words.into_iter().chain(descriptors.iter().map(RawFd::to_string)).map(Into::into).collect()
}
