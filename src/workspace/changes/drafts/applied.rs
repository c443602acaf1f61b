//! Remembers what has been applied of a draft that stays, so that it is no longer the draft's work.
//!
//! An undo makes it the draft's work again. Only whoever holds the project's lock writes this.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    sys::dir::Dir,
    workspace::changes::{
        checkpoint::{Change, Checkpoint, Entry, Version, compare},
        path_bytes,
        store::{ContentId, StoreError},
        write::{Step, git_files, version_at},
    },
};

/// The name holds the format's version.
const NAME: &str = "applied-1";
const MAX_SIZE: u64 = 1 << 30;

/// One path, as one apply brought it over.
#[derive(Deserialize, Serialize)]
struct Arrival {
    #[serde(with = "path_bytes")]
    path: PathBuf,
    /// What the draft had.
    entry: Option<Entry>,
    /// Where it went. Only the refs of a linked work tree have another path in the project.
    #[serde(with = "path_bytes")]
    target: PathBuf,
    /// What the project had there, before and after.
    before: Option<Version>,
    after: Option<Version>,
    is_undone: bool,
}

/// The oldest come first.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Applied(Vec<Arrival>);

impl Applied {
    pub fn load(dir: &Path) -> Result<Self, StoreError> {
        match Dir::open(dir)?.read(NAME.as_ref(), MAX_SIZE) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            read => Ok(postcard::from_bytes(&read?)?),
        }
    }

    pub fn save(&self, dir: &Path) -> Result<(), StoreError> {
        Ok(Dir::open(dir)?.write(NAME.as_ref(), &postcard::to_stdvec(self)?, 0o600)?)
    }

    pub fn advance(&self, base: &mut Checkpoint) {
        let in_force = self.0.iter().filter(|it| !it.is_undone);
        let mut latest = BTreeMap::new();
        latest.extend(in_force.map(|it| (it.path.as_path(), it.entry.as_ref())));
        base.amend(latest);
    }

    /// Adds the changes from `base` to `work` that were `written`, or that `project` had already.
    /// `git_dir` is the real path of the project's own, which counts if it is a linked work tree.
    pub fn add(
        &mut self,
        (base, work): (&Checkpoint, &Checkpoint),
        (project, git_dir): (&Checkpoint, &Path),
        written: &[&Step],
    ) {
        let written = BTreeMap::from_iter(written.iter().map(|it| (it.path.as_path(), *it)));
        let repositories = git_files::repositories(base);
        let target_of = |dir: &Path, name: &Path| {
            let common = project.common_git().filter(|_| dir == Path::new(".git"));
            let head = common.map_or(dir, |_| git_dir).join("HEAD");
            let now = written
                .get(head.as_path())
                .map_or(version_at(project, &head), |it| it.wanted.as_ref());
            // On another branch the project got the commits without their files, and a later apply
            // must still see that those files belong to commits.
            if content_of(now) != content_of(version_at(work, &dir.join("HEAD"))) {
                None
            } else if name.starts_with("refs/heads") || name.starts_with("refs/tags") {
                Some(common.unwrap_or(dir).join(name))
            } else {
                Some(head).filter(|_| name == Path::new("HEAD"))
            }
        };
        for Change { path, after: entry, .. } in compare(base, work) {
            let target = match git_files::locate(&repositories, path) {
                None => Some(path.to_owned()),
                Some((dir, name)) if entry.is_some() => target_of(dir, name),
                Some(_) => None,
            };
            let Some(target) = target else { continue };
            let had_it = match (project.get(&target), entry) {
                (Some(own), Some(entry)) => own.is_same(entry),
                (own, entry) => own.is_none() && entry.is_none() && project.is_absent(&target),
            };
            let before = version_at(project, &target).cloned();
            let after = match written.get(target.as_path()) {
                Some(step) if step.wanted != step.expected => step.wanted.clone(),
                _ if had_it => before.clone(),
                _ => continue,
            };
            let (path, entry) = (path.into(), entry.cloned());
            self.0.push(Arrival { path, entry, target, before, after, is_undone: false });
        }
    }

    /// Follows the steps of an undo. Returns whether they concern anything that was applied.
    ///
    /// If it is unclear how far a path went back, all of it counts as undone. That can cost a
    /// conflict, but no work.
    pub fn follow_undo(&mut self, steps: &[&Step]) -> bool {
        let mut by_target = BTreeMap::<PathBuf, Vec<&mut Arrival>>::new();
        for arrival in &mut self.0 {
            by_target.entry(arrival.target.clone()).or_default().push(arrival);
        }
        let mut is_concerned = false;
        // A ref that was packed since is taken back there.
        for step in steps.iter().filter(|step| step.path.ends_with("packed-refs")) {
            let refs = step.path.with_file_name("refs");
            let below = by_target.iter_mut().filter(|(target, _)| target.starts_with(&refs));
            for arrival in below.flat_map(|(_, arrivals)| arrivals) {
                (arrival.is_undone, is_concerned) = (true, true);
            }
        }
        for step in steps.iter().filter(|step| step.wanted != step.expected) {
            let Some(arrivals) = by_target.get_mut(&step.path) else { continue };
            let to_start = arrivals.iter().position(|it| it.before == step.wanted);
            let to_end = arrivals.iter().position(|it| it.after == step.wanted).map(|at| at + 1);
            let in_force = match (to_start, to_end) {
                (Some(start), Some(end)) if end != start + 1 => start.min(end),
                _ => to_end.or(to_start).unwrap_or(0),
            };
            for (number, arrival) in arrivals.iter_mut().enumerate() {
                // The earlier ones stay as they are, since one may have been undone before.
                if number >= in_force || Some(number + 1) == to_end {
                    arrival.is_undone = number >= in_force;
                }
            }
            is_concerned = true;
        }
        is_concerned
    }
}

fn content_of(version: Option<&Version>) -> Option<ContentId> {
    match version? {
        Version::File { content, .. } => Some(*content),
        _ => None,
    }
}
