//! Gives the draft of a linked work tree or of a submodule a repository of its own.
//!
//! Such a project has only a pointer in `.git`. Its draft gets a plain git directory there, so that
//! nothing in it leads to the real repository.

use std::{
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    copy::Copier,
    error::DraftError,
    survey::{Scope, Survey, Surveyor},
};
use crate::{
    host::{
        Host,
        git::{
            config::{self, Item},
            pointed_to,
        },
        paths::rebased,
        project::{common_git_dir, submodule_git_dir},
    },
    sys::dir::Dir,
};

/// What the work trees of a repository share.
const SHARED: [&str; 12] = [
    "branches",
    "config",
    "description",
    "hooks",
    "info",
    "lfs",
    "logs",
    "packed-refs",
    "refs",
    "remotes",
    "rr-cache",
    "shallow",
];
/// The parts of those that are the main work tree's alone.
const NOT_SHARED: [&str; 5] =
    ["info/sparse-checkout", "logs/HEAD", "refs/bisect", "refs/rewritten", "refs/worktree"];
/// What makes a git directory a linked one, and the entries of its own linked work trees.
const LINKING: [&str; 4] = ["commondir", "gitdir", "locked", "worktrees"];
const MAX_SETTINGS: u64 = 1 << 20;

/// Both are real paths. For a submodule they are the same.
pub struct OuterRepository {
    own: PathBuf,
    common: PathBuf,
}

/// A git directory of the copy, relative to it, with the real path of the objects that it borrows.
pub type Borrower = (PathBuf, PathBuf);

impl OuterRepository {
    /// `None` unless the repository points back at the project, since a jail may have written the pointer.
    pub fn of(host: &Host, project: &Path) -> Option<Self> {
        let own = host.paths.resolve(&pointed_to(&project.join(".git"), "gitdir: ")?).path;
        let common = common_git_dir(host, project).or_else(|| submodule_git_dir(host, project))?;
        let has = |name: &&str| host.paths.exists(&common.join(name));
        let is_outer = !common.starts_with(project) && ["HEAD", "objects"].iter().all(has);
        is_outer.then_some(Self { own, common })
    }

    pub fn common(&self) -> &Path {
        &self.common
    }

    /// Makes `.git` in `files`. `is_hidden` is asked about real paths.
    pub fn copy_into(
        &self,
        files: &Dir,
        is_hidden: &dyn Fn(&Path) -> bool,
    ) -> Result<Vec<Borrower>, DraftError> {
        let failure = |error| DraftError::Copy(self.own.clone(), error);
        let is_linked = self.own != self.common;
        if is_linked && self.common.join("reftable").exists() {
            return Err(DraftError::LinkedReftable);
        }
        let git_dir = files.make_dir(".git".as_ref()).map_err(failure)?;
        let is_among = |list: &[&str], path: &Path| list.iter().any(|it| path.starts_with(it));
        let own = copy(&self.own, &git_dir, &|path| {
            is_among(&LINKING, path) || is_hidden(&self.own.join(path))
        })?;
        let borrower = |dir: &PathBuf| {
            let in_copy = PathBuf::from_iter(Path::new(".git").iter().chain(dir));
            (in_copy, self.own.join(dir).join("objects"))
        };
        let mut borrowers = Vec::from_iter(own.git_dirs.iter().map(borrower));
        if is_linked {
            copy(&self.common, &git_dir, &|path| {
                !is_among(&SHARED, path)
                    || is_among(&NOT_SHARED, path)
                    || is_hidden(&self.common.join(path))
            })?;
            borrowers.push((".git".into(), self.common.join("objects")));
        }
        remove_settings(&git_dir, &["core.bare", "core.worktree"]).map_err(failure)?;
        Ok(borrowers)
    }

    /// Points the project's submodules at their git directories in the copy.
    pub fn redirect_submodules(
        &self,
        host: &Host,
        project: &Path,
        survey: &Survey,
        files: &Dir,
    ) -> io::Result<()> {
        let with_pointer = |(_, names): &&(_, Vec<_>)| names.iter().any(|name| name == ".git");
        for (top, _) in survey.directories.iter().filter(with_pointer) {
            let Some(real) = pointed_to(&project.join(top).join(".git"), "gitdir: ") else {
                continue;
            };
            let real = host.paths.resolve(&real).path;
            let Some(in_copy) = rebased(&real, &self.own, ".git".as_ref()) else { continue };
            // Without this setting git takes the directory of the pointer for the work tree.
            remove_settings(&files.dir(&in_copy)?, &["core.worktree"])?;
            let up = PathBuf::from_iter(top.iter().map(|_| ".."));
            let pointer = [b"gitdir: ", up.join(in_copy).as_os_str().as_bytes(), b"\n"].concat();
            files.write(&top.join(".git"), &pointer, 0o644)?;
        }
        Ok(())
    }
}

fn copy(top: &Path, to: &Dir, leaves_out: &dyn Fn(&Path) -> bool) -> Result<Survey, DraftError> {
    let root = &Dir::real(top).map_err(|error| DraftError::Copy(top.into(), error))?;
    let surveyor =
        Surveyor { root, top, user_ignore: "", wanted: &[], is_hidden: &|_| false, leaves_out };
    let survey = surveyor.survey("".as_ref(), Scope::Git)?;
    match Copier::new(root, top, to).copy(&survey)?.first() {
        Some(unreadable) => {
            Err(DraftError::Copy(top.join(unreadable), io::ErrorKind::PermissionDenied.into()))
        }
        None => Ok(survey),
    }
}

fn remove_settings(git_dir: &Dir, keys: &[&str]) -> io::Result<()> {
    for name in ["config", "config.worktree"].map(Path::new) {
        let mut bytes = match git_dir.read(name, MAX_SETTINGS) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            read => read?,
        };
        // Replacing each byte that is not ASCII keeps the places of the settings.
        let text =
            String::from_iter(bytes.iter().map(|&it| if it.is_ascii() { it.into() } else { '?' }));
        let items = config::items(&text)
            .ok_or_else(|| io::Error::other("its settings cannot be parsed"))?;
        for (range, item) in items.into_iter().rev() {
            if matches!(item, Item::Setting(setting) if setting.is_among(keys)) {
                bytes.splice(range, *b"\n");
            }
        }
        git_dir.write(name, &bytes, git_dir.stat(name)?.st_mode & 0o777)?;
    }
    Ok(())
}
