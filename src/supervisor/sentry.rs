//! Keeps watch while the supervisor is stopped.
//!
//! The supervisor stops when the command does, which the command can bring about, and the jail's
//! other processes go on. The sentry has fallen mounts put back. For anything else it continues the
//! supervisor, as `bg` would.

use std::{
    ffi::OsString,
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    process::Stdio,
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::{process::Signal, stdio};
use serde::{Deserialize, Serialize};

use crate::{
    guard::{Guard, watch::Watcher},
    jail::{
        Jail,
        channel::{Channel, Order, Report},
        parcel::{pack, unpack},
    },
    sys::{
        helper::{Helper, end_with},
        signals, wait_for,
    },
};

#[derive(Deserialize, Serialize)]
struct Brief {
    watched: Vec<OsString>,
    redirects: Vec<OsString>,
    time_left: Option<Duration>,
}

pub(super) fn post(jail: &Jail, guard: &Guard, deadline: Option<Instant>) -> io::Result<Helper> {
    let brief = Brief {
        watched: guard.watched().into_iter().map(Into::into).collect(),
        redirects: guard.redirects().map(Into::into).collect(),
        time_left: deadline.map(time_until),
    };
    let init = jail.channel().as_fd().try_clone_to_owned()?;
    Helper::start("__sentry", [pack(&brief)?.into(), init.into(), Stdio::null()])
}

/// Its stdin is the brief, and its stdout the channel to init. The supervisor ends it.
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
    let Brief { watched, redirects, time_left } = unpack(stdio::stdin())?;
    let init = Channel::<Order, Report>::from(stdio::stdout().try_clone_to_owned()?);
    let deadline = time_left.map(|left| Instant::now() + left);
    let mut watcher = Watcher::new(watched.into_iter().map(PathBuf::from).collect());
    watcher.start(Duration::ZERO);
    loop {
        let patience = deadline.map(time_until).into_iter().chain(watcher.patience()).min();
        let fds = [init.as_fd(), watcher.fd().unwrap_or(init.as_fd())];
        let [has_report, stirs] =
            wait_for(fds, patience.and_then(|time| time.try_into().ok()).as_ref())?;
        if has_report || deadline.map(time_until) == Some(Duration::ZERO) {
            return Ok(());
        } else if watcher.step(stirs) {
            init.send(&Order::Restore, None)?;
            if redirects.iter().any(|path| Path::new(path).symlink_metadata().is_ok()) {
                return Ok(());
            }
        }
    }
}

pub(super) fn time_until(moment: Instant) -> Duration {
    moment.saturating_duration_since(Instant::now())
}
