//! `scontrol`, which a jail may use to show the cluster, and to show and change the jobs in its scope.

use std::collections::BTreeMap;

use super::{
    command::SlurmCommand,
    keyword_arguments::{one_of, refuse},
    scope::{JobFilter, filter_json, items},
};
use crate::{
    slurm::{
        Result,
        options::{check_text, is_job_key},
        payload::{Payload, context::JobContext},
        protocol::SlurmRequest,
        stream_files::expand,
    },
    text::escaped,
};

/// What `show` may list. None of these tells of any job.
const PUBLIC_ENTITIES: [&str; 9] = [
    "config",
    "nodes",
    "partitions",
    "hostnames",
    "hostlist",
    "hostlistsorted",
    "topology",
    "licenses",
    "daemons",
];

pub fn scontrol(scope: &JobFilter, request: &SlurmRequest) -> Result<Vec<SlurmCommand>> {
    let words = &request.operands;
    words.iter().try_for_each(|word| check_text("a word", word))?;
    let with = |operands: &[&str]| -> Result<SlurmCommand> {
        let mut command = scope.command(request)?;
        command.arguments.extend(operands.iter().map(|&word| word.into()));
        Ok(command)
    };
    let verbs =
        ["show", "ping", "version", "update", "hold", "uhold", "release", "requeue", "requeuehold"];
    let Some(verb) = words.first().and_then(|word| one_of(word, &verbs)) else {
        return refuse(words);
    };
    let rest: Vec<&str> = words[1..].iter().map(String::as_str).collect();
    let command = match (verb, &rest[..]) {
        ("ping" | "version", []) => with(&[verb])?,
        ("show", [first, others @ ..]) => {
            let (entity, attached) =
                first.split_once('=').map_or((*first, None), |(entity, name)| (entity, Some(name)));
            let names: Vec<_> = attached.iter().chain(others).copied().collect();
            let is_name = |name: &&str| !name.starts_with('-') && !name.contains('/');
            match (
                one_of(entity, &["jobs", "jobid", "steps"]),
                one_of(entity, &PUBLIC_ENTITIES),
                &names[..],
            ) {
                (Some("steps"), _, [id]) => {
                    scope.require(&[id]).and_then(|()| with(&["show", "step", id]))?
                }
                (Some("jobs" | "jobid"), _, [] | [_]) => {
                    return show_jobs(scope, request, names.first().copied(), with);
                }
                (_, Some(entity), [] | [_]) if names.iter().all(is_name) => {
                    with(&[&["show", entity], &names[..]].concat())?
                }
                _ => return refuse(words),
            }
        }
        ("update", settings) => {
            let mut checked = vec!["update"];
            let mut has_job = false;
            for &setting in settings.iter().filter(|word| !word.eq_ignore_ascii_case("job")) {
                let Some((key, value)) = setting.split_once('=') else { return refuse(words) };
                match key.trim_end_matches(['+', '-']).to_lowercase().as_str() {
                    "jobid" | "job" => has_job = scope.require(&items(value)).map(|()| true)?,
                    key if is_job_key(key)
                        && !(key.ends_with("nodelist") && value.contains('/')) => {}
                    _ => return refuse(&[setting.into()]),
                }
                checked.push(setting);
            }
            // Without an id, Slurm would select jobs by `Name=`, in the scope or not.
            if has_job { with(&checked)? } else { return Err("name the job with JobId=".into()) }
        }
        (_, lists @ [_, ..]) if verb != "ping" && verb != "version" => {
            let ids: Vec<_> = lists
                .iter()
                .flat_map(|list| {
                    items(
                        list.split_once('=')
                            .filter(|(key, _)| key.to_lowercase().starts_with("jobid"))
                            .map_or(list, |(_, ids)| ids),
                    )
                })
                .collect();
            scope.require(&ids)?;
            with(&[verb, &ids.join(",")])?
        }
        _ => return refuse(words),
    };
    Ok(vec![command])
}

fn show_jobs(
    scope: &JobFilter,
    request: &SlurmRequest,
    id: Option<&str>,
    with: impl Fn(&[&str]) -> Result<SlurmCommand>,
) -> Result<Vec<SlurmCommand>> {
    let jobs = scope.known()?;
    if request.has("json") {
        id.map_or(Ok(()), |id| scope.require(&[id]))?;
        let mut command = with(&[&["show", "job"], id.as_slice()].concat())?;
        command.rewrite = Some(filter_json(jobs.all));
        return Ok(vec![command]);
    }
    let ids = match id {
        Some(id) => scope.require(&[id]).map(|()| vec![id.to_owned()])?,
        None => jobs.whole.iter().map(u32::to_string).collect(),
    };
    if ids.is_empty() {
        println!("No jobs in the system");
    }
    let show = |id: &String| {
        let (mut command, context, id) =
            (with(&["show", "job", id])?, scope.context.clone(), id.clone());
        command.rewrite = Some(Box::new(move |text| Ok(with_own_paths(&context, &id, text))));
        Ok(command)
    };
    ids.iter().map(show).collect()
}

/// Slurm knows only our binary, job directory and log. This replaces them, in the output of
/// `show job`, by the script, directory and files from the job's payload.
fn with_own_paths(context: &JobContext, id: &str, text: String) -> String {
    let script = text.contains(" BatchFlag=0 ").then(String::new).or_else(|| {
        SlurmCommand::new("scontrol", ["write", "batch_script", id, "-"].map(String::from))
            .capture(context)
            .ok()
            .map(|(_, script)| script)
    });
    let Some(Payload { work, .. }) = script.and_then(|script| Payload::from_script(&script).ok())
    else {
        return text;
    };
    let mut seen = BTreeMap::new();
    let pieces = text.split_inclusive([' ', '\n']).map(|piece| {
        let Some((key, value)) = piece.trim_end().split_once('=') else { return piece.into() };
        seen.insert(key, value);
        let variable = |name: &str| {
            let field = match name {
                "SLURM_JOB_ID" => "JobId",
                "SLURM_ARRAY_JOB_ID" => "ArrayJobId",
                "SLURM_ARRAY_TASK_ID" => "ArrayTaskId",
                "SLURM_JOB_NAME" => "JobName",
                "SLURM_JOB_USER" => return seen.get("UserId")?.split('(').next().map(Into::into),
                _ => "BatchHost",
            };
            seen.get(field).map(|&value| value.into())
        };
        let directory = std::path::Path::new(&work.directory);
        let file = |pattern: Option<&String>| {
            directory.join(pattern.map_or("/dev/null".into(), |pattern| expand(pattern, variable)))
        };
        let own = match key {
            "WorkDir" => directory.into(),
            "Command" => work
                .arguments
                .first()
                .map_or("(null)".into(), |script| directory.join(script.get())),
            "StdIn" => file(work.input.as_ref()),
            "StdOut" => file(work.output.as_ref()),
            "StdErr" => file(work.error.as_ref().or(work.output.as_ref())),
            _ => return piece.into(),
        };
        format!("{key}={}{}", escaped(&own), &piece[piece.trim_end().len()..])
    });
    pieces.collect()
}
