//! The commands that list jobs. They show only the jobs that the jail may see, with the user's paths
//! in place of ours.

mod marks;
mod notices;
pub mod paths;
mod sacct;
mod sprio;
mod squeue;
pub mod structured;

use super::{
    command::SlurmCommand,
    scope::{JobFilter, comma_list, job_of, words},
};
use crate::{
    slurm::{Result, protocol::SlurmRequest},
    text::escaped,
};

pub fn list(scope: &JobFilter, mut request: SlurmRequest) -> Result<SlurmCommand> {
    let names_user = scope.take_users(&mut request)?;
    let named = take_named(&mut request)?;
    let named = named.as_deref();
    match request.command.as_str() {
        "squeue" => squeue::command(scope, request, named),
        "sacct" => sacct::command(scope, request, named),
        "sprio" => sprio::command(scope, request, named, names_user),
        "sinfo" => scope.command(&request),
        "sshare" => with_argument(scope, &request, format!("--users={}", scope.user.name)),
        "sstat" => {
            let named = named.ok_or("name a job with --jobs")?;
            scope.visible()?.require(&words(named))?;
            with_argument(scope, &request, format!("--jobs={named}"))
        }
        "seff" if request.has("h") || request.has("v") => scope.command(&request),
        "seff" => {
            let id = named.ok_or("name a job")?;
            let jobs = scope.accounted(vec![format!("--jobs={}", comma_list(job_of(id)))])?;
            if !jobs.has(id) {
                let problem = "is not in the accounting yet, or is outside `slurm.scope`";
                return Err(format!("job {} {problem}", escaped(id)).into());
            }
            with_argument(scope, &request, id.into())
        }
        _ => Err("it cannot be used in a jail".into()),
    }
}

fn with_argument(scope: &JobFilter, request: &SlurmRequest, word: String) -> Result<SlurmCommand> {
    let mut command = scope.command(request)?;
    command.arguments.push(word);
    Ok(command)
}

/// Takes out the list of jobs that the request names, if it names any.
fn take_named(request: &mut SlurmRequest) -> Result<Option<String>> {
    // The value of `--jobs` and `--steps` is optional, yet Slurm also takes it from the operand.
    let takes_operand = ["squeue", "sprio", "sstat", "seff"].contains(&request.command.as_str());
    let operand =
        (takes_operand && request.operands.len() == 1).then(|| request.operands.remove(0));
    if let Some(word) = request.operands.first() {
        return Err(format!("`{}` is not an option", escaped(word)).into());
    }
    if operand.is_some() && request.has("steps") && !request.has("jobs") {
        request.options.push(("steps".into(), operand.clone()));
    }
    let steps = request.value("steps").map(String::from);
    Ok(operand.or(request.take("jobs")).or(steps))
}
