//! What the guard does before a run is planned, and what it tells the plan about other runs.

use std::path::{Path, PathBuf};

use super::{
    baseline::Baseline,
    decide::{Ask, Decider},
    deeper,
    exit_check::ExitCheck,
    findings::{Finding, say_all},
    git_index::Indexes,
    held::EARLIER,
    judge::Judge,
    pending_check::PendingCheck,
    place::Place,
    presence::Presence,
    quarantine::Quarantine,
    reviews::Reviews,
    version::Version,
    waiting::{Change, Waiting},
};
use crate::{
    state::Storage,
    sys::dir::Owner,
    text::{escaped, say},
    workspace::{Workspace, objects::ObjectReader},
};

/// How many unreviewed files are named at a start.
const MAX_NAMED: usize = 20;

pub struct Arrival<'a> {
    /// The real path of the state directory.
    pub state_dir: &'a Path,
    pub storage: &'a Storage,
    pub workspace: &'a Workspace,
    pub reader: &'a ObjectReader,
    /// `None` without a terminal.
    pub ask: Option<Ask<'a>>,
    pub is_job: bool,
    /// Who owns what a jail of this project makes.
    pub owner: Owner,
}

impl Arrival<'_> {
    /// Makes the checks of killed runs, decides on what earlier runs left, and then counts this
    /// run as live.
    pub fn enter(&self) -> Presence {
        let presence = Presence::open(self.state_dir, &self.workspace.source);
        for (id, baseline, pending_check) in PendingCheck::abandoned(self.state_dir, self.storage) {
            self.check_killed_run(&presence, &id, &baseline);
            pending_check.complete();
        }
        if !self.is_job {
            let quarantine = Quarantine::new(self.state_dir, self.storage, EARLIER, None);
            let mut decider = self.decider(&presence, &quarantine);
            decider.settle(Vec::new());
            say_all(&decider.findings, &decider.judge.messages);
        }
        presence.enter();
        presence
    }

    fn check_killed_run(&self, presence: &Presence, id: &str, baseline: &Baseline) {
        if let Some(root) = baseline.replaced_root() {
            say(format_args!(
                "the last run here was killed, and {} is another directory by now, so what the run left was NOT checked; look for new hooks, git settings, and files of editors and agents where it went",
                escaped(root)
            ));
            return;
        }
        let baseline = &baseline.without_changed();
        let quarantine = Quarantine::new(self.state_dir, self.storage, id, Some(baseline));
        let mut decider = self.decider(presence, &quarantine);
        (decider.judge.baseline, decider.judge.owner) = (Some(baseline), baseline.owner);
        let at = (self.state_dir, self.storage, &*self.workspace.at);
        let deeper = deeper::after_killed_run(baseline, at, &mut decider.judge.messages);
        let check = ExitCheck::make(baseline, &deeper, &mut Indexes::default(), &mut decider.judge);
        for (path, rule) in &check.appeared {
            decider.findings.push(Finding::moved(path, rule.as_ref(), quarantine.take(path)));
        }
        let mut unexplained = check.judge(baseline, &mut decider.judge);
        unexplained.retain(|item| !self.workspace.is_in_draft(&item.change.path));
        decider.save(&unexplained);
        if !unexplained.is_empty() || !decider.findings.is_empty() {
            say("the last run here was killed, so its check is made now");
        }
        if !self.is_job && !baseline.is_job {
            decider.decide_own(unexplained);
        }
        say_all(&decider.findings, &decider.judge.messages);
    }

    fn decider<'a>(&'a self, presence: &'a Presence, quarantine: &'a Quarantine) -> Decider<'a> {
        let Self { state_dir, workspace, reader, ask, .. } = *self;
        let owner = Some(self.owner);
        let judge = Judge { reader, state_dir, baseline: None, owner, messages: Vec::new() };
        let waiting = Waiting::of(state_dir, &workspace.source);
        Decider { judge, presence, waiting, quarantine, ask, findings: Vec::new() }
    }
}

/// What the runs of a project whose files are not yet decided on have left on disk.
pub struct OtherRuns {
    /// The oldest first.
    pub pending: Vec<Baseline>,
    waiting: Vec<Change>,
}

impl OtherRuns {
    pub fn read(state_dir: &Path, storage: &Storage, project: &Path) -> Self {
        // In this order, as a run that ends saves its changes before it removes its note.
        let mut pending = Vec::from_iter(PendingCheck::pending(state_dir, storage));
        pending.sort_by_key(|baseline| baseline.began);
        Self { pending, waiting: Waiting::of(state_dir, project).list() }
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// What a guarded path held before these runs, if one of them could write it.
    pub fn earlier(&self, path: &Path) -> Option<Version> {
        let waiting = self.waiting.iter().find(|change| change.path == path);
        if let Some(change) = waiting {
            return (!change.is_from_job).then(|| change.earlier.clone());
        }
        let oldest = self.pending.iter().find(|other| other.scope.holds(path))?;
        let is_new = || !oldest.covers(path) && !oldest.is_older(path);
        oldest.earlier.get(path).cloned().or_else(|| is_new().then_some(Version::Absent))
    }

    /// The messages about files that are in place, and that the user has yet to accept.
    pub fn reminders(&self, state_dir: &Path, places: &[Place]) -> Vec<String> {
        let from_jobs = (self.waiting.iter())
            .filter(|it| it.is_from_job && !Version::read(&it.path).is_same(&it.earlier))
            .map(|change| Finding::left_by_job(&change.path, &change.earlier));
        let unreviewed = (places.iter())
            .flat_map(|place| Reviews::read(state_dir, place).unreviewed_in_place())
            .map(|(path, now): (PathBuf, Version)| Finding::unreviewed(&path, &now));
        let mut messages = Vec::from_iter(from_jobs.chain(unreviewed).map(|it| it.message));
        if let Some(more @ 1..) = messages.len().checked_sub(MAX_NAMED) {
            messages.truncate(MAX_NAMED);
            messages.push(format!("and {more} more, which `agent-sandbox config accept` shows"));
        }
        messages
    }
}
