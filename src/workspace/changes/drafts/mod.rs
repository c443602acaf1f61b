//! Drafts: private copies of a project, which a jail sees in the project's place.
//!
//! Each is a directory in the project's storage:
//!
//! | Name | Holds |
//! |---|---|
//! | `files/` | The copy. Jails write here, so it is hostile input. |
//! | `objects/N/` | git's objects as they were at the start. No jail can write them. |
//! | `draft.json` | What we know about it. It is written last, so a draft without it is unfinished. |
//! | `applied-1` | What has been applied of it so far. |
//! | `lock` | Held shared by each jail that uses the draft. |
//! | `making` | Held while the draft is made. |

mod applied;
mod copy;
mod draft;
mod error;
mod git_objects;
mod make;
mod outer_repository;
mod survey;
mod uncovered;

pub use draft::{Draft, DraftLock};
pub use error::DraftError;
pub use git_objects::BORROWED;
pub use make::Maker;
pub use survey::is_node_modules;
pub use uncovered::uncovered_work;
