//! How the user changes a running jail from another terminal.
//!
//! The socket is abstract, so it leaves nothing behind. A request must come with the run's record,
//! open for writing. No jail can open that, whatever network it has.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    time::Duration,
};

use rustix::{
    fs::{OFlags, fcntl_getfl},
    net::{self, SocketAddrUnix, sockopt::socket_peercred},
    process::geteuid,
};
use serde::{Deserialize, Serialize};

use crate::{
    ipc::channel::{self, Channel},
    jail::spec::shell::ShellSpec,
    network::live_policy::Approval,
    policy::{budget::Allowance, files::Access},
    records::Record,
};

#[derive(Debug, Deserialize, Serialize)]
pub enum ControlRequest {
    Allow(Approval),
    /// An absolute path, to read or to write.
    AllowPath(Access, OsString),
    AllowSlurm(Allowance),
    AllowOtherJobs,
    /// Once it is accepted, the connection leads to the jail.
    Shell(ShellSpec),
    Stop,
}

const TIMEOUT: Duration = Duration::from_secs(10);
/// A new path is searched first, as at a launch.
const PATH_TIMEOUT: Duration = Duration::from_secs(120);

/// A request that was carried out may come with a remark for the user.
pub type Reply = Result<Option<String>, String>;

fn address(id: &str) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("agent-sandbox/{id}").as_bytes())?)
}

pub fn listen(id: &str) -> io::Result<OwnedFd> {
    channel::listen(&address(id)?)
}

pub fn is_own(peer: impl AsFd) -> bool {
    socket_peercred(peer).is_ok_and(|peer| peer.uid == geteuid())
}

/// Whether `proof` shows that its sender is outside every jail.
pub fn is_authorised(proof: Option<OwnedFd>, record: &Record) -> bool {
    proof.is_some_and(|proof| {
        fcntl_getfl(&proof).is_ok_and(|flags| flags.contains(OFlags::WRONLY))
            && record.is_file(&proof)
    })
}

pub fn send(id: &str, record: &Path, request: &ControlRequest) -> io::Result<Reply> {
    call(id, record, request).map(|(reply, _)| reply)
}

/// A connection that asks nothing. While it is open, the supervisor of a suspended run stays awake.
pub fn keep_awake(id: &str) -> io::Result<OwnedFd> {
    Channel::<ControlRequest, Reply>::connect(&address(id)?).map(Into::into)
}

/// As [`send`], and also returns the connection.
pub fn call(id: &str, record: &Path, request: &ControlRequest) -> io::Result<(Reply, OwnedFd)> {
    let supervisor = Channel::<ControlRequest, Reply>::connect(&address(id)?)?;
    // Once a run is over, another user can bind its socket's name.
    if !is_own(&supervisor) {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let timeout = match request {
        ControlRequest::AllowPath(..) => PATH_TIMEOUT,
        _ => TIMEOUT,
    };
    net::sockopt::set_socket_timeout(&supervisor, net::sockopt::Timeout::Recv, Some(timeout))?;
    supervisor.send(request, Some(File::options().append(true).open(record)?.as_fd()))?;
    let reply = match supervisor.receive() {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            let pid = socket_peercred(&supervisor)?.pid;
            Err(format!(
                "its supervisor has not answered for {} s; if that was stopped with SIGSTOP, \
                 `kill -CONT {pid}` lets it carry out the request",
                timeout.as_secs()
            ))
        }
        reply => reply?.0,
    };
    net::sockopt::set_socket_timeout(&supervisor, net::sockopt::Timeout::Recv, None)?;
    Ok((reply, supervisor.into()))
}
