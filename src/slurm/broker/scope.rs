//! Which jobs a jail may see and change.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::command::SlurmCommand;
use crate::{
    policy::slurm::SlurmScope,
    slurm::{Result, options::OptionTable, payload::context::JobContext, protocol::SlurmRequest},
    sys::users::Account,
    text::escaped,
};

/// Stands for an empty list, which Slurm would read as "all jobs". No job has these ids. There are
/// two, because `squeue` fails when it is given a single unknown id.
pub const NO_JOBS: &str = "2147483646,2147483647";

/// Limits Slurm's commands to the jobs in `slurm.scope`.
pub struct JobFilter<'a> {
    pub context: &'a JobContext,
    pub user: &'a Account,
    pub table: &'a OptionTable,
}

/// Tells by a job's working directory whether it is in a scope.
#[derive(Clone)]
pub struct Boundary {
    scope: SlurmScope,
    job_dir: PathBuf,
}

impl Boundary {
    /// The job must be the user's.
    pub fn holds(&self, directory: &Path) -> bool {
        match self.scope {
            SlurmScope::Jail => directory == self.job_dir,
            SlurmScope::Project => directory.parent() == self.job_dir.parent(),
            SlurmScope::User => true,
        }
    }
}

#[derive(Default)]
pub struct JobIds {
    /// The id of each job. An array counts as one job.
    pub whole: BTreeSet<u32>,
    /// The same ids, and the separate id of each task of an array.
    pub all: BTreeSet<u32>,
    /// The user's jobs that are outside the scope.
    pub outside: BTreeSet<u32>,
    /// Those of them that have not ended.
    pub unfinished_outside: BTreeSet<u32>,
}

pub fn is_unfinished(state: &str) -> bool {
    ["PENDING", "RUNNING", "SUSPENDED"].contains(&state)
}

/// The number at the start of `12`, `12_3`, `12_[1-5]` or `12.batch`.
pub fn job_of(id: &str) -> Option<u32> {
    let (job, rest) = id.split_at(id.find(['_', '.']).unwrap_or(id.len()));
    let is_plain =
        rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.[]-,%:*".contains(&byte));
    // Only a list in brackets may hold a comma. After any other, Slurm would find a second job.
    let outside = rest
        .strip_prefix("_[")
        .and_then(|list| list.split_once(']'))
        .map_or(rest, |(_, after)| after);
    let is_one = !outside.contains([',', '[', ']']) && rest.matches('[').count() <= 1;
    job.parse().ok().filter(|_| is_plain && is_one && !job.starts_with('+'))
}

/// Splits at the commas that are not in brackets.
pub fn items(list: &str) -> Vec<&str> {
    let mut is_inside = false;
    let parts = list.split(|c| {
        is_inside = (is_inside || c == '[') && c != ']';
        c == ',' && !is_inside
    });
    parts.collect()
}

/// Splits at every comma, in brackets too, as the commands that list jobs do.
pub fn words(list: &str) -> Vec<&str> {
    list.split(',').collect()
}

pub fn comma_list(ids: impl IntoIterator<Item = impl ToString>) -> String {
    ids.into_iter()
        .map(|id| id.to_string())
        .reduce(|list, id| list + "," + &id)
        .unwrap_or(NO_JOBS.into())
}

impl JobIds {
    pub fn has(&self, id: &str) -> bool {
        job_of(id).is_some_and(|job| self.all.contains(&job))
    }

    /// Fails unless each of these jobs is among them.
    pub fn require(&self, ids: &[&str]) -> Result<()> {
        match ids.iter().find(|id| !self.has(id)) {
            Some(word) if job_of(word).is_none() => Err(format!(
                "Invalid job id specified: {}; in a jail, give the ids that `squeue --name=NAME` shows",
                escaped(word)
            )
            .into()),
            Some(id) => Err(format!(
                "Invalid job id specified: {} has ended or is outside `slurm.scope`",
                escaped(id)
            )
            .into()),
            None => Ok(()),
        }
    }
}

impl JobFilter<'_> {
    /// The jobs that the jail may change.
    pub fn changeable(&self) -> Boundary {
        let job_dir = self.context.job_dir.clone();
        Boundary { scope: self.context.policy.slurm.scope.value, job_dir }
    }

    /// The jobs that the jail may see.
    pub fn readable(&self) -> Boundary {
        let mut boundary = self.changeable();
        if self.context.policy.slurm.read_other_jobs.value {
            boundary.scope = SlurmScope::User;
        }
        boundary
    }

    /// The real command with the request's options and variables, and no operand.
    pub fn command(&self, request: &SlurmRequest) -> Result<SlurmCommand> {
        let mut command = SlurmCommand::new(&request.command, []);
        for (name, value) in request.options.iter().filter(|(name, _)| name != "clusters") {
            command.arguments.push(self.table.argument(name, value.as_deref())?);
        }
        let is_for_clusters = |name: &str| name.ends_with("_CLUSTERS");
        let variables = request.variables.iter();
        command.variables = variables.clone().filter(|(name, _)| !is_for_clusters(name)).collect();
        let in_variable = variables.filter(|(name, _)| is_for_clusters(name)).map(|(_, list)| list);
        if let Some(list) = request.value("clusters").or(in_variable.map(|list| &**list).next()) {
            command.arguments.push(format!("--clusters={}", self.this_cluster(list)?));
        }
        Ok(command)
    }

    /// The name of this cluster, if `list` means no other. Each cluster numbers its jobs by itself,
    /// so the scope holds on this one only.
    fn this_cluster(&self, list: &str) -> Result<String> {
        let (_, settings) = SlurmCommand::new("scontrol", ["show".into(), "config".into()])
            .capture(self.context)?;
        let own = settings
            .lines()
            .find_map(|line| Some(line.strip_prefix("ClusterName")?.split_once('=')?.1.trim()))
            .ok_or("Slurm did not say which cluster this is")?;
        // All of a jail's jobs are on this cluster.
        if list == "all" || list.split(',').all(|name| name.eq_ignore_ascii_case(own)) {
            return Ok(own.into());
        }
        let problem = format!("only this cluster, {}, can be used in a jail", escaped(own));
        Err(format!("--clusters={}: {problem}", escaped(list)).into())
    }

    /// Runs a listing whose lines are an id, an array's id, a state and a working directory.
    fn list(&self, boundary: &Boundary, name: &str, mut arguments: Vec<String>) -> Result<JobIds> {
        arguments.extend([format!("--user={}", self.user.id.uid), "--noheader".into()]);
        let (status, text) = SlurmCommand::new(name, arguments).capture(self.context)?;
        if status != 0 {
            return Err("Slurm did not say which jobs are this jail's".into());
        }
        let mut jobs = JobIds::default();
        for line in text.lines() {
            let [own, whole, state, directory] = line.splitn(4, '|').collect::<Vec<_>>()[..] else {
                continue;
            };
            if boundary.holds(directory.as_ref()) {
                jobs.whole.extend(job_of(whole));
                jobs.all.extend(job_of(own).into_iter().chain(job_of(whole)));
            } else if !directory.is_empty() {
                // The accounting can hear of a job before it hears of its directory.
                jobs.outside.extend(job_of(whole));
                jobs.unfinished_outside.extend(job_of(whole).filter(|_| is_unfinished(state)));
            }
        }
        Ok(jobs)
    }

    /// The jobs that the controller knows, and that pass these options of `squeue`.
    pub fn queued(&self, boundary: &Boundary, mut filters: Vec<String>) -> Result<JobIds> {
        filters.extend(["--all".into(), "--format=%A|%F|%T|%Z".into()]);
        self.list(boundary, "squeue", filters)
    }

    /// The jobs in the accounting database that pass these options of `sacct`.
    pub fn accounted(&self, mut filters: Vec<String>) -> Result<JobIds> {
        let format = ["--allocations", "--parsable2", "--format=JobIDRaw,JobID,State,WorkDir"];
        filters.extend(format.map(String::from));
        self.list(&self.readable(), "sacct", filters)
    }

    /// The jobs that the jail may change, with those that have recently ended.
    pub fn known(&self) -> Result<JobIds> {
        self.queued(&self.changeable(), vec!["--states=all".into()])
    }

    /// As [`Self::known`], for the jobs that the jail may see.
    pub fn visible(&self) -> Result<JobIds> {
        self.queued(&self.readable(), vec!["--states=all".into()])
    }

    /// Fails unless the jail may change each of these jobs.
    pub fn require(&self, ids: &[&str]) -> Result<()> {
        self.known()?.require(ids)
    }

    pub fn check_users(&self, list: &str) -> Result<()> {
        match list
            .split(',')
            .all(|user| user == self.user.name || user == self.user.id.uid.to_string())
        {
            true => Ok(()),
            false => Err("other users and their jobs cannot be seen from a jail".into()),
        }
    }

    /// Takes out the options and variables that name users, which must name this one. Returns
    /// whether there were any.
    pub fn take_users(&self, request: &mut SlurmRequest) -> Result<bool> {
        let is_option = |name: &str| ["user", "users", "me"].contains(&name);
        let options = request.options.extract_if(.., |(name, _)| is_option(name));
        let mut lists: Vec<_> = options.map(|(_, list)| list).collect();
        let variables = ["SQUEUE_USERS", "SCANCEL_USER"].map(|name| request.variables.remove(name));
        if lists.is_empty() {
            lists.extend(variables.into_iter().filter(Option::is_some));
        }
        lists.iter().flatten().try_for_each(|list| self.check_users(list))?;
        Ok(!lists.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn an_id_names_one_job_and_is_never_an_option(id in r"(1|2|_|\[|\]|,|\.|-| |\+|batch){0,8}") {
            if let Some(job) = job_of(&id) {
                prop_assert!(id.starts_with(&job.to_string()) && !id.contains(' ') && items(&id).len() == 1);
            }
        }
    }
}
