//! Asks Slurm about the jobs of a project, which it knows by their working directories.

use std::path::{Path, PathBuf};

use super::{cluster::Slurm, words};
use crate::{slurm::Result, text::escaped};

const QUEUE_FIELDS: &str = "--Format=JobID:|,ArrayJobID:|,ArrayTaskID:|,State:|,BatchFlag:|,RestartCnt:|,\
    Partition:|,TimeLimit:|,TimeUsed:|,StartTime:|,EndTime:|,NumNodes:|,tres-alloc:|,tres-per-node:|,\
    tres-per-job:|,WorkDir:";
const ENDED: [&str; 9] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
];
const WAITING: [&str; 6] =
    ["PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Waiting,
    Running,
    /// It has ended, or it is being requeued. `squeue` does not say which.
    Completing,
    Ended,
}

/// A job, a task of an array, or all of its tasks that have yet to start.
#[derive(Clone, Debug)]
pub struct Job {
    pub id: u32,
    /// The array's id, or else the job's own.
    pub whole: u32,
    /// Its indices in the array, if it is a part of one.
    pub tasks: Vec<u32>,
    pub state: State,
    pub is_batch: bool,
    pub restarts: u32,
    pub partitions: String,
    /// Unknown while a job that asked for none waits in several partitions.
    pub time_limit: Option<u64>,
    pub elapsed: u64,
    pub start: u64,
    pub end: u64,
    pub nodes: u64,
    /// What it was given. While it waits, this is the least that it will be given.
    pub cpus: u64,
    pub gpus: u64,
    /// Whether `gpus` is from its TRES. Otherwise it is only what the job asked for.
    pub tracks_gpus: bool,
    pub directory: PathBuf,
}

/// What accounting says of one start of a job that has ended since.
pub struct Accounted {
    pub job: u32,
    pub start: u64,
    pub end: u64,
    pub elapsed: u64,
    pub cpus: u64,
    pub gpus: u64,
}

impl Job {
    pub fn count(&self) -> u64 {
        self.tasks.len().max(1) as u64
    }

    fn parse(fields: &[&str]) -> Option<Self> {
        let [
            id,
            whole,
            tasks,
            state,
            batch,
            restarts,
            partitions,
            limit,
            elapsed,
            start,
            end,
            nodes,
            tres,
            per_node,
            per_job,
            directory,
        ] = *fields
        else {
            return None;
        };
        let (nodes, tracked) = (words::greatest(nodes)?, words::tracked_gpus(tres));
        let asked = words::gpus(per_node).saturating_mul(nodes).max(words::gpus(per_job));
        Some(Self {
            id: id.parse().ok()?,
            whole: whole.parse().ok()?,
            tasks: if tasks == "N/A" { Vec::new() } else { words::array_tasks(tasks)? },
            state: match state {
                "COMPLETING" => State::Completing,
                _ if ENDED.contains(&state) => State::Ended,
                _ if WAITING.contains(&state) => State::Waiting,
                _ => State::Running,
            },
            is_batch: batch != "0",
            restarts: restarts.parse().ok()?,
            partitions: partitions.into(),
            time_limit: words::time_limit(limit),
            // It is `INVALID` where our clock is behind the controller's.
            elapsed: words::seconds(elapsed).unwrap_or(0),
            start: start.parse().unwrap_or(0),
            end: end.parse().unwrap_or(0),
            nodes,
            cpus: words::amount(tres, "cpu")?,
            gpus: tracked.unwrap_or(asked),
            tracks_gpus: tracked.is_some(),
            directory: directory.into(),
        })
    }

    /// The GPUs that a running job was given, where its TRES do not count them.
    pub fn allocated_gpus(&self, slurm: &dyn Slurm) -> Result<u64> {
        let id =
            self.tasks.first().map_or(self.id.to_string(), |task| format!("{}_{task}", self.whole));
        let text = slurm.ask("scontrol", &["--details", "show", "job", &id])?;
        let lists = text.lines().filter_map(|line| line.trim_start().strip_prefix("JOB_GRES="));
        Ok(lists.map(words::gpus).fold(self.gpus, u64::max))
    }
}

/// Lists the jobs whose working directory is in one of `members`.
pub struct Listing<'a> {
    pub slurm: &'a dyn Slurm,
    pub members: Vec<PathBuf>,
}

impl Listing<'_> {
    /// Runs a listing whose lines have `count` fields, of which the last is the working directory.
    fn rows<T>(
        &self,
        command: &str,
        arguments: &[&str],
        count: usize,
        parse: impl Fn(&[&str]) -> Option<T>,
    ) -> Result<Vec<T>> {
        let user = format!("--user={}", rustix::process::getuid().as_raw());
        let text = self.slurm.ask(command, &[arguments, &[&user, "--noheader"]].concat())?;
        let rows = text.lines().map(|line| Vec::from_iter(line.splitn(count, '|').map(str::trim)));
        let is_own = |fields: &Vec<&str>| {
            let parent = fields.last().and_then(|directory| Path::new(directory).parent());
            self.members.iter().any(|member| Some(member.as_path()) == parent)
        };
        let unreadable = |fields: &[&str]| {
            let line = escaped(&fields.join("|")).to_string();
            format!("`slurm.limits` cannot be checked, as this line of {command} is not understood: {line:.300}").into()
        };
        rows.filter(is_own)
            .map(|fields| parse(&fields).ok_or_else(|| unreadable(&fields)))
            .collect()
    }

    /// The jobs that the controller knows, or only those with this id.
    pub fn queue(&self, only: Option<u32>) -> Result<Vec<Job>> {
        let only = only.map(|id| format!("--jobs={id}"));
        // Without `--array`, tasks that differ in their time or their size would share a line.
        let arguments =
            ["--all", "--array", "--states=all", QUEUE_FIELDS].into_iter().chain(only.as_deref());
        let mut jobs = self.rows("squeue", &Vec::from_iter(arguments), 16, Job::parse)?;
        // The tasks that have no id of their own yet are all alike.
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by(|later, first| {
            let is_alike = later.id == first.id;
            first.tasks.extend(later.tasks.iter().filter(|_| is_alike));
            is_alike
        });
        Ok(jobs)
    }

    /// The runs that have ended in the last `seconds`.
    pub fn accounted(&self, seconds: u64) -> Result<Vec<Accounted>> {
        let parse = |fields: &[&str]| {
            let [job, start, end, elapsed, tres, _] = *fields else { return None };
            let (Ok(start), Ok(end)) = (start.parse(), end.parse()) else { return Some(None) };
            Some(Some(Accounted {
                job: job.parse().ok()?,
                start,
                end,
                elapsed: elapsed.parse().ok()?,
                cpus: words::amount(tres, "cpu").unwrap_or(0),
                gpus: words::tracked_gpus(tres).unwrap_or(0),
            }))
        };
        let since = format!("--starttime=now-{seconds}");
        let fields = "--format=JobIDRaw,Start,End,ElapsedRaw,AllocTRES,WorkDir";
        let arguments =
            ["--allocations", "--duplicates", "--parsable2", "--noconvert", &since, fields];
        Ok(self.rows("sacct", &arguments, 6, parse)?.into_iter().flatten().collect())
    }
}
