//! Tells from a client's first bytes what it speaks, and which server it asks for.

use crate::policy::hosts::RemoteHost;

/// The most that is read before a connection is classed.
const MAX_LENGTH: usize = 64 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum Protocol {
    /// More bytes are needed.
    Partial,
    /// A TLS ClientHello, with its server name if it has one.
    Tls(Option<RemoteHost>),
    Http,
    Ssh,
    /// Starts like TLS and is not, so that a server might find a name where we found none.
    Malformed,
    Other,
}

/// On a web port, any bytes that could begin an HTTP request are `Partial`. On other ports they must
/// have a method and a path, because another protocol's client may send a few bytes and then wait.
pub fn classify(bytes: &[u8], is_web: bool) -> Protocol {
    let greeting = match bytes {
        [] => Protocol::Partial,
        [22] if is_web => Protocol::Partial,
        [22, 3, ..] => tls(bytes),
        [b'S', b'S', b'H', b'-', b'1' | b'2', b'.', ..]
            if !bytes.windows(5).any(|word| word == b"HTTP/") =>
        {
            Protocol::Ssh
        }
        _ => http(bytes, is_web),
    };
    if greeting == Protocol::Partial && bytes.len() > MAX_LENGTH {
        Protocol::Malformed
    } else {
        greeting
    }
}

fn http(bytes: &[u8], is_web: bool) -> Protocol {
    let method = bytes.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
    match bytes.iter().position(|&byte| byte == b'\n').map(|end| bytes[..end].trim_ascii_end()) {
        Some(line) if line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0") => {
            Protocol::Http
        }
        None if method > 0 && (is_web || bytes[method..].starts_with(b" /")) => Protocol::Partial,
        _ => Protocol::Other,
    }
}

/// A ClientHello may be spread over several records.
fn tls(bytes: &[u8]) -> Protocol {
    let mut records = Reader(bytes);
    let mut handshake = Vec::new();
    loop {
        let Some((header, fragment)) = records.take(3).zip(records.vector(2)) else {
            return Protocol::Partial;
        };
        handshake.extend_from_slice(fragment.0);
        if header[0] != 22 || handshake.first() != Some(&1) {
            return Protocol::Malformed;
        }
        if let Some(hello) = Reader(&handshake[1..]).vector(3) {
            return server_name(hello).map_or(Protocol::Malformed, Protocol::Tls);
        }
    }
}

/// `None` if the message is malformed, or names more than one server.
fn server_name(mut hello: Reader) -> Option<Option<RemoteHost>> {
    hello.take(2 + 32)?; // version and random
    for length_size in [1, 2, 1] {
        hello.vector(length_size)?; // session, cipher suites and compression methods
    }
    if hello.0.is_empty() {
        return Some(None);
    }
    let mut extensions = hello.vector(2).filter(|_| hello.0.is_empty())?;
    let mut found = None;
    while !extensions.0.is_empty() {
        let (kind, mut extension) = (extensions.take(2)?, extensions.vector(2)?);
        if kind == [0, 0] {
            let mut list = extension.vector(2)?;
            let (name_type, name) = (list.take(1)?, list.vector(2)?);
            if name_type != [0] || !list.0.is_empty() || !extension.0.is_empty() || found.is_some()
            {
                return None;
            }
            found = Some(str::from_utf8(name.0).ok()?.parse().ok()?);
        }
    }
    Some(found)
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    /// Bytes that follow their own length.
    fn vector(&mut self, length_size: usize) -> Option<Self> {
        let length =
            self.take(length_size)?.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
        self.take(length).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn vector(length_size: usize, content: &[u8]) -> Vec<u8> {
        [&content.len().to_be_bytes()[size_of::<usize>() - length_size..], content].concat()
    }

    fn hello(names: &[&str], record_size: usize) -> Vec<u8> {
        let extension = |name: &&str| {
            let entry = [&[0][..], &vector(2, name.as_bytes())].concat();
            [&[0, 0][..], &vector(2, &vector(2, &entry))].concat()
        };
        let extensions: Vec<u8> = names.iter().flat_map(extension).collect();
        let body =
            [&[3; 34][..], &[0], &vector(2, &[0x13, 1]), &[1, 0], &vector(2, &extensions)].concat();
        let handshake = [&[1][..], &vector(3, &body)].concat();
        handshake
            .chunks(record_size)
            .flat_map(|part| [&[22, 3, 1][..], &vector(2, part)].concat())
            .collect()
    }

    #[test]
    fn a_doubtful_server_name_is_not_taken_for_none() {
        assert_eq!(classify(&hello(&[], 999), true), Protocol::Tls(None));
        assert_eq!(classify(&hello(&["a.example", "b.example"], 999), true), Protocol::Malformed);
        assert_eq!(classify(&hello(&["a.example\0b"], 999), true), Protocol::Malformed);
    }

    #[test]
    fn other_protocols_are_not_kept_waiting() {
        for bytes in
            [&b"PING"[..], b"GET key\r\n", b"\0\0\0\x08\x04\xd2\x16\x2f", b"PRI * HTTP/2.0\r\n"]
        {
            assert_eq!(classify(bytes, false), Protocol::Other);
        }
        assert_eq!(classify(b"GET /lo", false), Protocol::Partial);
        assert_eq!(classify(b"GET / HTTP/1.1\r\n", false), Protocol::Http);
    }

    proptest! {
        #[test]
        fn the_name_is_found_however_the_hello_is_cut(record_size in 1..99usize, cut in 0..70usize) {
            let bytes = hello(&["A.example."], record_size);
            prop_assert_eq!(classify(&bytes, true), Protocol::Tls("a.example".parse().ok()));
            prop_assert_eq!(classify(&bytes[..cut], true), Protocol::Partial);
        }

        #[test]
        fn a_damaged_hello_never_passes_for_another_protocol(index in 2..70usize, byte: u8) {
            let mut bytes = hello(&["a.example"], 999);
            bytes[index] = byte;
            let is_tls = matches!(classify(&bytes, false), Protocol::Tls(_) | Protocol::Partial | Protocol::Malformed);
            prop_assert!(is_tls);
        }
    }
}
