//! The token that clients present. Other users of this machine can reach its loopback too.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
};

use hyper::HeaderMap;
use sha2::{Digest, Sha256};

use crate::{
    frontends::api::error::{ApiError, ErrorCode},
    host::taint::TrustedPath,
    sys::{random, read::read_text},
    text::hex,
};

const SHORTEST: usize = 16;

/// Only its digest is kept and compared, so the time that a comparison takes does not reveal the token.
pub struct Token([u8; 32]);

impl Token {
    /// Creates the file if it is missing.
    pub fn load(path: &TrustedPath) -> io::Result<Self> {
        match File::options().write(true).create_new(true).mode(0o600).open(path) {
            Ok(mut file) => file.write_all((hex(&random::<32>()?) + "\n").as_bytes())?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        let (text, found) = (read_text(path)?, path.metadata()?);
        let token = text.trim();
        if found.uid() != rustix::process::geteuid().as_raw() || found.mode() & 0o077 != 0 {
            Err(io::Error::other("other users can use it; it must be yours, with mode 600"))
        } else if token.len() < SHORTEST || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            Err(io::Error::other(format!(
                "it must hold one word of at least {SHORTEST} characters; remove it to get a new one"
            )))
        } else {
            Ok(Self(Sha256::digest(token).into()))
        }
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let text = |name| headers.get(name)?.to_str().ok();
        let bearer = text("authorization").and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let mut offered = bearer.map(|(_, token)| token).into_iter().chain(text("x-api-key"));
        if offered.any(|token| Sha256::digest(token.trim())[..] == self.0) {
            return Ok(());
        }
        Err(ErrorCode::Unauthorized.because(
            "send the content of the server's token file, as `Authorization: Bearer` or `X-API-Key`",
        ))
    }
}
