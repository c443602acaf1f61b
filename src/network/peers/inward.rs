//! Takes the calls of the project's other supervisors, and connects them to the jail's servers.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use tokio::{
    net::{TcpSocket, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::{
    handshake::{Handshake, Wanted},
    state::Peers,
};
use crate::{
    jail::network::Socket,
    network::{
        accept::{RETRY_DELAY, take_slot},
        context::Shared,
        relay::{relay, reset},
        slots::Slot,
        tcp_sockets::Ends,
    },
    sys::{lock, net::allow_any_address},
};

/// Anyone on the cluster can connect. This many callers at once, and more while descriptors are to
/// spare, get this long to show the key. Until then they take none of the jail's connections.
const MAX_UNPROVEN: usize = 64;
const PROOF_TIME: Duration = Duration::from_secs(5);
/// How long a server whose queue is full is waited for.
const CONNECT_TIME: Duration = Duration::from_secs(20);

pub fn serve(shared: &Arc<Shared>, listener: TcpListener) -> io::Result<()> {
    let (shared, peers) = (shared.clone(), shared.relay()?);
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let unproven = Arc::new(Semaphore::new(MAX_UNPROVEN));
    tokio::spawn(async move {
        loop {
            let Ok((caller, _)) = listener.accept().await else {
                tokio::time::sleep(RETRY_DELAY).await;
                continue;
            };
            let free = unproven.clone().try_acquire_owned().ok();
            let turn = match free.or_else(|| shared.slots.take_extras(1)) {
                Some(turn) => Ok(turn),
                None => unproven.clone().acquire_owned().await,
            };
            if let Ok(turn) = turn {
                tokio::spawn(take_call(shared.clone(), peers.clone(), caller, turn));
            }
        }
    });
    Ok(())
}

async fn take_call(
    shared: Arc<Shared>,
    peers: Arc<Peers>,
    mut caller: TcpStream,
    turn: OwnedSemaphorePermit,
) -> io::Result<()> {
    let key = lock(&peers.entry).as_ref().map(|entry| entry.key).ok_or(io::ErrorKind::NotFound)?;
    caller.set_nodelay(true)?;
    let mut handshake = Handshake::new(&mut caller, &key);
    let wanted = timeout(PROOF_TIME, handshake.hear()).await??;
    drop(turn);
    let connected = connect(&shared, &peers, wanted).await;
    handshake.answer(connected.is_ok()).await?;
    let (slot, server) = connected?;
    slot.clone().spawn(async move {
        if relay(&shared, &slot, &server, &caller).await.is_err() {
            reset(&server);
        }
    });
    Ok(())
}

/// Connects from the caller's address, since MPI checks who has called.
async fn connect(
    shared: &Shared,
    peers: &Peers,
    Wanted { from, to }: Wanted,
) -> io::Result<(Arc<Slot>, TcpStream)> {
    let to_server = SocketAddr::from(to);
    // A listener of ours would lend the caller this jail's allowlist and keys.
    let is_ours = || shared.has_listener(to_server);
    // A server may trust a client on loopback, where no other machine's can be.
    if from.is_loopback()
        || !peers.is_own(*to.ip())
        || is_ours()
        || !peers.calls.is_served(shared.jail_sockets.as_ref(), to).await
    {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let slot = take_slot(shared, to_server).await.ok_or(io::ErrorKind::QuotaExceeded)?;
    let socket = lock(&shared.maker).make(Socket::Client(from.into()))?;
    allow_any_address(&socket)?;
    let socket = TcpSocket::from_std_stream(socket.into());
    // As for any client, the port must not keep a server in the jail from listening there.
    socket.set_reuseaddr(true)?;
    socket.bind((from, 0).into())?;
    let ends = Ends { jails: to_server, ours: socket.local_addr()? };
    // If the server has just gone, our SYN must not be passed on as if it were the jail's.
    let _claim = peers.calls.claim(ends.ours, to_server).ok_or(io::ErrorKind::AddrInUse)?;
    let server = timeout(CONNECT_TIME, socket.connect(to_server)).await??;
    // The user may have allowed this port meanwhile.
    if is_ours() {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    server.set_nodelay(true)?;
    slot.ends.get_or_init(|| ends);
    Ok((slot, server))
}
