//! Jailed Jupyter kernels. A jailed copy of a kernelspec starts this binary, which starts the
//! kernel's own command in a jail and gives Jupyter a way to its sockets.

pub mod connection;
mod error;
pub mod parent_watch;
pub mod specs;
