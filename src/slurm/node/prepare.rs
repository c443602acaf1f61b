//! Works out from a payload the policy of this node's jail, and the task to run in it.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStringExt,
};

use super::{tables, task::Task};
use crate::{
    config,
    host::{Host, project::Project},
    policy::{Policy, environment::Judge, source::Authority},
    slurm::{
        Result,
        payload::{
            Payload, VARIABLE_PREFIX,
            context::{JobContext, Submission},
        },
        variables::VariableList,
    },
    text::escaped,
};

/// The node's own variables that its jail is planned from, in addition to the launcher's.
const FROM_NODE: [&str; 3] = ["SLURM_JOB_ID", "SLURM_CONF", "TMPDIR"];

/// The returned context has this node's policy and variables.
pub fn prepare(Payload { context, mut work, base, .. }: Payload) -> Result<(JobContext, Task)> {
    let mut variables = context.variables.to_map();
    variables.extend(FROM_NODE.iter().filter_map(|&name| Some((name.into(), env::var_os(name)?))));
    let submission = context.submission.clone().or_else(|| {
        let (run, command) = (context.run().into(), work.command(|_| false));
        Some(Submission { id: String::new(), run, allocates: true, command })
    });
    let context = JobContext { variables: variables.into_iter().collect(), submission, ..context };
    let (host, project) = observe(&context)?;
    let policy = config::node_policy::load(&host, &project.path, &context.policy)?;

    // If a variable was blocked at submission already, the jail has set it itself, and it stays.
    let (before, now) = (context.policy.env.judge(), policy.env.judge());
    for variables in [&mut work.environment, &mut work.restored] {
        variables
            .0
            .retain(|(name, _)| !site_blocks(&now, name.get()) || site_blocks(&before, name.get()));
    }
    let mut added = added_by_slurm(&base, &policy);
    // The broker asks for this mode for an array's log, and the job's steps must not inherit it.
    let is_unasked = work.script.is_some() && !work.appends;
    added.0.retain(|(name, _)| !is_unasked || name.get() != "SLURM_OPEN_MODE");
    let task = Task { files: step_files(&added)?, work, added, defaults: VariableList::default() };
    Ok((JobContext { policy, ..context }, task))
}

/// This node, as a launcher with the job's variables sees it.
pub fn observe(context: &JobContext) -> Result<(Host, Project)> {
    let host = Host::with(context.variables.to_map(), context.project.clone())?;
    let project = Project::find(&host, Some(&context.project))?;
    Ok((host, project))
}

/// The content of each file in Slurm's spool directory that the task needs, by the variable that names it.
fn step_files(added: &VariableList) -> Result<VariableList> {
    let named = added.iter().filter(|(name, _)| tables::FILES.iter().any(|known| name == known));
    let read = |(name, path): (&OsStr, &OsStr)| match fs::read(path) {
        Ok(content) => Ok((name.to_owned(), OsString::from_vec(content))),
        Err(error) => Err(format!("cannot read {}: {error}", escaped(path)).into()),
    };
    named.map(read).collect()
}

fn site_blocks(judge: &Judge, name: &OsStr) -> bool {
    let rule = judge.rule_for(name.as_encoded_bytes());
    rule.is_some_and(|rule| rule.blocks && rule.source.authority == Authority::Binding)
}

/// The variables that Slurm and the site's prologs gave this task, as far as they may enter the jail.
fn added_by_slurm(base: &VariableList, policy: &Policy) -> VariableList {
    let judge = policy.env.judge();
    let may_enter = |&(name, value): &(&OsStr, &OsStr)| {
        let bytes = name.as_encoded_bytes();
        if bytes.starts_with(VARIABLE_PREFIX.as_bytes()) || name == "PWD" {
            false
        } else if (bytes.starts_with(b"SLURM_") && name != "SLURM_JWT") || bytes.starts_with(b"PMI")
        {
            // Some of these have a name that looks like a secret's, but none holds one.
            !site_blocks(&judge, name)
        } else {
            judge.decide(bytes, value.as_encoded_bytes()).passes()
        }
    };
    VariableList::added_to(base).iter().filter(may_enter).collect()
}
