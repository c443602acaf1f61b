//! Lists the guarded files that wait for the user's word, and records that word.

use std::path::{Path, PathBuf};

use super::{
    diff::diff,
    findings::Finding,
    place::Place,
    reviews::Reviews,
    version::Version,
    waiting::{Change, Waiting},
};

/// A guarded file that is in place, with content that the user has not accepted.
pub struct Unaccepted {
    pub path: PathBuf,
    now: Version,
    place: Place,
    waiting: Option<Change>,
}

impl Unaccepted {
    /// `places` are the work trees and writable trees of the project.
    pub fn list(state_dir: &Path, project: &Path, places: &[Place]) -> Vec<Self> {
        let mut all = Vec::new();
        for change in Waiting::of(state_dir, project).list() {
            let (path, now) = (change.path.clone(), Version::read(&change.path));
            let place = Place::group([&path], &change.roots, |path| *path).pop();
            if let Some((place, _)) = place.filter(|_| !now.is_same(&change.earlier)) {
                all.push(Self { path, now, place, waiting: Some(change) });
            }
        }
        for place in places {
            for (path, now) in Reviews::read(state_dir, place).unreviewed_in_place() {
                if all.iter().all(|listed| listed.path != path) {
                    all.push(Self { path, now, place: place.clone(), waiting: None });
                }
            }
        }
        all
    }

    /// Against the earlier version where that is known, and otherwise the whole file.
    pub fn diff(&self) -> String {
        diff(self.waiting.as_ref().map_or(&Version::Absent, |change| &change.earlier), &self.now)
    }

    /// Names the file, and says how to accept it.
    pub fn reminder(&self) -> String {
        Finding::unreviewed(&self.path, &self.now).message
    }

    /// Remembers that this version is not accepted, wherever and whenever it returns.
    pub fn remember(&self, state_dir: &Path, project: &Path) -> Result<(), String> {
        // It may return without its repository.
        for place in [&self.place, &Place { top: project.into(), repository: None }] {
            let mut reviews = Reviews::read(state_dir, place);
            reviews.add_unreviewed(&self.path, &self.now);
            reviews.save()?;
        }
        Ok(())
    }

    /// Accepts the version that was listed, whatever the file holds by now.
    pub fn accept(&self, state_dir: &Path, project: &Path) -> Result<(), String> {
        let mut reviews = Reviews::read(state_dir, &self.place);
        reviews.accept(&self.path, &self.now);
        reviews.save()?;
        if let Some(change) = &self.waiting
            && Version::read(&self.path).is_same(&self.now)
        {
            Waiting::of(state_dir, project).remove(change);
        }
        Ok(())
    }
}
