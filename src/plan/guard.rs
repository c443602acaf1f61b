//! The guard's part in a plan: it decides which of the files that would run outside are read-only.

use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::{context::Context, error::PlanError, grants::Grants, settings_files::SettingsFiles};
use crate::{
    host::git::pointed_to,
    jail::spec::view::{Node, OWN_DIR, View},
    policy::{
        files::{Access, FileRule},
        source::Source,
    },
    sys::read::read_real,
    text::{escaped, quoted},
    workspace::guard::{
        deeper, git_index::Indexes, inputs::GuardedFiles, place::Place,
        redirects::removable_pointers, scan::Scope, start::OtherRuns, tracked::WorkFiles,
    },
    workspace::tree::Tree,
};

pub(super) fn guard(
    context: &Context,
    grants: &mut Grants,
    trees: &[Tree],
    hooks_paths: Vec<PathBuf>,
) -> GuardedFiles {
    let host = context.host;
    let writable = || {
        grants
            .rules
            .iter()
            .chain(&grants.moved)
            .filter(|rule| rule.access == Access::Write)
            .map(|rule| rule.path.clone())
    };
    let is_dir = |path: &PathBuf| {
        host.paths.entry(path).is_ok_and(|entry| entry.kind == FileType::Directory)
    };
    let scope =
        Scope { roots: writable().filter(is_dir).collect(), hooks_paths, home: host.home.clone() };
    let exempt: Vec<_> =
        writable().filter(|path| path.parent().is_some_and(|parent| scope.holds(parent))).collect();
    let mut indexes = Indexes::default();
    let scan = scope.scan(&host.paths, &deeper::entries(trees), &|_| true, &mut |dir, top| {
        indexes.nested(dir, top, &[])
    });

    let (state_dir, roots) = (&context.taint.state_dir, scope.root_list());
    let others = OtherRuns::read(state_dir, context.storage, &context.workspace.source);
    let mode = &context.policy.guard_tracked;
    let work_files =
        WorkFiles::sort(&scan, &roots, &exempt, mode.value, &|path| others.earlier(path));
    let places =
        Vec::from_iter(scan.work_trees.union(&scope.roots).map(|it| Place::at(it, &roots)));
    let in_place = places.iter().filter(|place| !context.workspace.is_in_draft(&place.top));
    let in_place = Vec::from_iter(in_place.cloned());
    grants.warnings.extend(others.reminders(state_dir, &in_place));

    let pointers = removable_pointers(&scope, &scan);
    let of_git = scan.found.iter().filter(|it| it.is_exposed && !scan.is_in_work_tree(it));
    let of_git = of_git.filter(|found| !pointers.contains_key(&found.path));
    let source = Source::built_in("the guard, as it runs outside");
    for path in of_git.map(|found| &found.path).chain(&work_files.read_only) {
        grants.rules.add(FileRule::new(Access::Protect, path, source.clone()));
    }
    // Drain the list, so that the exit check does not blame the jail for these files.
    for file in indexes.unreadable.drain(..).chain(scan.unreadable.iter().cloned()) {
        grants.warnings.push(format!(
            "{} cannot be parsed, so the hooks and repositories that it names are NOT guarded, and no secret in it is masked; see whether git can read it",
            escaped(&file)
        ));
    }
    GuardedFiles {
        scope,
        scan,
        indexes,
        work_files,
        pointers,
        places,
        exempt,
        ..GuardedFiles::default()
    }
}

/// Refuses to go on where a directory's mode may have hidden something that needs a mask or a rule.
pub(super) fn check_modes(
    context: &Context,
    grants: &Grants,
    scope: &Scope,
) -> Result<(), PlanError> {
    let (paths, owner) = (&context.host.paths, context.identity.outside.uid);
    let unlisted =
        grants.closed.iter().filter(|dir| paths.entry(dir).is_ok_and(|entry| entry.uid == owner));
    let is_writable = |dir: &PathBuf| {
        scope.holds(dir) && grants.rules.decide(dir).is_none_or(|rule| rule.access == Access::Write)
    };
    match paths.closed(owner).into_iter().chain(unlisted.cloned()).find(is_writable) {
        Some(dir) => {
            let problem = format!(
                "has permissions that keep its contents from being checked; run `chmod u+rx {0}`, or add --hide {0}",
                quoted(&dir)
            );
            Err(PlanError::rule(&Source::built_in("the guard"), &dir, problem))
        }
        None => Ok(()),
    }
}

/// Warns if an enclosing project has rules. A jail can create `.git` in a subdirectory, which makes
/// that a separate project without them.
pub(super) fn note_outer_rules(context: &Context, grants: &mut Grants) {
    let outer =
        context.workspace.at.ancestors().skip(1).filter(|dir| context.taint.was_writable_root(dir));
    let files = outer
        .map(|dir| dir.join(crate::config::project::NAME))
        .filter(|file| context.host.paths.entry(file).is_ok());
    grants.warnings.extend(files.map(|file| {
        format!(
            "the rules in {} are NOT in force, as the project is {}; --project-dir chooses another",
            escaped(&file),
            escaped(&context.workspace.at)
        )
    }));
}

/// Points the repository's other work trees at a placeholder. Git would otherwise prune them,
/// because it cannot see them in the jail.
pub(super) fn keep_work_trees(context: &Context, view: &mut View, guarded: &GuardedFiles) {
    let stand_in = format!("{OWN_DIR}/outside-the-jail/.git");
    for file in guarded
        .scan
        .git_dirs
        .iter()
        .filter(|dir| dir.parent().is_some_and(|dir| dir.ends_with("worktrees")))
        .map(|dir| dir.join("gitdir"))
    {
        let is_known = |tree: PathBuf| {
            guarded.scope.holds(&tree)
                || context.host.paths.resolve(&tree).path == context.workspace.at.join(".git")
        };
        if pointed_to(&file, "").is_some_and(|tree| !is_known(tree)) {
            view.put(&stand_in, Node::Generated(Vec::new()));
            view.cover(&file, stand_in.clone().into());
        }
    }
}

/// Gives the jail its own copy of each guarded file in which an agent saves approvals.
pub(super) fn copy_approvals(context: &Context, view: &mut View, grants: &Grants) -> SettingsFiles {
    let mut copies = Vec::new();
    for approvals in context.policy.agents.iter().filter_map(|agent| agent.approvals.as_ref()) {
        let path = context.workspace.at.join(&approvals.from);
        if let Some(content) =
            grants.is_guarded(&path).then(|| read_real(&path, 1 << 20).ok()).flatten()
        {
            let stored = Path::new("copies").join(&approvals.from);
            let source = context.taint.state_dir.join(&context.storage.project).join(&stored);
            view.put(path, Node::Host { source, access: Access::Write });
            copies.push((stored, content));
        }
    }
    copies
}
