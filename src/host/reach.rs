//! Tells which of the host's files a jail could have written.

use std::path::{Path, PathBuf};

use super::{
    Host,
    paths::{Link, Resolved},
};
use crate::{
    policy::{Policy, files::Access},
    state::project_id,
};

/// The places that a jail can write, or once could. What lies there is hostile input.
pub struct Reachable<'a> {
    host: &'a Host,
    writable: Vec<PathBuf>,
    pub state_dir: PathBuf,
}

impl<'a> Reachable<'a> {
    pub fn new(host: &'a Host, policy: &Policy, project: &Path) -> Self {
        let state_dir = host.paths.resolve(&policy.state_dir).path;
        let grants = policy.files.iter().filter(|rule| rule.access == Access::Write);
        let granted = grants.map(|rule| host.paths.resolve(&rule.path).path);
        Self {
            host,
            writable: granted.chain([project.into(), state_dir.clone()]).collect(),
            state_dir,
        }
    }

    /// The writable grant, or the project of an earlier run, that holds this real path.
    pub fn holder(&self, path: &Path) -> Option<PathBuf> {
        let granted = self.writable.iter().find(|top| path.starts_with(top) && path != *top);
        let earlier = || path.ancestors().skip(1).find(|dir| self.was_project(dir));
        granted.map(PathBuf::as_path).or_else(earlier).map(Into::into)
    }

    pub fn was_project(&self, dir: &Path) -> bool {
        let (paths, caller) = (&self.host.paths, self.host.accounts.caller.id.uid);
        dir.parent().is_some()
            && paths.entry(dir).is_ok_and(|entry| entry.uid == caller)
            && paths.entry(&self.state_dir.join("projects").join(project_id(dir))).is_ok()
    }

    /// The real path of something that exists, and that no jail could have written or redirected.
    pub fn trusted(&self, path: &Path) -> Option<PathBuf> {
        let real = Some(path)
            .filter(|path| path.is_absolute())
            .map(|path| self.host.paths.resolve(path))?;
        let is_clean = real.entry.is_ok()
            && self.planted(&real).is_none()
            && !self.writable.contains(&real.path);
        Some(real.path).filter(|path| is_clean && self.holder(path).is_none())
    }

    /// The first link on the way that a jail could have made, and that leads out of its reach.
    pub fn planted<'r>(&self, resolved: &'r Resolved) -> Option<&'r Link> {
        let leads_out = |top: PathBuf| !resolved.path.starts_with(top);
        resolved.links.iter().find(|link| self.holder(&link.path).is_some_and(leads_out))
    }
}
