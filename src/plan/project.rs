//! What the project itself needs: its guarded files protected, its `.env` files masked, and a word
//! on links that lead out of the view.

use std::{
    ffi::{OsStr, OsString},
    io::ErrorKind,
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use rustix::{
    fs::{FileType, Mode, OFlags, RawDir},
    io::Errno,
};

use super::{
    Context, OWN_DIR, PlanError,
    grants::Grants,
    restrictions::Restrictions,
    settings::Files,
    view::{Node, View},
};
use crate::{
    host::{
        git::pointed_to,
        survey::{Scope, Survey},
    },
    policy::{
        Backend, dotenv,
        files::{Access, FileRule},
        source::Source,
    },
    state::staged::Indexes,
    sys::read::read_real,
    text::{quoted, shown},
};

/// How many entries are read in the search for `.env` files: at the top, and in all directories there.
const TOP_BUDGET: usize = 512;
const BELOW_BUDGET: usize = 384;
/// What opening a directory counts as.
const DIRECTORY_COST: usize = 8;
const NAMED_LINKS: usize = 5;

/// What the guard starts from.
#[derive(Default)]
pub struct Guarded {
    pub scope: Scope,
    pub survey: Survey,
    pub indexes: Indexes,
    /// Paths in the writable trees that the user granted by name.
    pub lifted: Vec<PathBuf>,
    pub restrictions: Restrictions,
    /// The `protect` rules whose path is missing, and is moved aside if it appears.
    pub missing: Vec<FileRule>,
}

pub(super) fn guard(
    context: &Context,
    grants: &mut Grants,
    hooks_path: Option<PathBuf>,
) -> Guarded {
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
        Scope { roots: writable().filter(is_dir).collect(), hooks_path, home: host.home.clone() };
    let lifted =
        writable().filter(|path| path.parent().is_some_and(|parent| scope.holds(parent))).collect();
    let mut indexes = Indexes::default();
    let survey =
        scope.survey(&host.paths, &|_| true, &mut |git_dir, top| indexes.nested(git_dir, top, &[]));
    let exposed = survey.found.iter().filter(|found| found.is_exposed).map(|found| &found.path);
    let source = Source::built_in("the guard, as it runs outside");
    for path in exposed {
        grants.rules.add(FileRule::new(Access::Protect, path, source.clone()));
    }
    // Taken out, or the check at exit would blame the jail for them.
    for file in indexes.unreadable.drain(..).chain(survey.unreadable.iter().cloned()) {
        grants.warnings.push(format!(
            "{} cannot be parsed, so the hooks and repositories that it names are NOT guarded, and no secret in it is masked; see whether git can read it",
            shown(&file)
        ));
    }
    Guarded { scope, survey, indexes, lifted, ..Guarded::default() }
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

/// A jail can make a `.git` in a subdirectory, which is then a project of its own.
pub(super) fn note_outer_rules(context: &Context, grants: &mut Grants) {
    let outer = context
        .workspace
        .source
        .ancestors()
        .skip(1)
        .filter(|dir| context.taint.was_writable_root(dir));
    let files = outer
        .map(|dir| dir.join(crate::config::project::NAME))
        .filter(|file| context.host.paths.entry(file).is_ok());
    grants.warnings.extend(files.map(|file| {
        format!(
            "the rules in {} are NOT in force, as the project is {}; --project-dir chooses another",
            shown(&file),
            shown(&context.workspace.source)
        )
    }));
}

/// Git would prune the repository's other work trees, which it cannot see, so it is shown a stand-in.
pub(super) fn keep_work_trees(context: &Context, view: &mut View, guarded: &Guarded) {
    let stand_in = format!("{OWN_DIR}/outside-the-jail/.git");
    for file in guarded
        .survey
        .git_dirs
        .iter()
        .filter(|dir| dir.parent().is_some_and(|dir| dir.ends_with("worktrees")))
        .map(|dir| dir.join("gitdir"))
    {
        let is_known = |tree: PathBuf| {
            guarded.scope.holds(&tree)
                || context.host.paths.resolve(&tree).path == context.workspace.source.join(".git")
        };
        if pointed_to(&file, "").is_some_and(|tree| !is_known(tree)) {
            view.put(&stand_in, Node::Generated(Vec::new()));
            view.cover(&file, stand_in.clone().into());
        }
    }
}

/// Gives the jail its own copy of each guarded file in which an agent saves approvals.
pub(super) fn copy_approvals(context: &Context, view: &mut View, grants: &Grants) -> Files {
    let mut copies = Vec::new();
    for approvals in context.policy.agents.iter().filter_map(|agent| agent.approvals.as_ref()) {
        let path = context.workspace.source.join(&approvals.from);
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

/// Looks at the project's top two levels. Returns the files that were masked.
pub(super) fn inspect(context: &Context, view: &mut View, grants: &mut Grants) -> Vec<PathBuf> {
    let top = &context.workspace.source;
    let (mut budget, mut candidates, mut links) = (BELOW_BUDGET, Vec::new(), Vec::new());
    let listing = list(top, &mut TOP_BUDGET.clone(), &mut grants.closed);
    for (name, kind) in &listing {
        let path = top.join(name);
        // Some file systems do not tell the kind in a listing.
        let kind = if *kind == FileType::Unknown {
            context.host.paths.entry(&path).map_or(*kind, |entry| entry.kind)
        } else {
            *kind
        };
        if kind == FileType::Directory && name != ".git" && name != "node_modules" && budget > 0 {
            budget = budget.saturating_sub(DIRECTORY_COST);
            let mut share = budget.min(BELOW_BUDGET / 4);
            budget -= share;
            let names = list(&path, &mut share, &mut grants.closed)
                .into_iter()
                .map(|(name, _)| name)
                .filter(|name| dotenv::is_named(name));
            candidates.extend(
                names.chain((share == 0).then(|| ".env".into())).map(|name| path.join(name)),
            );
            budget += share;
        } else if kind == FileType::Symlink {
            links.push(path.clone());
        }
        candidates.extend(dotenv::is_named(name).then_some(path));
    }
    candidates.extend((listing.len() >= TOP_BUDGET).then(|| top.join(".env")));
    grants.notices.extend(
        links
            .iter()
            .filter_map(|link| leads_out(view, grants, link))
            .take(NAMED_LINKS)
            .collect::<Vec<_>>(),
    );
    candidates.sort();
    candidates.dedup();
    let masked: Vec<_> =
        candidates.iter().filter_map(|path| mask(context, view, grants, path)).collect();
    // The Landlock backend mounts no mask, and warns of that instead.
    if let Some(first) =
        masked.first().filter(|_| context.policy.backend.value == Backend::Namespaces)
    {
        let names: Vec<_> = masked
            .iter()
            .map(|path| shown(path.strip_prefix(top).unwrap_or(path)).to_string())
            .collect();
        let first = first.strip_prefix(&context.host.directory).unwrap_or(first);
        grants.notices.push(format!(
            "the secrets in {} are masked; --read {} would show them",
            names.join(", "),
            quoted(first)
        ));
    }
    masked
}

/// Reads in small steps, so that a huge directory costs no more than the budget.
fn list(dir: &Path, budget: &mut usize, closed: &mut Vec<PathBuf>) -> Vec<(OsString, FileType)> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let (mut buffer, mut entries) = ([MaybeUninit::uninit(); 2048], Vec::new());
    let Ok(fd) = rustix::fs::open(dir, flags, Mode::empty())
        .inspect_err(|error| closed.extend((*error == Errno::ACCESS).then(|| dir.into())))
    else {
        return entries;
    };
    let mut listing = RawDir::new(fd, &mut buffer);
    while *budget > 0
        && let Some(Ok(entry)) = listing.next()
    {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            *budget -= 1;
            entries.push((name.into(), entry.file_type()));
        }
    }
    entries
}

fn mask(context: &Context, view: &mut View, grants: &Grants, spelled: &Path) -> Option<PathBuf> {
    let path = context.host.paths.resolve(spelled).path;
    let rule = grants.rules.decide(&path).filter(|rule| {
        rule.access != Access::Hide && path.starts_with(&context.workspace.source)
    })?;
    if rule.path == path && !rule.access.restricts() {
        return None;
    }
    let content = match read_real(&path, 1 << 20) {
        // A jail can take the permission away in one run, and give it back in the next.
        Err(error)
            if matches!(error.kind(), ErrorKind::FileTooLarge | ErrorKind::PermissionDenied)
                && context.host.paths.entry(&path).is_ok_and(|entry| entry.kind.is_file()) =>
        {
            Vec::new()
        }
        read => dotenv::masked(spelled.file_name()?, &String::from_utf8_lossy(&read.ok()?))?.into(),
    };
    view.cover(&path, content);
    Some(path)
}

/// Goes by the link's text alone. Its target may lie on a stalled mount.
fn leads_out(view: &View, grants: &Grants, link: &Path) -> Option<String> {
    let mut target = PathBuf::new();
    for part in link.with_file_name(std::fs::read_link(link).ok()?).components() {
        match part {
            Component::ParentDir => drop(target.pop()),
            part => target.push(part),
        }
    }
    let is_spelling = grants.links.iter().any(|link| target.starts_with(&link.path));
    let is_own =
        matches!(view.holder(&target).1, Node::Proc | Node::Sys) || target.starts_with("/dev");
    (grants.rules.decide(&target).is_none() && !is_spelling && !is_own).then(|| {
        format!(
            "{} leads out of the jail's view; --read {} would show it",
            shown(link.file_name().unwrap_or_default()),
            quoted(&target)
        )
    })
}
