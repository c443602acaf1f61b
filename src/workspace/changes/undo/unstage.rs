//! Names the command that takes a run's entries out of an index in which the user has staged since.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use super::sides::Sides;
use crate::{
    host::git::index,
    text::{escaped, hex, quoted},
    workspace::changes::{
        checkpoint::Checkpoint,
        store::{Store, StoreError},
        write::git_files,
    },
};

/// A command with more paths is of no use to a reader.
const MAX_PATHS: usize = 100;

/// By path: the mode and the object's id, as `--cacheinfo` takes them.
type Staged = BTreeMap<PathBuf, String>;

pub(super) fn advice(
    store: &Store,
    sides: &Sides,
    git_dir: &Path,
) -> Result<Option<String>, StoreError> {
    let read = |side: &Checkpoint| -> Result<_, StoreError> {
        let index = git_files::content(store, side, &git_dir.join("index"))?;
        Ok(index
            .map_or(Some(Staged::new()), |bytes| parse(&bytes, 20).or_else(|| parse(&bytes, 32))))
    };
    let in_general = Some("the index may still hold what the run staged; `git status` shows it, and `git reset` unstages all".into());
    let (Some(earlier), Some(later), Some(present)) =
        (read(&sides.before)?, read(&sides.after)?, read(&sides.now)?)
    else {
        return Ok(in_general);
    };
    let mut paths = BTreeSet::from_iter(earlier.keys().chain(later.keys()));
    paths.retain(|it| earlier.get(*it) != later.get(*it) && later.get(*it) == present.get(*it));
    let is_typable = |path: &&PathBuf| path.as_os_str() == &*escaped(path).to_string();
    if paths.is_empty() {
        return Ok(None);
    } else if paths.len() > MAX_PATHS || !paths.iter().all(is_typable) {
        return Ok(in_general);
    }
    let mut command = format!("git -C {}", quoted(&sides.now.header.root));
    if git_dir != Path::new(".git") {
        command += &format!(" --git-dir {}", quoted(git_dir));
    }
    command += " update-index --add --replace";
    let mut removed = String::new();
    for path in paths {
        match earlier.get(path) {
            Some(entry) => command += &format!(" --cacheinfo {entry},{}", quoted(path)),
            None => removed += &format!(" {}", quoted(path)),
        }
    }
    if !removed.is_empty() {
        command += &format!(" --force-remove --{removed}");
    }
    Ok(Some(format!(
        "the index still holds what the run staged; to take that out and keep yours: {command}"
    )))
}

/// `None` also for a split index, and for one with conflicts.
fn parse(bytes: &[u8], hash_size: usize) -> Option<Staged> {
    let (mut staged, mut has_conflicts) = (Staged::new(), false);
    let extensions = index::visit(bytes, hash_size, |entry| {
        let version = format!("{:o},{}", entry.mode, hex(entry.id));
        has_conflicts |= staged.insert(entry.path.into(), version).is_some();
    })?;
    (extensions.shared_part.is_none() && !has_conflicts).then_some(staged)
}
