//! What all of the network's tasks share.

use std::{
    collections::BTreeSet,
    sync::{Arc, LazyLock, Mutex, OnceLock},
};

use tokio::sync::watch;

use super::{
    jail_sockets::{Ends, JailSockets},
    ledger::Ledger,
    live_policy::LivePolicy,
    names::Names,
    proxy::Proxies,
    resolver::Resolver,
    slots::Slots,
};
use crate::{
    jail::network::{Socket, SocketMaker},
    policy::network::Network,
    secrets::Broker,
    sys::lock,
};

pub struct Gate {
    pub live_policy: LivePolicy,
    pub broker: Arc<Broker>,
    pub proxies: Proxies,
    pub maker: Mutex<SocketMaker>,
    pub names: Mutex<Names>,
    /// The sockets that we have in the jail.
    pub listeners: Mutex<BTreeSet<Socket>>,
    pub ledger: Arc<Ledger>,
    pub resolver: Resolver,
    /// Counted out at the first use, when the launch has closed its own descriptors.
    pub slots: LazyLock<Slots>,
    pub jail_sockets: OnceLock<Option<JailSockets>>,
    /// Each renewal of a login holds a receiver until its tokens are saved.
    pub renewing: watch::Sender<()>,
}

impl Gate {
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
