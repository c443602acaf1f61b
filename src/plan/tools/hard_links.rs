//! Notices installed packages whose files are hard links into a store, as pnpm, Bun and uv make them.
//! A mount cannot tell the two names apart, so an edit in the jail also changes other projects.

use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::{
    plan::{context::Context, grants::Grants},
    policy::files::Access,
    sys::dir::Dir,
    text::quoted,
};

/// Each tree of packages, with the directory in it that holds their files.
const TREES: [(&str, &str); 5] = [
    ("node_modules", ".pnpm"),
    ("node_modules", ".bun"),
    ("node_modules", ""),
    (".venv", "lib"),
    ("venv", "lib"),
];
/// How many directories are opened in each, and how many entries of each are looked at.
const MAX_DIRS: usize = 12;
const MAX_ENTRIES: usize = 6;
/// Some packages link a program of their own, so one linked file means nothing.
const ENOUGH: usize = 3;

pub fn advise(context: &Context, grants: &mut Grants) {
    let project = &context.workspace.at;
    // pnpm keeps its store here when the project is all that it can reach.
    let has_own_store = || context.host.paths.entry(&project.join(".pnpm-store")).is_ok();
    for (name, below) in TREES {
        let tree = project.join(name);
        let is_writable =
            || grants.rules.decide(&tree).is_some_and(|rule| rule.access == Access::Write);
        if context.host.paths.entry(&tree).is_ok()
            && is_writable()
            && !(name == "node_modules" && has_own_store())
            && has_linked_files(&tree, below.as_ref())
        {
            grants.advice.push(format!(
                "the files in {0} are hard links, which a package manager shares with its store and your other projects, so an edit in the jail changes those too; remove {0} and install in the jail, or add --protect {0}",
                quoted(&tree)
            ));
        }
    }
}

/// Judges by a small sample, since a package manager links all of its files or none.
fn has_linked_files(tree: &Path, below: &Path) -> bool {
    let Ok(tree) = Dir::real(tree) else { return false };
    let (mut pending, mut linked) = (vec![PathBuf::from(below)], 0);
    for _ in 0..MAX_DIRS {
        let Some(path) = pending.pop() else { break };
        let Ok(dir) = tree.dir(&path) else { continue };
        let names = dir.entries().into_iter().flatten().flatten().map(|(name, _)| name);
        for name in names.take(MAX_ENTRIES) {
            let Ok(stat) = dir.stat(name.as_ref()) else { continue };
            match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory if name != "__pycache__" => pending.push(path.join(name)),
                FileType::RegularFile if stat.st_nlink > 1 => linked += 1,
                _ => {}
            }
        }
        if linked >= ENOUGH {
            return true;
        }
    }
    false
}
