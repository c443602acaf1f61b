//! The API over HTTP.

mod metrics;
mod openapi;
mod rate;
mod reply;
mod server;
pub mod token;

pub use server::{HttpServer, MAX_CONNECTIONS};
