//! Shows a jail its limits in `/sys/fs/cgroup`, where runtimes look to size their heaps and pools.
//!
//! Most read only their own group, and in a cgroup namespace none can look above it. So the files are
//! ours, and hold the tightest limit of any ancestor or of the policy. The JVM and Go find them by the
//! table of mounts, so they lie on top of a real mount, which they hide.

use std::path::Path;

use super::{context::Context, grants::Grants};
use crate::{
    host::cgroups::{Hierarchy, ROOT, hierarchies},
    jail::spec::{
        namespaces::NamespaceSpec,
        view::{Node, View},
    },
    policy::{files::Access, limits::Limit},
};

/// In microseconds.
const CPU_PERIOD: u64 = 100_000;
/// The JVM reads no limit of version 1 unless it finds all of these.
const CONTROLLERS: [&str; 5] = ["cpu", "cpuacct", "cpuset", "memory", "pids"];

/// `made` is the cgroup that the supervisor has made for this jail.
pub(super) fn show(
    context: &Context,
    view: &mut View,
    grants: &Grants,
    namespaces: &NamespaceSpec,
    made: Option<&Path>,
) {
    let root = Path::new(ROOT);
    let is_granted = grants.rules.decide(root).is_some_and(|rule| !rule.access.restricts());
    if !namespaces.has_namespaces || is_granted || !context.host.paths.exists(root) {
        return;
    }
    // There the jail gets the host's `/sys`, with everybody's groups.
    if !namespaces.has_own_network {
        view.put(root, Node::Skeleton);
    }
    let is_job = context.policy.slurm.on_node.is_some();
    let mut all = hierarchies();
    all.retain(|one| {
        one.controllers.is_empty() || one.controllers.iter().any(|it| CONTROLLERS.contains(&&**it))
    });
    for one in all.iter_mut().filter(|one| one.controllers.is_empty()) {
        one.own = made.map_or(one.own.clone(), Into::into);
    }
    let shown = Vec::from_iter(all.iter().map(|hierarchy| {
        let job = hierarchy.job().filter(|_| is_job);
        Shown { context, hierarchy, job, group: job.unwrap_or(&hierarchy.own) }
    }));
    if !shown.iter().any(Shown::is_limited) {
        return;
    }
    view.put(root, Node::Skeleton);
    let has_real_paths = is_job || !namespaces.has_cgroup_namespace();
    shown.iter().for_each(|one| one.put(view, has_real_paths));
}

struct Shown<'a> {
    context: &'a Context<'a>,
    hierarchy: &'a Hierarchy,
    /// The group of the job whose tasks join this jail.
    job: Option<&'a Path>,
    /// The group whose limits are shown.
    group: &'a Path,
}

impl Shown<'_> {
    fn has(&self, controller: &str) -> bool {
        let own = &self.hierarchy.controllers;
        own.is_empty() || own.iter().any(|name| name == controller)
    }

    fn is_version_2(&self) -> bool {
        self.hierarchy.controllers.is_empty()
    }

    fn tightest(&self, on_host: Option<u64>, limit: Limit) -> Option<u64> {
        on_host.into_iter().chain(self.context.policy.limits.get(&limit).map(|it| it.value)).min()
    }

    fn memory(&self) -> Option<u64> {
        let file = if self.is_version_2() { "memory.max" } else { "memory.limit_in_bytes" };
        self.tightest(self.hierarchy.limit(self.group, file), Limit::Memory)
    }

    fn cpus(&self) -> Option<u64> {
        self.tightest(self.hierarchy.cpu_limit(self.group), Limit::Cpus)
    }

    /// Nearly every login has a limit on processes, and no runtime goes by it.
    fn is_limited(&self) -> bool {
        self.job.is_some()
            || self.context.policy.limits.contains_key(&Limit::Processes)
            || (self.has("memory") && self.memory().is_some())
            || (self.has("cpu") && self.cpus().is_some())
    }

    /// `has_real_paths` says that a process may know its group by the host's path, and not as the root.
    fn put(&self, view: &mut View, has_real_paths: bool) {
        let Hierarchy { top, own, controllers } = self.hierarchy;
        let real = |path: &Path| self.context.host.paths.resolve(path).path;
        let source = real(if has_real_paths { top } else { own });
        if !self.context.host.paths.exists(&source) {
            return;
        }
        view.put(top, Node::Veiled { source });
        // As `cpu` leads to `cpu,cpuacct`.
        for name in controllers.iter().filter(|_| controllers.len() > 1) {
            view.put(top.with_file_name(name), Node::Link(top.clone()));
        }
        let mut dirs = vec![top];
        match self.job {
            Some(job) => view.put(job, Node::Host { source: real(job), access: Access::Read }),
            None => dirs.extend(has_real_paths.then_some(own)),
        }
        for (name, value) in self.files() {
            let content = Node::Generated(format!("{value}\n").into());
            dirs.iter().for_each(|dir| view.put(dir.join(name), content.clone()));
        }
    }

    fn files(&self) -> Vec<(&'static str, String)> {
        let Self { hierarchy, group, .. } = *self;
        let or = |limit: Option<u64>, none: &str| limit.map_or(none.into(), |it| it.to_string());
        let limit = |file| hierarchy.limit(group, file);
        let copy = |file| Some((file, hierarchy.values(group, file).next()?));
        let quota = || self.cpus().map(|cpus| cpus.saturating_mul(CPU_PERIOD) / 1000);
        let mut files = Vec::new();
        if self.has("pids") {
            files.push(("pids.max", or(self.tightest(limit("pids.max"), Limit::Processes), "max")));
        }
        if self.is_version_2() {
            files.extend([
                ("cgroup.controllers", "cpuset cpu memory pids".into()),
                ("memory.max", or(self.memory(), "max")),
                ("memory.high", or(limit("memory.high"), "max")),
                ("memory.swap.max", or(limit("memory.swap.max"), "max")),
                ("cpu.max", format!("{} {CPU_PERIOD}", or(quota(), "max"))),
            ]);
            files.extend(copy("cpuset.cpus.effective"));
            return files;
        }
        if self.has("memory") {
            let none = (i64::MAX as usize & !(rustix::param::page_size() - 1)).to_string();
            files.push(("memory.limit_in_bytes", or(self.memory(), &none)));
            for file in ["memory.soft_limit_in_bytes", "memory.memsw.limit_in_bytes"] {
                files.push((file, or(limit(file), &none)));
            }
        }
        if self.has("cpu") {
            files.push(("cpu.cfs_quota_us", or(quota(), "-1")));
            files.push(("cpu.cfs_period_us", CPU_PERIOD.to_string()));
        }
        if self.has("cpuset") {
            files.extend(["cpuset.cpus", "cpuset.mems"].into_iter().filter_map(copy));
        }
        files
    }
}
