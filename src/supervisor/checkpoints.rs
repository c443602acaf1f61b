//! A run's checkpoints: before it, after it, every five minutes, and when the jail asks.
//!
//! Those in between are taken by a thread, so that the terminal is never held up. A checkpoint that
//! fails is reported, and the run goes on.

use std::{
    cell::RefCell,
    os::fd::OwnedFd,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, SyncSender, TrySendError, sync_channel},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{checkpoint_progress::with_progress, context::Run};
use crate::{
    ipc::channel::Channel,
    policy::changes::Checkpoints as Setting,
    secrets::disclosure,
    text::{command_line, say},
    workspace::changes::{
        checkpoint::{Capture, Checkpoint, Progress, Source, capture, end_watched},
        store::{CheckpointId, Live, Reason, RunInfo, RunKind, RunState, Store, StoreError},
    },
};

const INTERVAL: Duration = Duration::from_secs(300);
/// The most requests from the jail that may wait for their turn.
const MAX_WAITING: usize = 16;

/// What a jail is told of the checkpoint that it asked for: its id, and whether it is whole.
pub type CheckpointReply = Result<(CheckpointId, bool), String>;

/// The first and the last checkpoint of a run.
pub struct Taken {
    pub store: Store,
    pub before: Checkpoint,
    pub after: Checkpoint,
}

pub struct Checkpoints<'a> {
    run: &'a Run<'a>,
    /// `None` until the run needs the store. Most runs never do.
    series: RefCell<Option<Arc<Series>>>,
    worker: RefCell<Option<Worker>>,
}

/// What the checkpoints of one run share.
struct Series {
    store: Store,
    source: Source,
    /// `None` if the run has no first checkpoint.
    began: Option<(RunInfo, Checkpoint, Live)>,
}

impl Series {
    fn open(run: &Run) -> Result<Self, StoreError> {
        let Run { host, policy, plan, .. } = run;
        let store = Store::open(&plan.state_dir, &plan.workspace.at, policy.changes.limits())?;
        let source = Source::project(host, &plan.workspace.source).hiding(host, policy);
        Ok(Self { store, source, began: None })
    }

    fn begin(mut self, run: &Run) -> Result<Self, StoreError> {
        let command = command_line(&disclosure::command(&run.broker, run.command));
        let command = format!("{command:.200}");
        let info = RunInfo { id: run.id.into(), kind: RunKind::Jail, command, draft: None };
        let live = self.store.mark_live(run.id)?;
        let before = with_progress(true, |progress| {
            self.end_killed_runs(progress)?;
            let (run, progress) = (Some(info.clone()), Some(progress));
            capture(
                &self.store,
                &Capture { run, progress, ..Capture::new(&self.source, Reason::Before) },
            )
        })?;
        self.began = Some((info, before, live));
        Ok(self)
    }

    /// Gives each run whose supervisor was killed its last checkpoint, before this run adds its own changes.
    fn end_killed_runs(&self, progress: &Progress) -> Result<(), StoreError> {
        for run in self.store.runs()? {
            if run.state == RunState::Killed
                && run.info.kind == RunKind::Jail
                && run.after().is_none()
                && let Err(StoreError::Cancelled) =
                    end_watched(&self.store, &run, &self.source, Some(progress))
            {
                return Err(StoreError::Cancelled);
            }
        }
        Ok(())
    }

    fn take(&self, reason: Reason, progress: &Progress) -> Result<Checkpoint, StoreError> {
        let source = &Source { is_in_use: reason.is_mid_run(), ..self.source.clone() };
        let (run, like) =
            self.began.as_ref().map(|(info, before, _)| (info.clone(), before)).unzip();
        capture(
            &self.store,
            &Capture { run, like, progress: Some(progress), ..Capture::new(source, reason) },
        )
    }
}

/// The thread that takes checkpoints while the jail is at work. Dropping it stops the thread.
struct Worker {
    callers: Option<SyncSender<OwnedFd>>,
    progress: Arc<Progress>,
    thread: Option<JoinHandle<Option<StoreError>>>,
}

impl Worker {
    fn start(series: Arc<Series>, interval: Option<Duration>) -> std::io::Result<Self> {
        let (callers, requests) = sync_channel(MAX_WAITING);
        let progress = Arc::new(Progress::default());
        let watched = progress.clone();
        let thread =
            thread::Builder::new().spawn(move || work(&series, &requests, interval, &watched))?;
        Ok(Self { callers: Some(callers), progress, thread: Some(thread) })
    }

    /// Returns why a periodic checkpoint failed, if one did.
    fn stop(&mut self) -> Option<StoreError> {
        self.progress.cancel();
        self.callers = None;
        self.thread.take()?.join().ok()?
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

fn work(
    series: &Series,
    requests: &Receiver<OwnedFd>,
    interval: Option<Duration>,
    progress: &Progress,
) -> Option<StoreError> {
    let (mut last, mut failure) = (Instant::now(), None);
    loop {
        let wait =
            interval.map_or(Duration::MAX, |interval| interval.saturating_sub(last.elapsed()));
        match requests.recv_timeout(wait) {
            Ok(caller) => {
                let taken = series
                    .take(Reason::Asked, progress)
                    .map(|it| (it.header.id, it.header.is_whole));
                reply(caller, taken.map_err(|error| error.to_string()));
            }
            Err(RecvTimeoutError::Timeout) => match series.take(Reason::Periodic, progress) {
                Ok(_) | Err(StoreError::Cancelled) => {}
                Err(error) => failure = Some(error),
            },
            Err(RecvTimeoutError::Disconnected) => return failure,
        }
        series.store.forget_index();
        last = Instant::now();
    }
}

fn reply(caller: OwnedFd, answer: CheckpointReply) {
    // The caller may have left.
    Channel::<CheckpointReply, ()>::from(caller).send_now(&answer).ok();
}

impl<'a> Checkpoints<'a> {
    /// Takes the first checkpoint, if this run gets any.
    pub fn start(run: &'a Run<'a>) -> Self {
        let checkpoints = Self { run, series: RefCell::default(), worker: RefCell::default() };
        if !run.policy.takes_checkpoints() || checkpoints.obstacle().is_some() {
            return checkpoints;
        }
        match Series::open(run).and_then(|series| series.begin(run)) {
            Ok(series) => {
                if let Some(warning) = series.began.as_ref().and_then(|began| began.1.shortfall()) {
                    say(format_args!("the checkpoint before this run is partial: {warning}"));
                }
                checkpoints.series.replace(Some(series.into()));
            }
            Err(error) => {
                say(format_args!("this run has no checkpoint, and cannot be undone: {error}"))
            }
        }
        checkpoints
    }

    /// Why this run can have no checkpoint, even if the jail asks.
    fn obstacle(&self) -> Option<String> {
        let Run { policy, plan, job_dir, .. } = self.run;
        let setting = &policy.changes.checkpoint;
        if setting.value == Setting::Never {
            Some(format!("checkpoints are off for this run ({})", setting.source))
        } else if job_dir.is_some() {
            Some("a Slurm job takes none; ask in the jail that submitted it".into())
        } else if plan.workspace.source != plan.workspace.at {
            Some("this jail works on a draft, which leaves the project as it is".into())
        } else {
            None
        }
    }

    /// Starts the periodic checkpoints. Call it when signals are blocked, as the thread inherits that.
    pub fn keep_taking(&self) {
        if let Some(series) = self.series.borrow().clone() {
            let worker = Worker::start(series, Some(INTERVAL));
            let warn =
                |error: &_| say(format_args!("no checkpoints are taken during this run: {error}"));
            self.worker.replace(worker.inspect_err(warn).ok());
        }
    }

    /// Has a checkpoint taken for a caller in the jail, who is answered when it is done.
    pub fn ask(&self, caller: OwnedFd) {
        if let Some(obstacle) = self.obstacle() {
            return reply(caller, Err(obstacle));
        }
        match self.queue() {
            Ok(queue) => {
                if let Err(TrySendError::Full(caller)) = queue.try_send(caller) {
                    reply(caller, Err("too many are asked for at once; try again".into()));
                }
            }
            Err(error) => reply(caller, Err(error.to_string())),
        }
    }

    fn queue(&self) -> Result<SyncSender<OwnedFd>, StoreError> {
        let mut worker = self.worker.borrow_mut();
        if worker.is_none() {
            let series = self.series.borrow().clone();
            let series = series.map_or_else(|| Series::open(self.run).map(Arc::new), Ok)?;
            *worker = Some(Worker::start(series, None)?);
        }
        worker.as_ref().and_then(|worker| worker.callers.clone()).ok_or(StoreError::Cancelled)
    }

    /// Takes the last checkpoint, if the run has a first.
    pub fn finish(&self) -> Option<Taken> {
        if let Some(error) = self.worker.take().and_then(|mut worker| worker.stop()) {
            say(format_args!("a checkpoint during this run failed: {error}"));
        }
        let series = Arc::into_inner(self.series.take()?)?;
        let after = with_progress(false, |progress| series.take(Reason::After, progress));
        let after = after.inspect_err(|error| {
            say(format_args!(
                "there is no checkpoint of this run's end: {error}; `agent-sandbox changes` tries again"
            ))
        });
        let (after, Series { store, began, .. }) = (after.ok()?, series);
        if let Some(warning) = after.shortfall() {
            say(format_args!("the checkpoint after this run is partial: {warning}"));
        }
        Some(Taken { store, before: began?.1, after })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_periodic_checkpoint_is_saved_only_if_something_changed() {
        let (project, state) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let root = project.path().canonicalize().unwrap();
        let store = Store::open(state.path(), &root, Default::default()).unwrap();
        let series = Arc::new(Series { store, source: Source::directory(&root), began: None });
        let progress = Progress::default();
        series.take(Reason::Before, &progress).unwrap();
        series.take(Reason::Periodic, &progress).unwrap();
        assert_eq!(series.store.headers().unwrap().len(), 1);

        std::fs::write(root.join("file"), "").unwrap();
        let mut worker = Worker::start(series.clone(), Some(Duration::from_millis(5))).unwrap();
        while series.store.headers().unwrap().len() < 2
            && !worker.thread.as_ref().unwrap().is_finished()
        {
            thread::sleep(Duration::from_millis(5));
        }
        assert!(worker.stop().is_none());
        series.take(Reason::Periodic, &progress).unwrap();
        let reasons = Vec::from_iter(series.store.headers().unwrap().iter().map(|it| it.reason));
        assert_eq!(reasons, [Reason::Before, Reason::Periodic]);
    }
}
