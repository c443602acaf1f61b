//! One cached search of a writable directory, at any depth, for the names that masking and the
//! guard care about.
//!
//! Every directory that git does not ignore is searched. An ignored one gets a shallow look, and a
//! repository that is found there is searched whole. No link is followed.

mod cache;
mod directory;
mod ignore_rules;
mod names;
mod search;
mod stamp;
mod walk;

#[cfg(test)]
mod tests;

pub use ignore_rules::{NewRules, compile as compile_ignore_rules};
pub use search::{Request, Tree};
pub use stamp::FileSystem;
