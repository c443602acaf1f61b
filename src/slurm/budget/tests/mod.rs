//! Random submissions, updates, requeues and crashes, against a model of Slurm.
//! `BUDGET_SEEDS=10000` tries more of them.

mod model;

use std::{collections::BTreeMap, path::PathBuf, sync::LazyLock};

use proptest::{
    prelude::Rng,
    test_runner::{RngAlgorithm, TestRng},
};

use super::{demand::Demand, gate::Gate};
use crate::{
    policy::budget::{Allowance, Budget, BudgetLimit, HOUR},
    slurm::{options::OptionTable, protocol::SlurmRequest},
};
use model::{Allocation, Model, PARTITIONS, Phase, Request, Start, Task};

const PERIOD: u64 = 6 * HOUR;
const CPU_SECONDS: u64 = 40 * HOUR;
const GPU_SECONDS: u64 = 6 * HOUR;
const JOBS: usize = 12;

static TABLES: LazyLock<[OptionTable; 2]> = LazyLock::new(|| {
    ["sbatch", "srun"].map(|name| OptionTable::of(name, &BTreeMap::new()).unwrap())
});

struct Dice(TestRng);

impl Dice {
    fn roll(&mut self, most: u64) -> u64 {
        1 + self.0.next_u64() % most
    }

    fn one_in(&mut self, sides: u64) -> bool {
        self.roll(sides) == 1
    }

    /// Up to `most`, one time in `sides`.
    fn perhaps(&mut self, sides: u64, most: u64) -> Option<u64> {
        self.one_in(sides).then(|| self.roll(most))
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> Option<T> {
        items.get(self.roll(items.len().max(1) as u64) as usize - 1).cloned()
    }

    fn request(&mut self) -> Request {
        let partitions =
            self.pick(&[&[][..], &[], &[0], &[1], &[1], &[2], &[0, 1], &[2, 0]]).unwrap().to_vec();
        let gpus = if partitions == [1] { 2 } else { u64::MAX };
        Request {
            partitions,
            nodes: self.perhaps(3, 2).map(|fewest| (fewest, fewest + self.roll(3) - 1)),
            tasks: self.perhaps(2, 6),
            tasks_per_node: self.perhaps(5, 3),
            cpus_per_task: self.perhaps(3, 3),
            least_cpus_per_node: self.perhaps(8, 5),
            megabytes_per_cpu: self.perhaps(5, 3000),
            gpus_per_node: self.perhaps(gpus, 2),
            gpus_per_task: self.perhaps(gpus, 2),
            is_exclusive: self.one_in(8),
            one_thread_per_core: self.one_in(8),
            minutes: (!self.one_in(5)).then(|| self.roll(90)),
        }
    }

    /// A request as a user might write it.
    fn spell(&mut self, command: &str, request: &Request, array: Option<&str>) -> Demand {
        let number = |name, value: Option<u64>| value.map(|value| (name, value.to_string()));
        let names = Vec::from_iter(request.partitions.iter().map(|&place| PARTITIONS[place].name));
        let time = |time| {
            [
                format!("{time}"),
                format!("{}:1", time - 1),
                format!("0-0:{time}"),
                format!("0:{time}:0"),
            ]
        };
        let per_node = |gpus| {
            [
                ("gres", format!("gpu:{gpus}")),
                ("gres", format!("gpu:a:{gpus}")),
                ("gpus-per-node", format!("a:{gpus}")),
            ]
        };
        let per_task = |gpus| {
            [("gpus-per-task", format!("{gpus}")), ("tres-per-task", format!("gres/gpu:a={gpus}"))]
        };
        let one_thread = [("hint", "nomultithread".into()), ("threads-per-core", "1".into())];
        let options = [
            (!names.is_empty()).then(|| ("partition", names.join(","))),
            request.nodes.map(|(fewest, most)| ("nodes", format!("{fewest}-{most}"))),
            number("ntasks", request.tasks),
            number("ntasks-per-node", request.tasks_per_node),
            number("cpus-per-task", request.cpus_per_task),
            number("mincpus", request.least_cpus_per_node),
            number("mem-per-cpu", request.megabytes_per_cpu),
            request.gpus_per_node.and_then(|gpus| self.pick(&per_node(gpus))),
            request.gpus_per_task.and_then(|gpus| self.pick(&per_task(gpus))),
            request.is_exclusive.then(|| ("exclusive", String::new())),
            self.pick(&one_thread).filter(|_| request.one_thread_per_core),
            request.minutes.and_then(|minutes| Some(("time", self.pick(&time(minutes))?))),
            array.map(|array| ("array", array.into())),
        ];
        let table = &TABLES[usize::from(command == "srun")];
        let mut words = SlurmRequest::default();
        for (name, value) in options.into_iter().flatten() {
            let variables = &table.iter().find(|spec| spec.name == name).unwrap().variables;
            match self.pick(variables).filter(|_| self.one_in(3)) {
                Some(variable) => drop(words.variables.insert(variable, value)),
                None => words
                    .options
                    .extend([(name.into(), Some("1".into())), (name.into(), Some(value))]),
            }
        }
        Demand::of(&words, table)
    }
}

struct World {
    dice: Dice,
    slurm: Model,
    budget: Budget,
    /// Of a work tree, and of a draft.
    job_dirs: [PathBuf; 2],
    /// Whether Slurm requeues jobs and enlarges them by itself, and whether the ledger gets lost.
    is_rough: bool,
    /// How often each thing happened, to show that the test tests something.
    tally: BTreeMap<&'static str, u32>,
}

impl World {
    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn some_task(&mut self, is_fit: impl Fn(&Task) -> bool) -> Option<(usize, Task)> {
        let tasks = self.slurm.0.borrow().tasks.clone();
        self.dice
            .pick(&Vec::from_iter(tasks.into_iter().enumerate().filter(|(_, task)| is_fit(task))))
    }

    fn submit(&mut self) {
        let (request, is_batch) = (self.dice.request(), !self.dice.one_in(4));
        let command = if is_batch { "sbatch" } else { "srun" };
        let arrays = [("1-3", &[1, 2, 3][..]), ("0-8:4%1", &[0, 4, 8]), ("7,2-3,2", &[2, 3, 7])];
        let array = self.dice.pick(&arrays).filter(|_| is_batch && self.dice.one_in(3));
        let demand = self.dice.spell(command, &request, array.map(|(text, _)| text));
        let directory = self.dice.pick(&self.job_dirs).unwrap();
        let submission = self.dice.0.next_u64().to_string();
        let gate = Gate::new(&self.slurm, &self.budget, &directory);
        let Ok(mut ticket) = gate.reserve(&submission, command, &demand) else {
            return self.count("submissions refused");
        };
        if request.allocations().is_empty() {
            return ticket.finish(true).unwrap();
        }
        // The broker may die before it submits, or before it learns the id.
        let dies = self.dice.perhaps(12, 2).filter(|_| self.is_rough);
        let mut state = self.slurm.0.borrow_mut();
        state.last_id += 1;
        let (whole, directory) = (state.last_id, directory.to_str().unwrap().to_owned());
        let task = Task {
            whole,
            index: None,
            id: None,
            submission,
            directory,
            is_batch,
            request,
            phase: Phase::Waiting,
            restarts: 0,
        };
        match array {
            _ if dies == Some(1) => {}
            Some((_, indices)) => state
                .tasks
                .extend(indices.iter().map(|&index| Task { index: Some(index), ..task.clone() })),
            None => state.tasks.push(task),
        }
        drop(state);
        if is_batch && dies.is_none() {
            ticket.bind(whole).unwrap();
        }
        drop(ticket);
        self.count("submissions made");
    }

    fn start(&mut self) {
        let Some((place, task)) = self.some_task(|task| task.phase == Phase::Waiting) else {
            return;
        };
        let Some(mut given) = self.dice.pick(&task.request.allocations()) else { return };
        if self.is_rough && self.dice.one_in(6) {
            given = Allocation { cpus: given.cpus * 4, gpus: given.gpus * 3, ..given };
        }
        let state = &mut *self.slurm.0.borrow_mut();
        let job = state.split(place);
        state.tasks[place].phase = Phase::Running(state.starts.len());
        state.starts.push((
            Start { job, time: state.now, given, end: None, does_work: None },
            task.directory,
        ));
    }

    /// The node's check, which may come after other calls have seen the job run.
    fn check_starts(&mut self) {
        let tasks = self.slurm.0.borrow().tasks.clone();
        for (place, task) in tasks.iter().enumerate() {
            let Phase::Running(start) = task.phase else { continue };
            let earlier = self.slurm.0.borrow().starts[start].0.does_work;
            let verdict = Gate::new(&self.slurm, &self.budget, task.directory.as_ref())
                .admit(task.id.unwrap(), Some(&task.submission));
            assert!(earlier.is_none_or(|earlier| earlier == verdict.is_ok()) || self.is_rough);
            if earlier.is_some() {
                continue;
            }
            assert!(
                verdict.is_ok() || self.is_rough,
                "{task:?} was accepted, and then: {verdict:?}"
            );
            self.count(if verdict.is_ok() { "starts allowed" } else { "starts refused" });
            let state = &mut *self.slurm.0.borrow_mut();
            state.starts[start].0.does_work = Some(verdict.is_ok());
            if verdict.is_err() {
                state.stop(place, state.now, false);
            }
        }
    }

    fn control(&mut self) {
        let Some((_, one)) = self.some_task(|task| task.is_batch) else { return };
        let index = one.index.filter(|_| self.dice.one_in(2));
        let id = index.map_or(one.whole.to_string(), |index| format!("{}_{index}", one.whole));
        let (small, minutes) = (self.dice.roll(3), self.dice.roll(300));
        type Edit = Box<dyn Fn(&mut Request)>;
        let (setting, edit): (String, Edit) = match self.dice.roll(10) {
            1 | 2 => {
                (format!("TimeLimit={minutes}"), Box::new(move |it| it.minutes = Some(minutes)))
            }
            3 => (
                format!("timelimit+={minutes}"),
                Box::new(move |it| it.minutes = it.minutes.map(|old| old + minutes)),
            ),
            4 => (format!("NumNodes=1-{small}"), Box::new(move |it| it.nodes = Some((1, small)))),
            5 => {
                (format!("CPUsPerTask={small}"), Box::new(move |it| it.cpus_per_task = Some(small)))
            }
            6 => (format!("Gres=gpu:{small}"), Box::new(move |it| it.gpus_per_node = Some(small))),
            7 => ("OverSubscribe=NO".into(), Box::new(|it| it.is_exclusive = true)),
            8 => {
                let place = small as usize - 1;
                let edit = move |it: &mut Request| {
                    // A job keeps the time limit that it has.
                    if let [] | [_] = it.partitions[..] {
                        it.minutes = it.minutes.or(Some(30));
                    }
                    it.partitions = vec![place];
                };
                (format!("Partition={}", PARTITIONS[place].name), Box::new(edit))
            }
            _ => (String::new(), Box::new(|_| {})),
        };
        let is_requeue = setting.is_empty();
        let words = if is_requeue {
            vec!["requeue".into(), id]
        } else {
            vec!["update".into(), format!("JobId={id}"), setting]
        };
        let gate = Gate::new(&self.slurm, &self.budget, &self.job_dirs[0]);
        let Ok(permit) = gate.permit(&[&words]) else { return self.count("changes refused") };
        let mut state = self.slurm.0.borrow_mut();
        for place in 0..state.tasks.len() {
            let (task, now) = (&state.tasks[place], state.now);
            if task.whole != one.whole || index.is_some_and(|index| task.index != Some(index)) {
            } else if is_requeue && task.phase != Phase::Waiting {
                state.stop(place, now, true);
            } else if task.phase == Phase::Waiting {
                index.inspect(|_| _ = state.split(place));
                edit(&mut state.tasks[place].request);
            }
        }
        drop(state);
        permit.unwrap().finish(true).unwrap();
        self.count("changes made");
    }

    fn step(&mut self) {
        let now = self.slurm.0.borrow().now;
        match self.dice.roll(20) {
            1..=6 => self.submit(),
            7..=10 => self.start(),
            11..=14 => self.control(),
            15 | 16 => {
                self.check_starts();
                let most = self.dice.pick(&[60, 1200, 3 * HOUR]).unwrap();
                self.slurm.0.borrow_mut().pass(self.dice.roll(most));
            }
            17 | 18 => {
                let is_requeued = self.is_rough && self.dice.one_in(2);
                if let Some((place, _)) = self.some_task(|task| task.is_batch) {
                    self.slurm.0.borrow_mut().stop(place, now, is_requeued);
                }
            }
            19 if self.is_rough => {
                self.slurm.0.borrow_mut().is_accounting_down = self.dice.one_in(3)
            }
            20 if self.is_rough => {
                let state = self.slurm.0.borrow();
                if state.has_accounting
                    && state.tracks_gpus
                    && state.starts.iter().all(|it| it.0.does_work.is_some())
                {
                    std::fs::remove_file(
                        self.budget.directory.as_ref().unwrap().join("model.json"),
                    )
                    .ok();
                }
            }
            _ => {}
        }
        // No job starts twice in one second.
        if self.dice.one_in(2)
            || self.slurm.0.borrow().starts.iter().any(|it| it.0.end == Some(now))
        {
            self.check_starts();
            self.slurm.0.borrow_mut().pass(1);
        }
    }

    /// Work that was done in the last period, and all that could still be done, fits the limits.
    fn assert_within_limits(&self) {
        let state = self.slurm.0.borrow();
        let (mut cpu, mut gpu) = (0, 0);
        for (start, _) in state.starts.iter().filter(|it| it.0.does_work.unwrap_or(!self.is_rough))
        {
            let end = start.end.unwrap_or(start.time + start.given.seconds);
            let seconds = end.saturating_sub(start.time.max(state.now - PERIOD));
            (cpu, gpu) = (cpu + seconds * start.given.cpus, gpu + seconds * start.given.gpus);
        }
        // In a rough world, a waiting job may be one that will not be let start.
        if !self.is_rough {
            for task in state.tasks.iter().filter(|task| task.phase == Phase::Waiting) {
                let all = task.request.allocations();
                cpu += all.iter().map(|it| it.cpus * it.seconds).max().unwrap_or(0);
                gpu += all.iter().map(|it| it.gpus * it.seconds).max().unwrap_or(0);
            }
            let unfinished =
                state.tasks.iter().filter(|task| !matches!(task.phase, Phase::Ended(..)));
            assert!(unfinished.count() <= JOBS, "{state:#?}");
        }
        assert!(cpu <= CPU_SECONDS && gpu <= GPU_SECONDS, "{cpu} and {gpu} in {state:?}");
    }

    /// When all has ended and a period has passed, all of the budget is there again.
    fn assert_renews(&mut self) {
        let gate = Gate::new(&self.slurm, &self.budget, &self.job_dirs[0]);
        let all = Demand(
            [("ntasks", "8"), ("nodes", "1"), ("time", "300")]
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
        );
        let reserve =
            || gate.reserve("last", "sbatch", &all).map(|ticket| ticket.finish(true).unwrap());
        let mut state = self.slurm.0.borrow_mut();
        let now = state.now;
        (0..state.tasks.len()).for_each(|place| state.stop(place, now, false));
        state.is_accounting_down = false;
        drop(state);
        reserve().ok();
        self.slurm.0.borrow_mut().pass(PERIOD + 601);
        reserve().unwrap();
    }
}

#[test]
fn no_sequence_of_submissions_and_updates_passes_a_budget() {
    let seeds = std::env::var("BUDGET_SEEDS").map_or(24, |seeds| seeds.parse::<u64>().unwrap());
    let mut tally = BTreeMap::new();
    for seed in 0..seeds {
        println!("seed {seed}");
        let state_dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let limits = [
            Allowance::CpuSeconds(CPU_SECONDS),
            Allowance::GpuSeconds(GPU_SECONDS),
            Allowance::Jobs(JOBS as u64),
        ];
        let limits = limits.map(|allowance| BudgetLimit {
            allowance,
            period: Some(PERIOD),
            source: Default::default(),
        });
        let mut world = World {
            dice: Dice(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4))),
            slurm: Model::default(),
            budget: Budget {
                limits: limits.into(),
                directory: Some(state_dir.path().join("budgets/main")),
                ..Budget::default()
            },
            job_dirs: ["main", "draft"]
                .map(|name| state_dir.path().join(format!("projects/{name}/slurm/run"))),
            is_rough: seed & 1 == 1,
            tally,
        };
        let mut state = world.slurm.0.borrow_mut();
        (state.now, state.has_accounting, state.tracks_gpus) =
            (1 << 30, seed & 2 == 0, seed & 4 == 0);
        drop(state);
        for _ in 0..120 {
            world.step();
            world.assert_within_limits();
        }
        world.assert_renews();
        tally = world.tally;
    }
    println!("{tally:?}");
    assert!(tally.len() == 6 && tally.values().all(|&count| count >= 3), "{tally:?}");
}

#[test]
fn a_job_that_ended_before_hours_were_limited_counts_once() {
    let state_dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let job_dir = state_dir.path().join("projects/main/slurm/run");
    let (slurm, directory) = (Model::default(), job_dir.to_str().unwrap().to_owned());
    let mut state = slurm.0.borrow_mut();
    let (now, end) = (1 << 30, (1 << 30) - 10);
    (state.now, state.has_accounting) = (now, true);
    let given = Allocation { partition: 0, cpus: 2, gpus: 0, seconds: HOUR };
    let start = Start { job: 1, time: end - HOUR, given, end: Some(end), does_work: None };
    state.starts.push((start, directory.clone()));
    state.tasks.push(Task {
        whole: 1,
        index: None,
        id: Some(1),
        submission: String::new(),
        directory,
        is_batch: true,
        request: Request::default(),
        phase: Phase::Ended(Some(0), end),
        restarts: 0,
    });
    drop(state);
    // Its request is for one CPU-hour.
    let fits = |allowance| {
        let limit = BudgetLimit { allowance, period: None, source: Default::default() };
        let budget = Budget { limits: vec![limit], ..Budget::default() };
        let gate = Gate::new(&slurm, &budget, &job_dir);
        let ticket = gate.reserve("one", "sbatch", &Demand::default());
        ticket.map(|ticket| ticket.finish(true).unwrap()).is_ok()
    };
    assert!(fits(Allowance::Jobs(1)) && fits(Allowance::Jobs(1)));
    assert!(fits(Allowance::CpuSeconds(3 * HOUR)));
    assert!(!fits(Allowance::CpuSeconds(3 * HOUR - 1)));
}
