//! A Linux jail for coding agents and other untrusted commands.

pub mod policy;
pub mod state;
pub mod sys;
