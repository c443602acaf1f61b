//! Places the settings files that we write for a jail, such as its `.gitconfig`.

use std::path::PathBuf;

use super::{context::Context, grants::Grants};
use crate::{
    host::paths::rebased,
    jail::spec::view::{Node, View},
    policy::files::Access,
};

/// Files for the jail, each with its path there.
pub type SettingsFiles = Vec<(PathBuf, Vec<u8>)>;

/// Puts each file where the jail will find it. Those in private storage are returned, with paths
/// relative to the project's storage, so that the jail can edit them.
pub(super) fn place(
    context: &Context,
    view: &mut View,
    grants: &Grants,
    files: SettingsFiles,
) -> SettingsFiles {
    let Context { host, home, taint, storage, .. } = context;
    let own = taint.state_dir.join(&storage.shared);
    let mut copies = Vec::new();
    for (path, content) in files {
        let path = rebased(&path, &host.home, home).unwrap_or(path);
        let rule = grants.rules.decide(&path);
        // Leave the file alone if a rule of the user's hides or grants the real one.
        if rule.is_some_and(|rule| {
            !rule.source.is_built_in() && (rule.access != Access::Read || rule.path == path)
        }) {
            continue;
        }
        // A pattern leaves no rule on a match that is out of view anyway.
        if rule.is_none_or(|rule| rule.access == Access::Hide) && context.is_hidden_by_user(&path) {
            continue;
        }
        // A grant of the home itself replaces the private one, so a copy there would cover nothing.
        let is_shown = rule.is_some_and(|rule| {
            rule.access == Access::Read && (rule.path == *home || !home.starts_with(&rule.path))
        });
        let stored = match view.holder(&path) {
            (mount, Node::Private { source }) if !is_shown => rebased(&path, mount, source),
            _ => None,
        };
        match stored.as_ref().and_then(|stored| stored.strip_prefix(&own).ok()) {
            Some(relative) => copies.push((relative.into(), content)),
            None => view.put(path, Node::Generated(content)),
        }
    }
    copies
}
