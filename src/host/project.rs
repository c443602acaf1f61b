//! Finds the project, and refuses one that would open too much.

use std::path::{Path, PathBuf};

use rustix::{fs::FileType, io::Errno};

use super::{
    Host,
    git::{config, pointed_to},
    paths::Link,
};
use crate::{sys::dir::Owner, text::escaped};

include!(concat!(env!("OUT_DIR"), "/places.rs"));

const REMEDY: &str = "change to a project's directory, or name one with --project-dir";

#[derive(Debug, thiserror::Error)]
pub enum ProjectError {
    #[error("cannot use {} as the project: {}; {REMEDY}", escaped(.0), std::io::Error::from(*.1))]
    Unusable(PathBuf, Errno),
    #[error("{} cannot be the project, because {}; {REMEDY}", escaped(.0), .1)]
    TooWide(PathBuf, &'static str),
}

#[derive(Clone, Debug)]
pub struct Project {
    /// Its real path.
    pub path: PathBuf,
    pub owner: Owner,
    /// The links that were followed to reach it.
    pub links: Vec<Link>,
    /// The draft that lies over it, once a launch has entered one.
    pub draft: Option<ProjectDraft>,
}

/// What planning needs to know about a draft.
#[derive(Clone, Debug, Default)]
pub struct ProjectDraft {
    pub name: String,
    /// `None` if it is yet to be made.
    pub id: Option<String>,
    /// The real path of the copy.
    pub files: PathBuf,
    /// What is the project's own, and read-only. These are relative to the project.
    pub borrowed: Vec<PathBuf>,
    /// Where git's borrowed objects are, likewise.
    pub object_mounts: Vec<PathBuf>,
    /// That of the real project, since a draft has a repository of its own.
    pub main_work_tree: PathBuf,
}

impl Project {
    /// The `named` directory, or else the enclosing work tree, or else the current directory.
    pub fn find(host: &Host, named: Option<&Path>) -> Result<Self, ProjectError> {
        let start = named.map_or_else(|| work_tree(host).into(), |path| host.directory.join(path));
        let found = host.paths.resolve(&start);
        let entry = found.entry.map_err(|errno| ProjectError::Unusable(start.clone(), errno))?;
        if entry.kind != FileType::Directory {
            return Err(ProjectError::Unusable(start, Errno::NOTDIR));
        }
        if let Some(reason) = too_wide(host, &found.path) {
            return Err(ProjectError::TooWide(found.path, reason));
        }
        let owner = Owner { uid: entry.uid, gid: entry.gid };
        Ok(Self { path: found.path, owner, links: found.links, draft: None })
    }
}

/// Looks only for the name `.git`: a jail may have written whatever it holds.
fn work_tree(host: &Host) -> &Path {
    let owner = |path: &Path| host.paths.entry(path).map(|entry| entry.uid).ok();
    // For root, the owner of the current directory counts as the caller.
    let caller = Some(host.accounts.caller.id.uid).filter(|&uid| uid != 0);
    let top = host.directory.ancestors().find(|path| owner(&path.join(".git")).is_some());
    // A colleague's counts if its owner made it a repository, and either shares it or owns the current
    // directory too. Anybody could have left a `.git` in a directory that is open to all.
    let is_colleagues = |top: &Path| {
        let is_shared = || rustix::fs::access(top, rustix::fs::Access::WRITE_OK).is_ok();
        caller.is_some()
            && owner(&top.join(".git")) == owner(top)
            && host.paths.entry(top).is_ok_and(|entry| entry.mode & 0o002 == 0)
            && (owner(top) == owner(&host.directory) || is_shared())
    };
    top.filter(|top| owner(top) == caller.or_else(|| owner(&host.directory)) || is_colleagues(top))
        .filter(|top| too_wide(host, top).is_none())
        .unwrap_or(&host.directory)
}

/// The git directory that the linked work tree at the real path `top` shares with the others.
///
/// A jail can write any `.git` pointer in its own project. So the repository must point back, and it
/// is the one that holds the work tree's entry, whatever the entry's `commondir` says.
pub fn common_git_dir(host: &Host, top: &Path) -> Option<PathBuf> {
    let marker = top.join(".git");
    host.paths.entry(&marker).ok().filter(|entry| entry.kind == FileType::RegularFile)?;
    let own = host.paths.resolve(&pointed_to(&marker, "gitdir: ")?).path;
    let common = own.parent().filter(|dir| dir.ends_with("worktrees"))?.parent()?;
    let points_back = host.paths.resolve(&pointed_to(&own.join("gitdir"), "")?).path == marker;
    points_back.then(|| common.into())
}

/// The git directory of the submodule at the real path `top`, if that points back at it.
pub fn submodule_git_dir(host: &Host, top: &Path) -> Option<PathBuf> {
    let own = host.paths.resolve(&pointed_to(&top.join(".git"), "gitdir: ")?).path;
    let settings = config::read(&own.join("config"))?;
    let setting = settings.into_iter().rfind(|setting| setting.key == "core.worktree")?;
    (host.paths.resolve(&own.join(setting.value)).path == top).then_some(own)
}

/// The path under which a repository's work trees share their trust, grants and caches: the main
/// work tree, or a bare repository. For any other project it is the real path `top` itself.
pub fn main_work_tree(host: &Host, top: &Path) -> PathBuf {
    let owner = |path: &Path| host.paths.entry(path).map(|entry| entry.uid).ok();
    let common = common_git_dir(host, top).filter(|common| owner(common) == owner(top));
    let main = common.map(|common| match common.parent() {
        Some(main) if common.ends_with(".git") => main.into(),
        _ => common,
    });
    main.filter(|main| too_wide(host, main).is_none()).unwrap_or_else(|| top.into())
}

/// Why a real path holds far more than one project or one program, if it does.
pub fn too_wide(host: &Host, path: &Path) -> Option<&'static str> {
    for home in host.homes().map(|home| host.paths.resolve(home).path) {
        if home == path {
            return Some("it is your home");
        } else if home.starts_with(path) {
            return Some("it holds your home");
        } else if path.strip_prefix(&home).is_ok_and(|rest| is_among(rest, SHARED_IN_HOME)) {
            return Some("it holds the files of many programs");
        }
    }
    let is_system =
        is_among(path, SHARED_ROOTS) || KERNEL_ROOTS.iter().any(|root| path.starts_with(root));
    is_system.then_some("it belongs to the system")
}

fn is_among(path: &Path, list: &[&str]) -> bool {
    list.iter().any(|entry| path.as_os_str() == *entry)
}
