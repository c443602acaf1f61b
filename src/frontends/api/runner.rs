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

use rustix::event::{EventfdFlags, eventfd};

use super::{
    capture::Capture,
    draft::DraftDiff,
    error::{ApiError, ErrorCode},
    execution_result::ExecutionResult,
    execution_spec::LABEL,
    history::Execution,
    server_limits::{Job, ServerLimits},
};
use crate::{
    ipc::memfd,
    policy::limits::Limit,
    records::{
        event::{RunSummary, State},
        new_id,
        store::Store,
    },
    state::{
        forget,
        scratch::{Scratch, remove_tree},
    },
    supervisor::control,
    sys::{
        events::{Events, wait_readable},
        lock,
        read::paths_in,
        signals::{self, Mask, Signals},
    },
};

/// How long a launcher gets beyond its time limit, or after a request to stop, before it is killed.
const GRACE: Duration = Duration::from_secs(20);
/// How much more it gets for making a draft and its diff.
const DRAFT_GRACE: Duration = Duration::from_secs(600);
/// How soon a launcher that did not yet listen is asked to stop again.
const RETRY: Duration = Duration::from_millis(10);

const STREAMS: [&str; 2] = ["stdout", "stderr"];

/// What ends the wait of a job's thread.
enum Wakeup {
    /// The stream at this index of [`STREAMS`] can be read.
    Output(usize),
    Stop,
}

/// What a job's thread reports, in this order.
pub enum JobEvent<'a> {
    /// From `stdout` or `stderr`.
    Printed(&'static str, &'a str),
    Ended(Result<Box<ExecutionResult>, ApiError>),
}

/// Stops its job when it is dropped, so that a jail ends when its client goes away.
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
    // This fails only if the counter is full, and then a stop is already pending.
    rustix::io::write(stop_fd, &1u64.to_ne_bytes()).ok();
}

#[derive(Default)]
struct Jobs {
    /// For each job, the eventfd that stops it.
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
        let mask = Mask::of(libc::SIGINT).and(libc::SIGTERM).and(libc::SIGHUP);
        signals::block(mask)?;
        let signals = Signals::watch(mask)?;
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
            wait_readable([signals.as_fd()], None).ok();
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
            // Free the slot before answering, or the client's next request could be refused as busy.
            lock(&runner.jobs).running.remove(&job.spec.id);
            notify(JobEvent::Ended(outcome.map(Box::new)));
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
        let diff = if job.spec.wants_diff { DraftDiff::load(dir) } else { DraftDiff::default() };
        Ok(ExecutionResult::new(execution, printed, job.spec.draft.clone(), diff))
    }

    fn launch(&self, job: &Job, dir: &Path) -> io::Result<Child> {
        let Job { spec, language, code } = job;
        let file = dir.join(&language.file);
        fs::create_dir(dir)?;
        fs::write(&file, code)?;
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
            // With it the jail would get a directory on that disk, which `disk_mb` does not limit.
            .env_remove("TMPDIR")
            .stdin(memfd::pack(spec)?)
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
        let copying = if job.spec.draft.is_some() { DRAFT_GRACE } else { Duration::ZERO };
        let mut deadline = Instant::now() + Duration::from_millis(limit) + GRACE + copying;
        let (mut is_stopping, mut stop_was_accepted) = (false, false);
        while pipes.iter().any(Option::is_some) {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return launcher.kill().map(|()| printed);
            };
            let mut events = Events::new();
            for (index, pipe) in pipes.iter().enumerate() {
                if let Some(pipe) = pipe {
                    events.on_readable(pipe.as_fd(), Wakeup::Output(index));
                }
            }
            if !is_stopping {
                events.on_readable(stop_fd.as_fd(), Wakeup::Stop);
            }
            events.wake_after(Some(if is_stopping && !stop_was_accepted { RETRY } else { left }));
            for wakeup in events.wait()? {
                match wakeup {
                    Wakeup::Output(index) => {
                        let length = read_or_close(&mut pipes[index], &mut buffer)?;
                        match printed[index].add(&buffer[..length]) {
                            "" => {}
                            text => notify(JobEvent::Printed(STREAMS[index], text)),
                        }
                    }
                    Wakeup::Stop => {
                        is_stopping = true;
                        deadline = deadline.min(Instant::now() + GRACE);
                    }
                }
            }
            if is_stopping && !stop_was_accepted {
                let reply = control::send(id, &self.store.path(id), &control::ControlRequest::Stop);
                stop_was_accepted = matches!(reply, Ok(Ok(_)));
            }
        }
        Ok(printed)
    }
}

/// Reads from a pipe, and closes it at its end.
fn read_or_close(pipe: &mut Option<File>, buffer: &mut [u8]) -> io::Result<usize> {
    let length = pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(buffer))?;
    if length == 0 {
        *pipe = None;
    }
    Ok(length)
}

/// Fills in what a record lacks, after a full disk or the launcher's sudden death.
fn complete(run: &mut RunSummary, job: &Job, status: ExitStatus, duration: Duration) {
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
