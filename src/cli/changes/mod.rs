//! `changes`: what runs did to the project, and taking it back.

mod apply;
mod checkpoint;
mod context;
mod diff;
mod discard;
mod list;
mod live;
mod pager;
mod pending;
mod preview;
mod session;
mod show;
mod subject;
mod undo;

use std::path::PathBuf;

use super::output::Outcome;
use context::Context;

#[derive(clap::Args)]
pub struct Changes {
    #[command(subcommand)]
    verb: Option<Verb>,
    #[command(flatten)]
    format: show::Format,
    /// The project [default: the enclosing work tree, or else this directory]
    #[arg(long, value_name = "DIR", global = true)]
    project_dir: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Show what a run or a draft changed. This is the default
    Show(show::Show),
    /// List this project's runs, checkpoints and drafts
    List(list::List),
    /// Print what a run or a draft changed as a diff, which `git apply` takes
    Diff(diff::Diff),
    /// Take a checkpoint now, and print its id. It works inside a jail too
    Checkpoint,
    /// Take back what a run changed, and nobody has changed since
    Undo(undo::Undo),
    /// Bring a draft's work, or files that the guard holds, into the project
    Apply(apply::Apply),
    /// Remove a draft, or files that the guard holds
    Discard(discard::Discard),
}

impl Changes {
    pub fn run(&self) -> Outcome {
        let load = |verb| Context::load(verb, self.project_dir.as_deref());
        let Some(verb) = &self.verb else {
            return show::Show::latest(self.format).run(&load("show")?);
        };
        if self.format != show::Format::default() {
            return Err(
                "put --json and --all after the verb; see agent-sandbox changes --help".into()
            );
        }
        match verb {
            Verb::Checkpoint => checkpoint::run(|| load("checkpoint")),
            Verb::Undo(undo) => undo.run(&load("undo")?),
            Verb::Apply(apply) => apply.run(&load("apply")?),
            Verb::Discard(discard) => discard.run(&load("discard")?),
            Verb::Show(show) => show.run(&load("show")?),
            Verb::List(list) => list.run(&load("list")?),
            Verb::Diff(diff) => diff.run(&load("diff")?),
        }
    }
}
