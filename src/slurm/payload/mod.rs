//! What travels through Slurm to a node: the policy as it was at submission, and the work.
//!
//! A queued job outlives an upgrade, so every later release must read this version.

pub mod context;
pub mod work;

use std::{io, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use super::{Result, variables::VariableList};
use context::JobContext;
use work::Work;

const VERSION: u32 = 1;
pub const VARIABLE_PREFIX: &str = "AGENT_SANDBOX_PAYLOAD_";
const COMPRESSED: &str = "lz4:";
/// The kernel takes no variable of more than 128 KiB.
const MAX_VARIABLE: usize = 100_000;
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Payload {
    pub version: u32,
    #[serde(rename = "pin")]
    pub context: JobContext,
    pub work: Work,
    /// What Slurm was given, so that what it added can be told.
    pub base: VariableList,
    /// Whether each rank needs a jail to itself.
    #[serde(rename = "is_apart")]
    pub jail_per_rank: bool,
}

impl Payload {
    fn encode(mut self) -> io::Result<Vec<u8>> {
        self.version = VERSION;
        Ok(serde_json::to_vec(&self)?)
    }

    fn decode(text: &str) -> Result<Self> {
        let json = match text.strip_prefix(COMPRESSED) {
            Some(text) => lz4_flex::decompress_size_prepended(&BASE64_STANDARD.decode(text)?)
                .map_err(|error| format!("the payload is damaged: {error}"))?,
            None => BASE64_STANDARD.decode(text.trim())?,
        };
        let payload: Self = serde_json::from_slice(&json)?;
        if payload.version != VERSION {
            return Err(
                "a newer agent-sandbox submitted this job; upgrade the one on this node".into()
            );
        }
        Ok(payload)
    }

    /// A script whose interpreter is our binary. Its one other line can hold no directive.
    pub fn into_script(self, binary: &Path) -> io::Result<Vec<u8>> {
        Ok([
            b"#!",
            binary.as_os_str().as_encoded_bytes(),
            b" __job\n",
            BASE64_STANDARD.encode(self.encode()?).as_bytes(),
            b"\n",
        ]
        .concat())
    }

    pub fn from_script(script: &str) -> Result<Self> {
        Self::decode(script.lines().nth(1).unwrap_or_default())
    }

    /// Compressed, since Slurm is slow with a large environment.
    pub fn into_variables(self) -> io::Result<VariableList> {
        let packed = lz4_flex::compress_prepend_size(&self.encode()?);
        let text = format!("{COMPRESSED}{}", BASE64_STANDARD.encode(packed));
        Ok(text
            .as_bytes()
            .chunks(MAX_VARIABLE)
            .enumerate()
            .map(|(index, piece)| {
                (format!("{VARIABLE_PREFIX}{index}"), String::from_utf8_lossy(piece).into_owned())
            })
            .collect())
    }

    pub fn from_variables() -> Result<Self> {
        Self::decode(
            &(0..)
                .map_while(|index| std::env::var(format!("{VARIABLE_PREFIX}{index}")).ok())
                .collect::<String>(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steps_payload_is_read_with_or_without_compression() {
        let payload = || Payload { jail_per_rank: true, ..Payload::default() };
        let pieces = payload().into_variables().unwrap();
        let packed: String = pieces.iter().filter_map(|(_, piece)| piece.to_str()).collect();
        for text in [&packed, &BASE64_STANDARD.encode(payload().encode().unwrap())] {
            assert!(Payload::decode(text).unwrap().jail_per_rank);
        }
        assert!(Payload::decode(&packed[..40]).is_err());
    }
}
