//! Finds the guarded names and the repositories below the top of each writable tree.

use std::path::{Path, PathBuf};

use super::{baseline::Baseline, names, roots::Renames};
use crate::{
    state::Storage,
    sys::dir::Dir,
    text::escaped,
    workspace::tree::{NewRules, Request, Tree},
};

/// The entries that the searches found, as [`super::scan::Scope::scan`] takes them.
pub fn entries(trees: &[Tree]) -> Vec<PathBuf> {
    let below = trees.iter().flat_map(|tree| tree.found.iter().map(move |it| (tree, &it.path)));
    let wanted = below.filter(|(_, path)| {
        path.ends_with(".git") || (names::is_first_part(path) && !names::is_in_package(path))
    });
    wanted.map(|(tree, path)| tree.root.join(path)).collect()
}

/// Searches again after a run, opening each directory that the jail has closed.
pub fn after_run(trees: &[Tree], renames: &Renames, messages: &mut Vec<String>) -> Vec<PathBuf> {
    let search = |tree: &Tree| {
        let mut now = tree.again();
        while now.closed.iter().filter(|dir| open_up(now.dir(), dir)).count() > 0 {
            now = now.again();
        }
        // The start's warning has been given.
        messages.extend(now.warning().filter(|_| tree.warning().is_none()));
        now.save();
        now
    };
    let trees = Vec::from_iter(trees.iter().map(search));
    entries(&trees).iter().map(|path| renames.apply(path)).collect()
}

fn open_up(root: &Dir, dir: &Path) -> bool {
    // Opening the root again would take the right that it may lack.
    let is_root = dir.as_os_str().is_empty();
    let opened = if is_root { root.open_up() } else { root.dir(dir).and_then(|it| it.open_up()) };
    opened.unwrap_or(false)
}

/// The same for a run that was killed, of which only the baseline is left.
pub fn after_killed_run(
    baseline: &Baseline,
    (state_dir, storage, project): (&Path, &Storage, &Path),
    messages: &mut Vec<String>,
) -> Vec<PathBuf> {
    // Release 0.1.0 did not look below the top, so all that is there would count as new.
    if baseline.is_from_release() {
        return Vec::new();
    }
    let all = &baseline.scope.roots;
    let is_outermost = |root: &Path| !root.parent().is_some_and(|dir| baseline.scope.holds(dir));
    let roots = Vec::from_iter(all.iter().filter(|root| *root == project || is_outermost(root)));
    let (names, new_rules) = (&names::first_parts(), NewRules::Untrusted);
    let mut trees = Vec::new();
    for &root in &roots {
        let others = roots.iter().copied().filter(|other| *other != root);
        let skipped = others.chain(&baseline.fixed).cloned().collect();
        match Tree::search(&Request { root, state_dir, storage, names, skipped, new_rules }) {
            Ok(tree) => {
                messages.extend(tree.warning());
                trees.push(tree);
            }
            Err(error) => messages.push(format!(
                "{} cannot be searched ({error}), so what the killed run left in it was NOT checked",
                escaped(root)
            )),
        }
    }
    after_run(&trees, &Renames::default(), messages)
}
