//! The lists of `data/slurm_tasks.toml`.

include!(concat!(env!("OUT_DIR"), "/slurm_tasks.rs"));

pub const SCRATCH: &[&str] = SCRATCH_VARIABLES;
pub const FILES: &[&str] = STEP_FILES;
pub const DIRECTORIES: &[&str] = STEP_DIRECTORIES;
pub const PMIX_KEYS: &[&str] = REFUSED_PMIX_KEYS;

/// Whether the value of a variable that Slurm gave a task may come from the jail that submitted it.
pub fn may_be_chosen(name: &[u8]) -> bool {
    let matches = |patterns: &[&str]| {
        patterns.iter().any(|it| crate::policy::wildcard::glob_matches(it.as_bytes(), name))
    };
    matches(SLURMS_VARIABLES) && !matches(FIXED_VARIABLES)
}

/// The variables that keep libraries from what Landlock forbids between tasks.
pub fn around_landlock(
    has_own_network: bool,
) -> impl Iterator<Item = (&'static str, &'static str)> {
    let sockets = WITHOUT_ABSTRACT_SOCKETS.iter().filter(move |_| !has_own_network);
    WITHOUT_SINGLE_COPY.iter().chain(sockets).filter_map(|setting| setting.split_once('='))
}
