//! What init is forked with, before there is a plan.

use std::{
    os::fd::{BorrowedFd, RawFd},
    path::PathBuf,
};

use rustix::process::{Resource, Rlimit, getrlimit};

use super::{
    error::{Step, StepError},
    network::Socket,
    pty,
    spec::namespaces::NamespaceSpec,
};
use crate::sys::{process::set_soft_limit, signals::Inherited};

/// What init starts with. The plan follows.
pub struct InitConfig<'a> {
    pub namespaces: &'a NamespaceSpec,
    /// Made in the jail's network before the command starts.
    pub sockets: Vec<Socket>,
    pub terminal: Option<pty::Wanted>,
    pub keep_fds: &'a [RawFd],
    /// The file that init's number is written to, to move it into a cgroup.
    pub cgroup: Option<PathBuf>,
    /// For a jail that runs no command, and that Slurm's tasks join: the connection to its keeper.
    pub keeper: Option<BorrowedFd<'a>>,
    /// Whether this is for one of those tasks, and not for init.
    pub(super) is_task: bool,
    /// What the command inherits of the caller's own state, which the supervisor changes.
    pub(super) signals: Inherited,
    pub(super) open_files: Rlimit,
}

impl<'a> InitConfig<'a> {
    pub fn new(namespaces: &'a NamespaceSpec) -> Result<Self, StepError> {
        // Each grant and each connection takes descriptors.
        let open_files = getrlimit(Resource::Nofile);
        set_soft_limit(None, Resource::Nofile, open_files.maximum);
        // Planning may wait for a secret's command or a slow disk, and the user may interrupt that.
        let signals =
            Inherited::take_over().and_then(|signals| signals.unblock().map(|()| signals));
        Ok(Self::with(namespaces, signals.step("read the signal mask")?, open_files))
    }

    pub(super) fn for_task(
        namespaces: &'a NamespaceSpec,
        keep_fds: &'a [RawFd],
        signals: Inherited,
    ) -> Self {
        Self {
            keep_fds,
            is_task: true,
            ..Self::with(namespaces, signals, getrlimit(Resource::Nofile))
        }
    }

    fn with(namespaces: &'a NamespaceSpec, signals: Inherited, open_files: Rlimit) -> Self {
        let (sockets, terminal, keep_fds, cgroup, keeper, is_task) = Default::default();
        Self {
            namespaces,
            sockets,
            terminal,
            keep_fds,
            cgroup,
            keeper,
            is_task,
            signals,
            open_files,
        }
    }
}
