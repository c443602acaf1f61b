//! Settles each connection of the jail that nothing in it listens for: it goes to a peer, or is refused.

use std::{
    io,
    net::{IpAddr, SocketAddrV4},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use tokio::{
    net::{TcpSocket, TcpStream, UdpSocket},
    task::spawn_blocking,
    time::timeout,
};

use super::{
    calls::Claim,
    directory::Peer,
    handshake::{Handshake, Wanted},
    names,
    state::Peers,
    syn::Syn,
};
use crate::{
    jail::network::{OWN_ADDRESS, Socket, only_from_port},
    network::{
        accept::take_slot,
        context::Shared,
        listeners::note_refusal,
        relay::{relay, reset},
        slots::Slot,
        tcp_sockets::Ends,
    },
    policy::{hosts::RemoteHost, network::NetworkRefusal},
    sys::{
        lock,
        net::{allow_any_address, share_port, stop_sharing_port},
    },
};

/// How long another supervisor may take to accept our call, and then to answer it.
const DIAL_TIME: Duration = Duration::from_secs(10);
const ANSWER_TIME: Duration = Duration::from_secs(30);
/// A client that is still there completes its handshake at once. If it is late, it sends a new SYN.
const ACCEPT_TIME: Duration = Duration::from_secs(1);

/// `syns` is the raw socket that gets a copy of each SYN in the jail.
pub fn serve(shared: &Arc<Shared>, syns: OwnedFd) -> io::Result<()> {
    let (shared, peers) = (shared.clone(), shared.relay()?);
    let raw = Arc::new(UdpSocket::from_std(syns.into())?);
    tokio::spawn(async move {
        let mut packet = [0; 128];
        loop {
            let Ok(length) = raw.recv(&mut packet).await else { continue };
            if let Some(syn) = Syn::parse(&packet[..length]) {
                let (shared, peers, raw) = (shared.clone(), peers.clone(), raw.clone());
                Call { shared, peers, raw, syn }.start().await;
            }
        }
    });
    Ok(())
}

struct Call {
    shared: Arc<Shared>,
    peers: Arc<Peers>,
    raw: Arc<UdpSocket>,
    syn: Syn,
}

impl Call {
    async fn start(self) {
        let (Self { shared, peers, .. }, Syn { from, to, .. }) = (&self, &self.syn);
        if *to.ip() == OWN_ADDRESS || shared.has_listener((*to).into()) {
            return;
        }
        let Some(claim) = peers.calls.claim((*from).into(), (*to).into()) else { return };
        if peers.is_own(*to.ip()) && peers.calls.is_served(shared.jail_sockets.as_ref(), *to).await
        {
            return peers.calls.reached(&shared.log, *to, None);
        }
        if !self.is_waiting() {
            return;
        }
        let Some(slot) = take_slot(shared, (*to).into()).await else { return self.refuse().await };
        slot.clone().spawn(self.carry(slot, claim));
    }

    fn ends(&self) -> Ends {
        Ends { jails: self.syn.from.into(), ours: self.syn.to.into() }
    }

    /// Whether the client still waits for an answer to its SYN.
    fn is_waiting(&self) -> bool {
        let sockets = self.shared.jail_sockets.as_ref();
        sockets.is_some_and(|sockets| sockets.is_connecting(self.ends()).unwrap_or(true))
    }

    async fn refuse(&self) {
        self.raw.send_to(&self.syn.refusal(), (*self.syn.from.ip(), 0)).await.ok();
    }

    async fn carry(self, slot: Arc<Slot>, claim: Claim) {
        let Some(far) = self.find().await else {
            drop(claim);
            return self.refuse().await;
        };
        let Ok(near) = self.accept().await else { return reset(&far) };
        drop(claim);
        slot.ends.get_or_init(|| self.ends());
        if relay(&self.shared, &slot, &near, &far).await.is_err() {
            reset(&near);
        }
    }

    /// The connection to a supervisor whose jail has taken ours. If there is none, the log says why.
    async fn find(&self) -> Option<TcpStream> {
        let (Self { shared, peers, .. }, to) = (self, self.syn.to);
        let asked = lock(&shared.names).host_at((*to.ip()).into());
        let address = match &asked {
            // A node whose name a rule allows on other ports.
            RemoteHost::Name(name) => names::address_of(shared, peers, name).await,
            RemoteHost::Address(_) => Some(*to.ip()),
        };
        let listing = peers.clone();
        let mut found = spawn_blocking(move || listing.directory.others()).await.ok()?;
        let own = &peers.directory.own;
        // Each machine may have the same address on a network of its own, as for containers.
        found.retain(|Peer { member, .. }| {
            address.is_some_and(|address| {
                member.addresses.contains(&address)
                    && (member.host == own.host || !peers.is_own(address))
            })
        });
        let node = address.and_then(|address| {
            let member = found.first().map(|peer| &peer.member);
            let member = member.or(Some(own).filter(|_| peers.is_own(address)));
            let name = member.and_then(|member| member.host.parse().ok());
            Some((address, name.or_else(|| peers.nodes.name_of(address))?))
        });
        let Some((address, name)) = node else {
            peers.calls.missed(to, &asked);
            note_refusal(shared, (*to.ip()).into(), to.port());
            return None;
        };
        let short_names = found.first().and_then(|peer| peer.member.short_name().parse().ok());
        let host = RemoteHost::Name(name);
        let aliases = [asked, host.clone(), RemoteHost::Address(address.into())];
        for alias in aliases.into_iter().chain(short_names.map(RemoteHost::Name)) {
            if let Err(denial @ NetworkRefusal::Denied(_)) =
                shared.policy().decide(&alias, to.port())
            {
                shared.log.refused(&alias, Some(to.port()), &denial);
                return None;
            }
        }
        let wanted =
            Wanted { from: *self.syn.from.ip(), to: SocketAddrV4::new(address, to.port()) };
        let reason = match self.ask_each(found, wanted).await {
            Ok(stream) => return Some(stream),
            Err(reason) => reason,
        };
        if peers.calls.missed(to, &host) {
            shared.log.rejected(&host, to.port(), &reason, false);
        }
        None
    }

    /// The error is the reason to give the user.
    async fn ask_each(&self, mut found: Vec<Peer>, wanted: Wanted) -> Result<TcpStream, String> {
        let (Self { shared, peers, .. }, to) = (self, self.syn.to);
        let own = &peers.directory.own;
        let last = peers.calls.last_peer(to);
        let mut reason = format!(
            "no job or jail that `slurm.scope` lets this one reach listens there; the machine's own \
             service needs --allow {}",
            wanted.to
        );
        found.retain(|peer| own.may_reach(&peer.member));
        found.sort_by_key(|peer| (own.distance(&peer.member), Some(peer.id) != last));
        for peer in found {
            match self.ask(&peer, wanted).await {
                Ok(Some(stream)) => {
                    peers.calls.reached(&shared.log, to, Some(peer.id));
                    if last != Some(peer.id) {
                        let host = RemoteHost::Address(IpAddr::V4(*wanted.to.ip()));
                        shared.log.connected(
                            &host,
                            to.port(),
                            format!("{}:{}", wanted.to.ip(), peer.port),
                        );
                    }
                    return Ok(stream);
                }
                Ok(None) => {}
                // Its file is gone if it has ended meanwhile.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    reason = format!(
                        "this project's relay on port {} of that node did not answer: {error}; unless \
                         its jail was killed, a firewall must let `slurm.relay_ports` through, or jobs \
                         need `slurm.job_network = \"host\"`",
                        peer.port
                    );
                }
            }
        }
        Err(reason)
    }

    /// `None` if nothing listens there in this peer's jail.
    async fn ask(&self, peer: &Peer, wanted: Wanted) -> io::Result<Option<TcpStream>> {
        let (peers, entry) = (self.peers.clone(), peer.clone());
        let key = spawn_blocking(move || peers.directory.key_of(&entry)).await??;
        let mut stream =
            timeout(DIAL_TIME, TcpStream::connect((*wanted.to.ip(), peer.port))).await??;
        stream.set_nodelay(true)?;
        let is_taken =
            timeout(ANSWER_TIME, Handshake::new(&mut stream, &key).ask(wanted)).await??;
        Ok(is_taken.then_some(stream))
    }

    /// Listens for this one connection, and sends its SYN again.
    async fn accept(&self) -> io::Result<TcpStream> {
        let Syn { from, to, .. } = self.syn;
        let _turn = self.peers.calls.listening.lock().await;
        if !self.is_waiting() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let socket = lock(&self.shared.maker).make(Socket::Client((*to.ip()).into()))?;
        allow_any_address(&socket)?;
        // The jail may itself listen on this port of all its addresses.
        share_port(&socket)?;
        only_from_port(&socket, from.port())?;
        let socket = TcpSocket::from_std_stream(socket.into());
        socket.bind(to.into())?;
        let listener = socket.listen(1)?;
        self.raw.send_to(&self.syn.again(), (*to.ip(), 0)).await?;
        let (stream, client) = timeout(ACCEPT_TIME, listener.accept()).await??;
        stop_sharing_port(&stream)?;
        if client != from.into() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}
