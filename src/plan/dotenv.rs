//! Masks the secrets in the project's `.env` files.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use super::{context::Context, grants::Grants};
use crate::{
    jail::spec::view::View,
    policy::{Backend, dotenv, files::Access},
    sys::read::read_real,
    text::{escaped, quoted},
    workspace::tree::Tree,
};

/// Returns the files that were masked.
pub(super) fn mask_all(
    context: &Context,
    view: &mut View,
    grants: &mut Grants,
    trees: &[Tree],
) -> Vec<PathBuf> {
    let top = &context.workspace.source;
    let found = trees.iter().filter(|tree| tree.root == *top).flat_map(|tree| &tree.found);
    let masked: Vec<_> = found
        .filter(|found| found.path.file_name().is_some_and(dotenv::is_named))
        .filter_map(|found| mask(context, view, grants, &top.join(&found.path)))
        .collect();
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
            dotenv::masked_whole()
        }
        read => dotenv::masked(spelled.file_name()?, &read.ok()?)?,
    };
    view.cover(&path, content);
    Some(path)
}
