//! Tells the changes to guarded files that need no decision from those that do.

use std::{
    collections::BTreeSet,
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use super::{
    baseline::Baseline,
    names,
    place::{Commits, Place},
    reviews::Reviews,
    tracked::tracked,
    version::Version,
    waiting::Change,
};
use crate::{
    sys::dir::Owner,
    text::{escaped, quoted},
    workspace::objects::{self, Answer, Depth, FileKind, ObjectReader, Repository},
};

/// Searching one takes a jail, and a test suite can leave hundreds.
const MAX_NEW_REPOSITORIES: usize = 8;

/// A change that is not known to be harmless.
pub struct Unexplained {
    pub change: Change,
    pub now: Version,
    /// Whether `HEAD` has this version.
    pub is_committed: bool,
    pub place: Place,
}

pub struct Judge<'a> {
    pub reader: &'a ObjectReader,
    pub state_dir: &'a Path,
    /// The commits from before the run. Without them, those that the repositories have now.
    pub commits: Option<&'a Commits>,
    /// Who owns what the jail makes.
    pub owner: Option<Owner>,
    /// What the user should hear although nothing is moved.
    pub messages: Vec<String>,
}

impl Judge<'_> {
    pub fn unexplained(&mut self, changes: Vec<Change>) -> Vec<Unexplained> {
        let roots = BTreeSet::from_iter(changes.iter().flat_map(|it| &it.roots).cloned());
        let mut differing = Vec::new();
        for change in changes {
            let now = Version::read(&change.path);
            let has_lost_link = change.through.as_ref().is_some_and(|link| !link.is_symlink());
            if !now.is_same(&change.earlier) && !has_lost_link && !self.is_anothers(&change.path) {
                differing.push((change, now));
            }
        }
        let groups = Place::group(differing, &Vec::from_iter(roots), |(change, _)| &change.path);
        groups.into_iter().flat_map(|(place, changes)| self.in_place(place, changes)).collect()
    }

    /// Whether another user owns the file. One that the jail could write all the same is named.
    pub fn is_anothers(&mut self, path: &Path) -> bool {
        let Ok(about) = path.symlink_metadata() else { return false };
        let is_anothers = !about.is_dir() && self.owner.is_some_and(|own| own.uid != about.uid());
        if is_anothers && about.is_file() && about.mode() & 0o022 != 0 {
            self.messages.push(format!(
                "{} changed during the run; it is another user's and stays, but others can write it, and it would act outside the jail",
                escaped(path)
            ));
        }
        is_anothers
    }

    fn in_place(&mut self, place: Place, changes: Vec<(Change, Version)>) -> Vec<Unexplained> {
        let mut reviews = Reviews::read(self.state_dir, &place);
        let mut open = Vec::new();
        for (change, now) in changes {
            let is_gone_with_more = now == Version::Absent && is_left_out(&place, &change.path);
            if !is_gone_with_more && !reviews.is_accepted(&change.path, &now) {
                open.push(Unexplained { change, now, is_committed: false, place: place.clone() });
            }
        }
        let Some(repository) = &place.repository else { return open };
        let current;
        let commits = match self.commits {
            Some(commits) => commits,
            None => {
                current = Commits::read([&place]);
                &current
            }
        };
        self.drop_old_versions(repository, commits, &mut reviews, &mut open);
        if let Err(error) = self.compare_with_head(repository, commits, &mut open) {
            self.messages.push(format!(
                "the commits of {} cannot be read ({error}), so its changed guarded files count as not committed",
                escaped(&place.top)
            ));
        }
        open
    }

    /// Takes out what a commit from before the run holds, unless a jail brought that commit.
    fn drop_old_versions(
        &mut self,
        repository: &Repository,
        commits: &Commits,
        reviews: &mut Reviews,
        open: &mut Vec<Unexplained>,
    ) {
        let tips = commits.tips.get(&repository.common_dir);
        let Some(tips) = tips.filter(|_| !reviews.has_unsearched_commits) else { return };
        // Nearly every file is absent from some old commit, so that counts only if git removed it.
        let absent = open.iter().filter(|item| item.now == Version::Absent);
        let expected = tracked(reviews.place, absent.map(|item| item.change.path.as_path()));
        let (asked, versions): (Vec<_>, Vec<_>) = (open.iter())
            .filter(|item| !reviews.is_unreviewed(&item.change.path, &item.now))
            .filter(|item| !expected.contains(&item.change.path))
            .filter_map(|item| Some((item, as_object(item)?)))
            .unzip();
        let answers = self.reader.is_committed(repository, tips, Depth::History, &versions);
        let mut old = BTreeSet::new();
        for (item, _) in asked.iter().zip(answers).filter(|(_, answer)| *answer == Answer::Yes) {
            // A new commit may hold it too, as after a revert. That must not make it unreviewed.
            if item.now != Version::Absent {
                reviews.accept(&item.change.path, &item.now);
            }
            old.insert(item.change.path.clone());
        }
        open.retain(|item| !old.contains(&item.change.path));
        self.messages.extend(reviews.save().err());
    }

    fn compare_with_head(
        &self,
        repository: &Repository,
        commits: &Commits,
        open: &mut [Unexplained],
    ) -> io::Result<()> {
        let head = repository.head();
        if open.is_empty() || head.0.is_empty() {
            return Ok(());
        }
        let earlier_head = commits.heads.get(&repository.top).cloned().unwrap_or_default();
        let objects = &mut self.reader.open(repository)?;
        for Unexplained { change, now, is_committed, place } in open {
            let at_head = place.committed(objects, &head, &change.path)?;
            *is_committed = at_head.is_same(now);
            // After a checkout, the version from the start would undo what the checkout brought.
            if !*is_committed
                && !at_head.is_same(&change.earlier)
                && place.committed(objects, &earlier_head, &change.path)?.is_same(&change.earlier)
            {
                change.earlier = at_head;
            }
        }
        Ok(())
    }

    /// Remembers the versions of guarded files in the commits that arrived during the run, so that
    /// no later run takes them for old ones.
    pub fn note_new_commits(&mut self, baseline: &Baseline, places: &[Place]) {
        let (mut seen, mut new_repositories) = (BTreeSet::new(), 0);
        for place in places {
            let Some(repository) = &place.repository else { continue };
            if !seen.insert(&repository.common_dir) {
                continue;
            }
            let old =
                baseline.commits.tips.get(&repository.common_dir).cloned().unwrap_or_default();
            let is_guarded = |relative: &Path| {
                names::holder(relative).is_some() || baseline.guards(&place.top.join(relative))
            };
            let tips = repository.tips();
            new_repositories += usize::from(old.0.is_empty() && !tips.0.is_empty());
            let added = if old.0.is_empty() && new_repositories > MAX_NEW_REPOSITORIES {
                None
            } else {
                self.reader.added(repository, &tips, &old, &is_guarded).ok()
            };
            if added.as_ref().is_some_and(Vec::is_empty) {
                continue;
            }
            let mut reviews = Reviews::read(self.state_dir, place);
            if added.is_none() {
                reviews.add_unsearched_commits();
            }
            for (relative, id) in added.unwrap_or_default() {
                let path = place.top.join(relative);
                if !place.ids(&baseline.at_start(&path)).contains(&id.to_string()) {
                    reviews.add_unreviewed_id(&path, &id.to_string());
                }
            }
            self.messages.extend(reviews.save().err());
        }
    }

    /// Names the read-only files that the run has put in the index, which makes them writable.
    pub fn note_newly_tracked(&mut self, baseline: &Baseline) {
        let untracked = baseline.untracked.iter().map(PathBuf::as_path);
        for (place, paths) in Place::group(untracked, &baseline.scope.root_list(), |path| *path) {
            self.messages.extend(tracked(&place, paths.into_iter()).iter().map(|path| {
                format!(
                    "git tracks {} now, so later jails can write it, and their changes are judged at exit; `git rm --cached {}` undoes that",
                    escaped(path),
                    quoted(path)
                )
            }));
        }
    }
}

/// Whether a missing file went with its whole directory, or is left out by a sparse checkout.
fn is_left_out(place: &Place, path: &Path) -> bool {
    let is_missing = |path: &Path| path.symlink_metadata().is_err();
    let is_sparse =
        |repository: &Repository| !is_missing(&repository.git_dir.join("info/sparse-checkout"));
    names::holder(path).is_some_and(is_missing) || place.repository.as_ref().is_some_and(is_sparse)
}

fn as_object(item: &Unexplained) -> Option<objects::Version<'_>> {
    let (kind, content) = match &item.now {
        Version::Absent => (FileKind::Absent, &[][..]),
        Version::File { content, .. } => (FileKind::File, &content[..]),
        Version::Link(target) => (FileKind::Link, target.as_os_str().as_bytes()),
        Version::Other(_) => return None,
    };
    Some(objects::Version { path: item.place.relative(&item.change.path), content, kind })
}
