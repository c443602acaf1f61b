//! Watches the project while the jail runs.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::PathBuf,
    time::{Duration, Instant},
};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// How often to poll when the user's inotify limits are used up.
const INTERVAL: Duration = Duration::from_millis(100);

pub struct Watcher {
    /// The mounts that could fall off, and the names that could appear.
    paths: Vec<PathBuf>,
    inotify: Option<OwnedFd>,
    due: Option<Instant>,
}

impl Watcher {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self { due: None, paths, inotify: None }
    }

    pub fn start(&mut self) {
        self.due = (!self.paths.is_empty()).then(Instant::now);
    }

    /// Watches `paths` from now on.
    pub fn replace(&mut self, paths: Vec<PathBuf>) {
        self.paths = paths;
        self.start();
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.due.map(|due| due.saturating_duration_since(Instant::now()))
    }

    /// Whether a mount may have fallen off, or a name appeared.
    pub fn step(&mut self, is_ready: bool) -> bool {
        if !(is_ready && self.has_relevant_event()) && self.timeout() != Some(Duration::ZERO) {
            return false;
        }
        // Add the watches again, as a directory may have been replaced.
        self.due = self.watch().is_err().then(|| Instant::now() + INTERVAL);
        true
    }

    fn watch(&mut self) -> rustix::io::Result<()> {
        let inotify = match &mut self.inotify {
            Some(inotify) => inotify,
            none => none.insert(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?),
        };
        let flags = WatchFlags::CREATE
            | WatchFlags::MOVED_TO
            | WatchFlags::DONT_FOLLOW
            | WatchFlags::ONLYDIR;
        // These files may exist, and only their content tells whether they redirect git.
        let is_written = |path: &&PathBuf| {
            path.ends_with("commondir")
                || path.ends_with("config.worktree")
                || (path.ends_with(".git") && !path.is_dir())
        };
        let written =
            BTreeSet::from_iter(self.paths.iter().filter(is_written).filter_map(|it| it.parent()));
        for dir in BTreeSet::from_iter(self.paths.iter().filter_map(|path| path.parent())) {
            let flags = if written.contains(dir) { flags | WatchFlags::MODIFY } else { flags };
            match inotify::add_watch(&*inotify, dir, flags) {
                Ok(_) | Err(rustix::io::Errno::NOENT) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn has_relevant_event(&self) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let Some(mut events) =
            self.inotify.as_ref().map(|fd| inotify::Reader::new(fd, &mut buffer))
        else {
            return false;
        };
        let mut matters = false;
        while let Ok(event) = events.next() {
            // An event without a name means that the queue overflowed.
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            matters |= name.is_none() || self.paths.iter().any(|path| path.file_name() == name);
            if events.is_buffer_empty() {
                break;
            }
        }
        matters
    }
}
