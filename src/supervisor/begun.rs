//! The start of a run, before it is planned, so that init can make its namespaces meanwhile.

use std::os::fd::RawFd;

use rustix::fs::{FileType, fstat};

use super::{RunError, terminal::Terminal};
use crate::{
    egress::Prepared,
    host::Host,
    jail::{Jail, Launch, StepError, network::SocketMaker},
    limits::Cgroup,
    plan::{Outline, Plan},
    policy::Policy,
    sys::descriptors::inherited,
};

pub struct Begun<'a> {
    /// A failure is kept until the run has a record to put it in.
    pub(super) jail: Result<(Jail, SocketMaker), StepError>,
    pub(super) egress: Prepared,
    pub(super) terminal: Option<Terminal>,
    pub(super) launch: Launch<'a>,
}

impl<'a> Begun<'a> {
    pub fn new(
        host: &Host,
        policy: &Policy,
        outline: &'a Outline,
        keep_fds: &'a [RawFd],
        cgroup: Option<&Cgroup>,
    ) -> Result<Self, RunError> {
        check_descriptors(keep_fds)?;
        let egress = Prepared::new(&policy.network, outline.has_own_network, &host.variables)?;
        let (terminal, mut launch) = (Terminal::find(), Launch::new(outline)?);
        launch.sockets.clone_from(&egress.sockets);
        launch.terminal = terminal.as_ref().map(Terminal::wanted);
        launch.keep_fds = keep_fds;
        launch.cgroup = cgroup.map(Cgroup::door);
        Ok(Self { jail: Jail::start(&launch), launch, egress, terminal })
    }

    pub(super) fn build(self, plan: &Plan) -> Self {
        Self {
            jail: self.jail.and_then(|started| Jail::build(started, &self.launch, plan)),
            ..self
        }
    }
}

fn check_descriptors(kept: &[RawFd]) -> Result<(), RunError> {
    for &number in [0, 1, 2].iter().chain(kept) {
        let stat =
            inherited(number).and_then(|fd| fstat(fd).ok()).ok_or(RunError::Closed(number))?;
        if FileType::from_raw_mode(stat.st_mode) == FileType::Directory {
            return Err(RunError::Directory(number));
        }
    }
    Ok(())
}
