//! What a running jail can ask the user for.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{budget::Allowance, hosts::HostPattern, network::Published};
use crate::text::escaped;

/// How much of the reason for a request is kept, in characters.
pub const MAX_REASON: usize = 300;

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
    /// A higher value for a key of `[slurm.limits]`.
    Slurm(Allowance),
    /// To see the user's Slurm jobs that are outside `slurm.scope`.
    OtherJobs,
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
            Self::OtherJobs => write!(out, "other-jobs"),
            Self::Slurm(allowance) => write!(out, "slurm {allowance}"),
        }
    }
}

/// What the user says to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    AllowForRun,
    AllowForProject,
    AllowAlways,
    RefuseForRun,
    RefuseAlways,
}

impl Answer {
    pub const ALL: [Self; 5] = [
        Self::AllowForRun,
        Self::AllowForProject,
        Self::AllowAlways,
        Self::RefuseForRun,
        Self::RefuseAlways,
    ];

    pub fn allows(self) -> bool {
        !matches!(self, Self::RefuseForRun | Self::RefuseAlways)
    }

    /// Whether it goes into the user's configuration.
    pub fn is_saved(self) -> bool {
        !matches!(self, Self::AllowForRun | Self::RefuseForRun)
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::AllowForRun => "allow for this run",
            Self::AllowForProject => "allow for this project",
            Self::AllowAlways => "allow always, in every project",
            Self::RefuseForRun => "refuse for this run",
            Self::RefuseAlways => "refuse for good, in every project",
        })
    }
}
