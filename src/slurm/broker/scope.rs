//! Which jobs a jail may see and change, and the commands that take a list of them.

use std::{collections::BTreeSet, path::Path};

use super::command::{Rewrite, SlurmCommand};
use crate::{
    policy::slurm::SlurmScope,
    slurm::{Result, options::OptionTable, payload::context::JobContext, protocol::SlurmRequest},
    sys::users::Account,
    text::{escaped, say},
};

/// Stands for an empty list, which Slurm would read as "all jobs". No job has these ids. There are
/// two, because `squeue` fails when it is given a single unknown id.
const NO_JOBS: &str = "2147483646,2147483647";

/// Limits Slurm's commands to the jobs in `slurm.scope`.
pub struct JobFilter<'a> {
    pub context: &'a JobContext,
    pub user: &'a Account,
    pub table: &'a OptionTable,
}

#[derive(Default)]
pub struct JobIds {
    /// The id of each job. An array counts as one job.
    pub whole: BTreeSet<u32>,
    /// The same ids, and the separate id of each task of an array.
    pub all: BTreeSet<u32>,
    /// How many of the user's unfinished jobs are outside the scope.
    outside: usize,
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
fn words(list: &str) -> Vec<&str> {
    list.split(',').collect()
}

fn comma_list(ids: impl IntoIterator<Item = impl ToString>) -> String {
    ids.into_iter()
        .map(|id| id.to_string())
        .reduce(|list, id| list + "," + &id)
        .unwrap_or(NO_JOBS.into())
}

impl JobIds {
    fn has(&self, id: &str) -> bool {
        job_of(id).is_some_and(|job| self.all.contains(&job))
    }
}

impl JobFilter<'_> {
    /// The real command with the request's options and variables, and no operand.
    pub fn command(&self, request: &SlurmRequest) -> Result<SlurmCommand> {
        let arguments =
            request.options.iter().map(|(name, value)| self.table.argument(name, value.as_deref()));
        let mut command = SlurmCommand::new(
            &request.command,
            arguments.collect::<std::result::Result<Vec<_>, _>>()?,
        );
        command.variables = request.variables.iter().collect();
        Ok(command)
    }

    /// Runs a listing whose lines are an id, an array's id, a state and a working directory.
    fn list(&self, name: &str, arguments: impl IntoIterator<Item = String>) -> Result<JobIds> {
        let (status, text) = SlurmCommand::new(
            name,
            arguments
                .into_iter()
                .chain([format!("--user={}", self.user.id.uid), "--noheader".into()]),
        )
        .capture(self.context)?;
        if status != 0 {
            return Err("Slurm did not say which jobs are this jail's".into());
        }
        let mut jobs = JobIds::default();
        for line in text.lines() {
            let [own, whole, state, directory] = line.splitn(4, '|').collect::<Vec<_>>()[..] else {
                continue;
            };
            let is_inside = match self.context.policy.slurm.scope.value {
                SlurmScope::Jail => Path::new(directory) == self.context.job_dir,
                SlurmScope::Project => {
                    Path::new(directory).parent() == self.context.job_dir.parent()
                }
                SlurmScope::User => true,
            };
            if is_inside {
                jobs.whole.extend(job_of(whole));
                jobs.all.extend(job_of(own).into_iter().chain(job_of(whole)));
            } else {
                jobs.outside += usize::from(["PENDING", "RUNNING", "SUSPENDED"].contains(&state));
            }
        }
        Ok(jobs)
    }

    /// The jobs that the controller knows, and that pass these options of `squeue`.
    pub fn queued(&self, filters: impl IntoIterator<Item = String>) -> Result<JobIds> {
        self.list(
            "squeue",
            ["--all".into(), "--format=%A|%F|%T|%Z".into()].into_iter().chain(filters),
        )
    }

    /// The jobs that the controller knows, with those that have recently ended.
    pub fn known(&self) -> Result<JobIds> {
        self.queued(["--states=all".into()])
    }

    /// Fails unless each of these jobs is in the scope.
    pub fn require(&self, ids: &[&str]) -> Result<()> {
        let jobs = self.known()?;
        match ids.iter().find(|id| !jobs.has(id)) {
            Some(id) => Err(format!(
                "Invalid job id specified: {} has ended or is outside `slurm.scope`",
                escaped(id)
            )
            .into()),
            None => Ok(()),
        }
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

    /// The real command for a listing or for `scancel`, limited to the user's jobs in the scope.
    /// `None` if there is no job to cancel.
    pub fn restrict(&self, request: &mut SlurmRequest) -> Result<Option<SlurmCommand>> {
        let names_user = ["user", "users", "uid", "me"].iter().any(|name| request.has(name));
        for (_, list) in request
            .options
            .extract_if(.., |(name, _)| ["user", "users", "uid", "me"].contains(&name.as_str()))
        {
            list.map_or(Ok(()), |list| self.check_users(&list))?;
        }
        // In these commands the value of `--jobs` is optional, yet Slurm also takes it from the
        // next word, as in `squeue -j 12`.
        let operand = (["squeue", "sprio", "sstat"].contains(&request.command.as_str())
            && request.operands.len() == 1)
            .then(|| request.operands.remove(0));
        if request.command == "scancel" {
            return self.cancel(request, names_user);
        } else if let Some(word) = request.operands.first() {
            return Err(format!("`{}` is not an option", escaped(word)).into());
        }
        let steps = request.value("steps").map(String::from);
        let named = request.take("jobs").or(operand).or(steps);
        let mut command = self.command(request)?;
        let jobs = match request.command.as_str() {
            "sinfo" => return Ok(Some(command)),
            "sshare" => {
                command.arguments.push(format!("--users={}", self.user.name));
                return Ok(Some(command));
            }
            "sstat" => {
                let named = named.ok_or("name a job with --jobs")?;
                self.require(&words(&named))?;
                command.arguments.push(format!("--jobs={named}"));
                return Ok(Some(command));
            }
            "sacct" => self.accounted(request, named.as_deref())?,
            _ => self.known()?,
        };
        let chosen = match named.as_deref().map(words) {
            Some(ids) if request.command == "squeue" && ids.len() == 1 && !jobs.has(ids[0]) => {
                return Err(format!(
                    "Invalid job id specified: {} has ended or is outside `slurm.scope`",
                    escaped(ids[0])
                )
                .into());
            }
            Some(ids) => comma_list(ids.into_iter().filter(|id| jobs.has(id))),
            None => comma_list(if request.command == "sprio" { &jobs.all } else { &jobs.whole }),
        };
        if jobs.outside > 0 && named.is_none() {
            say(format_args!("{} more of your jobs are outside `slurm.scope`", jobs.outside));
        }
        command
            .arguments
            .extend([format!("--user={}", self.user.name), format!("--jobs={chosen}")]);
        if request.has("json") {
            command.rewrite = Some(filter_json(
                items(&chosen)
                    .into_iter()
                    .filter_map(job_of)
                    .filter(|job| jobs.all.contains(job))
                    .collect(),
            ));
        }
        Ok(Some(command))
    }

    /// The jobs in the accounting database that this request for `sacct` could list.
    fn accounted(&self, request: &SlurmRequest, named: Option<&str>) -> Result<JobIds> {
        let window = request
            .options
            .iter()
            .filter(|(name, _)| ["starttime", "endtime", "state", "name"].contains(&name.as_str()));
        let mut arguments = window
            .map(|(name, value)| self.table.argument(name, value.as_deref()))
            .collect::<std::result::Result<Vec<_>, _>>()?;
        arguments.extend(named.map(|list| {
            format!("--jobs={}", comma_list(words(list).into_iter().filter_map(job_of)))
        }));
        self.list(
            "sacct",
            arguments.into_iter().chain(
                ["--allocations", "--parsable2", "--format=JobIDRaw,JobID,State,WorkDir"]
                    .map(String::from),
            ),
        )
    }

    fn cancel(&self, request: &SlurmRequest, names_user: bool) -> Result<Option<SlurmCommand>> {
        let filters = request.options.iter().filter_map(|(name, value)| {
            let name = match name.as_str() {
                "state" => "states",
                "jobname" => "name",
                name @ ("account" | "name" | "nodelist" | "partition" | "qos" | "reservation") => {
                    name
                }
                _ => return None,
            };
            Some(format!("--{name}={}", value.as_ref()?))
        });
        let (filters, mut command) = (filters.collect::<Vec<_>>(), self.command(request)?);
        let mut ids: Vec<String> =
            request.operands.iter().flat_map(|word| items(word)).map(Into::into).collect();
        if !ids.is_empty() {
            self.require(&ids.iter().map(String::as_str).collect::<Vec<_>>())?;
        } else if filters.is_empty() && !names_user {
            return Err("no job identification provided".into());
        } else {
            ids.extend(self.queued(filters)?.whole.iter().map(u32::to_string));
        }
        // Without an id, `scancel` would cancel all jobs that pass the filters, in the scope or not.
        command.arguments.extend(ids.iter().cloned());
        Ok(Some(command).filter(|_| !ids.is_empty()))
    }
}

/// Keeps only these jobs in a listing. Some releases of Slurm ignore `--jobs` when they print JSON.
pub fn filter_json(ids: BTreeSet<u32>) -> Rewrite {
    Box::new(move |text| {
        let mut answer: serde_json::Value = serde_json::from_str(&text)?;
        let is_inside = |job: &serde_json::Value| {
            let numbers = ["/job_id", "/array_job_id", "/array_job_id/number", "/array/job_id"]
                .iter()
                .filter_map(|field| job.pointer(field)?.as_u64());
            numbers
                .into_iter()
                .any(|number| u32::try_from(number).is_ok_and(|number| ids.contains(&number)))
        };
        answer["jobs"].as_array_mut().ok_or("Slurm's JSON has no list of jobs")?.retain(is_inside);
        Ok(serde_json::to_string_pretty(&answer)? + "\n")
    })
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
