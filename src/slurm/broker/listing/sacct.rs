//! `sacct`. A table with paths in it is fetched with marks between its cells, and laid out here.

use super::{
    marks::{fitted, new_mark, split},
    notices,
    paths::{ListedJob, PathField, PathFinder},
    structured,
};
use crate::slurm::{
    Result,
    broker::{
        command::{Rewrite, SlurmCommand},
        scope::{JobFilter, JobIds, NO_JOBS, comma_list, job_of, words},
    },
    payload::Payload,
    protocol::SlurmRequest,
};

/// The columns that we put before the user's.
const FACTS: [&str; 6] = ["JobID", "JobIDRaw", "JobName", "User", "NodeList", "WorkDir"];

pub fn command(
    scope: &JobFilter,
    mut request: SlurmRequest,
    named: Option<&str>,
) -> Result<SlurmCommand> {
    // All of a jail's jobs are on this cluster, and another may have a job of the same id.
    request.take("allclusters");
    let mut filters = arguments(scope, &request, &["starttime", "endtime", "state", "name"])?;
    let numbers = |list| comma_list(words(list).into_iter().filter_map(job_of));
    filters.extend(named.map(|list| format!("--jobs={}", numbers(list))));
    let jobs = scope.accounted(filters.clone())?;
    let chosen = match named.map(words) {
        Some(ids) => {
            name_missing(scope, &ids, &jobs, filters);
            comma_list(ids.into_iter().filter(|id| jobs.has(id)))
        }
        None => {
            notices::count_outside(jobs.outside.len());
            comma_list(&jobs.whole)
        }
    };
    let mut rewrite = structured::filter(scope, &mut request, &jobs, &chosen);
    if rewrite.is_none() {
        rewrite = match request.has("batch-script") {
            true => Some(Box::new(|text| Ok(with_own_scripts(text)))),
            false => with_own_paths(scope, &mut request)?,
        };
    }
    let mut command = scope.command(&request)?;
    command.arguments.extend([format!("--user={}", scope.user.name), format!("--jobs={chosen}")]);
    command.rewrite = rewrite;
    Ok(command)
}

/// The words for those of the request's options that have one of these names.
fn arguments(scope: &JobFilter, request: &SlurmRequest, names: &[&str]) -> Result<Vec<String>> {
    let options = request.options.iter().filter(|(name, _)| names.contains(&name.as_str()));
    options.map(|(name, value)| Ok(scope.table.argument(name, value.as_deref())?)).collect()
}

/// Names the jobs that Slurm would list and we do not. A job that it does not know yet is not one.
fn name_missing(scope: &JobFilter, ids: &[&str], jobs: &JobIds, mut filters: Vec<String>) {
    let missing = ids.iter().filter(|id| !jobs.has(id));
    let missing: Vec<_> = missing.filter_map(|&id| Some((id, job_of(id)?))).collect();
    let mut outside = jobs.outside.clone();
    if missing.iter().any(|(_, job)| !outside.contains(job)) {
        let format = [
            "--allusers",
            "--allocations",
            "--noheader",
            "--parsable2",
            "--format=UID,JobID,WorkDir",
        ];
        filters.extend(format.map(String::from));
        let text =
            SlurmCommand::new("sacct", filters).ask_quietly(scope.context).unwrap_or_default();
        // A row with no directory is not complete yet.
        let rows = text
            .lines()
            .filter(|line| !line.ends_with('|'))
            .filter_map(|line| line.split_once('|'));
        let own = scope.user.id.uid.to_string();
        outside.extend(
            rows.filter(|(uid, _)| *uid != own)
                .filter_map(|(_, rest)| job_of(rest.split('|').next()?)),
        );
    }
    let named = missing.into_iter().filter(|(_, job)| outside.contains(job));
    notices::name_outside(&Vec::from_iter(named.map(|(id, _)| id)));
}

/// Replaces each payload in the output of `--batch-script` by the script in it.
fn with_own_scripts(text: &[u8]) -> Vec<u8> {
    let (mut output, mut lines) =
        (Vec::new(), text.split_inclusive(|&byte| byte == b'\n').peekable());
    while let Some(line) = lines.next() {
        let next = lines.peek().filter(|_| line.ends_with(b" __job\n"));
        let script = next.map(|next| String::from_utf8_lossy(&[line, next].concat()).into_owned());
        match script.and_then(|script| Payload::from_script(&script).ok()?.work.script) {
            Some(script) => {
                output.extend(script.get().as_encoded_bytes());
                lines.next();
            }
            None => output.extend(line),
        }
    }
    output
}

enum Layout {
    /// Whether the delimiter also ends each line.
    Delimited { delimiter: String, at_end: bool },
    /// Slurm's own two lines of heading, which give the width of each column.
    Columns { heading: String },
}

/// If the request asks for a path, this changes it to give cells that can be told apart.
fn with_own_paths(scope: &JobFilter, request: &mut SlurmRequest) -> Result<Option<Rewrite>> {
    if !["format", "brief", "long"].iter().any(|name| request.has(name)) {
        let variable = request.variables.remove("SACCT_FORMAT");
        request.options.extend(variable.map(|format| ("format".into(), Some(format))));
    }
    let formats = request.options.iter().filter(|(name, _)| name == "format");
    let fields = formats.flat_map(|(_, list)| list.iter().flat_map(|list| list.split(',')));
    let fields: Vec<_> = fields.map(|field| field.trim().to_lowercase()).collect();
    // Slurm takes the start of a name for the name.
    let asks_for = |full: &str, least: usize| {
        let mut names = fields.iter().filter_map(|field| field.split('%').next());
        names.any(|name| name == "all" || (name.len() >= least && full.starts_with(name)))
    };
    if asks_for("submitline", "submitl".len()) {
        notices::paths_are_ours("in SubmitLine, as yours is not kept");
    }
    if !asks_for("workdir", 2) && !["stdin", "stdout", "stderr"].iter().any(|it| asks_for(it, 3)) {
        return Ok(None);
    }
    let delimiter = request.take("delimiter").unwrap_or("|".into());
    let parsable = request.options.extract_if(.., |(name, _)| name.starts_with("parsable")).last();
    let layout = match parsable {
        Some((name, _)) => Layout::Delimited { delimiter, at_end: name == "parsable" },
        None => {
            let mut words = arguments(scope, request, &["format", "brief", "long"])?;
            words.push(format!("--jobs={NO_JOBS}"));
            // If this fails, the listing itself fails too, and says why.
            let answer = SlurmCommand::new("sacct", words).ask_quietly(scope.context);
            Layout::Columns { heading: answer.unwrap_or_default() }
        }
    };
    let table = Table {
        layout,
        fields,
        mark: new_mark()?,
        has_header: !request.has("noheader"),
        fills_patterns: request.has("expand-patterns"),
        finder: PathFinder::new(scope.context),
    };
    request.take("noheader");
    request.options.insert(0, ("format".into(), Some(FACTS.join(","))));
    request
        .options
        .extend([("parsable".into(), None), ("delimiter".into(), Some(table.mark.clone()))]);
    Ok(Some(Box::new(move |text| table.rewrite(text))))
}

struct Table {
    layout: Layout,
    /// As the user wrote them, in lower case.
    fields: Vec<String>,
    mark: String,
    has_header: bool,
    fills_patterns: bool,
    finder: PathFinder,
}

impl Table {
    fn rewrite(&self, text: &[u8]) -> Result<Vec<u8>> {
        let cells = split(text, &self.mark);
        let count = cells.iter().position(|cell| cell.starts_with(b"\n"));
        let count =
            count.filter(|&count| count > FACTS.len()).ok_or("Slurm's table has no heading")?;
        let titles = &cells[FACTS.len()..count];
        let names: Vec<_> = titles.iter().map(|title| String::from_utf8_lossy(title)).collect();
        let columns = self.columns(&names)?;
        let mut output = match &self.layout {
            _ if !self.has_header => Vec::new(),
            Layout::Columns { heading } => heading.clone().into(),
            Layout::Delimited { .. } => self.line(titles.iter().map(|it| it.to_vec()), &columns),
        };
        let mut job = ListedJob::default();
        for row in cells[count..].chunks_exact(count) {
            let [id, raw_id, name, user, node, directory] =
                std::array::from_fn(|at| String::from_utf8_lossy(row[at]).into_owned());
            let is_step = raw_id.contains('.');
            if !is_step {
                let (array_id, task) = id.trim_start().split_once('_').unwrap_or_default();
                let (array_id, task) = (array_id.into(), task.into());
                job = ListedJob { id: raw_id, array_id, task, name, user, node, directory };
            }
            let values =
                row[FACTS.len()..].iter().zip(&names).map(|(&real, name)| match PathField::named(
                    name,
                )
                .filter(|_| !is_step || !real.is_empty())
                {
                    Some(field) => self.finder.cell(&job, field, real, self.fills_patterns),
                    None => real.into(),
                });
            output.extend(self.line(values, &columns));
        }
        Ok(output)
    }

    /// The width of each column, and whether it is aligned to the right.
    fn columns(&self, names: &[impl AsRef<str>]) -> Result<Vec<(usize, bool)>> {
        let Layout::Columns { heading } = &self.layout else { return Ok(Vec::new()) };
        let (titles, dashes) = heading.split_once('\n').ok_or("Slurm's table has no heading")?;
        let mut start = 0;
        let columns = dashes.split(' ').zip(names).map(|(dashes, name)| {
            let (title, name) =
                (titles.get(start..start + dashes.len()), name.as_ref().to_lowercase());
            start += dashes.len() + 1;
            let title = title.unwrap_or_default();
            let mut given = self.fields.iter().filter_map(|field| field.split_once('%'));
            let is_right_aligned = match given.rfind(|(own, _)| name.starts_with(own)) {
                _ if title.starts_with(' ') || title.ends_with(' ') => title.starts_with(' '),
                // The title fills its column, so only the format tells.
                Some((_, width)) => !width.starts_with('-'),
                None => true,
            };
            (dashes.len(), is_right_aligned)
        });
        Ok(columns.collect())
    }

    fn line(&self, values: impl Iterator<Item = Vec<u8>>, columns: &[(usize, bool)]) -> Vec<u8> {
        let mut line = Vec::new();
        if let Layout::Delimited { delimiter, at_end } = &self.layout {
            line = Vec::from_iter(values).join(delimiter.as_bytes());
            line.extend(delimiter.bytes().filter(|_| *at_end));
        } else {
            for (mut value, &(width, is_right_aligned)) in values.zip(columns) {
                if value.len() > width && width > 0 {
                    value[width - 1] = b'+';
                }
                line.extend(fitted(&value, width, is_right_aligned));
                line.push(b' ');
            }
        }
        line.push(b'\n');
        line
    }
}
