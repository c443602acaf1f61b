//! How a run ends: with the command's end, or with an error.

use std::io;

use super::diagnose::diagnose;
use crate::jail::StepError;

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error("{}{}", .0, remedy(.0))]
    Step(#[from] StepError),
    #[error("{0}: command not found in the jail")]
    NotFound(String),
    #[error("{0}: cannot be executed: {1}")]
    NotExecutable(String, io::Error),
}

fn remedy(error: &StepError) -> String {
    diagnose(error).map(|remedy| format!("\n{remedy}")).unwrap_or_default()
}

impl RunError {
    pub fn status(&self) -> u8 {
        match self {
            Self::NotFound(_) => 127,
            Self::NotExecutable(..) => 126,
            _ => 125,
        }
    }
}

/// How the command ended.
#[derive(Clone, Copy, Debug)]
pub enum End {
    Exited(u8),
    /// `typed`: by a key, which outside a jail would have signalled the caller's whole job.
    Killed {
        signal: i32,
        typed: bool,
    },
}
