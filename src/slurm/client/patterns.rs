//! Prepares the patterns of `--input`, `--output` and `--error`, which a node fills in as the newest
//! Slurm does, so that they mean what they mean to the installed one.

use std::path::Path;

use crate::{
    slurm::{
        options::{OptionTable, Release},
        stream_files::fill,
    },
    text::{escaped, say},
};

const OLD_LETTERS: &str = "%AaJjNnstux";
/// The letters that Slurm 22.05 lacks, and the release that brought each.
const NEWER_LETTERS: [(char, Release); 3] = [('b', (24, 11)), ('r', (25, 11)), ('S', (25, 11))];

/// `srun` reads some words as a choice of tasks, whatever else they hold, and keeps no backslash.
pub fn for_srun(pattern: &str) -> String {
    let lower = pattern.to_lowercase();
    if lower.starts_with("all") || lower.starts_with('-') {
        "all".into()
    } else if lower == "none" {
        lower
    } else {
        with_single_backslashes(pattern)
    }
}

/// Two backslashes stand for one in a file's name, and one stands for none.
fn with_single_backslashes(pattern: &str) -> String {
    let mut characters = Vec::from_iter(pattern.chars());
    characters.dedup_by(|next, earlier| (*earlier, *next) == ('\\', '\\'));
    characters.into_iter().collect()
}

pub fn for_release(table: &OptionTable, pattern: &str) -> String {
    if pattern.contains(r"\\") && !table.is_before((25, 11)) {
        return with_single_backslashes(pattern);
    } else if pattern.contains('\\') {
        return pattern.into();
    }
    fill(pattern, |width, letter| {
        let is_known = OLD_LETTERS.contains(letter)
            || NEWER_LETTERS.iter().any(|&(new, since)| new == letter && !table.is_before(since));
        match width.chars().last() {
            _ if is_known => None,
            // Of an unknown letter's width, these releases keep the last digit and drop the `%`.
            Some(digit) if table.is_before((25, 11)) => Some(format!("{digit}{letter}")),
            _ => Some(format!("%%{width}{letter}")),
        }
    })
}

/// Whether the directory of an output file is missing, and the installed Slurm would not make it.
/// The job may wait long enough for it to appear, so this only warns.
pub fn lacks_directory(table: &OptionTable, path: &Path) -> bool {
    let Some(dir) = path.parent().filter(|dir| !dir.is_dir() && table.is_before((23, 2))) else {
        return false;
    };
    say(format_args!(
        "{} does not exist, and Slurm makes it only from 23.02; the job fails unless it is there at the start",
        escaped(dir)
    ));
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::stream_files::expand;

    #[test]
    fn a_pattern_is_filled_in_as_by_the_installed_release() {
        let mut table = OptionTable::of("sbatch", &Default::default()).unwrap();
        let variable = |name: &str| match name {
            "SLURM_ARRAY_TASK_ID" => Some("27".into()),
            "SLURM_RESTART_COUNT" => Some("3".into()),
            "SLURM_JOB_SLUID" => Some("sABC".into()),
            _ => None,
        };
        let mut check = |installed, expected: [&str; 2]| {
            table.installed = installed;
            let names = ["%a %b %2r %S %%b", r"a\\b\%j"];
            assert_eq!(names.map(|name| expand(&for_release(&table, name), variable)), expected);
        };
        check(|| Some((24, 5)), ["27 %b 2r %S %b", r"a\b%j"]);
        check(|| Some((24, 11)), ["27 7 2r %S %b", r"a\b%j"]);
        check(|| Some((25, 11)), ["27 7 03 sABC %b", "ab%j"]);
    }
}
