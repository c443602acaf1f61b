//! `sprio`. From 24.05 to 25.05 it misreads a list of ids, so its rows are chosen here. That is safe
//! line by line, as no field of it holds text that a user chose.

use std::collections::BTreeSet;

use super::{marks::new_mark, notices};
use crate::slurm::{
    Result,
    broker::{
        command::SlurmCommand,
        scope::{JobFilter, job_of, words},
    },
    protocol::SlurmRequest,
};

pub fn command(
    scope: &JobFilter,
    mut request: SlurmRequest,
    named: Option<&str>,
    names_user: bool,
) -> Result<SlurmCommand> {
    let jobs = scope.visible()?;
    let mut ids = jobs.all.clone();
    match named.map(words) {
        Some(named) => {
            let numbers = BTreeSet::from_iter(named.iter().filter_map(|id| job_of(id)));
            ids.retain(|id| numbers.contains(id));
            let outside = numbers.intersection(&jobs.outside).map(u32::to_string);
            notices::name_outside(&Vec::from_iter(outside));
        }
        None => notices::count_outside(jobs.unfinished_outside.len()),
    }
    // Slurm's own formats start with the id. The user's is made to end with it.
    let variable = request.variables.remove("SPRIO_FORMAT").filter(|_| !request.has("long"));
    let mark = match request.take("format").or(variable) {
        Some(format) => {
            let mark = new_mark()?;
            request.options.push(("format".into(), Some(format!("{format}{mark}%i"))));
            Some(mark)
        }
        None => None,
    };
    let mut command = scope.command(&request)?;
    // These change the columns, or the message for a job that is not waiting.
    command.arguments.extend(names_user.then(|| format!("--user={}", scope.user.name)));
    command.arguments.extend(
        named.and_then(job_of).map(|job| format!("--jobs={job}")).filter(|_| !ids.is_empty()),
    );
    command.rewrite = Some(Box::new(move |text| {
        let text = String::from_utf8_lossy(text);
        let rows = text.lines().filter_map(|line| {
            let marked = mark.as_ref().and_then(|mark| line.rsplit_once(mark));
            let (shown, id) =
                marked.unwrap_or((line, line.split_whitespace().next().unwrap_or("")));
            // A line with no id is a heading or a message. With the user's format, it has the mark too.
            let is_kept = id.trim().parse().map_or(
                mark.is_none() || marked.is_some() || line.starts_with("Unable to find"),
                |id| ids.contains(&id),
            );
            is_kept.then(|| format!("{shown}\n"))
        });
        Ok(String::from_iter(rows).into())
    }));
    Ok(command)
}
