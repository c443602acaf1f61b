//! The process that Slurm starts on a node. It starts its task in the job's jail, passes signals on
//! to it, and ends as the task does.

use std::{
    env,
    io::{self, IsTerminal},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::process::ExitStatusExt,
    },
    process::ExitStatus,
};

use rustix::{
    io::{FdFlags, fcntl_setfd},
    process::{WaitOptions, waitpid},
};

use super::{
    holder,
    job_log::JobLog,
    launcher::{Launcher, NodeJail, exec_words},
    pmix::Forward,
    prepare::prepare,
    task::Task,
    visit::Arrival,
};
use crate::{
    ipc::{channel::Channel, memfd::pack},
    jail::{
        self,
        entrance::Entrance,
        messages::{FromInit, ToInit},
        spec::shell::ShellSpec,
        task::TaskSpec,
    },
    policy::Backend,
    slurm::{
        FAILURE, Result,
        payload::{Payload, Role, context::JobContext},
        user_paths::UserPaths,
    },
    sys::{
        descriptors::inherited,
        events::wait_readable,
        signals::{Inherited, Mask, Signals},
    },
    text::say,
};

struct Shim {
    launcher: Launcher,
    /// As Slurm left them.
    signals: Inherited,
    log: Option<JobLog>,
}

pub fn run(payload: Payload, launcher: Launcher) -> Result<ExitStatus> {
    let mut shim = Shim { launcher, signals: Inherited::take_over()?, log: JobLog::of(&payload)? };
    let status = shim.run(payload);
    let has_exited = status.as_ref().is_ok_and(|status| status.code().is_some());
    // The reason for a failure has to be in the log before that is copied.
    let status = status.unwrap_or_else(|error| {
        say(error);
        exited(FAILURE)
    });
    if let Some(log) = shim.log {
        log.finish(has_exited);
    }
    Ok(status)
}

fn exited(code: u8) -> ExitStatus {
    ExitStatus::from_raw(i32::from(code) << 8)
}

impl Shim {
    fn run(&mut self, payload: Payload) -> Result<ExitStatus> {
        let (role, base, submitted) =
            (payload.role(), payload.base.clone(), payload.context.clone());
        // The broker does not learn the id of the job that an `srun` makes.
        if matches!(role, Role::First)
            && payload.work.script.is_none()
            && env::var("SLURM_PROCID").is_ok_and(|rank| rank == "0")
            && let Some(job) = env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse().ok())
        {
            UserPaths::of(&payload.work).keep(&submitted.job_dir, job);
        }
        let (context, task) = prepare(payload)?;
        if context.policy.backend.value != Backend::Namespaces {
            return self.run_apart(&context, &task, role);
        }
        let (submitted, launcher) = (&submitted, self.launcher);
        let arrival = Arrival { context: &context, role, base: &base, submitted, launcher };
        if let Role::Holder { .. } = role {
            return holder::hold(&arrival).map(|()| exited(0));
        }
        let visit = arrival.enter()?;
        let status = self.run_in(&visit.entrance, task.for_shared_jail(&context, &visit.entrance));
        let as_shell = |it: &ExitStatus| it.code().or(it.signal().map(|signal| 128 + signal));
        visit.leave(status.as_ref().ok().and_then(as_shell).map_or(FAILURE, |code| code as u8));
        status
    }

    /// What the task inherits: first those that `__exec` is told of, and how many they are.
    fn descriptors<'a>(&'a self, task_file: BorrowedFd<'a>) -> (Vec<BorrowedFd<'a>>, usize) {
        let mut kept = vec![task_file];
        kept.extend(self.log.as_ref().map(JobLog::tasks_end));
        let named = kept.len();
        kept.extend(env::var("PMI_FD").ok().and_then(|number| inherited(number.parse().ok()?)));
        (kept, named)
    }

    fn run_in(&mut self, entrance: &Entrance, mut task: Task) -> Result<ExitStatus> {
        let mut pmix = Forward::open(entrance, &mut task.added)?;
        let task_file = pack(&task)?;
        let (keep_fds, named) = self.descriptors(task_file.as_fd());
        let arguments =
            exec_words(&Vec::from_iter(keep_fds[..named].iter().map(AsRawFd::as_raw_fd)));
        let (signals, mut joiner) = (self.signals, None);
        let mut start = |shell: Option<&ShellSpec>| -> Result<_> {
            let spec = TaskSpec { arguments: &arguments, keep_fds: &keep_fds, signals, shell };
            let (child, parent) = jail::task::start(entrance, &spec)?;
            joiner = Some(child);
            pmix.take().map(Forward::serve).transpose()?;
            Ok(parent)
        };
        let status = if io::stdin().is_terminal() {
            let start = &mut |shell: &ShellSpec| start(Some(shell)).map(Into::into);
            (self.launcher.relay_terminal)(arguments.clone(), start)
        } else {
            start(None).and_then(|parent| self.follow(&parent))
        };
        // This adds the task's time and memory to ours, which Slurm accounts.
        joiner.map(|joiner| waitpid(Some(joiner), WaitOptions::empty())).transpose()?;
        status
    }

    /// Relays signals until the task ends.
    fn follow(&mut self, parent: &Channel<ToInit, FromInit>) -> Result<ExitStatus> {
        let signals = Signals::watch(Mask::ALL.without(libc::SIGCHLD))?;
        loop {
            let [has_report, _] = wait_readable([parent.as_fd(), signals.as_fd()], None)?;
            if let Some(signal) = signals.next().map(|received| received.signal) {
                // Slurm logs why it cancels a job before it sends SIGTERM. Copy that now, since
                // SIGKILL may follow.
                self.log.iter_mut().filter(|_| signal == libc::SIGTERM).for_each(JobLog::copy);
                // If the task has ended, that is the next report.
                parent.send(&ToInit::Signal { signal, job: false }, None).ok();
            }
            match has_report.then(|| parent.receive().map(|(report, _)| report)) {
                Some(Ok(FromInit::Exited(code))) => return Ok(exited(code)),
                Some(Ok(FromInit::Killed(signal))) => return Ok(ExitStatus::from_raw(signal)),
                Some(Ok(FromInit::Failed(error))) => return Err(error.into()),
                Some(Ok(FromInit::CannotExecute(errno))) => {
                    let cause = io::Error::from_raw_os_error(errno);
                    return Err(format!("cannot run agent-sandbox in the jail: {cause}").into());
                }
                // The jail has ended, and all in it.
                Some(Err(_)) => return Ok(ExitStatus::from_raw(libc::SIGKILL)),
                _ => {}
            }
        }
    }

    /// A jail without namespaces cannot be joined, so the task is the command of one of its own.
    fn run_apart(&self, context: &JobContext, task: &Task, role: Role) -> Result<ExitStatus> {
        if let Role::Holder { .. } = role {
            return Err("tasks cannot share a jail of the Landlock backend".into());
        }
        let task_file = pack(task)?;
        let (kept, named) = self.descriptors(task_file.as_fd());
        kept.iter().try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()))?;
        let keep_fds = &Vec::from_iter(kept.iter().map(AsRawFd::as_raw_fd));
        self.signals.restore()?;
        let command = &exec_words(&keep_fds[..named]);
        (self.launcher.supervise)(
            context,
            &NodeJail { command, keep_fds, keeper: None, step_ends: None },
        )
    }
}
