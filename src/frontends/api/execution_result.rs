//! What a client gets back. The comments here are the descriptions in the published schemas.

use schemars::JsonSchema;
use serde::Serialize;

use super::{capture::Capture, history::Execution};

#[derive(Serialize, JsonSchema)]
#[serde(rename = "Outcome")]
pub struct ExecutionResult {
    #[serde(flatten)]
    pub execution: Execution,
    /// The standard output, as UTF-8.
    output: String,
    stderr: String,
    /// Whether `output` was cut at 1 MiB.
    output_truncated: bool,
    /// Whether `stderr` was cut at 1 MiB.
    stderr_truncated: bool,
}

impl ExecutionResult {
    pub fn new(execution: Execution, [output, stderr]: [Capture; 2]) -> Self {
        Self {
            execution,
            output_truncated: output.is_cut,
            stderr_truncated: stderr.is_cut,
            output: output.text,
            stderr: stderr.text,
        }
    }
}
