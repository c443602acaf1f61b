//! Keeps the secrets in `.env` files from a jail, at its start and while it runs, and notices where
//! a hidden, masked or protected file has kept git from its work.

pub mod blocked_git;
pub mod env_files;
pub mod halfway;
mod jail_writes;
pub mod saves;
pub mod watch;
