//! Shows the world at `/mnt`, so that tests can name `/mnt/home` and `/mnt/project` outright.
//!
//! The world is stored below `/tmp`, where a jail may write anything; real homes lie elsewhere.
//! `World`'s own commands keep the stored paths, so the suite covers both layouts.

use std::process::Command;

use crate::common::{Run, Running, SYSTEM_PATH, World};

/// Where the launcher keeps private homes and records.
pub const STATE: &str = "~/.local/state/agent-sandbox";

/// Lines for the probe, as a shell reads them, each with the answer: `ok`, `ERRNO` or `ONE|OTHER`.
pub type Table<'a> = &'a [(&'a str, &'a str)];

pub trait Site {
    /// Enters fresh namespaces that have the world at `/mnt`, and then these bind mounts.
    fn settle(&mut self, binds: &[(&str, &str)]);

    /// A script outside the jail, in `/mnt/project`, with the binary under test as `$JAIL`.
    fn outside(&self, script: &str) -> Command;

    /// `agent-sandbox ARGUMENTS`, which a shell splits.
    fn launch(&self, arguments: &str) -> Command {
        self.outside(&format!("exec $JAIL {arguments}"))
    }

    /// `agent-sandbox OPTIONS sh -ec SCRIPT`.
    fn inside(&self, options: &str, script: &str) -> Command {
        let mut command = self.launch(&format!("{options} sh -ec \"$1\""));
        command.args(["sh", script]);
        command
    }

    /// The output of a jailed script that must succeed.
    #[track_caller]
    fn output(&self, options: &str, script: &str) -> String {
        self.inside(options, script).run().success()
    }

    /// Runs a table in one jail.
    #[track_caller]
    fn probes(&self, options: &str, table: Table) {
        check(table, |script| self.inside(options, script));
    }

    #[track_caller]
    fn probes_outside(&self, table: Table) {
        check(table, |script| self.outside(script));
    }

    /// Starts a listener outside the jail, which lasts until it is dropped.
    #[track_caller]
    fn listen(&self, address: &str) -> Running {
        ready(&mut self.outside(&format!("exec probe listen {address}")))
    }
}

impl Site for World {
    fn settle(&mut self, binds: &[(&str, &str)]) {
        self.isolate_with_mounts(&[&[("", "/mnt")], binds].concat());
    }

    fn outside(&self, script: &str) -> Command {
        let mut command = self.host_sh(&format!("cd /mnt/project || exit; {script}"));
        command
            .env("HOME", "/mnt/home")
            .env("PATH", format!("/mnt/tools/bin:{SYSTEM_PATH}"))
            .env("JAIL", "/mnt/launcher/agent-sandbox");
        command
    }
}

/// Starts a command, and waits until it says `ready`.
#[track_caller]
pub fn ready(command: &mut Command) -> Running {
    let mut running = command.start();
    running.expect("ready\n");
    running
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "no {word:?} in:\n{text}");
    }
}

#[track_caller]
fn check(table: Table, command: impl FnOnce(&str) -> Command) {
    let script: String = table.iter().map(|(line, _)| format!("probe {line}\n")).collect();
    let answers = command(&script).run().success();
    assert_eq!(answers.lines().count(), table.len(), "{script}{answers}");
    let wrong: String = (table.iter().zip(answers.lines()))
        .filter(|((_, expected), answer)| !expected.split('|').any(|one| one == *answer))
        .map(|((line, expected), answer)| format!("probe {line}: {answer}, not {expected}\n"))
        .collect();
    assert!(wrong.is_empty(), "{wrong}");
}
