//! Splits a command's output safely. A job's name can hold anything, even a line break, so the
//! command is told to print a random mark between the parts.

use std::io;

use crate::sys::random;

/// It holds nothing that a format gives a meaning to.
pub fn new_mark() -> io::Result<String> {
    Ok(format!("~{:016x}~", u64::from_ne_bytes(random()?)))
}

pub fn split<'t>(mut text: &'t [u8], mark: &str) -> Vec<&'t [u8]> {
    let mut parts = Vec::new();
    while let Some(at) = text.windows(mark.len()).position(|window| window == mark.as_bytes()) {
        parts.push(&text[..at]);
        text = &text[at + mark.len()..];
    }
    parts.push(text);
    parts
}

/// Cuts or pads a value to `width` bytes, as Slurm does.
pub fn fitted(value: &[u8], width: usize, is_right_aligned: bool) -> Vec<u8> {
    let value = &value[..value.len().min(width)];
    let padding = vec![b' '; width - value.len()];
    if is_right_aligned { [&padding, value].concat() } else { [value, &padding].concat() }
}
