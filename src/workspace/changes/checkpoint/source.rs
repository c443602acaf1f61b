//! What is to be captured.

use std::path::{Path, PathBuf};

use crate::{
    host::{Host, git::config, project::common_git_dir},
    policy::{
        Policy,
        files::Access,
        path_pattern::PatternRule,
        source::{self, Authority},
    },
    sys::read::read_real,
};

#[derive(Clone, Debug, Default)]
pub struct Source {
    /// A real path.
    pub root: PathBuf,
    /// The git directory that a linked work tree shares with the others.
    pub common_git: Option<PathBuf>,
    /// The user's own ignore rules, which apply in every repository.
    pub user_ignore: String,
    /// Relative paths that are only borrowed, and are left out.
    pub skip: Vec<PathBuf>,
    /// Relative paths that no jail sees, and that are therefore not copied.
    pub hidden: Vec<PathBuf>,
    pub hidden_patterns: Vec<PatternRule>,
    /// Whether a jail is at work in it.
    pub is_in_use: bool,
}

impl Source {
    pub fn directory(root: &Path) -> Self {
        Self { root: root.into(), ..Self::default() }
    }

    pub fn project(host: &Host, project: &Path) -> Self {
        let common_git = common_git_dir(host, project).filter(|dir| !dir.starts_with(project));
        Self { common_git, user_ignore: user_ignore(host), ..Self::directory(project) }
    }

    /// Leaves out the state directory, and what the user's own rules hide, such as patient data.
    pub fn hiding(mut self, host: &Host, policy: &Policy) -> Self {
        let real = |path: &Path| host.paths.resolve(path).path;
        let is_granted_below = |path: &Path| {
            policy
                .files
                .iter()
                .any(|rule| rule.access == Access::Write && real(&rule.path).starts_with(path))
        };
        // An untrusted project's rules do not count, so that it cannot shrink the cover.
        let counts = |access, source: &source::Source| {
            access == Access::Hide
                && matches!(source.authority, Authority::User | Authority::Binding)
        };
        let rules = policy.files.iter().filter(|rule| counts(rule.access, &rule.source));
        let paths = rules.map(|rule| real(&rule.path)).filter(|path| path.starts_with(&self.root));
        let paths = paths.filter(|path| !is_granted_below(path)).chain([real(&policy.state_dir)]);
        let inside = paths.filter_map(|path| Some(path.strip_prefix(&self.root).ok()?.to_owned()));
        self.hidden = inside.collect();
        let patterns = policy.patterns.iter().filter(|rule| counts(rule.access, &rule.source));
        self.hidden_patterns =
            patterns.map(|rule| PatternRule { base: real(&rule.base), ..rule.clone() }).collect();
        self
    }
}

/// Rules that are missed here only make a checkpoint cover more.
fn user_ignore(host: &Host) -> String {
    let in_config =
        host.variable("XDG_CONFIG_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let dir = in_config.unwrap_or_else(|| host.home.join(".config")).join("git");
    let real = |path: &Path| host.paths.resolve(path).path;
    let files = [dir.join("config"), host.home.join(".gitconfig")];
    let mut settings = files.iter().flat_map(|file| config::read(&real(file)).unwrap_or_default());
    let named = settings.rfind(|setting| setting.key == "core.excludesfile");
    let file = named.map_or(dir.join("ignore"), |setting| setting.path(&host.home));
    String::from_utf8_lossy(&read_real(&real(&file), 256 << 10).unwrap_or_default()).into()
}
