//! Keeps a jail from leaving something in the project that would run outside.
//!
//! What exists at the start is read-only. This module deals with the rest: what appears is moved
//! aside, and a mount that a save from outside has knocked off is put back.

mod approvals;
mod baseline;
mod duty;
mod quarantine;
pub mod watch;

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::{
    host::paths::Resolver,
    plan::Plan,
    policy::Policy,
    records::{
        Record,
        event::{Event, Guarded},
    },
    state::{Storage, staged::StagedCache},
    sys::dir::Dir,
    text::{quoted, say, shown},
};
use baseline::Baseline;
use duty::Duty;
use quarantine::Quarantine;

/// A jail that makes a redirect again and again would have it in place most of the time.
const MAX_REDIRECTS: usize = 20;
/// How many moved files are named. The record has the rest.
const MAX_TOLD: usize = 100;

pub struct Guard<'a> {
    plan: &'a Plan,
    state: &'a Dir,
    record: &'a Record,
    baseline: Baseline,
    duty: Duty,
    quarantine: Quarantine,
    /// What was moved while the terminal was the jail's.
    untold: Vec<String>,
    redirects_moved: usize,
}

impl<'a> Guard<'a> {
    pub fn start(plan: &'a Plan, state: &'a Dir, record: &'a Record, id: &str) -> Self {
        let baseline = Baseline::of(plan, Duty::pending(&plan.state_dir, &plan.storage));
        let duty = Duty::take(&plan.state_dir, &plan.storage, id, &baseline);
        let quarantine = Quarantine::new(&plan.state_dir, &plan.storage, id, &baseline.fixed);
        Self {
            plan,
            state,
            record,
            baseline,
            duty,
            quarantine,
            untold: Vec::new(),
            redirects_moved: 0,
        }
    }

    /// The names that would redirect one of the project's repositories, and are absent so far.
    pub fn redirects(&self) -> impl Iterator<Item = PathBuf> {
        let dirs = self.plan.guarded.survey.git_dirs.iter();
        let names = dirs.flat_map(|dir| {
            ["commondir", "config.worktree", "config", "hooks"].map(|name| dir.join(name))
        });
        names.filter(|path| !self.baseline.knows(path))
    }

    /// Those, and the mounts that could fall off.
    pub fn watched(&self) -> Vec<PathBuf> {
        self.plan.view.covers().map(|(_, _, on_host)| on_host).chain(self.redirects()).collect()
    }

    pub fn remove_redirects(&mut self) {
        for path in
            self.redirects().filter(|path| path.symlink_metadata().is_ok()).collect::<Vec<_>>()
        {
            self.redirects_moved += 1;
            self.move_aside(&path);
        }
    }

    /// Whether the jail must be ended, since moving its files aside does not hold it.
    pub fn is_defied(&self) -> bool {
        self.redirects_moved >= MAX_REDIRECTS
    }

    fn move_aside(&mut self, path: &Path) {
        let moved = self.quarantine.take(path);
        let moved_to = moved.as_ref().ok().map(|to| to.to_string_lossy().into());
        self.record.write(Event::Guard(Guarded { path: path.to_string_lossy().into(), moved_to }));
        // A failure comes first, so that no number of other files can crowd it out.
        let place = if moved.is_ok() { self.untold.len() } else { 0 };
        self.untold.insert(place, report(path, moved));
    }

    /// The check at exit. `keeps` asks the user about files that may be their own.
    pub fn finish(mut self, policy: &Policy, keeps: impl FnOnce(&[PathBuf]) -> bool) {
        self.remove_redirects();
        let Self { plan, state, .. } = self;
        let mut staged = plan.guarded.staged.clone();
        let mut appeared = self.baseline.appeared(&mut staged);
        appeared.retain(|path| !approvals::carry_over(policy, plan, state, &self.quarantine, path));
        if !appeared.is_empty() && !keeps(&appeared) {
            appeared.iter().for_each(|path| self.move_aside(path));
        }
        // Said even under --quiet, or a file would just be gone.
        self.untold.iter().take(MAX_TOLD).for_each(say);
        if let Some(more @ 1..) = self.untold.len().checked_sub(MAX_TOLD) {
            say(format_args!("and {more} more, which `agent-sandbox jails log` lists"));
        }
        if self.is_defied() {
            say("the command kept making files that redirect git, so it was killed");
        }
        for path in &staged.unwritten {
            say(format_args!(
                "git could not update {0}, which is read-only in a jail; see the change with `git diff -R {0}` \
                 and take it with `git restore {0}`, or run with --write {0}",
                quoted(path)
            ));
        }
        // Without it the next exit reads the index again.
        staged.save(state, &plan.storage.staged()).ok();
        self.duty.discharge();
    }
}

/// Makes the exit check of each run in this project that was killed before it could.
pub fn finish_killed_runs(state_dir: &Path, storage: &Storage) {
    for (id, baseline, duty) in Duty::abandoned(state_dir, storage) {
        let quarantine = Quarantine::new(
            &Resolver::default().resolve(state_dir).path,
            storage,
            &id,
            &baseline.fixed,
        );
        for path in baseline.appeared(&mut StagedCache::default()) {
            say(format_args!(
                "the last run here was killed; {}",
                report(&path, quarantine.take(&path))
            ));
        }
        duty.discharge();
    }
}

fn report(path: &Path, moved: io::Result<PathBuf>) -> String {
    match moved {
        Ok(to) => format!(
            "{} appeared during the run and would act outside the jail, so it was moved aside\nread it, and if it is safe, restore it with: mv {} {}",
            shown(path),
            quoted(&to),
            quoted(path)
        ),
        Err(error) => format!(
            "{} would act outside the jail and could NOT be moved aside ({error}); check it now",
            shown(path)
        ),
    }
}
