//! What the guard has done or found, in the words that the user reads.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::version::Version;
use crate::{
    policy::source::Source,
    records::event::{GuardEvent, GuardOutcome},
    text::{escaped, quoted, say},
};

/// How many files are named. The record has the rest.
const MAX_NAMED: usize = 100;

pub struct Finding {
    path: PathBuf,
    outcome: GuardOutcome,
    moved_to: Option<PathBuf>,
    pub message: String,
}

impl Finding {
    fn new(path: &Path, outcome: GuardOutcome, message: String) -> Self {
        let message = format!("{} {message}", escaped(path));
        Self { path: path.into(), outcome, moved_to: None, message }
    }

    /// For a new file. `rule` is the one that protects the path, if one does.
    pub fn moved(path: &Path, rule: Option<&Source>, moved: io::Result<PathBuf>) -> Self {
        let reason = rule
            .map_or("would act outside the jail".into(), |rule| format!("is protected ({rule})"));
        match moved {
            Ok(to) => {
                let what = format!("appeared during the run and {reason}, so it was moved aside");
                Self::restorable(path, to, &what)
            }
            Err(error) => Self::new(
                path,
                GuardOutcome::Failed,
                format!("{reason} and could NOT be moved aside ({error}); check it now"),
            ),
        }
    }

    /// For a file that had an earlier version. Nothing was moved if the run had removed it.
    pub fn replaced(path: &Path, moved_to: Option<PathBuf>, restored: io::Result<()>) -> Self {
        let earlier = match restored {
            Ok(()) => "the earlier version is back".into(),
            Err(error) => format!("the earlier version could NOT be put back ({error})"),
        };
        let Some(to) = moved_to else {
            let message = format!(
                "is guarded and was removed during the run; {earlier}\nto remove it again: rm {}",
                quoted(path)
            );
            return Self::new(path, GuardOutcome::Held, message);
        };
        let what = "changed during the run and would act outside the jail, so it was moved aside";
        Self::restorable(path, to, &format!("{what}; {earlier}"))
    }

    /// For a version that an undo or an apply has not written.
    pub fn kept_back(path: &Path, to: PathBuf) -> Self {
        Self::restorable(path, to, "would act outside the jail, so its new version is held")
    }

    /// For a directory whose earlier files are put back.
    pub fn moved_directory(path: &Path, to: PathBuf) -> Self {
        let message = format!(
            "is too full to be checked, or cannot be listed, so it was moved aside; the earlier versions of its tracked files return\nall that it held, with any untracked files of yours, is in {}",
            quoted(&to)
        );
        Self { moved_to: Some(to), ..Self::new(path, GuardOutcome::Held, message) }
    }

    pub fn not_restored(path: &Path, error: &io::Error) -> Self {
        let message = format!("went with its directory, and could NOT be put back ({error})");
        Self::new(path, GuardOutcome::Failed, message)
    }

    fn restorable(path: &Path, to: PathBuf, what: &str) -> Self {
        let message = format!(
            "{what}\nread it at {}, and if it is safe, restore it with: agent-sandbox changes apply {}",
            quoted(&to),
            quoted(path)
        );
        Self { moved_to: Some(to), ..Self::new(path, GuardOutcome::Held, message) }
    }

    /// For a version that stays until the user accepts it.
    pub fn unreviewed(path: &Path, now: &Version) -> Self {
        let what = match now {
            Version::Absent => "is guarded, and was removed during a jailed run",
            _ => "would act outside the jail, and has content that arrived during a jailed run",
        };
        Self::new(path, GuardOutcome::Unreviewed, format!("{what}\n{}", how_to_accept(path)))
    }

    pub fn left_to_other_run(path: &Path, earlier: &Version) -> Self {
        let message = format!(
            "{} during the run and would act outside the jail; another run may own it, so the last one to end decides",
            happened(earlier)
        );
        Self::new(path, GuardOutcome::Left, message)
    }

    pub fn left_by_job(path: &Path, earlier: &Version) -> Self {
        let message = format!(
            "{} during a job and would act outside the jail; it is left to the next run on a terminal\n{}",
            happened(earlier),
            how_to_accept(path)
        );
        Self::new(path, GuardOutcome::Left, message)
    }

    pub fn event(&self) -> GuardEvent {
        GuardEvent {
            path: self.path.to_string_lossy().into(),
            moved_to: self.moved_to.as_ref().map(|to| to.to_string_lossy().into()),
            outcome: Some(self.outcome),
        }
    }
}

fn how_to_accept(path: &Path) -> String {
    format!("to read and accept it: agent-sandbox config accept {}", quoted(path))
}

pub fn happened(earlier: &Version) -> &'static str {
    if *earlier == Version::Absent { "appeared" } else { "changed" }
}

/// Said even under `--quiet`, or a file would just be gone.
pub fn say_all(findings: &[Finding], messages: &[String]) {
    let mut findings = Vec::from_iter(findings);
    // Failures come first and then what is still in place, so that others cannot crowd them out.
    findings
        .sort_by_key(|it| (it.outcome != GuardOutcome::Failed, it.outcome == GuardOutcome::Held));
    findings.iter().take(MAX_NAMED).for_each(|finding| say(&finding.message));
    if let Some(more @ 1..) = findings.len().checked_sub(MAX_NAMED) {
        say(format_args!("and {more} more, which `agent-sandbox jails log` lists"));
    }
    messages.iter().take(MAX_NAMED).for_each(say);
    if let Some(more @ 1..) = messages.len().checked_sub(MAX_NAMED) {
        say(format_args!("and {more} more of the kind"));
    }
}
