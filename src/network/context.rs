//! What all of the network's tasks share.

use std::{
    collections::BTreeSet,
    sync::{Arc, LazyLock, Mutex, OnceLock},
};

use tokio::sync::watch;

use super::{
    event_log::EventLog,
    jail_sockets::{Ends, JailSockets},
    live_policy::LivePolicy,
    name_addresses::Names,
    proxy::Proxies,
    resolver::HostResolver,
    slots::Slots,
};
use crate::{
    asking::Requests,
    jail::network::{Socket, SocketMaker},
    policy::network::Network,
    secrets::Broker,
    sys::lock,
};

pub struct Shared {
    pub live_policy: LivePolicy,
    pub broker: Arc<Broker>,
    pub proxies: Proxies,
    pub maker: Mutex<SocketMaker>,
    pub names: Mutex<Names>,
    /// The sockets that we have in the jail.
    pub listeners: Mutex<BTreeSet<Socket>>,
    pub log: Arc<EventLog>,
    pub requests: Requests,
    pub resolver: HostResolver,
    /// Counted out at the first use, when the launch has closed its own descriptors.
    pub slots: LazyLock<Slots>,
    pub jail_sockets: OnceLock<Option<JailSockets>>,
    /// Each renewal of a login holds a receiver until its tokens are saved.
    pub renewing: watch::Sender<()>,
}

impl Shared {
    pub fn policy(&self) -> Arc<Network> {
        self.live_policy.now()
    }

    /// Whether no process in the jail holds its end of a connection any more. False where the
    /// kernel does not tell.
    pub fn is_closed_in_jail(&self, ends: Ends) -> bool {
        let open = || lock(&self.maker).make(Socket::Diagnostics).and_then(JailSockets::new).ok();
        let sockets = self.jail_sockets.get_or_init(open);
        sockets.as_ref().is_some_and(|sockets| sockets.is_closed(ends).unwrap_or(false))
    }
}
