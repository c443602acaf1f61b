//! From the user's options and command to a policy, for a run and for `explain`.

use std::{error::Error, ffi::OsString, path::Path};

use crate::{
    config::{self, Adjustments, options::Options},
    host::{Host, project::Project},
    policy::Policy,
};

pub fn load(
    host: &Host,
    options: &Options,
    command: &[OsString],
) -> Result<(Project, Policy), Box<dyn Error>> {
    let project = Project::find(host, options.project_dir.as_deref())?;
    let name = command.first().and_then(|program| Path::new(program).file_name()?.to_str());
    let adjustments = Adjustments { share_jobserver: true, ..Adjustments::default() };
    let policy = config::load_adjusted(host, &project.path, name, options, adjustments)?;
    Ok((project, policy))
}
