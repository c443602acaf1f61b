//! What Slurm starts on a node. It has the node's jail run its task, and stands in for that task.
//!
//! The ranks of a step share one jail for each node, as MPI needs. The first to arrive forks a
//! holder, which is that jail's supervisor, and whose command is [`super::ranks`].

use std::{
    env,
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{
            fs::{DirBuilderExt, MetadataExt},
            process::ExitStatusExt,
        },
    },
    path::{Path, PathBuf},
    process::ExitStatus,
};

use rustix::{
    net::SocketAddrUnix,
    process::{Pid, WaitOptions, waitpid},
    stdio,
};

use super::{job_log::JobLog, task::Task};
use crate::{
    jail::channel,
    slurm::{
        Result,
        fork::fork_in_own_group,
        payload::{Payload, VARIABLE_PREFIX, context::JobContext},
        protocol::{CallerChannel, FromCaller, ToCaller},
        variables::VariableList,
    },
    sys::{
        cpus,
        descriptors::inherited,
        signals::{Inherited, Mask, Signals},
        wait_for,
    },
    text::{say, shown},
};

/// What a node's jail is planned from, beside the launcher's variables.
const FROM_NODE: [&str; 3] = ["SLURM_JOB_ID", "SLURM_CONF", "TMPDIR"];

/// The task as its jail is to run it, and the pin with what this node adds.
pub fn prepare(Payload { mut context, work, base, .. }: Payload) -> (JobContext, Task) {
    let (added, judge) = (VariableList::added_to(&base), context.policy.env.judge());
    let passes = |(name, value): &(&std::ffi::OsStr, &std::ffi::OsStr)| {
        let name = name.as_encoded_bytes();
        // Slurm's own hold no secret, although some have a name like one.
        let is_from_slurm =
            name.starts_with(b"SLURM_") && name != b"SLURM_JWT" || name.starts_with(b"PMI");
        !name.starts_with(VARIABLE_PREFIX.as_bytes())
            && name != b"PWD"
            && (is_from_slurm || judge.decide(name, value.as_encoded_bytes()).passes())
    };
    let task = Task {
        work,
        added: added.iter().filter(passes).collect(),
        cpus: cpus::allowed().unwrap_or_default(),
    };
    let mut variables = context.variables.to_map();
    variables.extend(FROM_NODE.iter().filter_map(|&name| Some((name.into(), env::var_os(name)?))));
    context.variables = variables.into_iter().collect();
    (context, task)
}

/// Supervises a node's jail to its end. Its stdin is the listener for the ranks.
pub type Supervise = fn(&JobContext) -> Result<()>;

pub fn run(payload: Payload, supervise: Supervise) -> Result<ExitStatus> {
    Inherited::take_over()?;
    let signals = Signals::watch(Mask::ALL)?;
    let socket = socket_path(payload.jail_per_rank)?;
    let (context, task) = prepare(payload);
    let mut log = task.work.script.is_some().then(|| JobLog::new(&context));
    let outcome = join(&socket, &context, &task, supervise)
        .and_then(|jail| follow(&jail, &signals, &mut log));
    if !matches!(outcome, Ok((_, false))) {
        // Slurm would kill the holder in the middle of its check of the project.
        File::open(socket.with_extension("lock")).and_then(|lock| lock.lock()).ok();
        leave(&socket).ok();
    }
    log.into_iter().for_each(|log| {
        log.finish(
            &context,
            &task,
            outcome.as_ref().is_ok_and(|(status, _)| status.code().is_some()),
        )
    });
    outcome.map(|(status, _)| status)
}

/// A socket's path, in a directory of this node that is the user's alone.
fn socket_path(jail_per_rank: bool) -> Result<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let dir = crate::plan::ranks_dir(uid);
    DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    if !dir
        .symlink_metadata()
        .is_ok_and(|found| found.is_dir() && found.uid() == uid && found.mode() & 0o077 == 0)
    {
        return Err(format!(
            "{} is not a private directory of yours; remove it, or ask your administrator to",
            shown(&dir)
        )
        .into());
    }
    let parts = [
        "SLURM_JOB_ID",
        "SLURM_STEP_ID",
        "SLURM_RESTART_COUNT",
        "SLURM_NODEID",
        if jail_per_rank { "SLURM_LOCALID" } else { "SLURM_CLUSTER_NAME" },
    ];
    Ok(dir.join(
        parts.map(|name| env::var(name).unwrap_or_default().replace(['/', '.'], "")).join("-"),
    ))
}

fn lock_directory(socket: &Path) -> io::Result<File> {
    let lock = File::open(socket.parent().unwrap_or(socket))?;
    lock.lock().map(|()| lock)
}

/// Hands the task to the jail at `place`, which is started if there is none.
fn join(
    socket: &Path,
    context: &JobContext,
    task: &Task,
    supervise: Supervise,
) -> Result<CallerChannel> {
    let address = SocketAddrUnix::new(socket)?;
    let pmi = env::var("PMI_FD").ok().and_then(|number| inherited(number.parse().ok()?));
    let streams: Vec<_> =
        [stdio::stdin(), stdio::stdout(), stdio::stderr()].into_iter().chain(pmi).collect();
    loop {
        let lock = lock_directory(socket)?;
        let (jail, supervisor) = match CallerChannel::connect(&address) {
            Ok(jail) => (jail, None),
            Err(_) => {
                fs::remove_file(socket).ok();
                let listener = channel::listen(&address)?;
                (
                    CallerChannel::connect(&address)?,
                    Some(start_supervisor(listener, context, socket, supervise)?),
                )
            }
        };
        drop(lock);
        match (jail.open(task, &streams).and_then(|()| jail.receive()), supervisor) {
            (Ok((ToCaller::Started, _)), _) => return Ok(jail),
            (_, Some(supervisor)) => {
                waitpid(Some(supervisor), WaitOptions::empty())?;
                return Err(format!("{} cannot build the jail", crate::host::node_name()).into());
            }
            // The jail was just ending with its last rank.
            (_, None) => {}
        }
    }
}

fn start_supervisor(
    listener: OwnedFd,
    context: &JobContext,
    socket: &Path,
    supervise: Supervise,
) -> io::Result<Pid> {
    let lock =
        File::options().read(true).append(true).create(true).open(socket.with_extension("lock"))?;
    lock.lock_shared()?;
    fork_in_own_group(&[listener.as_raw_fd(), lock.as_raw_fd()], || {
        // This closes our own, so that the listener ends with the jail's command.
        stdio::dup2_stdin(listener)?;
        stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
        supervise(context).inspect_err(|error| say(error))?;
        Ok(lock.unlock().map(|()| 0)?)
    })
}

fn leave(socket: &Path) -> io::Result<()> {
    let _lock = lock_directory(socket)?;
    if CallerChannel::connect(&SocketAddrUnix::new(socket)?).is_err() {
        fs::remove_file(socket)?;
        fs::remove_file(socket.with_extension("lock"))?;
    }
    Ok(())
}

/// Returns the task's status, and whether the jail ends with it.
fn follow(
    jail: &CallerChannel,
    signals: &Signals,
    log: &mut Option<JobLog>,
) -> Result<(ExitStatus, bool)> {
    loop {
        let [has_answer, has_signal] = wait_for([jail.as_fd(), signals.as_fd()], None)?;
        if has_signal
            && let Some(received) =
                signals.next().filter(|received| received.signal != libc::SIGCHLD)
        {
            // SIGKILL may follow, and Slurm has said why by now.
            log.iter_mut().filter(|_| received.signal == libc::SIGTERM).for_each(JobLog::copy);
            jail.send(&FromCaller::Signal(received.signal), None).ok();
        }
        match has_answer.then(|| jail.receive()) {
            Some(Ok((ToCaller::Ended { status, is_last }, _))) => {
                return Ok((ExitStatus::from_raw(status), is_last));
            }
            Some(Ok((ToCaller::ErrorFile, Some(file)))) => {
                log.iter_mut().for_each(|log| log.to = file.try_clone().ok().map(File::from))
            }
            Some(Err(_)) => return Ok((ExitStatus::from_raw(libc::SIGKILL), true)),
            _ => {}
        }
    }
}
