//! `changes`: what runs did to the project, and taking it back.

mod checkpoint;
mod context;
mod show;

use std::path::PathBuf;

use super::output::Outcome;
use context::Context;

#[derive(clap::Args)]
pub struct Changes {
    #[command(subcommand)]
    verb: Option<Verb>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The project [default: the enclosing work tree, or else this directory]
    #[arg(long, value_name = "DIR", global = true)]
    project_dir: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Show what a run or a draft changed. This is the default
    Show(show::Show),
    /// Take a checkpoint now, and print its id. It works inside a jail too
    Checkpoint,
}

impl Changes {
    pub fn run(&self) -> Outcome {
        let load = |verb| Context::load(verb, self.project_dir.as_deref());
        let Some(verb) = &self.verb else {
            return show::Show { id: None, json: self.json }.run(&load("show")?);
        };
        if self.json {
            return Err("put --json after the verb; `show` and `list` take it".into());
        }
        match verb {
            Verb::Checkpoint => checkpoint::run(|| load("checkpoint")),
            Verb::Show(show) => show.run(&load("show")?),
        }
    }
}
