//! What an execution in a draft adds to its result.
//!
//! The launcher works it out, since it has the project's policy, and leaves it for the server in the
//! directory of the code, which the jail cannot write.

use std::{error::Error, fs, io, path::Path};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    host::Host,
    policy::Policy,
    workspace::changes::{
        account::{hidden::Hidden, patch},
        drafts::Draft,
        store::Store,
    },
};

const FILE: &str = "diff.json";
const MAX_DIFF: usize = 4 << 20;

#[derive(Default, Deserialize, Serialize, JsonSchema)]
pub struct DraftDiff {
    /// If it was asked for: all that has changed in the draft since it was made, as `git apply` takes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    diff: Option<String>,
    /// The changed files that `diff` lacks, because they hold secrets or would take it past 4 MiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    diff_left_out: Option<Vec<String>>,
    /// Why there is no `diff`, although it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    diff_error: Option<String>,
}

impl DraftDiff {
    /// For the launcher, after the jail has ended.
    pub fn save(host: &Host, policy: &Policy, draft: &Draft, code_dir: &Path) -> io::Result<()> {
        let diff = Self::of(host, policy, draft).unwrap_or_else(Self::failed);
        fs::write(code_dir.join(FILE), serde_json::to_vec(&diff)?)
    }

    /// For the server, after the launcher has ended.
    pub fn load(code_dir: &Path) -> Self {
        let saved = fs::read(code_dir.join(FILE)).ok();
        let saved = saved.and_then(|json| serde_json::from_slice(&json).ok());
        saved.unwrap_or_else(|| Self::failed("the execution ended before its diff was made"))
    }

    fn of(host: &Host, policy: &Policy, draft: &Draft) -> Result<Self, Box<dyn Error>> {
        let state_dir = host.paths.resolve(&policy.state_dir).path;
        let store = Store::open(&state_dir, &draft.project, policy.changes.limits())?;
        let (base, now) = draft.checkpoints(&store, host)?;
        let hidden = Hidden::new(host, policy, &draft.project, &[]);
        let diff = patch::for_api(&store, &base, &now, &|path| hidden.covers(path), MAX_DIFF)?;
        Ok(Self { diff: Some(diff.text), diff_left_out: Some(diff.left_out), diff_error: None })
    }

    fn failed(cause: impl ToString) -> Self {
        Self { diff_error: Some(cause.to_string()), ..Self::default() }
    }
}
