//! Asking the user while a jail runs: the queue of requests, and our own screen.

mod queue;

pub use queue::Requests;
