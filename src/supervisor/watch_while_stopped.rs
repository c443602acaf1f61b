//! Keeps watch while the supervisor is stopped.
//!
//! The supervisor stops when the command does. The command can bring that about, and the jail's other
//! processes go on. This process has mounts put back that fall off meanwhile. For anything else it
//! continues the supervisor: a file that redirects git, the time limit, or a request from the user.

use std::{
    ffi::OsString,
    io,
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
    process::Stdio,
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::{process::Signal, stdio};
use serde::{Deserialize, Serialize};

use crate::{
    ipc::{
        channel::Channel,
        memfd::{pack, unpack},
    },
    jail::{
        Jail,
        messages::{FromInit, ToInit},
    },
    sys::{
        events::{Events, time_until},
        helper::{Helper, end_with},
        signals,
    },
    workspace::guard::{Guard, git_index::change_stamp, watch::Watcher},
};

#[derive(Deserialize, Serialize)]
struct WatcherConfig {
    watched: Vec<OsString>,
    /// Each with the change stamp of what may stay there.
    redirects: Vec<(OsString, Option<OsString>)>,
    time_left: Option<Duration>,
    has_control_socket: bool,
}

#[derive(PartialEq)]
enum Event {
    NeedsSupervisor,
    Project,
}

pub(super) fn spawn(
    jail: &Jail,
    guard: &Guard,
    deadline: Option<Instant>,
    control: Option<BorrowedFd>,
) -> io::Result<Helper> {
    let config = WatcherConfig {
        watched: guard.watched().into_iter().map(Into::into).collect(),
        redirects: guard.redirect_stamps(),
        time_left: deadline.map(time_until),
        has_control_socket: control.is_some(),
    };
    let init = jail.channel().as_fd().try_clone_to_owned()?;
    let control = control.map(|fd| fd.try_clone_to_owned()).transpose()?;
    let control = control.map_or(Stdio::null(), Into::into);
    Helper::start("__sentry", [pack(&config)?.into(), init.into(), control])
}

/// Its standard streams are its configuration, the channel to init and the control socket. The
/// supervisor ends it.
pub fn serve(supervisor: i32) -> io::Result<u8> {
    end_with(supervisor, Signal::KILL)?;
    signals::unblock_all()?;
    // If the watch fails, the supervisor must take it up again too.
    watch().ok();
    loop {
        // Again and again, since it may not have stopped yet.
        signals::send(supervisor, libc::SIGCONT)?;
        sleep(Duration::from_millis(10));
    }
}

/// Returns when the supervisor is needed.
fn watch() -> io::Result<()> {
    let WatcherConfig { watched, redirects, time_left, has_control_socket } =
        unpack(stdio::stdin())?;
    let init = Channel::<ToInit, FromInit>::from(stdio::stdout().try_clone_to_owned()?);
    let deadline = time_left.map(|left| Instant::now() + left);
    let mut watcher = Watcher::new(watched.into_iter().map(PathBuf::from).collect());
    watcher.start();
    loop {
        let mut events = Events::new();
        events.on_readable(init.as_fd(), Event::NeedsSupervisor);
        if has_control_socket {
            events.on_readable(stdio::stderr(), Event::NeedsSupervisor);
        }
        if let Some(inotify) = watcher.fd() {
            events.on_readable(inotify, Event::Project);
        }
        events.wake_at(deadline);
        events.wake_after(watcher.timeout());
        let events = events.wait()?;
        if events.contains(&Event::NeedsSupervisor)
            || deadline.map(time_until) == Some(Duration::ZERO)
        {
            return Ok(());
        }
        if watcher.step(events.contains(&Event::Project)) {
            init.send_now(&ToInit::Restore)?;
            let has_changed = |(path, stamp): &(OsString, Option<OsString>)| {
                change_stamp(Path::new(path)).is_some_and(|now| Some(now) != *stamp)
            };
            if redirects.iter().any(has_changed) {
                return Ok(());
            }
        }
    }
}
