//! The project whose changes are asked about.

use std::{
    error::Error,
    path::{Component, Path, PathBuf},
};

use crate::{
    cli::output::outside_only,
    config::{self, options::Options},
    host::{Host, project::Project, taint::Taint},
    plan::storage_for,
    policy::Policy,
    state::Storage,
    text::escaped,
    workspace::objects::ObjectReader,
};

pub struct Context {
    pub host: Host,
    pub project: Project,
    pub policy: Policy,
    pub storage: Storage,
}

impl Context {
    /// Refuses inside a jail, which cannot see the checkpoints.
    pub fn load(verb: &str, project_dir: Option<&Path>) -> Result<Self, Box<dyn Error>> {
        outside_only(&format!("changes {verb}"))?;
        let host = Host::observe()?;
        let project = Project::find(&host, project_dir)?;
        let policy = config::load(&host, &project.path, None, &Options::default())?;
        let storage = storage_for(&host, &policy, &project);
        Ok(Self { host, project, policy, storage })
    }

    pub fn reader(&self) -> ObjectReader {
        let taint = Taint::new(&self.host, &self.policy, &self.project.path);
        ObjectReader::new(&self.host, &self.policy, &taint)
    }

    /// Makes the user's paths relative to the project. They need not exist, and no link in the
    /// project is followed, since the run may have made it.
    pub fn relative(&self, paths: &[PathBuf]) -> Result<Vec<PathBuf>, Box<dyn Error>> {
        let top = &self.project.path;
        let start = if self.host.directory.starts_with(top) { &self.host.directory } else { top };
        let relative = |spelled: &PathBuf| {
            let mut path = PathBuf::new();
            for part in start.join(spelled).components() {
                match part {
                    Component::ParentDir => drop(path.pop()),
                    part => path.push(part),
                }
                if !path.starts_with(top) {
                    path = self.host.paths.resolve(&path).path;
                }
            }
            path.strip_prefix(top).map(Into::into).map_err(|_| {
                format!("{} is outside the project, {}", escaped(spelled), escaped(top)).into()
            })
        };
        paths.iter().map(relative).collect()
    }
}
