//! Works out what takes a run back: each thing that it changed, and that nobody has changed since.

mod git;
mod sides;
mod stash;
mod unstage;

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
    let earlier_repositories = git_files::repositories(before);
    let repositories = &earlier_repositories | &git_files::repositories(after);
    let mut edits = Edits::new(store, now);
    edits.repositories.extend(earlier_repositories.iter().cloned());
    let changed = compare(before, after).into_iter().map(|change| change.path);
    for path in changed.chain(sides.unknown_after()) {
        let earlier = version_at(before, path);
        let is_way_to_chosen = matches!(earlier, Some(Version::Directory { .. }))
            && now.get(path).is_none()
            && paths.iter().any(|chosen| chosen.starts_with(path));
        // A file stays a plain one if the run has made its directory look like a repository.
        let is_gits = git_files::locate(&repositories, path).is_some()
            && (earlier.is_none() || git_files::is_gits(&earlier_repositories, path));
        if !is_way_to_chosen && (is_gits || !is_chosen(path)) {
            continue;
        }
        // Nothing is lost by filling an empty place, which the user may have cleared for this.
        if earlier.is_some()
            && now.get(path).is_none()
            && now.is_absent(path)
            && (!paths.is_empty() || !sides.is_covered_after(path))
        {
            edits.set(path, earlier);
        } else {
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
    for (path, reason) in &mut edits.left {
        let could_return = match (version_at(before, path), version_at(now, path)) {
            (Some(Version::Directory { .. }), Some(Version::Directory { .. })) => false,
            (Some(Version::Unsaved { .. } | Version::Special { .. }), _) => false,
            (earlier, present) => earlier.is_some() && present.is_some(),
        };
        if could_return && matches!(reason, Left::NotCovered | Left::NotEmpty) {
            *reason = Left::InTheWay;
        }
    }
    Ok(edits)
}
