//! Turns the data in `agent-profiles/`, `data/` and `seccomp/` into tables that cost nothing at launch.

mod profiles;
mod seccomp;
mod tables;

use std::{env, error::Error, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    profiles::embed(&out)?;
    tables::embed(&out)?;
    seccomp::compile(&out)
}
