//! Works out what takes a run back: each thing that it changed, and that nobody has changed since.

mod git;
mod sides;

use std::path::{Path, PathBuf};

use super::{
    checkpoint::{Version, compare},
    store::{Store, StoreError},
    write::{Edits, Left, git_files, version_at},
};
pub use sides::Sides;

/// `paths` limits it to what lies at or below them. `git_dir` is that of the project's work tree.
pub fn edits<'a>(
    store: &'a Store,
    sides: &'a Sides,
    paths: &[PathBuf],
    git_dir: Option<&Path>,
) -> Result<Edits<'a>, StoreError> {
    let Sides { before, after, now, .. } = sides;
    let is_chosen = |path: &Path| {
        let spelled = if path.is_absolute() { ".git".as_ref() } else { path };
        paths.is_empty() || paths.iter().any(|top| spelled.starts_with(top))
    };
    let mut repositories = git_files::repositories(before);
    repositories.extend(git_files::repositories(after));
    let mut edits = Edits::new(store, now);
    for change in compare(before, after) {
        let (path, earlier) = (change.path, change.before.map(|entry| &entry.version));
        let is_way_to_chosen = matches!(earlier, Some(Version::Directory { .. }))
            && now.get(path).is_none()
            && paths.iter().any(|chosen| chosen.starts_with(path));
        let is_gits = git_files::locate(&repositories, path).is_some();
        if is_way_to_chosen || (is_chosen(path) && !is_gits) {
            sides.take_back(&mut edits, path);
        }
    }
    for repository in repositories.iter().filter(|dir| is_chosen(dir)) {
        git::take_back(&mut edits, sides, &repositories, repository, git_dir)?;
    }
    // A tree that no checkpoint lists cannot return, and its empty top would only hide that.
    for gap in before.gaps.iter().filter(|gap| is_chosen(&gap.path)) {
        if version_at(now, &gap.path).is_none() && after.get(&gap.path).is_none() {
            let has_files = before.below(&gap.path).len() > 1;
            edits.left.insert(gap.path.clone(), Left::NotCovered);
            if !has_files {
                edits.wanted.remove(&gap.path);
            }
        }
    }
    edits.settle();
    Ok(edits)
}
