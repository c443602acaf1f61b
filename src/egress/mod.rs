//! The supervisor's side of the jail's network.
//!
//! Until a socket stirs, this is a list of descriptors in the supervisor's `poll`. Only then does
//! it start its thread, so a command that uses no network pays for none.

mod connection;
mod dial;
mod dns;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod greeting;
mod http;
pub mod ledger;
mod listeners;
mod names;
mod proxy;
mod publish;
mod relay;
mod renewal;

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex, mpsc},
    time::Duration,
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::{Semaphore, oneshot, watch};

use crate::{
    jail::network::{Socket, SocketMaker},
    policy::{
        expand::Variables,
        network::{Mode, Network},
    },
    records::Record,
    secrets::Broker,
    sys::lock,
};
use ledger::Ledger;
pub use listeners::lost_ports;

/// Further connections are reset at once.
const MAX_CONNECTIONS: usize = 4096;

/// How long what a command sent just before its end may take to leave.
const FLUSH_TIME: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum EgressError {
    #[error(
        "cannot publish on the host's port {0}: {1}; choose another, as in --publish HOST_PORT:{2}"
    )]
    Publish(u16, io::Error, u16),
    #[error("port {0} is both published and a host port, which would be a loop; choose one")]
    Loop(u16),
    #[error("ports cannot be forwarded on a host without network namespaces; use --network host")]
    NoNamespace,
    #[error(
        "${0} is not a proxy that can be used; write it as http://[USER:PASSWORD@]HOST:PORT, or unset it"
    )]
    Proxy(&'static str),
}

/// What every task shares.
struct Gate {
    /// Replaced when the user approves something more.
    policy: Mutex<Arc<Network>>,
    broker: Arc<Broker>,
    proxies: proxy::Proxies,
    maker: Mutex<SocketMaker>,
    names: Mutex<names::Names>,
    listeners: Mutex<listeners::Listening>,
    ledger: Arc<Ledger>,
    host: dial::HostCache,
    slots: Arc<Semaphore>,
    /// Each connection holds a receiver while the jail may still send on it.
    sending: watch::Sender<()>,
    /// Each renewal of a login holds one until its tokens are saved.
    renewing: watch::Sender<()>,
}

impl Gate {
    fn policy(&self) -> Arc<Network> {
        lock(&self.policy).clone()
    }
}

/// What is checked and opened before there is a jail.
pub struct Prepared {
    policy: Network,
    proxies: proxy::Proxies,
    published: Vec<(std::net::TcpListener, u16)>,
    /// What init is to make before the command starts.
    pub sockets: Vec<Socket>,
}

impl Prepared {
    pub fn new(
        policy: &Network,
        has_own_network: bool,
        variables: &Variables,
    ) -> Result<Self, EgressError> {
        let mut prepared = Self {
            policy: policy.clone(),
            proxies: Default::default(),
            published: Vec::new(),
            sockets: Vec::new(),
        };
        if policy.mode.value == Mode::Allowlist {
            prepared.proxies = proxy::Proxies::from_variables(variables)?;
        }
        let forwards = !policy.publish.is_empty()
            || policy.host_ports.iter().any(|port| !port.source.is_built_in());
        if forwards && !has_own_network && policy.mode.value != Mode::Host {
            return Err(EgressError::NoNamespace);
        } else if has_own_network {
            prepared.published = publish::listen(policy, &[])?;
            prepared.sockets = listeners::needed(policy);
        }
        Ok(prepared)
    }

    /// Takes the sockets that init made.
    pub fn attach(
        self,
        maker: SocketMaker,
        broker: Arc<Broker>,
        record: Arc<Record>,
    ) -> io::Result<Egress> {
        let mut sockets = Vec::new();
        for &socket in &self.sockets {
            match maker.take() {
                Ok(fd) => sockets.push((socket, fd)),
                // A kernel may lack IPv6.
                Err(_) if matches!(socket, Socket::Listener(address) if address.is_ipv6()) => {}
                // A jail around this one forbids raw sockets. Refusals on unlisted ports then go unrecorded.
                Err(error)
                    if socket == Socket::Resets && error.raw_os_error() == Some(libc::EPERM) => {}
                Err(error) => return Err(error),
            }
        }
        let ledger = Arc::new(Ledger::new(record));
        let gate = Gate {
            policy: Mutex::new(Arc::new(self.policy)),
            broker,
            renewing: watch::Sender::new(()),
            proxies: self.proxies,
            maker: Mutex::new(maker),
            names: Mutex::default(),
            listeners: Mutex::new(self.sockets.into_iter().collect()),
            ledger: ledger.clone(),
            host: Default::default(),
            slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            sending: watch::Sender::new(()),
        };
        let asleep = Asleep { gate: Arc::new(gate), sockets, published: self.published };
        Ok(Egress { asleep: Some(asleep), awake: None, ledger })
    }
}

struct Asleep {
    gate: Arc<Gate>,
    sockets: Vec<(Socket, OwnedFd)>,
    published: Vec<(std::net::TcpListener, u16)>,
}

struct Awake {
    gate: Arc<Gate>,
    runtime: tokio::runtime::Handle,
    stop: oneshot::Sender<()>,
    stopped: mpsc::Receiver<()>,
}

pub struct Egress {
    asleep: Option<Asleep>,
    awake: Option<Awake>,
    pub ledger: Arc<Ledger>,
}

impl Egress {
    /// The sockets to watch for a reason to [`Self::wake`].
    pub fn idle_sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.asleep.iter().flat_map(|asleep| {
            let published = asleep.published.iter().map(|(listener, _)| listener.as_fd());
            asleep.sockets.iter().map(|(_, fd)| fd.as_fd()).chain(published)
        })
    }

    pub fn wake(&mut self) -> io::Result<()> {
        let Some(Asleep { gate, sockets, published }) = self.asleep.take() else { return Ok(()) };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(64)
            .build()?;
        let entered = runtime.enter();
        for (socket, fd) in sockets {
            listeners::serve(&gate, socket, fd)?;
        }
        for (listener, port) in published {
            publish::serve(&gate, listener, port)?;
        }
        drop(entered);
        let (shared, handle) = (gate.clone(), runtime.handle().clone());
        let (stop, stopping) = oneshot::channel();
        let (done, stopped) = mpsc::channel();
        std::thread::Builder::new().name("egress".into()).spawn(move || {
            runtime.block_on(async {
                stopping.await.ok();
                // One turn finds what is queued on the sockets, and the next starts its tasks.
                for _ in 0..3 {
                    tokio::task::yield_now().await;
                }
                tokio::time::timeout(FLUSH_TIME, gate.sending.closed()).await.ok();
                gate.renewing.closed().await;
            });
            done.send(()).ok();
            runtime.shutdown_background();
        })?;
        self.awake = Some(Awake { gate: shared, runtime: handle, stop, stopped });
        Ok(())
    }

    /// Widens the running jail's network to `policy`, or changes nothing.
    pub fn amend(&mut self, policy: &Network) -> Result<(), String> {
        self.wake().map_err(|error| error.to_string())?;
        let Some(Awake { gate, runtime, .. }) = &self.awake else { return Ok(()) };
        let (_entered, before) = (runtime.enter(), gate.policy());
        let published =
            publish::listen(policy, &before.publish).map_err(|error| error.to_string())?;
        for port in policy
            .host_ports
            .iter()
            .filter(|port| before.host_ports.iter().all(|old| old.value != port.value))
        {
            listeners::listen(gate, (listeners::LOOPBACK[0], port.value).into())
                .map_err(|error| format!("cannot take port {} in the jail: {error}", port.value))?;
        }
        *lock(&gate.policy) = Arc::new(policy.clone());
        listeners::catch_up(gate, policy);
        published
            .into_iter()
            .try_for_each(|(listener, port)| publish::serve(gate, listener, port))
            .map_err(|error| error.to_string())
    }

    /// Deals with what the jail did last: a refusal to record, or data still on its way.
    pub fn finish(&mut self) -> io::Result<()> {
        let mut idle: Vec<_> =
            self.idle_sockets().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        if poll(&mut idle, Some(&Timespec::default()))? > 0 {
            self.wake()?;
        }
        if let Some(Awake { stop, stopped, .. }) = self.awake.take() {
            drop(stop);
            stopped.recv().ok();
        }
        Ok(())
    }
}
