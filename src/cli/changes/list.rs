//! `changes list`.

use std::{
    fmt::Write,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::Serialize;

use super::{
    context::Context,
    subject::{HOW_TO_GET_ONE, Kind},
};
use crate::{
    cli::output::{Outcome, print},
    records::{event::Event, store::Store as Records},
    text::{escaped, plain_json, say},
    workspace::changes::{
        drafts::Draft,
        store::{Header, Reason, Run, RunState, Store},
    },
};

const VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct List {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The latest of each come first.
#[derive(Serialize)]
struct Listing {
    version: u32,
    runs: Vec<RunRow>,
    checkpoints: Vec<CheckpointRow>,
    drafts: Vec<DraftRow>,
}

#[derive(Serialize)]
struct RunRow {
    id: String,
    kind: Kind,
    state: RunState,
    started: String,
    command: String,
    draft: Option<String>,
    /// Its line at exit, if its record has one.
    summary: Option<String>,
    checkpoints: Vec<String>,
}

#[derive(Serialize)]
struct CheckpointRow {
    id: String,
    time: String,
    reason: Reason,
    run: Option<String>,
    /// The draft that it is of, if not of the project.
    draft: Option<String>,
    files: u64,
    whole: bool,
}

#[derive(Serialize)]
struct DraftRow {
    name: String,
    created: String,
    in_use: bool,
    base: String,
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(UNIX_EPOCH)).to_string()
}

impl List {
    pub fn run(&self, context: &Context) -> Outcome {
        let (store, records) = (context.store()?, Records::new(&context.policy.state_dir));
        let runs = store.as_ref().map(Store::runs).transpose()?.unwrap_or_default();
        let headers = store.as_ref().map(Store::headers).transpose()?.unwrap_or_default();
        let drafts = Draft::list(&context.drafts_dir());
        let listing = Listing {
            version: VERSION,
            runs: runs.into_iter().rev().map(|run| run_row(run, &records)).collect(),
            checkpoints: headers.into_iter().rev().map(|it| checkpoint_row(context, it)).collect(),
            drafts: drafts.iter().rev().map(draft_row).collect(),
        };
        if self.json {
            print(&(plain_json(&listing) + "\n"))?;
        } else if listing.checkpoints.is_empty() && listing.drafts.is_empty() {
            say(format_args!(
                "this project has no checkpoint and no draft; {HOW_TO_GET_ONE}\nthey are kept by the project's path, so if you have moved it, move it back to reach them"
            ));
        } else {
            print(listing.tables()?.trim_start())?;
        }
        Ok(0)
    }
}

fn run_row(Run { info, state, checkpoints }: Run, records: &Records) -> RunRow {
    let summary = records.outcomes(&info.id).into_iter().find_map(|event| match event {
        Event::Changes(changes) => Some(changes.summary),
        _ => None,
    });
    RunRow {
        id: info.id,
        kind: info.kind.into(),
        state,
        started: timestamp(checkpoints[0].time),
        command: info.command,
        draft: info.draft,
        summary,
        checkpoints: checkpoints.iter().map(|header| header.id.to_string()).collect(),
    }
}

fn checkpoint_row(context: &Context, header: Header) -> CheckpointRow {
    let draft = header.root.strip_prefix(context.drafts_dir()).ok().and_then(|it| it.iter().next());
    CheckpointRow {
        id: header.id.to_string(),
        time: timestamp(header.time),
        reason: header.reason,
        draft: draft.map(|name| name.to_string_lossy().into()),
        run: header.run.map(|run| run.id),
        files: header.files,
        whole: header.is_whole,
    }
}

fn draft_row(draft: &Draft) -> DraftRow {
    DraftRow {
        name: draft.name.clone(),
        created: timestamp(UNIX_EPOCH + Duration::from_secs(draft.created)),
        in_use: draft.is_in_use(),
        base: draft.base.to_string(),
    }
}

impl Listing {
    fn tables(&self) -> Result<String, std::fmt::Error> {
        let word = |value: &dyn std::fmt::Debug| format!("{value:?}").to_lowercase();
        let drafts = self.drafts.iter().map(|draft| {
            let state = if draft.in_use { "in use" } else { "waiting" };
            [draft.name.clone(), draft.created.clone(), state.into()]
        });
        let runs = self.runs.iter().map(|run| {
            let draft =
                run.draft.as_ref().map(|name| format!(" (draft {name})")).unwrap_or_default();
            let command = format!("{:.40}{draft}", run.command);
            [run.id.clone(), word(&run.state), command, run.summary.clone().unwrap_or_default()]
        });
        let checkpoints = self.checkpoints.iter().map(|it| {
            let files = format!("{}{}", it.files, if it.whole { "" } else { " (partial)" });
            let draft = it.draft.as_ref().map(|name| format!("draft {name}"));
            let of = it.run.clone().or(draft).unwrap_or_default();
            [it.id.clone(), it.time.clone(), word(&it.reason), files, of]
        });
        Ok(table(["DRAFT", "CREATED", "STATE"], drafts)?
            + &table(["RUN", "STATE", "COMMAND", "CHANGES"], runs)?
            + &table(["CHECKPOINT", "TIME", "TAKEN", "FILES", "OF"], checkpoints)?)
    }
}

/// Starts with an empty line. Nothing if there are no rows.
fn table<const N: usize>(
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result<String, std::fmt::Error> {
    let mut rows = Vec::from_iter(rows.map(|row| row.map(|cell| escaped(&cell).to_string())));
    if rows.is_empty() {
        return Ok(String::new());
    }
    rows.insert(0, titles.map(Into::into));
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| widest(column).unwrap_or(0));
    let mut out = String::from("\n");
    for row in &rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(out, "{}", String::from_iter(cells).trim_end())?;
    }
    Ok(out)
}
