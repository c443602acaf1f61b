//! Typed messages on a Unix socket: one JSON value in each packet, with at most one descriptor.

use std::{
    io::{self, IoSlice, IoSliceMut},
    marker::PhantomData,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::{Serialize, de::DeserializeOwned};

/// One end of a connection, which sends `Out` and receives `In`.
pub struct Channel<Out, In>(OwnedFd, PhantomData<fn(Out) -> In>);

const MAX_MESSAGE: usize = 256 << 10;
const SPACE: usize = rustix::cmsg_space!(ScmRights(1));

impl<Out: Serialize, In: DeserializeOwned> Channel<Out, In> {
    pub fn pair() -> io::Result<(Self, Channel<In, Out>)> {
        let (near, far) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(near, PhantomData), Channel(far, PhantomData)))
    }

    pub fn connect(address: &net::SocketAddrUnix) -> io::Result<Self> {
        let socket = net::socket_with(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        net::connect(&socket, address)?;
        Ok(socket.into())
    }

    /// Waits while the other end's queue is full.
    pub fn send(&self, message: &Out, fd: Option<BorrowedFd>) -> io::Result<()> {
        self.send_with(message, fd, SendFlags::NOSIGNAL)
    }

    /// Fails with `WouldBlock` if the other end's queue is full.
    pub fn send_now(&self, message: &Out) -> io::Result<()> {
        self.send_with(message, None, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
    }

    fn send_with(&self, message: &Out, fd: Option<BorrowedFd>, flags: SendFlags) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if fd.is_some() {
            control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        let text = serde_json::to_vec(message)?;
        net::sendmsg(&self.0, &[IoSlice::new(&text)], &mut control, flags)?;
        Ok(())
    }

    /// Waits for a message. The other end's closing is `UnexpectedEof`.
    pub fn receive(&self) -> io::Result<(In, Option<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let peek = || net::recv(&self.0, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC);
        // A peer that closed with messages unread shows once as a reset, before what it had sent.
        let (_, length) = match peek() {
            Err(rustix::io::Errno::CONNRESET) => peek()?,
            result => result?,
        };
        let mut text = vec![0; length.min(MAX_MESSAGE)];
        let mut read = || {
            net::recvmsg(
                &self.0,
                &mut [IoSliceMut::new(&mut text)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        };
        let length = match read() {
            Err(rustix::io::Errno::CONNRESET) => read()?.bytes,
            result => result?.bytes,
        };
        if length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        Ok((serde_json::from_slice(&text[..length])?, fd))
    }
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<Out, In> From<OwnedFd> for Channel<Out, In> {
    fn from(fd: OwnedFd) -> Self {
        Self(fd, PhantomData)
    }
}

impl<Out, In> From<Channel<Out, In>> for OwnedFd {
    fn from(channel: Channel<Out, In>) -> Self {
        channel.0
    }
}

/// A listener whose connections are channels.
pub fn listen(address: &net::SocketAddrUnix) -> io::Result<OwnedFd> {
    let socket = net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    net::bind(&socket, address)?;
    net::listen(&socket, 1024)?;
    Ok(socket)
}
