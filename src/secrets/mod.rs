//! Holds the real keys and logins, of which a jail sees only placeholders.

mod authority;
mod command;
pub mod disclosure;
mod headers;
mod locks;
pub mod login;
mod secret;
mod store;
pub mod trust;
mod values;

pub use headers::Server;
pub use store::Broker;
