//! An address that a jail wants opened in the host's browser.

use std::{fmt, str::FromStr};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::hosts::RemoteHost;

const MAX_LENGTH: usize = 4096;
/// Openers are often shell scripts, so what a shell would act on is encoded too.
const ENCODED: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'\'').add(b'`').add(b'$').add(b'<').add(b'>').add(b'|');

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum WebAddressError {
    #[error("only an http or https address can be opened in the host's browser")]
    Scheme,
    #[error("an address may have {MAX_LENGTH} characters at most")]
    TooLong,
    #[error("an address must name its host plainly, with no login, and hold no backslash")]
    Ambiguous,
}

/// In visible ASCII, and so plain that every browser finds the same host in it as we do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WebAddress {
    is_https: bool,
    pub host: RemoteHost,
    pub port: u16,
    /// The path, the query and the fragment.
    rest: String,
}

impl WebAddress {
    /// The port of `localhost` to which a login at this address sends the browser back.
    pub fn callback_port(&self) -> Option<u16> {
        let callback: Self = self.callback()?.parse().ok()?;
        callback.host.is_localhost().then_some(callback.port)
    }

    /// Where a login at this address sends the browser back to, as the address spells it.
    pub fn callback(&self) -> Option<String> {
        let (_, query) = self.rest.split('#').next()?.split_once('?')?;
        let mut pairs = form_urlencoded::parse(query.as_bytes());
        Some(pairs.find(|(name, _)| name == "redirect_uri")?.1.into())
    }

    fn usual_port(is_https: bool) -> u16 {
        if is_https { 443 } else { 80 }
    }
}

impl FromStr for WebAddress {
    type Err = WebAddressError;

    fn from_str(text: &str) -> Result<Self, WebAddressError> {
        let text = utf8_percent_encode(text.trim(), ENCODED).to_string();
        let (scheme, rest) = text.split_once("://").ok_or(WebAddressError::Scheme)?;
        let is_https = match scheme.to_ascii_lowercase().as_str() {
            "https" => true,
            "http" => false,
            _ => return Err(WebAddressError::Scheme),
        };
        let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let parsed = RemoteHost::with_port(authority).ok().filter(|_| !rest.contains('\\'));
        let (host, port) = parsed.ok_or(WebAddressError::Ambiguous)?;
        let port = port.unwrap_or(Self::usual_port(is_https));
        let address = Self { is_https, host, port, rest: rest.into() };
        if address.to_string().len() > MAX_LENGTH {
            return Err(WebAddressError::TooLong);
        }
        Ok(address)
    }
}

impl fmt::Display for WebAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let authority = self.host.authority(self.port);
        let usual = format!(":{}", Self::usual_port(self.is_https));
        let authority = authority.strip_suffix(&usual).unwrap_or(&authority);
        let scheme = if self.is_https { "https" } else { "http" };
        write!(out, "{scheme}://{authority}{}", self.rest)
    }
}
