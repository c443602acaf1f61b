//! The cgroups that this process is in, and the limits that they and their ancestors set.

use std::{
    fs,
    path::{Path, PathBuf},
};

pub const ROOT: &str = "/sys/fs/cgroup";
/// Version 1 writes no limit as a number near 2^63.
const UNLIMITED: u64 = 1 << 62;

/// The one hierarchy of version 2, or one of version 1.
pub struct Hierarchy {
    /// Empty for version 2.
    pub controllers: Vec<String>,
    /// Where it is mounted.
    pub top: PathBuf,
    /// The directory of our group.
    pub own: PathBuf,
}

pub fn is_version_1() -> bool {
    Path::new(ROOT).join("memory").exists()
}

pub fn hierarchies() -> Vec<Hierarchy> {
    let table = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let has_version_1 = is_version_1();
    let found = table.lines().filter_map(|line| {
        let (names, group) = line.split_once(':')?.1.split_once(":/")?;
        if names.is_empty() == has_version_1 || names.contains('=') || group.starts_with("..") {
            return None;
        }
        let top = PathBuf::from_iter(Path::new(ROOT).join(names).components());
        // A container may have its own group mounted in the place of the whole hierarchy.
        let own = Some(PathBuf::from_iter(top.join(group).components())).filter(|it| it.exists());
        let controllers = names.split_terminator(',').map(Into::into).collect();
        Some(Hierarchy { controllers, own: own.unwrap_or_else(|| top.clone()), top })
    });
    found.collect()
}

impl Hierarchy {
    /// The group of the Slurm job that we are a step of.
    pub fn job(&self) -> Option<&Path> {
        let is_step = |dir: &&Path| {
            dir.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"step_"))
        };
        self.own.ancestors().filter(is_step).last()?.parent().filter(|job| *job != self.top)
    }

    /// What `file` holds in `group` and in each group above it that has one.
    pub fn values(&self, group: &Path, file: &str) -> impl Iterator<Item = String> {
        let groups = group.ancestors().take_while(|dir| dir.starts_with(&self.top));
        groups.filter_map(move |dir| Some(fs::read_to_string(dir.join(file)).ok()?.trim().into()))
    }

    /// The limit that `file` sets for `group`, there or above.
    pub fn limit(&self, group: &Path, file: &str) -> Option<u64> {
        let numbers = self.values(group, file).filter_map(|value| value.parse().ok());
        numbers.filter(|&number| number < UNLIMITED).min()
    }

    /// The CPU time that `group` may use, in thousandths of a CPU.
    pub fn cpu_limit(&self, group: &Path) -> Option<u64> {
        let share = |quota: &str, period: &str| {
            quota.parse::<u64>().ok()?.saturating_mul(1000).checked_div(period.parse().ok()?)
        };
        if self.controllers.is_empty() {
            let pairs = self.values(group, "cpu.max");
            return pairs.filter_map(|it| it.split_once(' ').and_then(|(a, b)| share(a, b))).min();
        }
        let pairs =
            self.values(group, "cpu.cfs_quota_us").zip(self.values(group, "cpu.cfs_period_us"));
        pairs.filter_map(|(quota, period)| share(&quota, &period)).min()
    }
}

/// Whether a task of a Slurm job should see its cgroup as the root, where the jail shows the job's
/// limits. Otherwise it finds its own group at the usual path, as it does outside.
///
/// That is better if its step has less memory than the job. And under version 1 the JVM ignores a
/// hierarchy whose root is not that of its namespace, which only one task's could be.
pub fn task_wants_namespace() -> bool {
    let has_own_limit = |all: &Hierarchy| {
        all.job()
            .is_some_and(|job| all.limit(&all.own, "memory.max") != all.limit(job, "memory.max"))
    };
    !is_version_1() && !hierarchies().iter().any(has_own_limit)
}
