//! How one supervisor asks another for a connection. Each proves that it has the called one's key.
//!
//! 1. The called one sends a random challenge.
//! 2. The caller sends its own challenge, the connection's two ends, and a signature of all so far.
//! 3. The called one says whether its jail took the connection, and signs all so far.
//!
//! Every message has a fixed size. What follows is the connection's own bytes, as they are.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
};

use ring::hmac;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::sys::random;

pub type Key = [u8; 32];
const CHALLENGE: usize = 16;
const SIGNATURE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub from: Ipv4Addr,
    pub to: SocketAddrV4,
}

/// One side of a handshake. The two signatures cover different lengths, so neither serves as the other.
pub struct Handshake<'a, S> {
    stream: &'a mut S,
    key: hmac::Key,
    so_far: Vec<u8>,
}

impl<'a, S: AsyncRead + AsyncWrite + Unpin> Handshake<'a, S> {
    pub fn new(stream: &'a mut S, key: &Key) -> Self {
        Self { stream, key: hmac::Key::new(hmac::HMAC_SHA256, key), so_far: Vec::new() }
    }

    /// The caller's part. Returns whether the other jail took the connection.
    pub async fn ask(mut self, Wanted { from, to }: Wanted) -> io::Result<bool> {
        self.so_far.resize(CHALLENGE, 0);
        self.stream.read_exact(&mut self.so_far).await?;
        let (challenge, port) = (random::<CHALLENGE>()?, to.port().to_be_bytes());
        self.send(&[&challenge[..], &from.octets(), &to.ip().octets(), &port].concat()).await?;
        Ok(self.receive().await? == [1])
    }

    /// The called one's first part.
    pub async fn hear(&mut self) -> io::Result<Wanted> {
        self.so_far.extend(random::<CHALLENGE>()?);
        self.stream.write_all(&self.so_far).await?;
        let [.., a, b, c, d, e, f, g, h, high, low] = self.receive::<{ CHALLENGE + 10 }>().await?;
        let to = SocketAddrV4::new([e, f, g, h].into(), u16::from_be_bytes([high, low]));
        Ok(Wanted { from: [a, b, c, d].into(), to })
    }

    pub async fn answer(mut self, is_taken: bool) -> io::Result<()> {
        self.send(&[is_taken.into()]).await
    }

    async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.so_far.extend(message);
        let signature = hmac::sign(&self.key, &self.so_far);
        self.stream.write_all(&[message, signature.as_ref()].concat()).await
    }

    async fn receive<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let (mut message, mut signature) = ([0; N], [0; SIGNATURE]);
        self.stream.read_exact(&mut message).await?;
        self.stream.read_exact(&mut signature).await?;
        self.so_far.extend(message);
        hmac::verify(&self.key, &self.so_far, &signature)
            .map_err(|_| io::Error::new(io::ErrorKind::PermissionDenied, "it has another key"))?;
        Ok(message)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;

    const WANTED: Wanted = Wanted {
        from: Ipv4Addr::new(10, 0, 0, 1),
        to: SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 2), 8123),
    };

    /// What the caller and the called one make of a handshake in which the latter says yes regardless.
    async fn outcomes(callers: Key, called: Key) -> (Option<bool>, Option<Wanted>) {
        let (mut near, mut far) = duplex(256);
        let answer = async {
            let mut handshake = Handshake::new(&mut far, &called);
            let heard = handshake.hear().await.ok();
            handshake.answer(true).await.unwrap();
            heard
        };
        let (asked, heard) = tokio::join!(Handshake::new(&mut near, &callers).ask(WANTED), answer);
        (asked.ok(), heard)
    }

    #[tokio::test]
    async fn each_end_refuses_one_with_another_key() {
        assert_eq!(outcomes([1; 32], [1; 32]).await, (Some(true), Some(WANTED)));
        assert_eq!(outcomes([1; 32], [2; 32]).await, (None, None));
    }

    #[tokio::test]
    async fn a_request_that_was_overheard_is_of_no_use() {
        let (key, mut overheard) = ([1; 32], Vec::new());
        let mut first = tokio::io::join(&[7; CHALLENGE][..], &mut overheard);
        Handshake::new(&mut first, &key).ask(WANTED).await.unwrap_err();
        let mut second = tokio::io::join(&overheard[..], tokio::io::sink());
        let refusal = Handshake::new(&mut second, &key).hear().await.unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::PermissionDenied);
    }
}
