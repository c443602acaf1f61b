//! What the client tells the broker, and a task's shim the jail of its node.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::{OsStrExt, OsStringExt},
    },
};

use serde::{Deserialize, Serialize};

use super::getopt::Options;
use crate::{
    jail::{channel::Channel, parcel::pack},
    policy::expand::Variables,
};

/// Bytes, which JSON holds as text where they are that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Bytes {
    Text(String),
    Raw(Vec<u8>),
}

// Serde's `untagged` would first hold each byte in thirty.
impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        serde_bytes::deserialize(from).map(|bytes| Self::new(OsString::from_vec(bytes)))
    }
}

impl Bytes {
    pub fn new(word: impl Into<OsString>) -> Self {
        word.into().into_string().map_or_else(|raw| Self::Raw(raw.into_vec()), Self::Text)
    }

    pub fn get(&self) -> &OsStr {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Raw(bytes) => OsStr::from_bytes(bytes),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Environment(pub Vec<(Bytes, Bytes)>);

impl Environment {
    pub fn iter(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.0.iter().map(|(name, value)| (name.get(), value.get()))
    }

    pub fn to_map(&self) -> Variables {
        self.iter().map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// This process's variables that `base` lacks, or has another value for.
    pub fn added_to(base: &Self) -> Self {
        let base = base.to_map();
        std::env::vars_os().filter(|(name, value)| base.get(name) != Some(value)).collect()
    }
}

impl<N: Into<OsString>, V: Into<OsString>> FromIterator<(N, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (Bytes::new(name), Bytes::new(value))).collect())
    }
}

/// What a job or a step is to do. Only code inside a jail acts on it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Work {
    /// For a batch job, the script's name and its arguments.
    pub arguments: Vec<Bytes>,
    pub script: Option<Bytes>,
    pub directory: String,
    pub environment: Environment,
    /// Whether that adds to a new jail's variables, as after `--export=NONE`, or replaces them.
    pub starts_afresh: bool,
    /// These win over Slurm's own.
    pub restored: Environment,
    /// Patterns for the files of the standard streams.
    pub input: Option<String>,
    pub output: Option<String>,
    pub error: Option<String>,
    pub appends: bool,
    pub umask: u32,
}

impl Work {
    pub fn is_mpi_daemon(&self) -> bool {
        let program = self
            .arguments
            .first()
            .and_then(|word| std::path::Path::new(word.get()).file_name()?.to_str());
        program.is_some_and(super::table::is_mpi_daemon)
    }
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Request {
    pub command: String,
    pub options: Options,
    /// Input variables, which Slurm weighs less than options.
    pub variables: BTreeMap<String, String>,
    pub operands: Vec<String>,
    pub work: Option<Work>,
    pub limits: Limits,
}

/// The caller's soft limits, in the order of [`LIMITS`], which Slurm hands on to tasks.
pub type Limits = [Option<u64>; 4];

pub const LIMITS: [rustix::process::Resource; 4] = {
    use rustix::process::Resource::*;
    [Stack, Core, Nofile, Memlock]
};

pub fn own_limits() -> Limits {
    LIMITS.map(|limit| rustix::process::getrlimit(limit).current)
}

impl Request {
    pub fn has(&self, name: &str) -> bool {
        self.options.iter().any(|(own, _)| own == name)
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.options.iter().rfind(|(own, _)| own == name)?.1.as_deref()
    }

    /// Removes an option, and returns its last value.
    pub fn take(&mut self, name: &str) -> Option<String> {
        self.options.extract_if(.., |(own, _)| own == name).last()?.1
    }
}

/// From the side that asks.
#[derive(Debug, Deserialize, Serialize)]
pub enum Call {
    /// Carries a parcel, and says how many descriptors follow it.
    Open(usize),
    Descriptor,
    Signal(i32),
    /// The allocation is no longer needed.
    Release,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Answer {
    Started,
    /// Carries the file that a batch job's errors go to.
    ErrorFile,
    Allocated(Environment),
    /// `status` is as from `wait`. `is_last`: the jail ends with this rank.
    Ended {
        status: i32,
        is_last: bool,
    },
}

pub type Caller = Channel<Call, Answer>;
pub type Server = Channel<Answer, Call>;

impl Caller {
    pub fn open(&self, value: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        self.send(&Call::Open(descriptors.len()), Some(pack(value)?.as_fd()))?;
        descriptors.iter().try_for_each(|&fd| self.send(&Call::Descriptor, Some(fd)))
    }
}

impl Server {
    /// The parcel, the three standard streams, and one further descriptor if there is one.
    pub fn opened(&self) -> io::Result<(OwnedFd, [OwnedFd; 3], Option<OwnedFd>)> {
        let (Call::Open(count @ 3..=4), Some(parcel)) = self.receive()? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let next = || self.receive()?.1.ok_or(io::Error::from(io::ErrorKind::InvalidData));
        Ok((parcel, [next()?, next()?, next()?], (count == 4).then(next).transpose()?))
    }
}
