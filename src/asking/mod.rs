//! Asking the user while a jail runs: the queue of requests, and our own screen.
//!
//! The jail has written to the terminal before our screen opens. So it may have changed any of the
//! terminal's modes, and it may be the author of any input: a reply to its query, or a paste.

mod command_screen;
mod dialog;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod keyboard;
mod overlay;
mod page;
mod queue;
mod screen_copy;
mod sequences;

pub use dialog::{Dialog, Step};
pub use overlay::Overlay;
pub use page::Item;
pub use queue::Requests;
