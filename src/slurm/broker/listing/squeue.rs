//! `squeue`. Each row is made to start with its job's id and directory between marks, so that one
//! query gives both the scope and the listing.

use std::collections::BTreeSet;

use super::{
    marks::{fitted, new_mark, split},
    notices,
    paths::{ListedJob, PathField, PathFinder},
    structured,
};
use crate::slurm::{
    Result,
    broker::{
        command::SlurmCommand,
        scope::{Boundary, JobFilter, comma_list, is_unfinished, job_of, words},
    },
    protocol::SlurmRequest,
};

/// The columns of `squeue`, of `squeue --long` and of `squeue --start`.
const PLAIN: &str = "jobarrayid:.18 ,partition:.9 ,name:.8 ,username:.8 ,statecompact:.2 ,\
    timeused:.10 ,numnodes:.6 ,reasonlist:0";
const LONG: &str = "jobarrayid:.18 ,partition:.9 ,name:.8 ,username:.8 ,state:.8 ,timeused:.10 ,\
    timelimit:.9 ,numnodes:.6 ,reasonlist:0";
const START: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";

/// What each row starts with, by letter and by name. The directory comes before any text that a jail chose.
const FACTS: [(char, &str); 8] = [
    ('A', "jobid"),
    ('F', "arrayjobid"),
    ('T', "state"),
    ('Z', "workdir"),
    ('K', "arraytaskid"),
    ('u', "username"),
    ('B', "batchhost"),
    ('j', "name"),
];
/// With these, the output is no single table of jobs.
const OTHER_OUTPUT: [&str; 6] = ["iterate", "json", "only-job-state", "steps", "verbose", "yaml"];
const MAX_WIDTH: usize = 1 << 16;

pub fn command(
    scope: &JobFilter,
    mut request: SlurmRequest,
    named: Option<&str>,
) -> Result<SlurmCommand> {
    if request.has("iterate") && structured::is_asked_for(&request) {
        return Err(
            "a jail gets --json and --yaml once for each call; use a loop in place of --iterate"
                .into(),
        );
    }
    let mut table = Table::of(&request)?;
    let has_paths = table.as_ref().is_none_or(|table| !table.paths.is_empty());
    if OTHER_OUTPUT.iter().any(|name| request.has(name)) || table.is_none() {
        if has_paths && !structured::is_asked_for(&request) && !request.has("steps") {
            notices::paths_are_ours(
                "with --iterate, --verbose or %all; name the fields, without those",
            );
        }
        table = None;
    }
    let mut arguments = Vec::new();
    // `--only-job-state` takes no other filter than the ids.
    arguments
        .extend((!request.has("only-job-state")).then(|| format!("--user={}", scope.user.name)));
    let mut rewrite = None;
    if named.is_some() || table.is_none() {
        let jobs = scope.visible()?;
        let chosen = match named.map(words) {
            Some(ids) if ids.len() == 1 => jobs.require(&ids).map(|()| ids[0].into())?,
            Some(ids) => {
                let (inside, others): (Vec<_>, Vec<_>) = ids.iter().partition(|id| jobs.has(id));
                let is_own = |id: &&str| job_of(id).is_some_and(|job| jobs.outside.contains(&job));
                notices::name_outside(&Vec::from_iter(others.into_iter().filter(is_own)));
                comma_list(inside)
            }
            None => {
                notices::count_outside(jobs.unfinished_outside.len());
                comma_list(&jobs.whole)
            }
        };
        rewrite = structured::filter(scope, &mut request, &jobs, &chosen);
        arguments.push(format!("--jobs={chosen}"));
        table = table.filter(|_| has_paths);
    }
    if let Some(table) = table {
        request.options.retain(|(name, _)| name != "format" && name != "Format");
        arguments.push(table.argument.clone());
        let (boundary, finder) =
            (scope.readable(), has_paths.then(|| PathFinder::new(scope.context)));
        rewrite = Some(Box::new(move |text| table.rewrite(text, &boundary, finder.as_ref())));
    }
    let mut command = scope.command(&request)?;
    command.arguments.extend(arguments);
    command.rewrite = rewrite;
    Ok(command)
}

struct PathColumn {
    field: PathField,
    /// 0 for as wide as the value.
    width: usize,
    is_right_aligned: bool,
}

/// The user's format with our marks in it. A mark can only follow a field, so one that opens
/// something follows a field of one byte, which is then dropped.
struct Table {
    argument: String,
    row_mark: String,
    fact_mark: String,
    /// It stands on both sides of each path.
    path_mark: String,
    paths: Vec<PathColumn>,
    has_header: bool,
    fills_patterns: bool,
}

impl Table {
    /// `None` for a format that cannot take marks.
    fn of(request: &SlurmRequest) -> Result<Option<Self>> {
        let variable = |name| request.variables.get(name).map(String::as_str);
        let (letters, names) = match (request.value("format"), request.value("Format")) {
            (Some(_), Some(_)) => {
                return Err("--format and --Format cannot be used together".into());
            }
            (None, _) if request.has("start") => (Some(START), None),
            (None, None) if request.has("long") => (None, Some(LONG)),
            (None, None) => (variable("SQUEUE_FORMAT"), variable("SQUEUE_FORMAT2")),
            given => given,
        };
        let mut table = Self {
            argument: String::new(),
            row_mark: new_mark()?,
            fact_mark: new_mark()?,
            path_mark: new_mark()?,
            paths: Vec::new(),
            has_header: !request.has("noheader"),
            fills_patterns: request.has("expand-patterns"),
        };
        table.argument = match letters {
            Some(format) if format.to_lowercase().ends_with("%all") => return Ok(None),
            Some(format) => table.mark_letters(format),
            None => table.mark_names(names.unwrap_or(PLAIN)),
        };
        Ok(Some(table))
    }

    /// For `--format`, where a field is as `%.10Z`.
    fn mark_letters(&mut self, format: &str) -> String {
        let mut marked = format!("--format=%1P{}", self.row_mark);
        marked.extend(FACTS.map(|(letter, _)| format!("%{letter}{}", self.fact_mark)));
        let mut tokens = format.split('%');
        marked.extend(tokens.next());
        for token in tokens {
            let (width, is_right_aligned, rest) = split_width(token);
            let field = match rest.chars().next() {
                Some('Z') => PathField::Directory,
                Some('o') => PathField::Command,
                _ => {
                    marked.extend(["%", token]);
                    continue;
                }
            };
            self.paths.push(PathColumn { field, width, is_right_aligned });
            let ((letter, suffix), mark) = (rest.split_at(1), &self.path_mark);
            marked += &format!("%1P{mark}%{letter}{mark}{suffix}");
        }
        marked
    }

    /// For `--Format`, where a field is as `workdir:.10`.
    fn mark_names(&mut self, format: &str) -> String {
        let mut tokens = vec![format!("--Format=partition:1{}", self.row_mark)];
        tokens.extend(FACTS.map(|(_, name)| format!("{name}:0{}", self.fact_mark)));
        for token in format.split(',') {
            let (name, size) = token.split_once(':').unwrap_or((token, "20"));
            let Some(field) = PathField::named(name) else {
                tokens.push(token.into());
                continue;
            };
            let (width, is_right_aligned, suffix) = split_width(size);
            self.paths.push(PathColumn { field, width, is_right_aligned });
            let mark = &self.path_mark;
            tokens.push(format!("partition:1{mark},{name}:0{mark}{suffix}"));
        }
        tokens.join(",")
    }

    /// Keeps the rows of the jobs within `boundary`, without our marks.
    fn rewrite(
        &self,
        text: &[u8],
        boundary: &Boundary,
        finder: Option<&PathFinder>,
    ) -> Result<Vec<u8>> {
        let rows = opened_by(text, &self.row_mark, 1);
        // What comes before the first row is the date or the cluster's name.
        let (mut output, mut outside) = (rows[0].to_vec(), BTreeSet::new());
        for (index, row) in rows[1..].iter().enumerate() {
            let parts = split(row, &self.fact_mark);
            let [id, array_id, state, directory, task, user, node, name, body] = parts[..] else {
                return Err("Slurm's listing is not in the format that was asked for".into());
            };
            let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
            let [id, array_id, state, directory, task, user, node, name] =
                [id, array_id, state, directory, task, user, node, name].map(text);
            let job = ListedJob { id, array_id, task, name, user, node, directory };
            if (index == 0 && self.has_header) || boundary.holds(job.directory.as_ref()) {
                output.extend(self.with_own_paths(body, &job, finder));
            } else if is_unfinished(&state) {
                outside.insert(job.array_id);
            }
        }
        notices::count_outside(outside.len());
        Ok(output)
    }

    fn with_own_paths(&self, body: &[u8], job: &ListedJob, finder: Option<&PathFinder>) -> Vec<u8> {
        let parts = opened_by(body, &self.path_mark, 2);
        let mut row = parts[0].to_vec();
        for (pair, column) in parts[1..].chunks_exact(2).zip(&self.paths) {
            let own = finder.map(|it| it.cell(job, column.field, pair[0], self.fills_patterns));
            let value = own.unwrap_or(pair[0].into());
            row.extend(match column.width {
                0 => value,
                // The C library leaves this word out rather than cut it.
                width @ ..6 if value == b"(null)" && !column.is_right_aligned => vec![b' '; width],
                width => fitted(&value, width, column.is_right_aligned),
            });
            row.extend(pair[1]);
        }
        row
    }
}

/// Splits at a mark, of which the first and each `period`th after it follows a byte to be dropped.
fn opened_by<'t>(text: &'t [u8], mark: &str, period: usize) -> Vec<&'t [u8]> {
    let mut parts = split(text, mark);
    let count = parts.len() - 1;
    for part in parts[..count].iter_mut().step_by(period) {
        *part = &part[..part.len().saturating_sub(1)];
    }
    parts
}

/// The width at the start of `.10rest`, whether the dot is there, and the rest.
fn split_width(text: &str) -> (usize, bool, &str) {
    let number = text.strip_prefix('.').unwrap_or(text);
    let rest = number.trim_start_matches(|c: char| c.is_ascii_digit());
    let width = number[..number.len() - rest.len()].parse().unwrap_or(0);
    (MAX_WIDTH.min(width), text.starts_with('.'), rest)
}
