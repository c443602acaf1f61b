//! Moves bytes between two sockets inside the kernel.

use std::{cell::RefCell, io, os::fd::OwnedFd, time::Duration};

use rustix::{
    net::{Shutdown, shutdown},
    pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice},
};
use tokio::{io::Interest, net::TcpStream, sync::watch};

const PIPE_SIZE: usize = 1 << 20;
const SPARE_PIPES: usize = 4;

thread_local! {
    /// A connection has a pipe only while bytes are in it, so an idle one costs none.
    static SPARE: RefCell<Vec<(OwnedFd, OwnedFd)>> = const { RefCell::new(Vec::new()) };
}

/// Relays until both directions have ended. `sending` is dropped when the one from `near` has.
pub async fn relay(
    near: &TcpStream,
    far: &TcpStream,
    sending: watch::Receiver<()>,
) -> io::Result<()> {
    let outward = async {
        let _sending = sending;
        pump(near, far).await
    };
    let inward = pump(far, near);
    tokio::pin!(outward, inward);
    // A side that can no longer be written to may still have said something, such as why.
    let last_words = Duration::from_secs(1);
    let (first, other): (_, std::pin::Pin<&mut (dyn Future<Output = io::Result<()>> + Send)>) = tokio::select! {
        result = &mut outward => (result, inward),
        result = &mut inward => (result, outward),
    };
    let result = match first {
        Ok(()) => other.await,
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            tokio::time::timeout(last_words, other).await.ok();
            Err(error)
        }
        Err(error) => Err(error),
    };
    result.inspect_err(|_| reset(far))
}

/// Makes the peer see a reset rather than a clean end when the socket is dropped.
pub fn reset(stream: &TcpStream) {
    rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO)).ok();
}

async fn pump(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
    loop {
        from.readable().await?;
        let (outlet, inlet) = SPARE.with_borrow_mut(Vec::pop).map_or_else(new_pipe, Ok)?;
        let filled = from
            .try_io(Interest::READABLE, || Ok(splice(from, None, &inlet, None, PIPE_SIZE, flags)?));
        let mut left = *filled.as_ref().unwrap_or(&0);
        while left > 0 {
            let drain = || Ok(splice(&outlet, None, to, None, left, flags)?);
            left -= to
                .async_io(Interest::WRITABLE, drain)
                .await
                .map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        SPARE.with_borrow_mut(|spare| {
            spare.extend((spare.len() < SPARE_PIPES).then_some((outlet, inlet)))
        });
        match filled {
            Ok(0) => {
                // A peer that is gone already needs no word of the end.
                shutdown(to, Shutdown::Write).ok();
                return Ok(());
            }
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => tokio::task::consume_budget().await,
        }
    }
}

fn new_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // Past the user's quota the pipe stays small, and only slower.
    fcntl_setpipe_size(&inlet, PIPE_SIZE).ok();
    Ok((outlet, inlet))
}
