//! What a profile copies from the host into an agent's private state.

use serde::{Deserialize, Serialize};

/// One `[[agent.seed]]` table.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Seed {
    /// The host's file or tree.
    pub from: String,
}
