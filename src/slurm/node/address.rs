//! Where the tasks on a node find their jail's keeper: a socket in a directory that only the user can
//! enter, and that no jail sees.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::OwnedFd,
        unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
    process::geteuid,
};

use crate::{
    ipc::channel::{self, Channel},
    plan::ranks_dir,
    slurm::{Result, payload::context::JobContext},
    sys::read::paths_in,
    text::escaped,
};

pub struct Address {
    job: String,
    socket: PathBuf,
}

/// What a shim found at an address.
pub enum Found {
    Keeper(OwnedFd),
    /// There was none. The first is a new listener, and the second a connection to it.
    Nobody(OwnedFd, OwnedFd),
}

/// A variable of Slurm's, as a part of a file's name.
fn part(name: &str) -> String {
    env::var(name).unwrap_or_default().replace(|c: char| !c.is_ascii_alphanumeric(), "")
}

/// Tells this task's step from the job's others. It is empty for the batch script.
pub fn step_name() -> String {
    part("SLURM_STEP_ID")
}

/// A second name of the keeper's socket, which says that each node of the job has a jail.
fn whole_job_mark(job: &str) -> PathBuf {
    ranks_dir(geteuid().as_raw()).join(format!("{job}.whole"))
}

/// Whether this node's jail was started for this job by a step that runs on all of the job's nodes.
pub fn has_jails_everywhere(job: u32) -> bool {
    whole_job_mark(&job.to_string()).exists()
}

impl Address {
    /// Tasks have the same address only if `context`, with this node's policy, gives them the same jail.
    pub fn of_job(context: &JobContext) -> Result<Self> {
        let uid = geteuid().as_raw();
        let dir = ranks_dir(uid);
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let is_private =
            |found: fs::Metadata| found.is_dir() && found.uid() == uid && found.mode() & 0o077 == 0;
        if !dir.symlink_metadata().is_ok_and(is_private) {
            let remedy = "remove it, or ask your administrator to";
            let dir = escaped(&dir);
            return Err(format!("{dir} is not a private directory of yours; {remedy}").into());
        }
        // One machine may be several of Slurm's nodes.
        let (job, node) = (part("SLURM_JOB_ID"), part("SLURMD_NODENAME"));
        // An upgrade may come while a job runs, and two releases cannot read each other's plans.
        let subject = format!("{node} {}", env!("CARGO_PKG_VERSION"));
        let socket = dir.join(format!("{job}.{}", context.digest(&subject)?));
        Ok(Self { job, socket })
    }

    /// For a step that has a jail to itself.
    pub fn of_step(self) -> Self {
        Self { socket: self.socket.with_added_extension(format!("s{}", step_name())), ..self }
    }

    pub fn connect(&self) -> io::Result<OwnedFd> {
        Channel::<(), ()>::connect(&SocketAddrUnix::new(&self.socket)?).map(Into::into)
    }

    pub fn connect_or_listen(&self) -> io::Result<Found> {
        let _lock = self.lock()?;
        if let Ok(keeper) = self.connect() {
            return Ok(Found::Keeper(keeper));
        }
        // A keeper that was killed leaves its socket.
        for stale in self.sockets().filter(|socket| is_stale(socket)) {
            fs::remove_file(stale).ok();
        }
        let listener = channel::listen(&SocketAddrUnix::new(&self.socket)?)?;
        Ok(Found::Nobody(listener, self.connect()?))
    }

    /// Whether the job has a jail on this node, under whatever policy.
    pub fn has_any_jail(&self) -> bool {
        let is_jobs = |socket: &PathBuf| socket.file_prefix().is_some_and(|job| *job == *self.job);
        self.sockets().filter(is_jobs).any(|socket| !is_stale(&socket))
    }

    pub fn mark_whole_job(&self) {
        // Without the mark, the job's first step starts a holder that is not needed.
        fs::hard_link(&self.socket, whole_job_mark(&self.job)).ok();
    }

    /// For the keeper, which still listens, so that the socket is its own.
    pub fn remove(&self) {
        let inode = |path: &Path| path.symlink_metadata().map(|found| found.ino()).ok();
        let mark = whole_job_mark(&self.job);
        if inode(&mark) == inode(&self.socket) {
            fs::remove_file(mark).ok();
        }
        fs::remove_file(&self.socket).ok();
    }

    fn directory(&self) -> &Path {
        self.socket.parent().unwrap_or(&self.socket)
    }

    fn sockets(&self) -> impl Iterator<Item = PathBuf> {
        let is_socket = |found: fs::Metadata| found.file_type().is_socket();
        paths_in(self.directory()).filter(move |path| path.symlink_metadata().is_ok_and(is_socket))
    }

    /// Keeps two shims from both starting a jail.
    fn lock(&self) -> io::Result<File> {
        let lock = File::open(self.directory())?;
        lock.lock().map(|()| lock)
    }
}

/// Does not wait, as the keeper may belong to a suspended job.
fn is_stale(socket: &Path) -> bool {
    let connect = || {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let probe = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        net::connect(probe, &SocketAddrUnix::new(socket)?)
    };
    connect() == Err(Errno::CONNREFUSED)
}
