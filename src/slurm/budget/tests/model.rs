//! A small Slurm that shares no code with the budget. It answers the budget's queries in Slurm's own
//! formats, and finds what a job could be given by trying every placement.
//!
//! `tests/slurm/test_budget.py` holds the same kinds of request against a real controller.

use std::{cell::RefCell, fmt::Write};

use crate::slurm::{Result, budget::cluster::Slurm};

pub struct Partition {
    pub name: &'static str,
    nodes: u64,
    gpus: u64,
    default_minutes: Option<u64>,
    overtime_minutes: u64,
    max_megabytes_per_cpu: Option<u64>,
    is_exclusive: bool,
}

/// Each node has 2 sockets of 2 cores of 2 threads.
const NODE_CPUS: u64 = 8;
const PLAIN: Partition = Partition {
    name: "cpu",
    nodes: 4,
    gpus: 0,
    default_minutes: Some(30),
    overtime_minutes: 0,
    max_megabytes_per_cpu: None,
    is_exclusive: false,
};
pub const PARTITIONS: [Partition; 3] = [
    PLAIN,
    Partition {
        name: "gpu",
        nodes: 2,
        gpus: 4,
        overtime_minutes: 5,
        max_megabytes_per_cpu: Some(1000),
        ..PLAIN
    },
    Partition { name: "whole", nodes: 3, default_minutes: None, is_exclusive: true, ..PLAIN },
];
const FOREVER: u64 = 1 << 32;

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Places in [`PARTITIONS`]. With none, it is the first.
    pub partitions: Vec<usize>,
    pub nodes: Option<(u64, u64)>,
    pub tasks: Option<u64>,
    pub tasks_per_node: Option<u64>,
    pub cpus_per_task: Option<u64>,
    pub least_cpus_per_node: Option<u64>,
    pub megabytes_per_cpu: Option<u64>,
    pub gpus_per_node: Option<u64>,
    pub gpus_per_task: Option<u64>,
    pub is_exclusive: bool,
    pub one_thread_per_core: bool,
    pub minutes: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub partition: usize,
    pub cpus: u64,
    pub gpus: u64,
    /// With the overtime.
    pub seconds: u64,
}

/// Every way to put from 1 to `most` tasks on each of `nodes` nodes.
fn spreads(nodes: u64, most: u64) -> Vec<Vec<u64>> {
    (0..nodes).fold(vec![Vec::new()], |spreads, _| {
        let longer = |spread: &Vec<u64>| {
            Vec::from_iter(
                (1..=spread.last().copied().unwrap_or(most))
                    .map(|tasks| [&spread[..], &[tasks]].concat()),
            )
        };
        spreads.iter().flat_map(longer).collect()
    })
}

impl Request {
    fn places(&self) -> Vec<usize> {
        if self.partitions.is_empty() { vec![0] } else { self.partitions.clone() }
    }

    fn minutes_in(&self, partition: usize) -> Option<u64> {
        self.minutes.or(PARTITIONS[partition].default_minutes)
    }

    /// The CPUs and GPUs of one node that runs this many tasks, if it can.
    fn on_node(&self, partition: &Partition, tasks: u64) -> Option<(u64, u64)> {
        let mut per_task = self.cpus_per_task.unwrap_or(1);
        let mut least = self.least_cpus_per_node.unwrap_or(1);
        if let Some((asked, most)) = self.megabytes_per_cpu.zip(partition.max_megabytes_per_cpu) {
            per_task *= asked.div_ceil(most);
            least *= asked.div_ceil(most);
        }
        let threads = (tasks * per_task).max(least);
        let cores = if self.one_thread_per_core { threads } else { threads.div_ceil(2) };
        let gpus = self.gpus_per_node.unwrap_or(0).max(tasks * self.gpus_per_task.unwrap_or(0));
        let is_whole = self.is_exclusive || partition.is_exclusive;
        (cores * 2 <= NODE_CPUS && gpus <= partition.gpus).then_some(if is_whole {
            (NODE_CPUS, partition.gpus)
        } else {
            (cores * 2, gpus)
        })
    }

    pub fn allocations(&self) -> Vec<Allocation> {
        let mut all = Vec::new();
        for place in self.places() {
            let partition = &PARTITIONS[place];
            let seconds = self
                .minutes_in(place)
                .map_or(FOREVER, |time| (time + partition.overtime_minutes) * 60);
            let (fewest, most) = match (self.nodes, self.tasks, self.tasks_per_node) {
                (Some(range), ..) => range,
                (None, None, _) => (1, 1),
                (None, Some(tasks), Some(each)) => (tasks.div_ceil(each), tasks.div_ceil(each)),
                (None, Some(tasks), None) => (1, tasks),
            };
            for nodes in fewest..=most.min(partition.nodes) {
                let before = all.len();
                let tasks = self.tasks.unwrap_or(nodes * self.tasks_per_node.unwrap_or(1));
                for spread in spreads(nodes, self.tasks_per_node.unwrap_or(tasks)) {
                    let given: Option<Vec<_>> =
                        spread.iter().map(|&tasks| self.on_node(partition, tasks)).collect();
                    if let Some(given) = given.filter(|_| spread.iter().sum::<u64>() == tasks) {
                        let (cpus, gpus) =
                            given.iter().fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
                        all.push(Allocation { partition: place, cpus, gpus, seconds });
                    }
                }
                // Of whole nodes, a job gets no more than it needs.
                if self.nodes.is_none()
                    && (self.is_exclusive || partition.is_exclusive)
                    && all.len() > before
                {
                    break;
                }
            }
        }
        all
    }
}

#[derive(Clone, Debug)]
pub struct Start {
    pub job: u32,
    pub time: u64,
    pub given: Allocation,
    pub end: Option<u64>,
    /// `None` until the budget has been asked.
    pub does_work: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Waiting,
    /// With its place in `starts`.
    Running(usize),
    /// Since this time.
    Ended(Option<usize>, u64),
}

#[derive(Clone, Debug)]
pub struct Task {
    pub whole: u32,
    pub index: Option<u32>,
    /// A task of an array gets one when it first starts or is changed.
    pub id: Option<u32>,
    pub submission: String,
    pub directory: String,
    pub is_batch: bool,
    pub request: Request,
    pub phase: Phase,
    pub restarts: u32,
}

#[derive(Debug, Default)]
pub struct State {
    pub now: u64,
    pub last_id: u32,
    pub tasks: Vec<Task>,
    pub starts: Vec<(Start, String)>,
    pub has_accounting: bool,
    pub is_accounting_down: bool,
    pub tracks_gpus: bool,
}

#[derive(Default)]
pub struct Model(pub RefCell<State>);

impl State {
    /// Gives a task an id of its own. The last one of an array keeps the array's.
    pub fn split(&mut self, place: usize) -> u32 {
        let whole = self.tasks[place].whole;
        let others =
            self.tasks.iter().filter(|task| task.whole == whole && task.id.is_none()).count();
        self.last_id += 1;
        *self.tasks[place].id.get_or_insert(if others > 1 { self.last_id } else { whole })
    }

    /// Ends a task, or makes it wait again.
    pub fn stop(&mut self, place: usize, time: u64, is_requeued: bool) {
        self.split(place);
        let task = &mut self.tasks[place];
        if let Phase::Running(start) = task.phase {
            self.starts[start].0.end = Some(time);
            task.phase = Phase::Ended(Some(start), time);
        } else if task.phase == Phase::Waiting && !is_requeued {
            task.phase = Phase::Ended(None, time);
        }
        if is_requeued && task.phase != Phase::Waiting {
            (task.phase, task.restarts) = (Phase::Waiting, task.restarts + 1);
        }
    }

    /// Jobs reach their time limits, and the controller forgets those that ended 5 minutes ago.
    pub fn pass(&mut self, seconds: u64) {
        self.now += seconds;
        for place in 0..self.tasks.len() {
            if let Phase::Running(start) = self.tasks[place].phase {
                let limit = self.starts[start].0.time + self.starts[start].0.given.seconds;
                if limit <= self.now {
                    self.stop(place, limit, false);
                }
            }
        }
        let now = self.now;
        self.tasks.retain(|task| !matches!(task.phase, Phase::Ended(_, time) if time + 300 < now));
    }

    fn tres(&self, cpus: u64, gpus: u64) -> String {
        let gpus = if self.tracks_gpus && gpus > 0 {
            format!(",gres/gpu={gpus},gres/gpu:a={gpus}")
        } else {
            String::new()
        };
        format!("cpu={cpus},mem=1G,node=1{gpus}")
    }

    fn queue_line(&self, task: &Task) -> String {
        let Task { whole, request, restarts, directory, .. } = task;
        let index = task.index.map_or("N/A".into(), |index| index.to_string());
        let (state, start, end) = match task.phase {
            Phase::Waiting => ("PENDING", None, 0),
            Phase::Running(start) => ("RUNNING", Some(&self.starts[start].0), self.now),
            Phase::Ended(start, end) => {
                ("CANCELLED", start.map(|start| &self.starts[start].0), end)
            }
        };
        let places = start.map_or(request.places(), |start| vec![start.given.partition]);
        let limit = match (request.minutes, &places[..]) {
            (None, [_, _, ..]) => "NOT_SET".into(),
            _ => request
                .minutes_in(places[0])
                .map_or("UNLIMITED".into(), |time| format!("{}:{}:00", time / 60, time % 60)),
        };
        let names = Vec::from_iter(places.iter().map(|&place| PARTITIONS[place].name)).join(",");
        let (time, used) = start.map_or((end, 0), |start| (start.time, end - start.time));
        let least = self.tres(request.tasks.unwrap_or(1), 0);
        let tres = start.map_or(least, |start| self.tres(start.given.cpus, start.given.gpus));
        let (id, batch) = (task.id.unwrap_or(*whole), u8::from(task.is_batch));
        format!(
            "{id}|{whole}|{index}|{state}|{batch}|{restarts}|{names}|{limit}|{}:{}|{time}|{end}|1|{tres}|N/A|N/A|{directory}\n",
            used / 60,
            used % 60
        )
    }
}

impl Slurm for Model {
    fn ask(&self, command: &str, arguments: &[&str]) -> Result<String> {
        let (state, mut out) = (self.0.borrow(), String::new());
        let value = |name: &str| {
            arguments.iter().find_map(|word| word.strip_prefix(name)?.parse::<u64>().ok())
        };
        match (command, arguments) {
            ("scontrol", ["show", "config"]) => {
                let storage = if state.has_accounting { "slurmdbd" } else { "none" };
                writeln!(
                    out,
                    "ClusterName = model\nAccountingStorageType = accounting_storage/{storage}"
                )?;
                writeln!(out, "OverTimeLimit = 0 min\nSelectTypeParameters = CR_CORE_MEMORY")?;
            }
            ("scontrol", [.., "show", "partition"]) => {
                for (place, it) in PARTITIONS.iter().enumerate() {
                    writeln!(
                        out,
                        "PartitionName={} Default={} DefaultTime={} MaxTime=UNLIMITED OverSubscribe={} OverTimeLimit={} MaxMemPerCPU={}",
                        it.name,
                        if place == 0 { "YES" } else { "NO" },
                        it.default_minutes.map_or("NONE".into(), |time| format!("00:{time}:00")),
                        if it.is_exclusive { "EXCLUSIVE" } else { "NO" },
                        it.overtime_minutes,
                        it.max_megabytes_per_cpu.unwrap_or(0),
                    )?;
                }
            }
            ("scontrol", [.., "show", "job", id]) => {
                let name = |task: &Task| {
                    task.index
                        .map_or(task.whole.to_string(), |index| format!("{}_{index}", task.whole))
                };
                for task in state.tasks.iter().filter(|task| name(task) == *id) {
                    if let Phase::Running(start) = task.phase {
                        writeln!(out, "   JOB_GRES=gpu:a:{}", state.starts[start].0.given.gpus)?;
                    }
                }
            }
            ("sinfo", _) => {
                for it in PARTITIONS {
                    writeln!(
                        out,
                        "{}|{}|{NODE_CPUS}|2|2|64000|gpu:a:{}(S:0-1)",
                        it.name, it.nodes, it.gpus
                    )?;
                }
            }
            ("squeue", _) => {
                let is_named = |task: &&Task| {
                    value("--jobs=")
                        .is_none_or(|id| [task.id, Some(task.whole)].contains(&Some(id as u32)))
                };
                let lines = state.tasks.iter().filter(is_named).map(|task| state.queue_line(task));
                out.extend(lines);
            }
            ("sacct", _) if state.has_accounting && !state.is_accounting_down => {
                let since = state.now - value("--starttime=now-").unwrap();
                for (Start { job, time, given, end, .. }, directory) in &state.starts {
                    if end.is_none_or(|end| end >= since) {
                        let elapsed = end.unwrap_or(state.now) - time;
                        let (end, tres) = (
                            end.map_or("Unknown".into(), |end| end.to_string()),
                            state.tres(given.cpus, given.gpus),
                        );
                        writeln!(out, "{job}|{time}|{end}|{elapsed}|{tres}|{directory}")?;
                    }
                }
            }
            _ => return Err(format!("{command} failed").into()),
        }
        Ok(out)
    }

    fn now(&self) -> u64 {
        self.0.borrow().now
    }
}
