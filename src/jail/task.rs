//! One task of a Slurm job in a running jail.
//!
//! ```text
//! shim ──▶ joiner ──▶ parent ──▶ task
//! outside             inside
//! ```
//!
//! Each is forked by the one before, and waited for by it. So the task has the cgroup, the CPUs, the
//! memory policy and the limits that Slurm gave the shim, and Slurm learns what it used. The joiner
//! enters the namespaces, which for the PID namespace takes effect only in its children. The parent
//! starts the task by the steps of any command, and passes signals on to it.

use std::{
    borrow::Cow,
    collections::HashMap,
    ffi::OsString,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    time::{Duration, Instant},
};

use caps::CapsHashSet;
use rustix::{
    io::{FdFlags, fcntl_setfd},
    process::{self, DumpableBehavior, Pid, Resource, Rlimit},
};

use super::{
    command,
    entrance::Entrance,
    error::{Step, StepError},
    identity,
    init_config::InitConfig,
    job::Job,
    messages::{FromInit, ToInit},
    namespaces, shell,
    spec::{JailSpec, shell::ShellSpec},
};
use crate::{
    host::cgroups,
    ipc::channel::Channel,
    sys::{
        cpus,
        descriptors::release_all_but,
        events::{Events, wait_readable},
        process::{CloneFlags, erase_environment, fork, reap},
        signals::{self, Inherited, Mask, Signals},
    },
};

/// Slurm signals a task's first process, which is the shim, or that one's process group, or all
/// processes. A signal of the shim's is held back for this long, to see which of them it was.
const SIGNAL_DELAY: Duration = Duration::from_millis(100);

pub struct TaskSpec<'a> {
    pub arguments: &'a [OsString],
    /// What the task inherits beside the standard streams.
    pub keep_fds: &'a [BorrowedFd<'a>],
    /// As Slurm left them for the shim.
    pub signals: Inherited,
    /// If the shim has a terminal, the task gets one of the jail's, as for `jails shell`.
    pub shell: Option<&'a ShellSpec>,
}

type Shim = Channel<FromInit, ToInit>;

/// For the shim, which has blocked all signals. Returns its new child, and the connection to the
/// task's parent. If that closes, the task is killed.
pub fn start(entrance: &Entrance, task: &TaskSpec) -> io::Result<(Pid, Channel<ToInit, FromInit>)> {
    let (parent, shim) = Channel::pair()?;
    let joiner = fork(CloneFlags::empty(), || match join(entrance, task, &shim) {
        Ok(()) => 0,
        Err(error) => shim.send(&FromInit::Failed(error), None).is_err().into(),
    })?;
    Ok((joiner, parent))
}

/// The joiner.
fn join(entrance: &Entrance, task: &TaskSpec, shim: &Shim) -> Result<(), StepError> {
    let plan = plan_for(entrance, task).step("read the jail's plan")?;
    // Nothing of the shim's may be left in a process that the jail can see.
    let kept = task.keep_fds.iter().copied().chain(entrance.descriptors()).chain([shim.as_fd()]);
    release_all_but(&Vec::from_iter(kept.map(|fd| fd.as_raw_fd()).chain(0..3)))
        .step("close descriptors")?;
    erase_environment().step("erase the shim's variables")?;

    let enter = |name| entrance.join(name).step(format_args!("join the jail's {name} namespace"));
    ["user", "net", "ipc", "uts", "pid"].into_iter().try_for_each(enter)?;
    // The task stays in the cgroup that Slurm made for it.
    if cgroups::task_wants_namespace() {
        namespaces::enter(CloneFlags::CLONE_NEWCGROUP)?;
    }
    identity::empty_bounding_set().step("drop capabilities")?;
    identity::assume(&entrance.header.namespaces.identity).step("become the project's owner")?;
    // After the changes of credentials, which may undo it, and before anything is in the jail.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .step("shield the task's parent")?;

    let (to_parent, joiner) = Channel::<i32, ()>::pair().step("start the task")?;
    let look_after = || {
        // Only here, because the jail's `/proc` does not know the joiner.
        let end = enter("mnt").and_then(|()| run(entrance, &plan, task, shim, &joiner));
        shim.send(&end.unwrap_or_else(FromInit::Failed), None).is_err().into()
    };
    fork(CloneFlags::empty(), look_after).step("start the task")?;
    identity::drop_capabilities(&CapsHashSet::new()).step("drop capabilities")?;
    release_all_but(&[to_parent.as_fd().as_raw_fd()]).step("close descriptors")?;
    report_signals(&to_parent).step("wait for the task")
}

fn plan_for(entrance: &Entrance, task: &TaskSpec) -> io::Result<JailSpec<'static>> {
    let mut plan = entrance.spec()?;
    let command = Cow::to_mut(&mut plan.command);
    // The jail may have removed the directory in which it began.
    (command.arguments, command.directory) = (task.arguments.into(), "/".into());
    if let Some(limit) = &mut Cow::to_mut(&mut plan.limits).cpus {
        let own = cpus::allowed()?;
        if limit.iter().any(|cpu| own.contains(cpu)) {
            limit.retain(|cpu| own.contains(cpu));
        }
    }
    Ok(plan)
}

/// The joiner is in the shim's process group, so it hears what is sent to that. Returns when the
/// parent has ended.
fn report_signals(parent: &Channel<i32, ()>) -> io::Result<()> {
    let signals = Signals::watch(Mask::ALL)?;
    while reap().is_none() {
        wait_readable([signals.as_fd()], None)?;
        if let Some(received) = signals.next().filter(|received| received.signal != libc::SIGCHLD) {
            parent.send_now(&received.signal).ok();
        }
    }
    Ok(())
}

/// The parent. Returns how the task ended.
fn run(
    entrance: &Entrance,
    plan: &JailSpec,
    task: &TaskSpec,
    shim: &Shim,
    joiner: &Channel<(), i32>,
) -> Result<FromInit, StepError> {
    identity::drop_capabilities(&CapsHashSet::new()).step("drop capabilities")?;
    if let Some(most) = entrance.header.processes {
        let most =
            Some(process::getrlimit(Resource::Nproc).maximum.map_or(most, |own| own.min(most)));
        process::setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most })
            .step("limit the processes")?;
    }
    let inherit = |fd| fcntl_setfd(fd, FdFlags::empty());
    task.keep_fds.iter().try_for_each(inherit).step("pass on descriptors")?;
    let keep_fds: Vec<RawFd> = task.keep_fds.iter().map(AsRawFd::as_raw_fd).collect();
    let config = InitConfig::for_task(&entrance.header.namespaces, &keep_fds, task.signals);
    if let Some(shell) = task.shell {
        return shell::run(&config, plan, shell, shim);
    }
    // In Slurm's session, the task could signal process groups outside the jail.
    process::setsid().step("leave the shim's session")?;
    let children = Signals::watch(Mask::of(libc::SIGCHLD)).step("watch for children")?;
    let command = match command::spawn(&config, plan, None, None)? {
        Ok(command) => command,
        Err(errno) => return Ok(FromInit::CannotExecute(errno)),
    };
    let own = [children.as_fd(), shim.as_fd(), joiner.as_fd()].map(|fd| fd.as_raw_fd());
    release_all_but(&own).step("close descriptors")?;
    let mut job = Job::new(command, children, None);
    watch(&mut job, shim, joiner)
        .inspect_err(|_| {
            // The shim was killed. The task is still waited for, so that its time counts.
            job.obey(ToInit::Signal { signal: libc::SIGKILL, job: true });
            signals::send(command.as_raw_pid(), libc::SIGKILL).ok();
            process::waitpid(Some(command), process::WaitOptions::empty()).ok();
        })
        .step("watch the task")
}

#[derive(PartialEq)]
enum Event {
    Child,
    Shim,
    Joiner,
    Signal,
}

fn watch(job: &mut Job, shim: &Shim, joiner: &Channel<(), i32>) -> io::Result<FromInit> {
    let signals = Signals::watch(Mask::ALL.without(libc::SIGCHLD))?;
    // When each signal last came to the shim's group, and to all processes.
    let (mut to_group, mut to_all) = (HashMap::new(), HashMap::new());
    let mut held: Vec<(i32, Instant)> = Vec::new();
    loop {
        let mut events = Events::new();
        events.on_readable(job.as_fd(), Event::Child);
        events.on_readable(shim.as_fd(), Event::Shim);
        events.on_readable(joiner.as_fd(), Event::Joiner);
        events.on_readable(signals.as_fd(), Event::Signal);
        events.wake_at(held.first().map(|&(_, arrived)| arrived + SIGNAL_DELAY));
        let events = events.wait()?;
        if events.contains(&Event::Child)
            && let Some(end) = job.reap(shim)?
        {
            return Ok(end);
        }
        // A sender outside the jail has no process id in it.
        let from_outside = std::iter::from_fn(|| signals.next()).filter(|it| it.sender == Some(0));
        to_all.extend(from_outside.map(|received| (received.signal, Instant::now())));
        if events.contains(&Event::Joiner) {
            to_group.insert(joiner.receive()?.0, Instant::now());
        }
        if events.contains(&Event::Shim)
            && let (ToInit::Signal { signal, .. }, _) = shim.receive()?
        {
            held.push((signal, Instant::now()));
        }
        for (signal, arrived) in held.extract_if(.., |(_, at)| at.elapsed() >= SIGNAL_DELAY) {
            let came = |times: &mut HashMap<i32, Instant>| {
                times.remove(&signal).is_some_and(|time| time + 10 * SIGNAL_DELAY > arrived)
            };
            let (is_for_group, has_reached_task) = (came(&mut to_group), came(&mut to_all));
            if !has_reached_task {
                job.obey(ToInit::Signal { signal, job: is_for_group });
            }
        }
    }
}
