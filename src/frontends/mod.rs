//! The ways in which other programs start jails.

pub mod api;
pub mod jupyter;
