//! Runs each job in a launcher of its own, watched by a thread of its own.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::{self, File},
    io::{self, Read},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, Condvar, Mutex},
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::{SigSet, Signal};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::{
    ApiError, ErrorCode,
    capture::Capture,
    execution_result::ExecutionResult,
    execution_spec::{self, LABEL},
    history::Execution,
    server_limits::{Job, ServerLimits},
};
use crate::{
    policy::limits::Limit,
    records::{
        event::{State, Summary},
        new_id,
        store::Store,
    },
    state::{
        forget,
        scratch::{Scratch, remove_tree},
    },
    supervisor::control,
    sys::{lock, read::paths_in},
};

/// How long a launcher gets beyond its time limit, or after a request to stop, before it is killed.
const GRACE: Duration = Duration::from_secs(20);
/// How soon a launcher that did not yet listen is asked to stop again.
const RETRY: Duration = Duration::from_millis(10);

/// What a job's thread tells, in this order.
pub enum JobEvent<'a> {
    /// From `stdout` or `stderr`.
    Printed(&'static str, &'a str),
    Ended(Result<ExecutionResult, ApiError>),
}

/// Stops its job when it is dropped, so that no jail outlives the client's interest.
pub struct JobHandle {
    pub id: String,
    stop: Arc<OwnedFd>,
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        request_stop(&self.stop);
    }
}

fn request_stop(stop_fd: &OwnedFd) {
    // It fails only if it has rung very often already.
    rustix::io::write(stop_fd, &1u64.to_ne_bytes()).ok();
}

#[derive(Default)]
struct Jobs {
    /// Each with the stop_fd that stops it.
    running: HashMap<String, Arc<OwnedFd>>,
    /// Also counts those that are still tidying up.
    threads: usize,
    is_closed: bool,
    scratch: Option<Scratch>,
}

pub struct Runner {
    pub limits: ServerLimits,
    pub store: Store,
    program: PathBuf,
    options: Vec<OsString>,
    state_dir: PathBuf,
    /// Holds a directory for each job.
    scratch: PathBuf,
    concurrency: usize,
    jobs: Mutex<Jobs>,
    thread_ended: Condvar,
}

impl Runner {
    /// Call it before any thread starts, since all must block the signals that shut it down.
    pub fn new(
        limits: ServerLimits,
        options: Vec<OsString>,
        state_dir: &Path,
        concurrency: usize,
    ) -> io::Result<Arc<Self>> {
        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        signals.thread_block()?;
        let path = Scratch::path_in(&state_dir.with_file_name("agent-sandbox-api"), &new_id()?);
        forget_abandoned(state_dir, &path);
        let scratch = Some(Scratch::create(&path, None)?);
        let runner = Arc::new(Self {
            limits,
            store: Store::new(state_dir),
            program: std::env::current_exe()?,
            options,
            state_dir: state_dir.into(),
            scratch: path.canonicalize()?,
            concurrency,
            jobs: Mutex::new(Jobs { scratch, ..Jobs::default() }),
            thread_ended: Condvar::new(),
        });
        let own = runner.clone();
        thread::Builder::new().spawn(move || {
            signals.wait().ok();
            own.shut_down();
            std::process::exit(0)
        })?;
        Ok(runner)
    }

    /// Ends every jail, and leaves no scratch.
    pub fn shut_down(&self) {
        let mut jobs = lock(&self.jobs);
        jobs.is_closed = true;
        jobs.running.values().for_each(|stop_fd| request_stop(stop_fd));
        if let Ok(mut jobs) = self.thread_ended.wait_while(jobs, |jobs| jobs.threads > 0) {
            jobs.scratch = None;
        }
    }

    pub fn active(&self) -> usize {
        lock(&self.jobs).running.len()
    }

    /// Returns whether such a job runs here.
    pub fn stop(&self, id: &str) -> bool {
        lock(&self.jobs).running.get(id).inspect(|stop_fd| request_stop(stop_fd)).is_some()
    }

    pub fn start(
        self: &Arc<Self>,
        job: Job,
        mut notify: impl FnMut(JobEvent) + Send + 'static,
    ) -> Result<JobHandle, ApiError> {
        let mut jobs = lock(&self.jobs);
        if jobs.is_closed {
            return Err(ErrorCode::ShuttingDown.because("the server is shutting down"));
        } else if jobs.running.len() >= self.concurrency {
            return Err(ErrorCode::Busy.because(format_args!(
                "{} executions are running, which is all that --concurrency allows; try again later",
                self.concurrency
            )));
        }
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(internal)?);
        let (id, runner, stop_fd) = (job.spec.id.clone(), self.clone(), stop.clone());
        // The kernel kills the launcher when this thread ends, however that comes about.
        let work = move || {
            let dir = runner.scratch.join(&job.spec.id);
            let outcome = runner.run(&job, &dir, &stop_fd, &mut notify);
            // First, or a client's next request could find no room.
            lock(&runner.jobs).running.remove(&job.spec.id);
            notify(JobEvent::Ended(outcome));
            forget(&runner.state_dir, &dir);
            remove_tree(&dir).ok();
            lock(&runner.jobs).threads -= 1;
            runner.thread_ended.notify_all();
        };
        thread::Builder::new().spawn(work).map_err(internal)?;
        jobs.threads += 1;
        jobs.running.insert(id.clone(), stop.clone());
        Ok(JobHandle { id, stop })
    }

    fn run(
        &self,
        job: &Job,
        dir: &Path,
        stop_fd: &OwnedFd,
        notify: &mut impl FnMut(JobEvent),
    ) -> Result<ExecutionResult, ApiError> {
        let began = Instant::now();
        let mut launcher = self.launch(job, dir).map_err(internal)?;
        let followed = self.follow(job, &mut launcher, stop_fd, notify);
        if followed.is_err() {
            launcher.kill().map_err(internal)?;
        }
        let status = launcher.wait().map_err(internal)?;
        let printed = followed.map_err(internal)?;
        let mut run = self.store.summary(&job.spec.id).unwrap_or_default();
        if run.started.is_empty() && status.code() == Some(125) {
            return Err(ErrorCode::NotStarted
                .because(printed[1].text.trim().trim_start_matches("agent-sandbox: ")));
        } else if run.state != State::Ended {
            complete(&mut run, job, status, began.elapsed());
        }
        let execution =
            Execution::of(&run).ok_or_else(|| internal("its record is another run's"))?;
        Ok(ExecutionResult::new(execution, printed))
    }

    fn launch(&self, job: &Job, dir: &Path) -> io::Result<Child> {
        let Job { spec, language, code } = job;
        let file = dir.join(&language.file);
        fs::create_dir(dir)?;
        fs::write(&file, code)?;
        let takes_path = language.command.iter().any(|word| word == "{file}");
        let words = language
            .command
            .iter()
            .map(|word| if word == "{file}" { &*file } else { word.as_ref() });
        Command::new(&self.program)
            .arg("__execute")
            .args(&self.options)
            .arg("--")
            .args(words)
            .current_dir(dir)
            .env(execution_spec::VARIABLE, serde_json::to_string(spec)?)
            // The jail would get a directory on that disk, beyond `disk_mb`.
            .env_remove("TMPDIR")
            .stdin(if takes_path { Stdio::null() } else { File::open(&file)?.into() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
    }

    /// Reads both streams to their end. The launcher holds `stderr` as long as it lives.
    fn follow(
        &self,
        job: &Job,
        launcher: &mut Child,
        stop_fd: &OwnedFd,
        notify: &mut impl FnMut(JobEvent),
    ) -> io::Result<[Capture; 2]> {
        let id = &job.spec.id;
        let pipes =
            [launcher.stdout.take().map(OwnedFd::from), launcher.stderr.take().map(OwnedFd::from)];
        let mut pipes = pipes.map(|pipe| pipe.map(File::from));
        let (mut printed, mut buffer) = (<[Capture; 2]>::default(), vec![0; 1 << 16]);
        let limit = job.spec.limits.get(&Limit::Timeout).copied().unwrap_or_default();
        let mut deadline = Instant::now() + Duration::from_millis(limit) + GRACE;
        let (mut is_stopping, mut stop_was_accepted) = (false, false);
        while pipes.iter().any(Option::is_some) {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return launcher.kill().map(|()| printed);
            };
            let fds = [
                pipes[0].as_ref().map(File::as_fd),
                pipes[1].as_ref().map(File::as_fd),
                (!is_stopping).then(|| stop_fd.as_fd()),
            ];
            let ready =
                wait_for(fds, if is_stopping && !stop_was_accepted { RETRY } else { left })?;
            for (index, name) in ["stdout", "stderr"].into_iter().enumerate() {
                let Some(mut pipe) = pipes[index].as_ref().filter(|_| ready[index]) else {
                    continue;
                };
                let length = pipe.read(&mut buffer)?;
                pipes[index].take_if(|_| length == 0);
                match printed[index].add(&buffer[..length]) {
                    "" => {}
                    text => notify(JobEvent::Printed(name, text)),
                }
            }
            if ready[2] {
                (is_stopping, deadline) = (true, deadline.min(Instant::now() + GRACE));
            }
            if is_stopping && !stop_was_accepted {
                let reply = control::send(id, &self.store.path(id), &control::ControlRequest::Stop);
                stop_was_accepted = matches!(reply, Ok(Ok(())));
            }
        }
        Ok(printed)
    }
}

/// Tells which of the descriptors can be read.
fn wait_for(fds: [Option<std::os::fd::BorrowedFd>; 3], time: Duration) -> io::Result<[bool; 3]> {
    let mut polled: Vec<_> =
        fds.iter().flatten().map(|&fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let time = time.try_into().map_err(io::Error::other)?;
    rustix::io::retry_on_intr(|| poll(&mut polled, Some(&time)))?;
    let mut ready = polled.iter().map(|fd| !fd.revents().is_empty());
    Ok(fds.map(|fd| fd.is_some() && ready.next() == Some(true)))
}

/// Fills in what a record lacks, after a full disk or the launcher's sudden death.
fn complete(run: &mut Summary, job: &Job, status: ExitStatus, duration: Duration) {
    run.state = State::Ended;
    run.start.id = job.spec.id.clone();
    run.start.label = Some(format!("{LABEL}{}", job.spec.language));
    run.end.status = status.code().map(|code| code as u8);
    run.end.duration_ms = duration.as_millis() as u64;
}

fn internal(error: impl std::fmt::Display) -> ApiError {
    ErrorCode::Internal.because(format_args!("cannot run the execution: {error}"))
}

/// Removes the state of the scratch projects of servers that were killed. `Scratch` removes the
/// projects themselves.
fn forget_abandoned(state_dir: &Path, own: &Path) {
    for server in own.parent().into_iter().flat_map(paths_in) {
        if File::open(&server).is_ok_and(|dir| dir.try_lock().is_ok()) {
            paths_in(&server).for_each(|project| forget(state_dir, &project));
        }
    }
}
