//! The temporary directories of a Slurm job's jail, which are on the node's disk.

use std::{
    borrow::Cow,
    path::{Path, PathBuf},
};

use super::{
    context::Context,
    grants::Grants,
    slurm::ranks_dir,
    system::{runtime_dir, stand_in},
};
use crate::{
    host::paths::Resolved,
    jail::spec::view::{Node, View},
    policy::{
        files::{Access, FileRule, FileRules},
        limits::Limit,
        source::Source,
    },
    state::scratch::Scratch,
};

/// Returns the host's directories that the supervisor has to make, and to remove at the end.
pub(super) fn add(
    context: &Context,
    view: &mut View,
    grants: &mut Grants,
    id: &str,
) -> Vec<PathBuf> {
    let Some(dirs) = &context.policy.slurm.on_node else { return Vec::new() };
    let mut made = Vec::new();
    // That limit is the size of the file system in memory.
    if !context.policy.limits.contains_key(&Limit::Tmp) {
        let parent = context.host.paths.resolve(&ranks_dir(context.identity.outside.uid)).path;
        for (path, suffix) in [("/tmp", "tmp"), ("/var/tmp", "var")] {
            let source = Scratch::path_in(&parent, &format!("{id}.{suffix}"));
            view.put(path, Node::Private { source: source.clone() });
            made.push(source);
        }
    }
    for (Resolved { path, links, .. }, access) in of_job(context, &grants.rules) {
        view.put(&path, Node::Host { source: path.clone(), access });
        grants.links.extend(links);
    }
    made.extend(
        dirs.private.iter().filter_map(|path| stand_in(context, view, &grants.rules, path, id)),
    );
    made
}

/// The site's directories for this job that the rules let the jail see, and what it may do in each.
fn of_job(context: &Context, rules: &FileRules) -> Vec<(Resolved, Access)> {
    let paths = context.policy.slurm.on_node.iter().flat_map(|dirs| &dirs.of_job);
    let shown = paths.map(|path| context.host.paths.resolve(path)).filter(|resolved| {
        rules.decide(&resolved.path).is_none_or(|rule| rule.access == Access::Read)
            && context.taint.untrusted_link(resolved).is_none()
    });
    let with_access = |resolved: Resolved| {
        let is_protected = rules.over(&resolved.path).any(|rule| rule.access == Access::Protect);
        (resolved, if is_protected { Access::Read } else { Access::Write })
    };
    shown.map(with_access).collect()
}

/// `rules` with a grant of each of those directories, so that restrictions take effect in them. The plan
/// does not keep these grants: the guard passes them over, and the state directory gains nothing for each job.
pub(super) fn with_job_dirs<'a>(context: &Context, rules: &'a FileRules) -> Cow<'a, FileRules> {
    let mut all = Cow::Borrowed(rules);
    for (resolved, access) in of_job(context, rules) {
        all.to_mut().add(FileRule::new(access, resolved.path, Source::user("the job's scratch")));
    }
    all
}

/// The directories of a finished view in which only this jail makes sockets.
pub(super) fn with_own_sockets(context: &Context, view: &View) -> Vec<PathBuf> {
    let Some(dirs) = &context.policy.slurm.on_node else { return Vec::new() };
    let real = |path: &PathBuf| context.host.paths.resolve(path).path;
    let of_job = Vec::from_iter(dirs.of_job.iter().map(real));
    let is_own = |dir: &PathBuf| {
        let is_hosts = |path: &Path, node: &Node| {
            matches!(node, Node::Host { .. }) && !of_job.iter().any(|own| own == path)
        };
        let (holder, above) = view.holder(dir);
        !is_hosts(holder, above) && !view.below(dir).any(|(path, node)| is_hosts(path, node))
    };
    let fixed = ["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from).into_iter();
    let all = fixed.chain([runtime_dir(context)]).chain(dirs.private.iter().map(real));
    all.chain(of_job.iter().cloned()).filter(is_own).collect()
}
