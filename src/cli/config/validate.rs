//! `config validate`.

use std::{error::Error, path::PathBuf};

use crate::{
    cli::{explain, output::print},
    config::{self, options::Options, profiles::Catalogue},
    explain::Question,
    host::{Host, project::Project},
};

pub fn validate(host: &Host, files: &[PathBuf]) -> Result<(), Box<dyn Error>> {
    // Where no project could be, the other layers are still checked.
    let Ok(project) = Project::find(host, None) else {
        config::check_all(host, &host.directory, files)?;
        return Ok(print("the configuration is valid\n")?);
    };
    let extra = config::check_all(host, &project.path, files)?;
    explain::work_out(
        host,
        &Options { config: extra, ..Options::default() },
        &[],
        &Question::Summary,
    )?;
    for name in Catalogue::read(&config::user_dir(host))?.own_names() {
        explain::work_out(
            host,
            &Options { profile: vec![name.into()], ..Options::default() },
            &[],
            &Question::Summary,
        )?;
    }
    Ok(print("the configuration is valid\n")?)
}
