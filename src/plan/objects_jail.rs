//! The small jail in which git unpacks a repository's objects. It has the system's software and
//! those objects, read-only. It has no network, and none of the repository's settings or refs.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use super::{data::Plan, error::PlanError};
use crate::{
    host::{
        DEFAULT_PATH, Host,
        project::{Project, too_wide},
    },
    jail::spec::{
        command::Command,
        namespaces::{Identity, NamespaceSpec},
        view::{Node, View},
    },
    policy::{Backend, files::Access, network::Mode},
    workspace::objects::ObjectsJail,
};

/// Where git, its loader and its libraries may be.
const SOFTWARE: [&str; 8] =
    ["/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/opt", "/nix/store", "/gnu/store"];

impl NamespaceSpec {
    /// Seccomp closes the network, as making a namespace for it would take longer than git does.
    pub fn for_objects(host: &Host, work_tree: &Project, backend: Backend) -> Self {
        Self {
            identity: Identity::of(host, work_tree),
            has_namespaces: backend == Backend::Namespaces,
            network: Mode::None,
            has_own_network: false,
        }
    }
}

impl Plan {
    /// `git_dir` is the real path of an empty repository of ours, which borrows the objects, or
    /// of the jail's scratch directory.
    pub fn for_objects(
        host: &Host,
        namespaces: &NamespaceSpec,
        jail: &ObjectsJail,
        git_dir: &Path,
    ) -> Result<Self, PlanError> {
        let mut view = View::default();
        let real_git = host.paths.resolve(&jail.git).path;
        let prefix = real_git.ancestors().nth(2).filter(|dir| too_wide(host, dir).is_none());
        let software = SOFTWARE.iter().map(Path::new).chain(prefix).chain([&*jail.git]);
        for real in software.map(|path| host.paths.resolve(path)).filter(|it| it.entry.is_ok()) {
            // Landlock follows the host's own links.
            for link in real.links.iter().filter(|_| namespaces.has_namespaces) {
                if view.shown_at(&link.path).is_none() {
                    view.put(&link.path, Node::Link(link.target.clone()));
                }
            }
            show(&mut view, &real.path, Access::Read);
        }
        if namespaces.has_namespaces {
            view.put("/proc", Node::Proc);
        }
        show(&mut view, "/dev/null".as_ref(), Access::Device);
        show(&mut view, git_dir, if jail.scratch.is_some() { Access::Write } else { Access::Read });
        // These are not resolved: a link that a jail has put on the way since must stop the launch.
        jail.object_dirs.iter().for_each(|dir| show(&mut view, dir, Access::Read));

        let mut variables = vec![
            ("PATH", DEFAULT_PATH.into()),
            ("GIT_ALTERNATE_OBJECT_DIRECTORIES", path_list(&jail.object_dirs)),
            ("GIT_CONFIG_NOSYSTEM", "1".into()),
        ];
        let (arguments, directory) = if jail.scratch.is_some() {
            // git names its temporary files by it.
            show(&mut view, "/dev/urandom".as_ref(), Access::Device);
            variables.push(("GIT_DIR", git_dir.join("git").into()));
            (jail.arguments.clone(), git_dir.join("tree"))
        } else {
            // A small object can unpack to any size.
            variables.extend([("GIT_DIR", git_dir.into()), ("GIT_ALLOC_LIMIT", "256m".into())]);
            (vec!["cat-file".into(), "--batch".into()], git_dir.into())
        };
        let arguments = arguments.into_iter().map(Into::into);
        let command = Command {
            arguments: [jail.git.clone().into()].into_iter().chain(arguments).collect(),
            environment: variables.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            directory,
        };
        Self::without_project(namespaces, view, command)
    }
}

fn show(view: &mut View, path: &Path, access: Access) {
    if view.shown_at(path).is_none() {
        view.put(path, Node::Host { source: path.into(), access });
    }
}

/// Quotes each path as git expects, since it may hold a colon.
fn path_list(paths: &[PathBuf]) -> OsString {
    let quote = |path: &PathBuf| {
        let bytes = path.as_os_str().as_encoded_bytes().iter();
        format!("\"{}\"", String::from_iter(bytes.map(|byte| format!("\\{byte:03o}"))))
    };
    Vec::from_iter(paths.iter().map(quote)).join(":").into()
}
