//! The process that Slurm starts on a node. It has the node's jail run the task, passes signals on
//! to it, and ends as the task does.
//!
//! The ranks of a step share one jail on each node, as MPI needs. The first shim to arrive forks
//! the jail's supervisor. The jail's command is [`super::ranks`].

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

use super::{job_log::JobLog, prepare::prepare, task::Task};
use crate::{
    ipc::channel,
    slurm::{
        FAILURE, Result,
        fork::fork_in_own_group,
        payload::{Payload, context::JobContext},
        protocol::{CallerChannel, FromCaller, ToCaller},
    },
    sys::{
        descriptors::inherited,
        events::wait_readable,
        signals::{Inherited, Mask, Signals},
    },
    text::{escaped, say},
};

/// Starts a node's jail and supervises it to its end. Stdin is the socket that the shims connect to.
pub type Supervise = fn(&JobContext) -> Result<()>;

pub fn run(payload: Payload, supervise: Supervise) -> Result<ExitStatus> {
    Inherited::take_over()?;
    let signals = Signals::watch(Mask::ALL)?;
    let mut log = JobLog::of(&payload);
    let status = run_task(payload, supervise, &signals, &mut log);
    let has_exited = status.as_ref().is_ok_and(|status| status.code().is_some());
    // The reason for a failure has to be in the log before that is copied.
    let status = status.unwrap_or_else(|error| {
        say(error);
        ExitStatus::from_raw(i32::from(FAILURE) << 8)
    });
    if let Some(log) = log {
        log.finish(has_exited);
    }
    Ok(status)
}

fn run_task(
    payload: Payload,
    supervise: Supervise,
    signals: &Signals,
    log: &mut Option<JobLog>,
) -> Result<ExitStatus> {
    let socket = socket_path(payload.jail_per_rank)?;
    let (context, task) = prepare(payload)?;
    let outcome =
        join(&socket, &context, &task, supervise).and_then(|jail| follow(&jail, signals, log));
    let jail_goes_on = matches!(outcome, Ok((_, false)));
    if !jail_goes_on {
        // Slurm kills what remains when the last task ends. So wait for the supervisor, which
        // holds this lock until it has checked the project.
        File::open(socket.with_extension("lock")).and_then(|lock| lock.lock()).ok();
        remove_socket(&socket).ok();
    }
    outcome.map(|(status, _)| status)
}

/// Where the shims of this step find their jail, in a directory of this node that only the user can enter.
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
            escaped(&dir)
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

/// Keeps two shims from both starting a jail.
fn lock_directory(socket: &Path) -> io::Result<File> {
    let lock = File::open(socket.parent().unwrap_or(socket))?;
    lock.lock().map(|()| lock)
}

/// Hands the task to the jail that listens on `socket`, and starts that jail if there is none.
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
            // The jail was just ending with its last rank, so try again.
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
        // Move the listener to stdin and keep no copy, so that it closes with the jail's command.
        stdio::dup2_stdin(listener)?;
        stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
        supervise(context).inspect_err(|error| say(error))?;
        Ok(lock.unlock().map(|()| 0)?)
    })
}

/// Removes the socket and its lock, unless a later rank has started a new jail there.
fn remove_socket(socket: &Path) -> io::Result<()> {
    let _lock = lock_directory(socket)?;
    if CallerChannel::connect(&SocketAddrUnix::new(socket)?).is_err() {
        fs::remove_file(socket)?;
        fs::remove_file(socket.with_extension("lock"))?;
    }
    Ok(())
}

/// Relays signals until the task ends. Returns its status, and whether the jail ends with it.
fn follow(
    jail: &CallerChannel,
    signals: &Signals,
    log: &mut Option<JobLog>,
) -> Result<(ExitStatus, bool)> {
    loop {
        let [has_answer, has_signal] = wait_readable([jail.as_fd(), signals.as_fd()], None)?;
        if has_signal
            && let Some(received) =
                signals.next().filter(|received| received.signal != libc::SIGCHLD)
        {
            // Slurm logs why it cancels a job before it sends SIGTERM. Copy that now, since
            // SIGKILL may follow.
            log.iter_mut().filter(|_| received.signal == libc::SIGTERM).for_each(JobLog::copy);
            jail.send(&FromCaller::Signal(received.signal), None).ok();
        }
        match has_answer.then(|| jail.receive()) {
            Some(Ok((ToCaller::Ended { status, is_last }, _))) => {
                return Ok((ExitStatus::from_raw(status), is_last));
            }
            Some(Ok((ToCaller::ErrorFile, Some(file)))) => log
                .iter_mut()
                .for_each(|log| log.error_file = file.try_clone().ok().map(File::from)),
            Some(Err(_)) => return Ok((ExitStatus::from_raw(libc::SIGKILL), true)),
            _ => {}
        }
    }
}
