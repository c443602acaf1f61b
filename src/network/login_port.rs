//! Publishes the port to which a login sends the browser back, for as long as the login lasts.

use std::{io, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{context::Shared, publish};
use crate::{policy::network::Published, sys::lock};

const LOGIN_TIME: Duration = Duration::from_secs(15 * 60);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The issuer knows the number, so no other port of the host would do.
pub fn open(shared: &Arc<Shared>, port: u16) -> io::Result<()> {
    let ports = Published { host_port: port, port };
    let is_published = shared.policy().publish.iter().any(|open| open.value == ports);
    let mut open = lock(&shared.login_ports);
    if is_published || open.contains(&port) {
        return Ok(());
    }
    let listeners = publish::bind(ports)?.into_iter();
    let tasks = listeners.map(|(listener, port)| publish::serve(shared, listener, port));
    let tasks = tasks.collect::<io::Result<Vec<_>>>()?;
    open.insert(port);
    let shared = shared.clone();
    tokio::spawn(async move {
        let until_closed = async {
            while shared.may_serve_in_jail(port) {
                sleep(CHECK_INTERVAL).await;
            }
        };
        timeout(LOGIN_TIME, until_closed).await.ok();
        // The connections that were made go on to their end.
        tasks.iter().for_each(|task| task.abort());
        lock(&shared.login_ports).remove(&port);
    });
    Ok(())
}
