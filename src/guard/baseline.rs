//! The guarded files as they were at the start, and the duty to compare them at the end.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::{
    host::{
        git::{self, config},
        paths::Resolver,
        survey::{Found, Kind, Scope, hooks_in},
    },
    plan::Guarded,
    state::{Storage, fields::Fields, staged::StagedCache},
    sys::dir::Dir,
    text::say,
};

pub struct Baseline {
    scope: Scope,
    files: BTreeSet<PathBuf>,
    /// Each link's path and its text.
    links: BTreeSet<(PathBuf, PathBuf)>,
    lifted: Vec<PathBuf>,
}

impl Baseline {
    pub fn of(guarded: &Guarded) -> Self {
        let found = || guarded.survey.found.iter();
        Self {
            scope: guarded.scope.clone(),
            files: found()
                .filter(|found| found.is_exposed)
                .map(|found| found.path.clone())
                .collect(),
            links: found()
                .flat_map(|found| &found.links)
                .map(|link| (link.path.clone(), link.target.clone()))
                .collect(),
            lifted: guarded.lifted.clone(),
        }
    }

    pub fn knows(&self, path: &Path) -> bool {
        self.files.contains(path)
            || self.links.iter().any(|(link, _)| link == path)
            || self.lifted.iter().any(|lifted| lifted == path)
    }

    /// What is there now, was not before, and would act outside.
    pub fn appeared(&self, staged: &mut StagedCache) -> Vec<PathBuf> {
        let (paths, asked) =
            (Resolver::default(), Vec::from_iter(self.files.iter().map(PathBuf::as_path)));
        let asked: Vec<_> = asked
            .into_iter()
            .filter(|path| self.lifted.iter().all(|lifted| lifted != path))
            .collect();
        let survey =
            self.scope.survey(&paths, &mut |git_dir, top| staged.current(git_dir, top, &asked));
        let mut appeared = BTreeSet::from_iter(staged.unreadable.drain(..));
        for found in &survey.found {
            let new_link = found
                .links
                .iter()
                .find(|link| !self.links.contains(&(link.path.clone(), link.target.clone())));
            // What lies in a protected directory was put there from outside.
            let is_protected =
                |path: &Path| path.ancestors().any(|above| self.files.contains(above));
            match new_link.filter(|link| !link.path.parent().is_some_and(is_protected)) {
                Some(link) => drop(appeared.insert(link.path.clone())),
                None if found.is_exposed && !is_protected(&found.path) => {
                    appeared.extend(self.threats_in(&paths, found))
                }
                None => {}
            }
        }
        let is_lifted = |path: &PathBuf| {
            self.lifted.iter().any(|lifted| {
                path == lifted || (path.parent() == Some(lifted) && lifted.ends_with("hooks"))
            })
        };
        appeared.into_iter().filter(|path| !is_lifted(path)).collect()
    }

    /// A jail may make repositories, work trees and submodules, as long as they are plain ones.
    fn threats_in(&self, paths: &Resolver, found: &Found) -> Vec<PathBuf> {
        let Found { path, kind, .. } = found;
        let stays_inside = |prefix| {
            git::pointed_to(path, prefix).map(|target| paths.resolve(&target)).is_some_and(|real| {
                real.entry.is_ok()
                    && real.links.iter().all(|link| !self.scope.holds(&link.path))
                    && self.scope.holds(&real.path)
            })
        };
        let dir = path.parent().unwrap_or(path);
        let is_harmless = match kind {
            Kind::Plain => false,
            Kind::Pointer => stays_inside("gitdir: "),
            Kind::Redirect => {
                dir.parent().is_some_and(|dir| dir.ends_with("worktrees")) && stays_inside("")
            }
            Kind::GitConfig => config::read(path)
                .is_some_and(|settings| self.scope.is_harmless(paths, dir, &settings)),
            Kind::Hooks => return hooks_in(path).unwrap_or_else(|| vec![path.clone()]),
        };
        Vec::from_iter((!is_harmless).then(|| path.clone()))
    }

    fn encode(&self) -> Fields {
        let mut fields = Fields::default();
        self.scope.roots.iter().for_each(|path| fields.push(b'r', path));
        self.scope.hooks_path.iter().for_each(|path| fields.push(b'h', path));
        self.files.iter().for_each(|path| fields.push(b'f', path));
        self.lifted.iter().for_each(|path| fields.push(b'w', path));
        for (path, target) in &self.links {
            fields.push(b'l', path);
            fields.push(b't', target);
        }
        fields.push(b'e', "end");
        fields
    }

    /// A file that was cut short is that of a run whose command never started.
    fn decode(fields: &Fields) -> Option<Self> {
        let all = |kind| fields.all(kind).map(PathBuf::from);
        all(b'e').next().map(|_| Self {
            scope: Scope { roots: all(b'r').collect(), hooks_path: all(b'h').next() },
            files: all(b'f').collect(),
            links: all(b'l').zip(all(b't')).collect(),
            lifted: all(b'w').collect(),
        })
    }
}

/// A file that holds a run's baseline until its exit check is done, and is locked while it lives.
pub struct Duty(Option<(PathBuf, File)>);

impl Duty {
    pub fn take(state_dir: &Path, storage: &Storage, id: &str, baseline: &Baseline) -> Self {
        let dir = state_dir.join(storage.duties());
        let create = || -> std::io::Result<_> {
            let mut file = loop {
                let file = Dir::create(&dir)?.create_new(id.as_ref(), 0o600)?;
                // Where nothing can be locked, nothing is taken for abandoned either.
                file.lock().ok();
                // Another launch may have found it first, empty and unlocked.
                if file.metadata()?.nlink() > 0 {
                    break file;
                }
            };
            file.write_all(&baseline.encode().0)?;
            Ok((dir.join(id), file))
        };
        Self(
            create()
                .inspect_err(|error| {
                    say(format_args!(
                        "if this run is killed, the project will go unchecked: {error}"
                    ))
                })
                .ok(),
        )
    }

    pub fn abandoned(
        state_dir: &Path,
        storage: &Storage,
    ) -> impl Iterator<Item = (String, Baseline, Self)> {
        fs::read_dir(state_dir.join(storage.duties())).into_iter().flatten().flatten().filter_map(
            |entry| {
                let file = File::options()
                    .read(true)
                    .write(true)
                    .open(entry.path())
                    .ok()
                    .filter(|file| file.try_lock().is_ok())?;
                let Some(baseline) = Baseline::decode(&Fields(fs::read(entry.path()).ok()?)) else {
                    (file.metadata().ok()?.len() == 0 && file.metadata().ok()?.nlink() > 0)
                        .then(|| fs::remove_file(entry.path()));
                    return None;
                };
                Some((
                    entry.file_name().to_string_lossy().into(),
                    baseline,
                    Self(Some((entry.path(), file))),
                ))
            },
        )
    }

    pub fn discharge(self) {
        // One that stays only has the check made again.
        self.0.map(|(path, _lock)| fs::remove_file(path));
    }
}
