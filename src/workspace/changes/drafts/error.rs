//! Why a draft cannot be made or used.

use std::{io, path::PathBuf};

use crate::{text::escaped, workspace::changes::store::StoreError};

#[derive(Debug, thiserror::Error)]
pub enum DraftError {
    #[error(
        "cannot copy {} into a draft: {}; no draft was made{}",
        escaped(.0),
        .1,
        remedy(.1)
    )]
    Copy(PathBuf, io::Error),
    #[error("cannot keep a draft in {}: {}{}", escaped(.0), .1, remedy(.1))]
    Storage(PathBuf, io::Error),
    #[error("cannot record how the draft starts: {0}; no draft was made")]
    Base(#[from] StoreError),
    #[error(
        "{} is damaged ({}); the draft's files are beside it, so save what you need and remove that directory",
        escaped(.0),
        escaped(.1)
    )]
    Damaged(PathBuf, String),
    #[error("a newer agent-sandbox made the draft `{0}`; upgrade this one")]
    Newer(String),
    #[error(
        "a jail or a job is using the draft `{0}`; wait for it, or see `agent-sandbox jails list`"
    )]
    InUse(String),
    #[error("the draft `{0}` was applied or discarded meanwhile; start again in another")]
    Gone(String),
    #[error(
        "a draft cannot be made of a linked work tree whose repository keeps its refs in a reftable; \
         use the main work tree"
    )]
    LinkedReftable,
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "; discard old drafts, move `state_dir`, or have git ignore what is big"
        }
        _ => "",
    }
}
