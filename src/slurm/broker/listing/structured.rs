//! `--json` and `--yaml`. Some releases of Slurm ignore `--jobs` for them, so the jobs are chosen here.

use std::{collections::BTreeSet, fmt::Write};

use serde_json::Value;

use super::paths::{ListedJob, PathField, PathFinder};
use crate::{
    slurm::{
        Result,
        broker::{
            command::Rewrite,
            scope::{JobFilter, JobIds, items, job_of},
        },
        protocol::SlurmRequest,
    },
    text::plain_json,
};

/// Where the releases put the id of a job, or of a step's job.
const IDS: [&str; 3] = ["/job_id", "/step_id/job_id", "/id"];
const ARRAY_IDS: [&str; 2] = ["/array_job_id", "/array/job_id"];
const PATHS: [(&str, PathField); 12] = [
    ("current_working_directory", PathField::Directory),
    ("working_directory", PathField::Directory),
    ("command", PathField::Command),
    ("standard_input", PathField::Input),
    ("standard_output", PathField::Output),
    ("standard_error", PathField::Error),
    ("stdin", PathField::Input),
    ("stdout", PathField::Output),
    ("stderr", PathField::Error),
    ("stdin_expanded", PathField::Input),
    ("stdout_expanded", PathField::Output),
    ("stderr_expanded", PathField::Error),
];
/// Without quotes, YAML does not read these as text.
const NOT_TEXT: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];

pub fn is_asked_for(request: &SlurmRequest) -> bool {
    request.has("json") || request.has("yaml")
}

/// If the request asks for either, this changes it to ask for JSON. The result then keeps the jobs
/// in the list `chosen`, and writes what was asked for.
pub fn filter(
    scope: &JobFilter,
    request: &mut SlurmRequest,
    jobs: &JobIds,
    chosen: &str,
) -> Option<Rewrite> {
    let asked = request.options.extract_if(.., |(name, _)| name == "json" || name == "yaml");
    let (format, version) = asked.last()?;
    request.options.push(("json".into(), version));
    let style = request.variables.get(&format!("SLURM_{}", format.to_uppercase()));
    let is_compact = style.is_some_and(|style| style.contains("compact"));
    let ids = items(chosen).into_iter().filter_map(job_of).filter(|job| jobs.all.contains(job));
    let (ids, finder) = (BTreeSet::from_iter(ids), PathFinder::new(scope.context));
    Some(Box::new(move |text| {
        // With some options, Slurm first prints the date or the cluster's name.
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        let start = lines.take_while(|line| !line.starts_with(b"{")).map(<[u8]>::len).sum();
        let answer = choose(&text[start..], &ids, &finder)?;
        let mut output = String::from_utf8_lossy(&text[..start]).into_owned();
        match format.as_str() {
            // This is YAML's flow style too.
            _ if is_compact => output += &answer.to_string(),
            "json" => output += &serde_json::to_string_pretty(&answer)?,
            _ => {
                output += "---";
                write_yaml(&mut output, &answer, 0)?;
            }
        }
        Ok((output + "\n").into())
    }))
}

fn choose(text: &[u8], ids: &BTreeSet<u32>, finder: &PathFinder) -> Result<Value> {
    let mut answer: Value = serde_json::from_str(&String::from_utf8_lossy(text))?;
    let key = if answer.get("jobs").is_some() { "jobs" } else { "steps" };
    let list = answer.get_mut(key).and_then(Value::as_array_mut);
    let list = list.ok_or("Slurm's JSON has no list of jobs")?;
    list.retain(|job| {
        let own = [&IDS[..], &ARRAY_IDS].map(|places| job_of(&field(job, places)));
        own.into_iter().flatten().any(|id| ids.contains(&id))
    });
    list.iter_mut().for_each(|job| put_own_paths(job, finder));
    Ok(answer)
}

/// The first of these that the job has, as text. A number may be wrapped, with whether it is set.
fn field(job: &Value, places: &[&str]) -> String {
    let value = places.iter().find_map(|place| job.pointer(place));
    let value = value.filter(|value| value["set"] != false);
    match value.map(|value| value.get("number").unwrap_or(value)) {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Number(number)) => number.to_string(),
        _ => String::new(),
    }
}

fn put_own_paths(job: &mut Value, finder: &PathFinder) {
    let listed = ListedJob {
        id: field(job, &IDS),
        array_id: Some(field(job, &ARRAY_IDS)).filter(|id| id != "0").unwrap_or_default(),
        task: field(job, &["/array_task_id", "/array/task_id"]),
        name: field(job, &["/name"]),
        user: field(job, &["/user_name", "/user"]),
        node: field(job, &["/batch_host", "/nodes"]),
        directory: field(job, &["/current_working_directory", "/working_directory"]),
    };
    // Whether this release fills in patterns shows in the name of our log, which has one.
    let is_filled = !field(job, &["/standard_output", "/stdout"]).contains('%');
    for (key, path) in PATHS {
        let Some(Value::String(real)) = job.get_mut(key) else { continue };
        let own = match is_filled || key.ends_with("_expanded") {
            true => finder.replace_filled(&listed, path, real),
            false => finder.replace(&listed, path, real),
        };
        if let Some(own) = own {
            *real = own;
        }
    }
}

/// Writes YAML's block style. Its scalars are JSON's, which YAML reads alike.
fn write_yaml(output: &mut String, value: &Value, indent: usize) -> std::fmt::Result {
    let is_word = |key: &str| {
        key.starts_with(|c: char| c.is_ascii_alphabetic())
            && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            && !NOT_TEXT.contains(&key.to_lowercase().as_str())
    };
    let entries: Vec<_> = match value {
        Value::Array(items) => items.iter().map(|item| ("-".into(), item)).collect(),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, item)| match is_word(key) {
                true => (format!("{key}:"), item),
                false => (format!("{}:", Value::from(key.as_str())), item),
            })
            .collect(),
        _ => Vec::new(),
    };
    if entries.is_empty() {
        return write!(output, " {}", plain_json(value));
    }
    for (start, item) in entries {
        write!(output, "\n{:indent$}{start}", "")?;
        write_yaml(output, item, indent + 2)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yaml_reads_back_as_the_same_value() {
        let value = serde_json::json!({
            "jobs": [{"name": "a\n- b: \"\u{85}", "no": null, "flags": [], "limits": {"number": 1.5}}, [[true]]],
            "errors": {},
        });
        let mut text = String::from("---");
        write_yaml(&mut text, &value, 0).unwrap();
        assert_eq!(serde_saphyr::from_str::<Value>(&text).unwrap(), value, "{text}");
    }
}
