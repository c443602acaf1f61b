//! The one way in which `changes undo` and `changes apply` write into a project.
//!
//! [`Edits`] collects what is wanted and turns it into [`Step`]s. A [`Journal`] keeps the steps on
//! disk, so that they can be finished after a kill. The [`Writer`] carries them out.

mod edits;
pub mod git_files;
mod journal;
pub mod refs;
mod screen;
mod step;
mod writer;

pub use edits::{Edits, PIN};
pub use journal::{Journal, Purpose};
pub use screen::screen;
pub use step::{Left, Step, version_at};
pub use writer::Writer;
