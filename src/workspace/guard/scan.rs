//! Lists the files in a jail's writable trees that something outside will run.
//!
//! A launch protects them or keeps their content. The same scan at exit tells what has appeared.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use rustix::fs::FileType;

use super::names;
use crate::host::{
    git::{
        self,
        config::{self, Setting},
    },
    paths::{Link, Resolved, Resolver},
};
use crate::workspace::private_git::{addresses::Places, keys::suit_new_repository};

/// How deep includes, submodules and their names are followed.
const MAX_DEPTH: usize = 16;
/// How long a chain of git directories is followed, of which each leads to the next.
const MAX_CHAIN: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A file or a directory in a work tree.
    Plain,
    /// A part of a git directory that is guarded whole, as it could not be read.
    Unread,
    GitConfig,
    Hooks,
    /// A `.git` that is a file, or a link.
    Pointer,
    /// `commondir`, from where git takes its settings and hooks.
    Redirect,
}

#[derive(Clone, Debug)]
pub struct Found {
    pub kind: Kind,
    /// The links on the way that a jail could replace.
    pub links: Vec<Link>,
    /// Where it really is.
    pub path: PathBuf,
    /// Whether it exists, and a jail could write it.
    pub is_exposed: bool,
}

/// Where to look.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// The real paths of the writable trees.
    pub roots: BTreeSet<PathBuf>,
    /// `core.hooksPath` in the user's own settings, under any condition.
    pub hooks_paths: Vec<PathBuf>,
    /// What `~/` means in git's settings.
    pub home: PathBuf,
}

/// The nested repositories that are staged in a git directory, relative to its work tree.
pub type NestedRepositories<'a> = &'a mut dyn FnMut(&Path, &Path) -> Vec<PathBuf>;

#[derive(Default)]
pub struct Scan {
    pub found: Vec<Found>,
    pub git_dirs: BTreeSet<PathBuf>,
    /// The directories that have a `.git`.
    pub work_trees: BTreeSet<PathBuf>,
    /// Settings that we cannot read, although git might.
    pub unreadable: BTreeSet<PathBuf>,
}

impl Scan {
    /// Whether git could track it. Such a file is judged by its content.
    pub fn is_in_work_tree(&self, found: &Found) -> bool {
        let is_gits = |dir: &Path| {
            dir.ends_with(".git") || (self.git_dirs.contains(dir) && !self.work_trees.contains(dir))
        };
        found.kind == Kind::Plain
            || (found.kind == Kind::Hooks && !found.path.ancestors().any(is_gits))
    }
}

struct Scanner<'a> {
    scope: &'a Scope,
    paths: &'a Resolver,
    obeys: &'a dyn Fn(&Path) -> bool,
    staged: NestedRepositories<'a>,
    chain: usize,
    /// The directories in which the guarded names have been looked up.
    searched: BTreeSet<PathBuf>,
    scan: Scan,
}

impl Scope {
    pub fn holds(&self, path: &Path) -> bool {
        path.ancestors().any(|dir| self.roots.contains(dir))
    }

    pub fn root_list(&self) -> Vec<PathBuf> {
        self.roots.iter().cloned().collect()
    }

    /// `deeper` are the entries below the roots that are named `.git`, or as a guarded name starts.
    /// Only the settings files that `obeys` accepts can name hooks and includes.
    pub fn scan(
        &self,
        paths: &Resolver,
        deeper: &[PathBuf],
        obeys: &dyn Fn(&Path) -> bool,
        staged: NestedRepositories,
    ) -> Scan {
        let mut scanner = Scanner {
            scope: self,
            paths,
            obeys,
            staged,
            chain: 0,
            searched: BTreeSet::new(),
            scan: Scan::default(),
        };
        for root in &self.roots {
            scanner.names_in(root);
            scanner.tree(root);
            // If `.git` is not a valid repository, git takes the directory itself for one when it
            // has a HEAD.
            if paths.entry(&root.join("HEAD")).is_ok() {
                scanner.git_dir(root, None);
            }
        }
        for (dir, name) in deeper.iter().filter_map(|path| path.parent().zip(path.file_name())) {
            if name == ".git" {
                scanner.tree(dir);
            } else {
                scanner.names_in(dir);
            }
        }
        scanner.scan
    }

    /// Whether these settings, in this git directory, can make git run or overwrite nothing.
    pub fn is_harmless(&self, git_dir: &Path, settings: &[Setting]) -> bool {
        let places = Places { home: &self.home, is_writable: &|dir| self.holds(dir) };
        suit_new_repository(settings, git_dir, &places)
    }
}

impl Scanner<'_> {
    /// Notes a guarded name, and returns its real path if that is exposed.
    fn note(&mut self, spelled: &Path, kind: Kind) -> Option<PathBuf> {
        let mut real = self.paths.resolve(spelled);
        real.links.retain(|link| self.scope.holds(&link.path));
        let is_exposed = real.entry.is_ok() && self.scope.holds(&real.path);
        if is_exposed || !real.links.is_empty() {
            self.scan.found.push(Found {
                kind,
                links: real.links,
                path: real.path.clone(),
                is_exposed,
            });
        }
        is_exposed.then_some(real.path)
    }

    fn names_in(&mut self, dir: &Path) {
        if self.searched.insert(dir.into()) {
            for path in names::in_directory(dir) {
                self.note(&path, Kind::Plain);
            }
        }
    }

    /// Notes the links to a directory that stays writable.
    fn note_links(&mut self, real: &Resolved) {
        let (links, path) = (real.links.clone(), real.path.clone());
        self.scan.found.push(Found { kind: Kind::Pointer, links, path, is_exposed: false });
    }

    fn tree(&mut self, spelled: &Path) {
        let top = self.paths.resolve(spelled).path;
        let marker = top.join(".git");
        let Ok(entry) = self.paths.entry(&marker) else { return };
        if !self.scope.holds(&top) || !self.scan.work_trees.insert(top.clone()) {
            return;
        }
        self.names_in(&top);
        let mut real = self.paths.resolve(&marker);
        if real.is(FileType::Directory) && entry.kind == FileType::Symlink {
            self.note_links(&real);
        } else if !real.is(FileType::Directory) {
            let Some(target) = self
                .note(&marker, Kind::Pointer)
                .and_then(|file| git::pointed_to(&file, "gitdir: "))
            else {
                return;
            };
            real = self.paths.resolve(&target);
        }
        if self.scope.holds(&real.path) {
            self.git_dir(&real.path, Some(&top));
        }
    }

    fn git_dir(&mut self, dir: &Path, top: Option<&Path>) {
        let is_new = self.scan.git_dirs.insert(dir.into());
        if !is_new && top.is_none() {
            return;
        } else if self.chain == MAX_CHAIN {
            // No real repository nests this deep, so guard everything that leads further without
            // reading it.
            for name in
                ["commondir", "config", "config.worktree", "hooks", "index", "modules", "worktrees"]
            {
                self.note(&dir.join(name), Kind::Unread);
            }
            return;
        }
        self.chain += 1;
        self.read_git_dir(dir, top, is_new);
        for nested in top
            .into_iter()
            .flat_map(|top| (self.staged)(dir, top).into_iter().map(|path| top.join(path)))
            .collect::<Vec<_>>()
        {
            self.tree(&nested);
        }
        self.chain -= 1;
    }

    fn read_git_dir(&mut self, dir: &Path, top: Option<&Path>, is_new: bool) {
        let common = self
            .note(&dir.join("commondir"), Kind::Redirect)
            .and_then(|file| git::pointed_to(&file, ""));
        let common =
            common.map(|path| self.paths.resolve(&path).path).filter(|path| self.scope.holds(path));
        common.iter().for_each(|common| self.git_dir(common, None));
        let common = common.as_deref().unwrap_or(dir);
        let mut settings = self.settings(&common.join("config"), 0, &mut BTreeSet::new());
        settings.extend(self.settings(&dir.join("config.worktree"), 0, &mut BTreeSet::new()));
        let home = &self.scope.home;
        let named = |key| {
            settings
                .iter()
                .filter(move |setting| setting.key == key)
                .map(|setting| setting.path(home))
        };
        let elsewhere = named("core.hookspath")
            .chain(self.scope.hooks_paths.clone())
            .map(|path| top.unwrap_or(dir).join(path));
        let hooks: usize =
            elsewhere.chain([common.join("hooks")]).map(|hooks| self.hooks(&hooks)).sum();
        for path in top.filter(|_| hooks > 0).into_iter().flat_map(names::read_by_hooks) {
            self.note(&path, Kind::Plain);
        }
        if is_new {
            named("core.worktree").for_each(|tree| self.tree(&dir.join(tree)));
            self.git_dirs_below(&dir.join("modules"), 0);
            self.git_dirs_below(&dir.join("worktrees"), 0);
            if let Some(tree) = git::pointed_to(&dir.join("gitdir"), "")
                .as_deref()
                .and_then(Path::parent)
                .filter(|tree| self.scope.holds(tree))
            {
                self.tree(tree);
            }
        }
    }

    /// Finds the git directories at any depth below `dir`, as a submodule's name may hold slashes.
    fn git_dirs_below(&mut self, dir: &Path, depth: usize) {
        let real = self.paths.resolve(dir);
        if !real.links.is_empty() {
            self.note_links(&real);
        }
        let dir = &real.path;
        if !real.is(FileType::Directory) || !self.scope.holds(dir) {
            return;
        }
        if depth > 0 && self.paths.entry(&dir.join("HEAD")).is_ok() {
            self.git_dir(dir, None);
        } else if real.links.is_empty() || depth == 0 {
            // Git can open a directory that we cannot list, so such a directory is guarded as a
            // whole.
            let listing = fs::read_dir(dir).ok().filter(|_| depth < MAX_DEPTH);
            if listing.is_none() {
                self.note(dir, Kind::Unread);
            }
            for entry in listing.into_iter().flatten().flatten() {
                self.git_dirs_below(&entry.path(), depth + 1);
            }
        }
    }

    /// The settings of a file and of all that it includes. `seen` ends a circle of includes.
    fn settings(
        &mut self,
        file: &Path,
        depth: usize,
        seen: &mut BTreeSet<PathBuf>,
    ) -> Vec<Setting> {
        let real = self.note(file, Kind::GitConfig).filter(|_| depth < MAX_DEPTH);
        let mut is_obeyed = real.as_deref().is_some_and(self.obeys);
        let mut settings = real.as_deref().and_then(config::read);
        self.scan.unreadable.extend(real.filter(|_| settings.is_none()));
        // An included file that no jail can write may still name hooks in the project.
        let outside = self.paths.resolve(file).path;
        if (1..MAX_DEPTH).contains(&depth) && !self.scope.holds(&outside) {
            (is_obeyed, settings) = (true, config::read(&outside));
        }
        let mut settings = settings.unwrap_or_default();
        settings.retain(|setting| is_obeyed || setting.key == "core.worktree");
        let includes: Vec<_> = settings
            .iter()
            .filter(|setting| setting.is_among(&["include.path", "includeif.*.path"]))
            .cloned()
            .collect();
        for include in includes {
            let path = file.with_file_name(include.path(&self.scope.home));
            if seen.insert(self.paths.resolve(&path).path) {
                settings.extend(self.settings(&path, depth + 1, seen));
            }
        }
        settings
    }

    /// Returns how many hooks the directory holds.
    fn hooks(&mut self, dir: &Path) -> usize {
        let Some(real) = self.note(dir, Kind::Hooks) else { return 0 };
        let hooks = hooks_in(&real).unwrap_or_default();
        // A hook is often a link to a script in the work tree.
        for hook in hooks.iter().filter(|hook| {
            self.paths.entry(hook).is_ok_and(|entry| entry.kind == FileType::Symlink)
        }) {
            self.note(hook, Kind::Plain);
        }
        hooks.len()
    }
}

/// `None` if the directory cannot be listed, which does not stop git from running them.
pub fn hooks_in(dir: &Path) -> Option<Vec<PathBuf>> {
    // Only a regular file counts as a sample. A directory named `x.sample` could hold a repository.
    let is_sample = |entry: &fs::DirEntry| {
        entry.file_name().as_encoded_bytes().ends_with(b".sample")
            && entry.file_type().is_ok_and(|kind| kind.is_file())
    };
    let entries = fs::read_dir(dir).ok()?.flatten();
    Some(entries.filter(|entry| !is_sample(entry)).map(|entry| entry.path()).collect())
}
