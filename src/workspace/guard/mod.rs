//! Keeps a jail from leaving something in the project that would run outside.
//!
//! What exists at the start is read-only. This module deals with the rest: what appears is moved
//! aside, and a mount that a save from outside has knocked off is put back. A path that a `protect`
//! rule names, and that was missing at the start, is treated in the same way.

mod approvals;
mod baseline;
mod baseline_format;
pub mod git_index;
pub mod inputs;
pub mod names;
pub mod pattern_search;
mod pending_check;
mod quarantine;
pub mod rule_check;
pub mod scan;
pub mod watch;

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use crate::{
    host::paths::Resolver,
    policy::{Policy, source::Source},
    records::{
        Record,
        event::{Event, GuardEvent},
    },
    state::Storage,
    sys::dir::Dir,
    text::{escaped, quoted, say},
};
use baseline::Baseline;
use git_index::Indexes;
use inputs::GuardInputs;
use pending_check::PendingCheck;
use quarantine::Quarantine;

/// After this many redirects the jail is killed. One that keeps recreating them would have one in
/// place most of the time.
const MAX_REDIRECTS: usize = 20;
/// How many moved files are named. The record has the rest.
const MAX_REPORTED: usize = 100;

pub struct Guard<'a> {
    inputs: GuardInputs<'a>,
    state: &'a Dir,
    record: &'a Record,
    baseline: Baseline,
    pending_check: PendingCheck,
    quarantine: Quarantine,
    /// Messages about moved files. They wait until the jail has released the terminal.
    unreported: Vec<String>,
    redirects_moved: usize,
}

impl<'a> Guard<'a> {
    pub fn start(inputs: GuardInputs<'a>, state: &'a Dir, record: &'a Record, id: &str) -> Self {
        let baseline =
            Baseline::of(&inputs, PendingCheck::pending(inputs.state_dir, inputs.storage));
        let pending_check = PendingCheck::save(inputs.state_dir, inputs.storage, id, &baseline);
        let quarantine = Quarantine::new(inputs.state_dir, inputs.storage, id, &baseline);
        Self {
            inputs,
            state,
            record,
            baseline,
            pending_check,
            quarantine,
            unreported: Vec::new(),
            redirects_moved: 0,
        }
    }

    /// The names that would redirect one of the project's repositories, and are absent so far.
    pub fn redirects(&self) -> impl Iterator<Item = PathBuf> {
        let dirs = self.inputs.guarded.scan.git_dirs.iter();
        let names = dirs.flat_map(|dir| {
            ["commondir", "config.worktree", "config", "hooks"].map(|name| dir.join(name))
        });
        names.filter(|path| !self.baseline.knows(path))
    }

    /// The redirects, and the mounts that a save from outside could remove.
    pub fn watched(&self) -> Vec<PathBuf> {
        self.inputs.mounted.iter().cloned().chain(self.redirects()).collect()
    }

    pub fn remove_redirects(&mut self) {
        for path in
            self.redirects().filter(|path| path.symlink_metadata().is_ok()).collect::<Vec<_>>()
        {
            self.redirects_moved += 1;
            self.move_aside(&path, None);
        }
    }

    /// Whether the jail has made so many redirects that it must be killed.
    pub fn limit_reached(&self) -> bool {
        self.redirects_moved >= MAX_REDIRECTS
    }

    /// `rule` is the one that protects the path, if one does.
    fn move_aside(&mut self, path: &Path, rule: Option<&Source>) {
        let moved = self.quarantine.take(path);
        let moved_to = moved.as_ref().ok().map(|to| to.to_string_lossy().into());
        self.record
            .write(Event::Guard(GuardEvent { path: path.to_string_lossy().into(), moved_to }));
        // A failure comes first, so that no number of other files can crowd it out.
        let place = if moved.is_ok() { self.unreported.len() } else { 0 };
        self.unreported.insert(place, report(path, rule, moved));
    }

    /// The check at exit. `keeps` asks the user about files that may be their own.
    pub fn finish(mut self, policy: &Policy, keeps: impl FnOnce(&[PathBuf]) -> bool) {
        self.remove_redirects();
        let mut indexes = self.inputs.guarded.indexes.clone();
        let ExitCheck { mut appeared, messages } = ExitCheck::make(&self.baseline, &mut indexes);
        appeared.retain(|path, rule| {
            rule.is_some()
                || !approvals::carry_over(policy, &self.inputs, self.state, &self.quarantine, path)
        });
        if !appeared.is_empty() && !keeps(&Vec::from_iter(appeared.keys().cloned())) {
            appeared.iter().for_each(|(path, rule)| self.move_aside(path, rule.as_ref()));
        }
        // Said even under --quiet, or a file would just be gone.
        self.unreported.iter().take(MAX_REPORTED).for_each(say);
        if let Some(more @ 1..) = self.unreported.len().checked_sub(MAX_REPORTED) {
            say(format_args!("and {more} more, which `agent-sandbox jails log` lists"));
        }
        say_some(&messages);
        if self.limit_reached() {
            say("the command kept making files that redirect git, so it was killed");
        }
        for path in &indexes.unwritten {
            say(format_args!(
                "git could not update {0}, which is read-only in a jail; see the change with `git diff -R {0}` \
                 and take it with `git restore {0}`, or run with --write {0}",
                quoted(path)
            ));
        }
        self.pending_check.complete();
    }
}

/// What has changed since a baseline was taken.
struct ExitCheck {
    /// What to move aside, each with the rule that protects it, if one does.
    appeared: BTreeMap<PathBuf, Option<Source>>,
    messages: Vec<String>,
}

impl ExitCheck {
    fn make(baseline: &Baseline, indexes: &mut Indexes) -> Self {
        let baseline = baseline.without_changed();
        let rule_check::RuleCheck { protected, messages } =
            rule_check::check(&baseline.restrictions);
        let mut appeared: BTreeMap<_, _> = (baseline.appeared(indexes).into_iter())
            .filter(|path| !path.ancestors().any(|above| protected.contains_key(above)))
            .map(|path| (path, None))
            .collect();
        appeared.extend(protected.into_iter().map(|(path, rule)| (path, Some(rule))));
        Self { appeared, messages }
    }
}

fn say_some(messages: &[String]) {
    messages.iter().take(MAX_REPORTED).for_each(say);
    if let Some(more @ 1..) = messages.len().checked_sub(MAX_REPORTED) {
        say(format_args!("and {more} more of the kind"));
    }
}

/// Makes the exit check of each run in this project that was killed before it could.
pub fn finish_killed_runs(state_dir: &Path, storage: &Storage) {
    for (id, baseline, pending_check) in PendingCheck::abandoned(state_dir, storage) {
        let quarantine =
            Quarantine::new(&Resolver::default().resolve(state_dir).path, storage, &id, &baseline);
        let ExitCheck { appeared, messages } = ExitCheck::make(&baseline, &mut Indexes::default());
        for (path, rule) in appeared {
            let report = report(&path, rule.as_ref(), quarantine.take(&path));
            say(format_args!("the last run here was killed; {report}"));
        }
        say_some(&messages);
        pending_check.complete();
    }
}

fn report(path: &Path, rule: Option<&Source>, moved: io::Result<PathBuf>) -> String {
    let reason = rule
        .map_or("would act outside the jail".into(), |source| format!("is protected ({source})"));
    match moved {
        Ok(to) => format!(
            "{} appeared during the run and {reason}, so it was moved aside\nread it, and if it is safe, restore it with: mv {} {}",
            escaped(path),
            quoted(&to),
            quoted(path)
        ),
        Err(error) => {
            format!(
                "{} {reason} and could NOT be moved aside ({error}); check it now",
                escaped(path)
            )
        }
    }
}
