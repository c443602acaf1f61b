//! Leads a task that has the jail's own network to its step's PMIx server, which listens on the
//! node's loopback device. No other port of the node becomes reachable.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use super::tables;
use crate::{
    jail::entrance::Entrance,
    slurm::variables::{OsBytes, VariableList},
};

const VARIABLE: &str = "PMIX_SERVER_URI";
const LOOPBACK: &str = "tcp4://127.0.0.1:";
/// A task needs one.
const MAX_CONNECTIONS: usize = 64;

pub struct Forward {
    inside: TcpListener,
    server_port: u16,
}

impl Forward {
    /// Listens in the jail, and puts that port into `added`, the variables that Slurm gave the task.
    pub fn open(entrance: &Entrance, added: &mut VariableList) -> io::Result<Option<Self>> {
        let mut forward = None;
        for (name, value) in added.0.iter_mut().filter(|_| entrance.has_own_network()) {
            let is_uri = name.get().as_encoded_bytes().starts_with(VARIABLE.as_bytes());
            let uri = value.get().to_str().filter(|_| is_uri);
            let Some((server, port)) = uri.and_then(|uri| uri.split_once(LOOPBACK)) else {
                continue;
            };
            let Ok(server_port) = port.parse() else { continue };
            // Each version of PMIx has a variable, and all name the same port.
            let Self { inside, .. } = match &forward {
                Some(forward) => forward,
                None => forward.insert(Self { inside: entrance.listen_inside()?, server_port }),
            };
            *value = OsBytes::new(format!("{server}{LOOPBACK}{}", inside.local_addr()?.port()));
        }
        Ok(forward)
    }

    /// Starts a thread, after which this process cannot fork. It lasts as long as the shim.
    pub fn serve(self) -> io::Result<()> {
        let serve = move || {
            let open = Arc::new(());
            for client in self.inside.incoming().map_while(Result::ok) {
                let counted = open.clone();
                if Arc::strong_count(&counted) <= MAX_CONNECTIONS {
                    let carry = move || carry(&client, self.server_port).map(|()| drop(counted));
                    // The client sees its connection close.
                    thread::Builder::new().spawn(carry).ok();
                }
            }
        };
        thread::Builder::new().spawn(serve).map(drop)
    }
}

fn carry(mut client: &TcpStream, server_port: u16) -> io::Result<()> {
    let mut server = &TcpStream::connect((Ipv4Addr::LOCALHOST, server_port))?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, move || {
            io::copy(&mut server, &mut client).ok();
            client.shutdown(Shutdown::Both).ok();
        })?;
        let copied = copy_without_refused_keys(client, server);
        server.shutdown(Shutdown::Write).and(copied)
    })
}

/// Changes the last letter of each refused key, which the server then does not know. A library that
/// is told so does without: Open MPI, for one, removes its files itself.
fn copy_without_refused_keys(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let longest = tables::PMIX_KEYS.iter().map(|key| key.len()).max().unwrap_or_default();
    let (mut buffer, mut window) = ([0; 16 << 10], Vec::new());
    loop {
        let count = from.read(&mut buffer)?;
        if count == 0 {
            return Ok(());
        }
        // A key may have begun in what was sent before.
        window.drain(..window.len().saturating_sub(longest));
        let sent = window.len();
        for &byte in &buffer[..count] {
            let completes = |key: &&str| {
                let parts = key.as_bytes().split_last();
                parts.is_some_and(|(last, start)| *last == byte && window.ends_with(start))
            };
            window.push(if tables::PMIX_KEYS.iter().any(completes) { b'?' } else { byte });
        }
        to.write_all(&window[sent..])?;
    }
}

/// The first byte says where the stream is split. No refused key arrives, and nothing is lost.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let Some((&split, sent)) = bytes.split_first() else { return };
    let ((first, second), mut arrived) = (sent.split_at(sent.len().min(split.into())), Vec::new());
    copy_without_refused_keys(first.chain(second), &mut arrived).unwrap();
    let has = |key: &&str| arrived.windows(key.len()).any(|part| part == key.as_bytes());
    assert!(arrived.len() == sent.len() && !tables::PMIX_KEYS.iter().any(has));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_key_never_arrives_however_it_is_split() {
        let sent = b"\0pmix.rank\0pmix.reg.cleanup\0/a\0pmix.pmix.reg.cleanupdir\0";
        for split in 0..sent.len() {
            let mut arrived = Vec::new();
            copy_without_refused_keys(sent[..split].chain(&sent[split..]), &mut arrived).unwrap();
            assert_eq!(arrived, b"\0pmix.rank\0pmix.reg.cleanu?\0/a\0pmix.pmix.reg.cleanu?dir\0");
        }
    }
}
