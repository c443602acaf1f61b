//! How our live processes talk to each other: messages on a [`channel`], which may carry a [`memfd`]
//! for what is too large for one.

pub mod channel;
pub mod memfd;
