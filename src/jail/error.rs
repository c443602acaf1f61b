//! A failed step of the jail's set-up, in a form that init can send to the supervisor.

use std::{fmt::Display, io};

use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, Serialize, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct StepError {
    pub step: String,
    pub kind: StepKind,
    pub cause: String,
    pub errno: Option<i32>,
}

/// What a step asks of the host, from which the cause of a refusal is worked out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum StepKind {
    MakesNamespaces,
    /// One of the first uses of the capabilities that a new user namespace gives.
    UsesCapabilities,
    MountsProc,
    Other,
}

/// Names the step that a result belongs to.
pub trait Step<T>: Sized {
    fn step_of(self, kind: StepKind, step: impl Display) -> Result<T, StepError>;

    fn step(self, step: impl Display) -> Result<T, StepError> {
        self.step_of(StepKind::Other, step)
    }
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step_of(self, kind: StepKind, step: impl Display) -> Result<T, StepError> {
        self.map_err(Into::into).map_err(|error: io::Error| StepError {
            step: step.to_string(),
            kind,
            cause: error.to_string(),
            errno: error.raw_os_error(),
        })
    }
}
