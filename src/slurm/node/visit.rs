//! A shim's stay in a node's jail: finding or starting that jail, and leaving it.

use std::{
    env, fs, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, WaitOptions, waitpid};

use super::{
    address::{Address, Found, step_name},
    keeper::{self, FromShim, Owner, Remark},
    launcher::Launcher,
    scratch,
};
use crate::{
    host::node_name,
    ipc::channel::Channel,
    jail::{
        entrance::{Closing, Entrance},
        messages::Usage,
    },
    slurm::{
        Result,
        payload::{Role, context::JobContext},
        variables::VariableList,
    },
    sys::process::usage_of_children,
    text::say,
};

/// A job counts as running a moment before its script has started.
const WAIT_FOR_JAIL: Duration = Duration::from_secs(2);

const OTHER: &str = "the job's jail has another policy, project or draft";
const UNSEEN: &str = "the job's other processes and temporary files are not in it";

/// What a shim knows when it looks for its jail.
pub struct Arrival<'a> {
    /// With this node's policy.
    pub context: &'a JobContext,
    pub role: Role,
    /// The variables that Slurm was given.
    pub base: &'a VariableList,
    /// With the policy as it was submitted.
    pub submitted: &'a JobContext,
    pub launcher: Launcher,
}

pub struct Visit {
    pub entrance: Entrance,
    keeper: Channel<FromShim, Remark>,
    /// The keeper, if this shim started it.
    started: Option<Pid>,
}

/// How many tasks of this step the node has.
fn tasks_here() -> usize {
    let ids = env::var("SLURM_GTIDS").ok().filter(|_| !step_name().is_empty());
    ids.map_or(1, |ids| ids.split(',').count())
}

impl Arrival<'_> {
    pub fn enter(&self) -> Result<Visit> {
        let address = Address::of_job(self.context)?;
        match self.role {
            Role::First => self.join_or_start(&address),
            Role::Holder { .. } => {
                let has_other = address.has_any_jail();
                let visit = self.join_or_start(&address)?;
                if has_other && visit.has_started_jail() {
                    say(format_args!("these steps get a jail of their own, as {OTHER}; {UNSEEN}"));
                }
                Ok(visit)
            }
            Role::Alone => self.join_or_start(&address.of_step()),
            Role::Later => match self.join_as_guest(&address) {
                Some(visit) => Ok(visit),
                None => self.join_or_start(&address.of_step()),
            },
        }
    }

    /// Lets the job's next step start a holder. Another task may have done so already.
    pub fn forget_holder(&self) {
        let job = env::var("SLURM_JOB_ID").unwrap_or_default();
        self.submitted.holder_mark(&job).and_then(fs::remove_file).ok();
    }

    fn join_as_guest(&self, address: &Address) -> Option<Visit> {
        let deadline = Instant::now() + WAIT_FOR_JAIL;
        let has_other = loop {
            let visit = || Visit::begin(address.connect().ok()?, None).ok();
            if let Some(visit) = visit() {
                return Some(visit);
            } else if address.has_any_jail() {
                // It may be the one that we are waiting for.
                match visit() {
                    Some(visit) => return Some(visit),
                    None => break true,
                }
            } else if Instant::now() >= deadline {
                break false;
            }
            thread::sleep(Duration::from_millis(50));
        };
        // If the job had a holder, that is gone.
        self.forget_holder();
        if env::var("SLURM_LOCALID").is_ok_and(|id| id == "0") {
            let (node, why) =
                (node_name(), if has_other { OTHER } else { "the job has no jail there" });
            say(format_args!("this step gets a jail of its own on {node}, as {why}; {UNSEEN}"));
        }
        None
    }

    fn join_or_start(&self, address: &Address) -> Result<Visit> {
        loop {
            let (listener, connection) = match address.connect_or_listen()? {
                Found::Nobody(listener, connection) => (listener, connection),
                Found::Keeper(connection) => match Visit::begin(connection, None) {
                    Ok(visit) => return Ok(visit),
                    // That jail was just ending, or could not be built.
                    Err(_) => continue,
                },
            };
            let keeper = self.start_keeper(listener, address)?;
            return Visit::begin(connection, Some(keeper)).map_err(|_| {
                waitpid(Some(keeper), WaitOptions::empty()).ok();
                format!("{} cannot build the jail", node_name()).into()
            });
        }
    }

    fn start_keeper(&self, listener: OwnedFd, address: &Address) -> Result<Pid> {
        let count = |name| env::var(name).ok();
        let nodes = count("SLURM_JOB_NUM_NODES").or(count("SLURM_NNODES"));
        if self.role == Role::First && (!step_name().is_empty() || nodes.is_some_and(|n| n == "1"))
        {
            address.mark_whole_job();
        }
        let is_own_job = matches!(self.role, Role::First | Role::Holder { is_own_job: true });
        let context = scratch::with_node_dirs(self.context, self.base, is_own_job)?;
        let owner =
            Owner { members: tasks_here(), is_holder: matches!(self.role, Role::Holder { .. }) };
        Ok(keeper::start(listener, address, owner, &context, self.launcher)?)
    }
}

impl Visit {
    fn begin(connection: OwnedFd, started: Option<Pid>) -> io::Result<Self> {
        let keeper = Channel::from(connection);
        keeper.send(&FromShim::Arrive { step: step_name() }, None)?;
        Ok(Self { entrance: Entrance::receive(keeper.as_fd())?, keeper, started })
    }

    pub fn has_started_jail(&self) -> bool {
        self.started.is_some()
    }

    /// If the jail ends with this task, waits until its supervisor has checked the project. Slurm
    /// would otherwise kill that.
    pub fn leave(self, status: u8) {
        let Self { entrance, keeper, started } = self;
        drop(entrance);
        let (cpu_ms, peak_memory_bytes) = usage_of_children().unwrap_or_default();
        let left = Closing { status, usage: Usage { cpu_ms, peak_memory_bytes } };
        match (keeper.send(&FromShim::Leave(left), None).and_then(|()| keeper.receive()), started) {
            (Ok((Some(remark), _)), _) => say(remark),
            (Err(_), Some(keeper)) => drop(waitpid(Some(keeper), WaitOptions::empty())),
            _ => {}
        }
    }
}

/// Readable when the jail has ended.
impl AsFd for Visit {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.keeper.as_fd()
    }
}
