//! Which paths of a project a run's `hide` rules cover, compiled for many questions.

use std::path::{Path, PathBuf};

use crate::{
    host::Host,
    policy::{
        Policy,
        files::Access,
        path_pattern::{Matcher, PatternRule},
    },
};

pub struct Hidden {
    project: PathBuf,
    /// Each rule's real base, and its pattern below that.
    rules: Vec<(PathBuf, Option<Matcher>)>,
    /// The real paths in the project that are granted by name.
    grants: Vec<PathBuf>,
}

impl Hidden {
    /// `recorded` are further rules, as a run's record spells them.
    pub fn new(host: &Host, policy: &Policy, project: &Path, recorded: &[String]) -> Self {
        let real = |path: &Path| host.paths.resolve(path).path;
        let rule = |text| PatternRule::new(Access::Hide, project, Path::new(text), <_>::default());
        let recorded_rules = Vec::from_iter(recorded.iter().map(rule));
        let patterns = (policy.patterns.iter().chain(&recorded_rules))
            .filter(|rule| rule.access == Access::Hide)
            .map(|rule| (real(&rule.base), Some(rule.matcher())));
        let literal = (policy.files.iter().filter(|rule| rule.access == Access::Hide))
            .map(|rule| rule.path.as_path())
            .chain(recorded.iter().map(Path::new))
            .map(|path| (real(path), None));
        let is_near =
            |(base, _): &(PathBuf, _)| base.starts_with(project) || project.starts_with(base);
        let grants = policy.files.iter().filter(|rule| !rule.access.restricts());
        let grants = grants.map(|rule| real(&rule.path)).filter(|path| path.starts_with(project));
        Self {
            project: project.into(),
            rules: patterns.chain(literal).filter(is_near).collect(),
            grants: grants.collect(),
        }
    }

    /// `path` is relative to the project. A grant lifts the rules on the directories above it.
    pub fn covers(&self, path: &Path) -> bool {
        if self.rules.is_empty() {
            return false;
        }
        let path = self.project.join(path);
        let grants = self.grants.iter().filter(|grant| path.starts_with(grant));
        let above_grant = grants.max().unwrap_or(&self.project).parent();
        self.rules.iter().any(|(base, pattern)| {
            let covers = |path: &Path| {
                let rest = path.strip_prefix(base);
                rest.is_ok_and(|rest| pattern.as_ref().is_none_or(|pattern| pattern.covers(rest)))
            };
            covers(&path) && !above_grant.is_some_and(covers)
        })
    }

    /// The highest hidden directory above `path`, in which even names are hidden.
    pub fn directory_over<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        let hidden = path.ancestors().take_while(|dir| self.covers(dir));
        hidden.skip(1).filter(|dir| !dir.as_os_str().is_empty()).last()
    }
}
