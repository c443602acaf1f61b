//! A project's private store of checkpoints and of file contents, which are named by their hash.
//!
//! Every file in it is written under `tmp/` and then renamed, and a checkpoint's header is written
//! last. A kill at any moment therefore leaves only content that nothing refers to. One process
//! writes at a time. Readers take no lock, and verify what they read.

mod contents;
mod directory;
mod error;
mod header;
mod id;
mod pack;
mod pins;
mod runs;
mod trim;
mod writer;

pub use directory::{Lock, Store};
pub use error::StoreError;
pub use header::{CheckpointId, Header, Reason, RunInfo, RunKind};
pub use id::ContentId;
pub use runs::{Found, Live, Run, RunState, abbreviates};
pub use trim::{Need, Room};
pub use writer::{MAX_PACKED, Writer};
