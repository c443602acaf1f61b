//! The temporary directories of a Slurm job's jail, which are on the node's disk.

use std::path::{Path, PathBuf};

use super::{
    context::Context,
    grants::Grants,
    slurm::ranks_dir,
    system::{runtime_dir, stand_in},
};
use crate::{
    jail::spec::view::{Node, View},
    policy::{files::Access, limits::Limit},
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
    // These end with the job, so they are no grants: the guard passes them over, and the state
    // directory gains nothing for each. Restrictions on and in them still hold.
    for resolved in dirs.of_job.iter().map(|path| context.host.paths.resolve(path)) {
        let rule = grants.rules.decide(&resolved.path);
        if rule.is_none_or(|rule| rule.access == Access::Read)
            && context.taint.untrusted_link(&resolved).is_none()
        {
            let source = resolved.path.clone();
            view.put(resolved.path, Node::Host { source, access: Access::Write });
            grants.links.extend(resolved.links);
        }
    }
    made.extend(
        dirs.private.iter().filter_map(|path| stand_in(context, view, &grants.rules, path, id)),
    );
    made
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
