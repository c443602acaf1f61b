//! Reading with a limit on the size.

use std::io::{self, Read};

/// Reads to the end, or fails once there is more than `limit`.
pub fn read_bounded(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut content = Vec::with_capacity(4096);
    if source.take(limit + 1).read_to_end(&mut content)? as u64 > limit {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("larger than {limit} bytes"),
        ));
    }
    Ok(content)
}
