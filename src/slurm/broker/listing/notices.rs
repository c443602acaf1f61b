//! What a listing says about what it leaves out.

use crate::text::{escaped, say};

const REMEDY: &str = "; to see all of yours, use `agent-sandbox jails ask --other-jobs`";

pub fn count_outside(count: usize) {
    if count > 0 {
        say(format_args!("{count} more of your jobs are outside `slurm.scope`{REMEDY}"));
    }
}

pub fn name_outside(ids: &[impl AsRef<str>]) {
    if !ids.is_empty() {
        let list = Vec::from_iter(ids.iter().map(AsRef::as_ref)).join(",");
        say(format_args!("not listed, as outside `slurm.scope`: {}{REMEDY}", escaped(&list)));
    }
}

pub fn paths_are_ours(cause: &str) {
    say(format_args!("a jailed job's paths and command are shown as agent-sandbox's own, {cause}"));
}
