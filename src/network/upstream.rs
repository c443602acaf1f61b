//! A connection that leads to a server, directly or through the host's proxy.

use std::{io, net::SocketAddr};

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader},
    net::TcpStream,
};
use tokio_rustls::client::TlsStream;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub enum Upstream {
    Plain(TcpStream),
    /// To an `https://` proxy.
    Encrypted(Box<BufReader<TlsStream<TcpStream>>>),
}

impl Upstream {
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Plain(socket) => socket.peer_addr(),
            Self::Encrypted(stream) => stream.get_ref().get_ref().0.peer_addr(),
        }
    }

    /// Waits for the server's first bytes, its end or an error, and takes none of them.
    pub async fn has_data(&mut self) {
        match self {
            Self::Plain(socket) => drop(socket.peek(&mut [0]).await),
            Self::Encrypted(stream) => drop(stream.fill_buf().await),
        }
    }

    pub fn stream(&mut self) -> &mut dyn Stream {
        match self {
            Self::Plain(socket) => socket,
            Self::Encrypted(stream) => stream,
        }
    }

    pub fn into_stream(self) -> Box<dyn Stream> {
        match self {
            Self::Plain(socket) => Box::new(socket),
            Self::Encrypted(stream) => stream,
        }
    }
}
