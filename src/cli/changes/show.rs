//! `changes show`.

use super::context::Context;
use crate::cli::output::Outcome;

#[derive(clap::Args)]
pub struct Show {
    /// A run's id, or the start or end of it, or a draft's name [default: the latest run]
    pub id: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Show {
    pub fn run(&self, _context: &Context) -> Outcome {
        Err("this project has no checkpoint".into())
    }
}
