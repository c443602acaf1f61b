//! What each kind of tool adds to a plan, so that it works in a jail as it does outside.

pub mod devices;
pub mod git;
pub mod git_repository;
pub mod hard_links;
pub mod installs;
pub mod login_shell;
pub mod packages;
pub mod project_caches;
pub mod ssh;
pub mod toolchains;
pub mod user_git;
