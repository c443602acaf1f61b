//! Brings the user's settings and conversations from the host into a jail's private state.

pub mod import;
pub mod settings_sync;
