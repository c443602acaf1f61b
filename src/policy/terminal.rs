//! How the user is asked at the terminal.

use std::{fmt, str::FromStr};

use super::request::Request;
use crate::text::escaped;

#[derive(Clone, Debug)]
pub struct Terminal {
    /// `None` switches requests off.
    pub key: Option<Key>,
    /// The requests that the user has refused for good, as the record lists them.
    pub never_ask: Vec<String>,
}

impl Default for Terminal {
    fn default() -> Self {
        Self { key: Some(Key::default()), never_ask: Vec::new() }
    }
}

impl Terminal {
    pub fn never_asks(&self, request: &Request) -> bool {
        self.never_ask.contains(&request.to_string())
    }
}

/// The key that opens our screen, together with Control.
#[derive(Clone, Copy, Debug)]
pub struct Key(u8);

impl Key {
    /// What a plain terminal sends for it.
    pub fn byte(self) -> u8 {
        self.0 & 0x1f
    }
}

impl Default for Key {
    fn default() -> Self {
        Self(b']')
    }
}

impl FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().strip_prefix("ctrl-").map(str::as_bytes) {
            // With Control those letters are Backspace, Tab, Enter and the interrupt.
            Some(&[key @ (b'a'..=b'z' | b']' | b'\\')]) if !b"hijmc".contains(&key) => {
                Ok(Self(key))
            }
            _ => Err(format!(
                "`{}` cannot be the key; write \"ctrl-]\", \"ctrl-\" and a letter other than c, h, i, j or m, or \"none\"",
                escaped(text)
            )),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "ctrl-{}", char::from(self.0))
    }
}
