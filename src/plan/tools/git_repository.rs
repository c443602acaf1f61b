//! Gives the jail its own copies of each repository's settings and hooks.
//!
//! The guard has made all of them read-only. That stays where no copy can be given.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use rustix::{fs::FileType, io::Errno};

use crate::{
    host::git::config,
    jail::spec::view::{Node, OWN_DIR, View},
    plan::{context::Context, grants::Grants},
    policy::files::{Access, FileRule},
    state::project_id,
    sys::dir::Dir,
    workspace::{
        guard::{inputs::GuardedFiles, scan::Kind},
        private_git::{
            hook_files::{can_copy, is_tracked},
            inputs::{PrivateFiles, SETTINGS_NAME, copy_dir},
            keys::less_secrets,
            locked_file::SettingsFile,
        },
    },
};

struct Planner<'a> {
    context: &'a Context<'a>,
    grants: &'a Grants,
    guarded: &'a GuardedFiles,
}

/// Call it when the rules are complete and the masks are in the view.
pub fn make_private(
    context: &Context,
    view: &mut View,
    grants: &Grants,
    guarded: &GuardedFiles,
    can_mount: bool,
) -> PrivateFiles {
    let planner = Planner { context, grants, guarded };
    let mut private = PrivateFiles::default();
    for path in planner.found(Kind::GitConfig) {
        // bubblewrap remounts each mount by its path, and fails on one that is a link.
        if can_mount && !context.policy.is_nested() && planner.can_copy_settings(path) {
            let inside = Path::new(OWN_DIR).join("git").join(project_id(path));
            view.cover_with_link(path, &inside.join(SETTINGS_NAME));
            view.put(inside, Node::Private { source: planner.copy_of(path) });
            private.settings.push(path.into());
        } else if grants.rules.decide(path).is_some_and(|rule| rule.access == Access::Protect) {
            hide_secrets(view, path);
        }
    }
    if !can_mount {
        return private;
    }
    let guarded_hooks = planner.found(Kind::Hooks).into_iter().filter(|dir| grants.is_guarded(dir));
    let husky = planner.husky_dirs();
    for dir in BTreeSet::from_iter(guarded_hooks.chain(husky.iter().map(PathBuf::as_path))) {
        match context.host.paths.entry(dir).map(|entry| entry.kind) {
            _ if private.hooks.iter().any(|above| dir.starts_with(above)) => {}
            Ok(FileType::Directory) if planner.can_copy_hooks(view, dir) => {
                view.cover_with_dir(dir, &planner.copy_of(dir));
                private.hooks.push(dir.into());
            }
            Err(Errno::NOENT) if planner.is_writable(dir) => private.missing_hooks.push(dir.into()),
            _ => {}
        }
    }
    private
}

/// Covers a settings file with a read-only copy, if it holds secrets.
fn hide_secrets(view: &mut View, path: &Path) {
    let settings = config::read(path).unwrap_or_default();
    let shown = less_secrets(&settings);
    if shown != settings {
        view.cover(path, config::write(&shown).into());
    }
}

impl Planner<'_> {
    fn found(&self, kind: Kind) -> BTreeSet<&Path> {
        let found = self.guarded.scan.found.iter().filter(|it| it.kind == kind && it.is_exposed);
        found.map(|found| found.path.as_path()).collect()
    }

    fn copy_of(&self, real: &Path) -> PathBuf {
        self.context.taint.state_dir.join(copy_dir(self.context.storage, real))
    }

    fn is_writable(&self, path: &Path) -> bool {
        self.grants.rules.decide(path).is_some_and(|rule| rule.access == Access::Write)
    }

    /// Whether the jail could write here but for the guard, and no rule of the user's names this
    /// path or one below it.
    fn is_left_to_the_guard(&self, path: &Path) -> bool {
        let rules = &self.grants.rules;
        let mut below = rules.below(path).flat_map(|(_, rules)| rules);
        let is_guards =
            |rule: &FileRule| rule.access == Access::Protect && rule.source.is_built_in();
        let mut above = path.ancestors().skip(1).filter_map(|dir| rules.decide(dir));
        below.all(is_guards)
            && above.find(|rule| !is_guards(rule)).is_some_and(|rule| rule.access == Access::Write)
    }

    /// An included file stays read-only: the project may track it, and git never writes it.
    fn can_copy_settings(&self, path: &Path) -> bool {
        let Some((dir, name)) = path.parent().zip(path.file_name()) else { return false };
        (name == "config" || name == "config.worktree")
            && self.guarded.scan.git_dirs.contains(dir)
            && self.is_writable(dir)
            && self.grants.is_guarded(path)
            && self.is_left_to_the_guard(path)
            && Dir::real(dir).and_then(|dir| SettingsFile::read(&dir, name)).is_ok()
    }

    /// husky's `_` directories, present or not. husky 8 writes there without naming it as the hooks path.
    fn husky_dirs(&self) -> BTreeSet<PathBuf> {
        let found = self.guarded.scan.found.iter().flat_map(|found| found.path.ancestors());
        let at_top = self.context.workspace.at.join(".husky");
        let dirs = found.filter(|dir| dir.ends_with(".husky")).chain([at_top.as_path()]);
        dirs.filter(|dir| !self.guarded.exempt.iter().any(|exempt| exempt == dir))
            .map(|dir| dir.join("_"))
            .filter(|dir| self.context.host.paths.resolve(dir).links.is_empty())
            .filter(|dir| self.is_left_to_the_guard(dir))
            .collect()
    }

    fn can_copy_hooks(&self, view: &View, dir: &Path) -> bool {
        let git_dirs = &self.guarded.scan.git_dirs;
        let is_in_git_dir =
            dir.ends_with("hooks") && dir.parent().is_some_and(|it| git_dirs.contains(it));
        self.is_left_to_the_guard(dir)
            // A copy would hold what a mask covers.
            && view.below(dir).next().is_none()
            && git_dirs.iter().all(|git_dir| !git_dir.starts_with(dir))
            && (is_in_git_dir || !is_tracked(dir, &|path| self.guarded.scope.holds(path)))
            && can_copy(dir, self.context.identity.works_for())
    }
}
