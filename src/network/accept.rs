//! Accepts a listener's connections, as many as there are slots for.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use tokio::{io::unix::AsyncFd, net::TcpStream, task::AbortHandle};

use super::{context::Shared, relay::reset, slots::Slot, tcp_sockets::Ends};
use crate::sys::{lock, net::watch_listener};

/// How long to wait after a failure, as when the whole host is out of descriptors.
pub const RETRY_DELAY: Duration = Duration::from_millis(50);

const DROPPED: &str = "to make room, a connection that the jail had closed was ended before its \
                       server had finished with it";

pub struct Client {
    pub stream: TcpStream,
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub slot: Arc<Slot>,
}

/// Serves each connection of a listener in a task of its own.
pub fn accept<F: Future<Output = ()> + Send + 'static>(
    shared: Arc<Shared>,
    listener: TcpListener,
    serve: impl Fn(Arc<Shared>, Client) -> F + Send + 'static,
) -> io::Result<AbortHandle> {
    let listener = watch_listener(listener)?;
    let task = tokio::spawn(async move {
        loop {
            match admit(&shared, &listener).await {
                Ok(Some(client)) => client.slot.clone().spawn(serve(shared.clone(), client)),
                // The search for a slot takes milliseconds, so let the open connections move.
                Ok(None) => tokio::task::yield_now().await,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            }
        }
    });
    Ok(task.abort_handle())
}

/// The next connection, or `None` if there was no slot for it and it was reset.
async fn admit(shared: &Shared, listener: &AsyncFd<TcpListener>) -> io::Result<Option<Client>> {
    let mut ready = listener.readable().await?;
    let _admission = shared.slots.admission.lock().await;
    let accepted = ready.try_io(|listener| listener.get_ref().accept());
    let (stream, peer) = accepted.map_err(|_| io::ErrorKind::WouldBlock)??;
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    let (local, stream) = (stream.local_addr()?, TcpStream::from_std(stream)?);
    let Some(slot) = take_slot(shared, local).await else {
        reset(&stream);
        return Ok(None);
    };
    Ok(Some(Client { stream, peer, local, slot }))
}

/// A slot for a connection to `wanted`. If there is none, the log says so.
pub async fn take_slot(shared: &Shared, wanted: SocketAddr) -> Option<Arc<Slot>> {
    let host_at = |address: SocketAddr| lock(&shared.names).host_at(address.ip());
    let on_loss =
        |Ends { ours, .. }| shared.log.over_limit(&host_at(ours), Some(ours.port()), DROPPED);
    let slot = shared.slots.take(|ends| shared.is_closed_in_jail(ends), on_loss).await;
    if slot.is_none() {
        let reason = shared.slots.capacity.connections_reason();
        shared.log.over_limit(&host_at(wanted), Some(wanted.port()), &reason);
    }
    slot
}
