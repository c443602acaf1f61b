//! What a running jail can ask the user for.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{hosts::HostPattern, network::Published};
use crate::text::escaped;

/// The jail chose every part of it, so it is shown only through `Display`, which escapes.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// One host, with its port unless that is a web port.
    Host(HostPattern),
    /// A port of the host's `localhost`.
    HostPort(u16),
    /// A port of the jail, for the host's `localhost`.
    Publish(Published),
    /// An absolute path of the host.
    Read(PathBuf),
    Write(PathBuf),
    /// An address for the host's browser.
    Open(String),
}

/// As the record lists it.
impl fmt::Display for Request {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(pattern) => write!(out, "allow {pattern}"),
            Self::HostPort(port) => write!(out, "host-port {port}"),
            Self::Publish(ports) => write!(out, "publish {ports}"),
            Self::Read(path) => write!(out, "read {}", escaped(path)),
            Self::Write(path) => write!(out, "write {}", escaped(path)),
            Self::Open(address) => write!(out, "open {}", escaped(address)),
        }
    }
}
