//! Looks through the project's top two levels, and masks the secrets in the `.env` files there.
//! The same listing finds the links that lead out of the jail's view.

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

use super::{context::Context, grants::Grants};
use crate::{
    jail::spec::view::{Node, View},
    policy::{Backend, dotenv, files::Access},
    sys::read::read_real,
    text::{escaped, quoted},
};

/// How many entries are read in the search for `.env` files: at the top, and in all directories there.
const TOP_BUDGET: usize = 512;
const BELOW_BUDGET: usize = 384;
/// How many entries of the budget it costs to open a directory.
const DIRECTORY_COST: usize = 8;
const NAMED_LINKS: usize = 5;

/// Returns the files that were masked.
pub(super) fn mask_all(context: &Context, view: &mut View, grants: &mut Grants) -> Vec<PathBuf> {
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
            .map(|path| escaped(path.strip_prefix(top).unwrap_or(path)).to_string())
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
        // Mask an unreadable file whole: a jail can remove the read permission in one run and
        // restore it in the next.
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

/// A notice if the link leads out of the jail's view. The target is not looked up, as it may be on
/// a stalled mount.
fn leads_out(view: &View, grants: &Grants, link: &Path) -> Option<String> {
    let mut target = PathBuf::new();
    for part in link.with_file_name(std::fs::read_link(link).ok()?).components() {
        match part {
            Component::ParentDir => {
                target.pop();
            }
            part => target.push(part),
        }
    }
    let is_spelling = grants.links.iter().any(|link| target.starts_with(&link.path));
    let is_own =
        matches!(view.holder(&target).1, Node::Proc | Node::Sys) || target.starts_with("/dev");
    (grants.rules.decide(&target).is_none() && !is_spelling && !is_own).then(|| {
        format!(
            "{} leads out of the jail's view; --read {} would show it",
            escaped(link.file_name().unwrap_or_default()),
            quoted(&target)
        )
    })
}
