//! Keeps a jail from leaving something in the project that would run outside.
//!
//! Git's own files and untracked guarded files are not writable. This module deals with the rest.
//! What redirects git is moved aside at once. A guarded file in a work tree is judged by its
//! content at exit, and a new path that a `protect` rule names is moved aside then.

pub mod accept;
mod approvals;
mod baseline;
mod baseline_format;
mod decide;
pub mod deeper;
pub mod diff;
mod exit_check;
mod findings;
pub mod git_index;
pub mod held;
pub mod incoming;
pub mod inputs;
mod judge;
mod later_grants;
pub mod names;
pub mod overlaps;
pub mod pattern_search;
mod pending_check;
pub mod place;
pub mod presence;
mod quarantine;
pub mod redirects;
mod reviews;
mod roots;
pub mod rule_check;
pub mod scan;
pub mod start;
pub mod tracked;
pub mod version;
mod waiting;
pub mod watch;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use crate::{
    policy::Policy,
    records::{Record, event::Event},
    sys::dir::Dir,
    text::{escaped, quoted, say},
    workspace::objects::ObjectReader,
};
use baseline::Baseline;
pub use decide::Ask;
use decide::Decider;
use exit_check::ExitCheck;
use findings::{Finding, say_all};
use git_index::Indexes;
use inputs::GuardInputs;
use judge::Judge;
use later_grants::LaterGrants;
use pending_check::PendingCheck;
use presence::Presence;
use quarantine::Quarantine;
use redirects::Redirect;
use roots::Roots;
use start::OtherRuns;
use version::Version;
use waiting::Waiting;

/// After this many redirects the jail is killed. One that keeps recreating them would have one in
/// place most of the time.
const MAX_REDIRECTS: usize = 20;

pub struct Guard<'a> {
    inputs: GuardInputs<'a>,
    state: &'a Dir,
    record: &'a Record,
    id: &'a str,
    baseline: Baseline,
    later: LaterGrants,
    /// The indexes as they were when their trees became writable.
    indexes: Indexes,
    roots: Roots,
    pending_check: PendingCheck,
    quarantine: Quarantine,
    /// The redirects that were moved. Their messages wait until the jail has released the terminal.
    moved: Vec<Finding>,
}

/// What the check at exit needs from the supervisor.
pub struct Exit<'a> {
    pub policy: &'a Policy,
    pub reader: &'a ObjectReader,
    pub presence: &'a Presence,
    /// `None` without a terminal.
    pub ask: Option<Ask<'a>>,
}

impl<'a> Guard<'a> {
    pub fn start(
        inputs: GuardInputs<'a>,
        state: &'a Dir,
        record: &'a Record,
        id: &'a str,
        is_job: bool,
    ) -> Self {
        let GuardInputs { state_dir, storage, workspace, .. } = inputs;
        let others = OtherRuns::read(state_dir, storage, &workspace.source);
        let baseline = Baseline::of(&inputs, &others.pending, is_job);
        let pending_check = PendingCheck::save(state_dir, storage, id, &baseline);
        overlaps::note(state_dir, storage, id, others.has_waiting());
        Self {
            state,
            record,
            id,
            later: LaterGrants::default(),
            indexes: inputs.guarded.indexes.clone(),
            roots: Roots::open(&baseline.scope.roots),
            pending_check,
            quarantine: Quarantine::new(state_dir, storage, id, Some(&baseline)),
            moved: Vec::new(),
            baseline,
            inputs,
        }
    }

    /// Guards `top` too, which the jail is about to get. `now` is from the plan that grants it.
    pub fn extend_to(&mut self, top: &Path, now: GuardInputs) {
        let GuardInputs { state_dir, storage, workspace, guarded, .. } = now;
        let others = OtherRuns::read(state_dir, storage, &workspace.source);
        let before = &self.baseline.scope;
        self.later.add(guarded, top, before);
        self.indexes.extend(&guarded.indexes, |dir| !before.holds(dir));
        self.baseline.extend_to(top, Baseline::of(&now, &others.pending, self.baseline.is_job));
        self.pending_check.update(state_dir, storage, self.id, &self.baseline);
        self.roots.add(&self.baseline.scope.roots);
        self.quarantine = Quarantine::new(state_dir, storage, self.id, Some(&self.baseline));
        self.inputs.mounted = now.mounted;
    }

    fn redirects(&self) -> Vec<Redirect> {
        let (guarded, later, renames) = (self.inputs.guarded, &self.later, self.roots.renames());
        let mut all = Redirect::all(&guarded.scan, &guarded.pointers, &self.baseline, &renames);
        all.extend(Redirect::all(&later.scan, &later.pointers, &self.baseline, &renames));
        all
    }

    /// Each place at which git can be redirected, with the change stamp of what may stay there.
    pub fn redirect_stamps(&self) -> Vec<(OsString, Option<OsString>)> {
        let stamped = |redirect: Redirect| {
            let stamp = git_index::change_stamp(&redirect.path);
            let may_stay = !redirect.is_active(&self.baseline.scope);
            (redirect.path.into(), stamp.filter(|_| may_stay))
        };
        self.redirects().into_iter().map(stamped).collect()
    }

    /// The redirects, and the mounts that a save from outside could remove.
    pub fn watched(&self) -> Vec<PathBuf> {
        let (renames, redirects) = (self.roots.renames(), self.redirects());
        let mounted = self.inputs.mounted.iter().map(|path| renames.apply(path));
        mounted.chain(redirects.iter().flat_map(Redirect::watched).map(Into::into)).collect()
    }

    pub fn remove_redirects(&mut self) {
        for redirect in self.redirects() {
            if !redirect.is_active(&self.baseline.scope) {
                continue;
            }
            let (path, earlier) = (redirect.culprit(), &redirect.earlier);
            let finding = match self.quarantine.take(path) {
                Ok(to) if *earlier != Version::Absent && path == redirect.path => {
                    Finding::replaced(path, Some(to), earlier.restore(path, self.inputs.works_for))
                }
                // It was removed meanwhile, as by `git worktree remove`.
                Err(_) if Version::read(path) == Version::Absent => continue,
                moved => Finding::moved(path, None, moved),
            };
            self.record.write(Event::Guard(finding.event()));
            self.moved.push(finding);
        }
    }

    /// Whether the jail has made so many redirects that it must be killed.
    pub fn limit_reached(&self) -> bool {
        self.moved.len() >= MAX_REDIRECTS
    }

    /// The check at exit.
    pub fn finish(mut self, Exit { policy, reader, presence, ask }: Exit) {
        self.remove_redirects();
        let was_killed = self.limit_reached();
        let renames = self.roots.renames();
        let baseline = &baseline_format::renamed(&self.baseline, &renames).without_changed();
        let inputs = &self.inputs;
        let quarantine =
            &Quarantine::new(inputs.state_dir, inputs.storage, self.id, Some(baseline));
        let (state_dir, owner) = (inputs.state_dir, baseline.owner);
        let judge =
            Judge { reader, state_dir, baseline: Some(baseline), owner, messages: Vec::new() };
        let waiting = Waiting::of(state_dir, &inputs.workspace.source);
        let mut decider =
            Decider { judge, presence, waiting, quarantine, ask, findings: Vec::new() };

        let mut indexes = self.indexes.renamed(&renames);
        let mut deeper =
            deeper::after_run(&inputs.guarded.trees, &renames, &mut decider.judge.messages);
        deeper.extend(deeper::after_run(&self.later.trees, &renames, &mut decider.judge.messages));
        let check = ExitCheck::make(baseline, &deeper, &mut indexes, &mut decider.judge);
        let appeared = &check.appeared;
        if !appeared.is_empty() && ask.and_then(|ask| ask(&question(appeared.keys()))) != Some(true)
        {
            for (path, rule) in appeared {
                decider.findings.push(Finding::moved(path, rule.as_ref(), quarantine.take(path)));
            }
        }
        let mut unexplained = check.judge(baseline, &mut decider.judge);
        // Applying a draft judges its files.
        unexplained.retain(|item| !inputs.workspace.is_in_draft(&item.change.path));
        unexplained.retain(|item| {
            let is_new = item.change.earlier == Version::Absent && !item.is_committed;
            let path = &item.change.path;
            !(is_new && approvals::carry_over(policy, inputs, self.state, quarantine, path))
        });
        // The changes are on disk before the note goes, and before the next run can find itself alone.
        decider.save(&unexplained);
        self.pending_check.complete();
        presence.leave();
        if baseline.is_job {
            let left = unexplained.iter().map(|item| &item.change);
            decider.findings.extend(left.map(|it| Finding::left_by_job(&it.path, &it.earlier)));
        } else {
            decider.settle(unexplained);
        }

        decider.findings.iter().for_each(|it| self.record.write(Event::Guard(it.event())));
        self.moved.append(&mut decider.findings);
        say_all(&self.moved, &decider.judge.messages);
        if was_killed {
            say("the command kept making files that redirect git, so it was killed");
        }
        for path in &indexes.unwritten {
            say(format_args!(
                "git could not update {0}, which is read-only in a jail; see the change with `git diff -R {0}` \
                 and take it with `git restore {0}`, or run with --write {0}",
                quoted(path)
            ));
        }
    }
}

fn question<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> String {
    let lines: String = paths.map(|path| format!("\n{}", escaped(path))).collect();
    format!(
        "these appeared during the run, and are protected or would act outside the jail:{lines}\nkeep them? Otherwise they are moved aside. [y/N]"
    )
}
