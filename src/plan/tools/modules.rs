//! Finds the software that the modules on `MODULEPATH` load, in whichever prefix it lies.
//!
//! A modulefile also names scratch space, data and homes. So a directory is shown whole only if it
//! holds software, and bears the module's name and version. Of any other, only the directories of
//! programs and libraries are.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use rustix::fs::FileType;

use super::toolchains::{has_marker, is_narrow};
use crate::{
    host::modulefile::{Module, Setting},
    plan::{context::Context, grants::Grants},
    policy::{
        files::{Access, FileRule},
        source::Source,
    },
    sys::read::{paths_in, read_real},
    text::{escaped, quoted},
};

include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// How many files and directories one launch looks at.
const MAX_ENTRIES: usize = 4000;
const MAX_DEPTH: usize = 4;
const LARGEST_FILE: u64 = 1 << 18;
/// A tree with more names than this is sampled first, as reading it all would take seconds on NFS.
const LARGE_TREE: usize = 100;
const SAMPLES: usize = 20;
const MAX_ADVICE: usize = 3;

pub fn grant(context: &Context, grants: &mut Grants) {
    let Some(list) = context.host.variable("MODULEPATH") else { return };
    let trees = Vec::from_iter(std::env::split_paths(list));
    let mut search = Search { context, grants, trees, entries: 0, irregular: 0, advised: 0 };
    let mut seen = BTreeSet::new();
    // A module may add a tree, as a compiler's does.
    let mut next = 0;
    while let Some(tree) = search.trees.get(next).cloned() {
        next += 1;
        // What a jail could have written must not widen a view.
        let real = context.taint.trusted(&tree).filter(|real| is_narrow(context, real));
        if real.is_some_and(|real| seen.insert(real.to_path_buf())) {
            search.read_tree(&tree);
        }
    }
    if search.entries > MAX_ENTRIES {
        grants.advice.push(format!(
            "only {MAX_ENTRIES} modulefiles were read; if a module's commands are not found, grant its software with --read"
        ));
    }
}

struct Search<'a> {
    context: &'a Context<'a>,
    grants: &'a mut Grants,
    trees: Vec<PathBuf>,
    entries: usize,
    /// How often a module has needed a grant that serves no other.
    irregular: usize,
    advised: usize,
}

fn entries_in(dir: &Path) -> Vec<PathBuf> {
    let is_dotted = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    let mut entries = Vec::from_iter(paths_in(dir).filter(|path| !is_dotted(path)));
    entries.sort();
    entries
}

impl Search<'_> {
    fn read_tree(&mut self, tree: &Path) {
        TREE_SETTINGS.iter().for_each(|name| self.show(&tree.join(name)));
        let names = entries_in(tree);
        let step = if names.len() > LARGE_TREE { names.len() / SAMPLES } else { 1 };
        let before = self.irregular;
        names.iter().step_by(step).for_each(|name| self.read(tree, name, 0));
        if self.irregular > before {
            let others = names.iter().enumerate().filter(|(index, _)| index % step != 0);
            others.for_each(|(_, name)| self.read(tree, name, 0));
        }
    }

    fn read(&mut self, tree: &Path, path: &Path, depth: usize) {
        self.entries += 1;
        if self.entries > MAX_ENTRIES || depth > MAX_DEPTH {
            return;
        }
        let Context { host, taint, .. } = self.context;
        let Some(real) = taint.trusted(path) else { return };
        if host.paths.resolve(&real).is(FileType::Directory) {
            return entries_in(path).iter().for_each(|entry| self.read(tree, entry, depth + 1));
        }
        let Some(full_name) = path.strip_prefix(tree).ok().and_then(Path::to_str) else { return };
        let full_name = full_name.trim_end_matches(".lua");
        let (name, version) = full_name.rsplit_once('/').unwrap_or((full_name, ""));
        let module = Module { file: path, name, version };
        let script = read_real(&real, LARGEST_FILE).unwrap_or_default();
        let Some(settings) = module.settings(&String::from_utf8_lossy(&script), &host.variables)
        else {
            return;
        };
        // The files beside it say which version is the default.
        let versions = path.parent().filter(|dir| *dir != tree && !self.is_checkout(dir));
        versions.filter(|_| !settings.is_empty()).into_iter().for_each(|dir| self.show_alone(dir));
        // It may be a link into its software.
        self.show(path);
        for Setting { variable, paths } in settings {
            match paths {
                Some(paths) => paths.iter().for_each(|path| self.add(&module, &variable, path)),
                None if variable == "PATH" => self.add_beside(tree, &module),
                None => {}
            }
        }
    }

    /// Shows what a module needs, given that it puts `path` in `variable`.
    fn add(&mut self, module: &Module, variable: &str, path: &Path) {
        let paths = &self.context.host.paths;
        if variable == "MODULEPATH" {
            return self.add_tree(path);
        }
        let (installation, is_code) = (installation(module, path), CODE_LISTS.contains(&variable));
        // Nothing else is looked up, as it may lie on a stalled mount.
        if (installation.is_none() && !is_code) || !paths.exists(path) {
            return;
        }
        if self.is_shown(&paths.resolve(installation.unwrap_or(path)).path) {
            // It may be spelled through a link that is not.
            return self.show(path);
        }
        if let Some(top) = installation.filter(|top| self.is_one_installation(top)) {
            return match self.store_of(top) {
                Some(store) => self.show(&store),
                None if is_code || holds_software(top) => self.show_alone(top),
                None => {}
            };
        }
        if !is_code {
            return;
        }
        let is_part = |dir: &&Path| CODE_DIRS.iter().any(|name| dir.ends_with(name));
        let prefix = path.ancestors().take(4).find(is_part).and_then(Path::parent);
        match prefix {
            Some(prefix) if self.is_one_installation(prefix) && !self.is_checkout(prefix) => {
                if has_marker(self.context, prefix) {
                    self.show_alone(prefix);
                } else if variable == "PATH" {
                    PROGRAM_PARTS.iter().for_each(|part| self.show_alone(&prefix.join(part)));
                }
                self.show_alone(path);
            }
            Some(_) => self.show_alone(path),
            None if self.is_one_installation(path) && self.holds_programs_of(module, path) => {
                self.show_alone(path)
            }
            None => {}
        }
        if !self.is_shown(&paths.resolve(path).path) && self.advised < MAX_ADVICE {
            self.advised += 1;
            self.grants.advice.push(format!(
                "the module {} names a directory that may hold more than software, or that a jail could have written; --read {} would show it",
                escaped(module.name),
                quoted(path)
            ));
        }
    }

    fn add_tree(&mut self, path: &Path) {
        let is_named = path.to_string_lossy().to_lowercase().contains("module");
        if is_named && self.is_one_installation(path) {
            self.show(path);
        }
        if !self.trees.iter().any(|tree| tree == path) {
            self.trees.push(path.into());
        }
    }

    /// For a path that the file works out, which is usually done from its own.
    fn add_beside(&mut self, tree: &Path, module: &Module) {
        let site = tree.parent().filter(|site| is_narrow(self.context, site));
        let places = site.into_iter().flat_map(|site| entries_in(site).into_iter().take(32));
        for place in places.chain(site.map(Into::into)).filter(|_| !module.version.is_empty()) {
            self.add(module, "", &place.join(module.name).join(module.version).join("bin"));
        }
    }

    /// Whether it is neither a home, nor a file system, nor anything that holds one.
    fn is_one_installation(&self, dir: &Path) -> bool {
        let Context { host, taint, .. } = self.context;
        let Some(real) = taint.trusted(dir) else { return false };
        is_narrow(self.context, &real) && !host.paths.is_file_system(&real)
    }

    fn is_checkout(&self, dir: &Path) -> bool {
        self.context.host.paths.exists(&dir.join(".git"))
    }

    /// Whether `dir` is named after the module, and has a program at its top.
    fn holds_programs_of(&self, module: &Module, dir: &Path) -> bool {
        let host = self.context.host;
        let is_named = dir.file_name().is_some_and(|name| {
            name.to_string_lossy().to_lowercase().contains(&short_name(module))
        });
        is_named
            && !self.is_checkout(dir)
            && paths_in(dir).take(256).any(|path| host.programs(&path).next().is_some())
    }

    /// The directory in which Spack or EasyBuild keeps all that it has built, if `top` is such.
    fn store_of(&self, top: &Path) -> Option<PathBuf> {
        let has = |dir: &Path, name: &str| self.context.host.paths.exists(&dir.join(name));
        let of_spack =
            top.ancestors().take(5).find(|dir| STORE_MARKERS.iter().any(|it| has(dir, it)));
        let of_easybuild = || {
            let store = top.ancestors().nth(2)?;
            (has(top, "easybuild") && EASYBUILD_STORES.iter().any(|name| store.ends_with(name)))
                .then_some(store)
        };
        of_spack.or_else(of_easybuild).filter(|dir| is_narrow(self.context, dir)).map(Into::into)
    }

    fn is_shown(&self, path: &Path) -> bool {
        self.grants.rules.decide(path).is_some()
    }

    fn show_alone(&mut self, path: &Path) {
        self.irregular += usize::from(!self.is_shown(&self.context.host.paths.resolve(path).path));
        self.show(path);
    }

    fn show(&mut self, path: &Path) {
        let context = self.context;
        if context.taint.trusted(path).is_some_and(|real| is_narrow(context, &real)) {
            let resolved = context.host.paths.resolve(path);
            if self.is_shown(&resolved.path) {
                self.grants.links.extend(resolved.links);
            } else {
                let rule = FileRule::new(Access::Read, path, Source::built_in("a module"));
                self.grants.offer_checkout(context, &rule);
            }
        }
    }
}

/// A data set may have a module too, and a directory with its name and version.
fn holds_software(dir: &Path) -> bool {
    paths_in(dir).take(256).any(|path| {
        CODE_DIRS.iter().any(|name| path.ends_with(name))
            || path.extension().is_some_and(|extension| extension == "jar")
    })
}

fn short_name(module: &Module) -> String {
    module.name.rsplit('/').next().unwrap_or_default().to_lowercase()
}

/// The directory at or above `path` that bears the module's version, below or with its name.
fn installation<'p>(module: &Module, path: &'p Path) -> Option<&'p Path> {
    let (name, version) = (short_name(module), module.version.to_lowercase());
    let bears_version = |dir: &&Path| {
        let last = dir.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let rest = last.strip_prefix(&name).unwrap_or(&last).trim_start_matches(['-', '_', 'v']);
        // A module's version may go on with its compiler's, and a directory's with a hash.
        let extends = |long: &str, short: &str| {
            long.strip_prefix(short)
                .is_some_and(|more| more.is_empty() || more.starts_with(['-', '_']))
        };
        !rest.is_empty() && (extends(rest, &version) || extends(&version, rest))
    };
    let bears_name = |dir: &&Path| dir.to_string_lossy().to_lowercase().contains(&name);
    path.ancestors().filter(|_| !version.is_empty()).filter(bears_version).filter(bears_name).last()
}
