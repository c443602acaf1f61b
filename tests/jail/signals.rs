//! Exit statuses and signals come through as if there were no jail.

use std::os::unix::process::ExitStatusExt;

use libc::*;

use crate::common::{Run, Running, World};
use crate::site::{Site, ready};

crate::cases![
    the_exit_status_is_the_commands_own,
    death_by_a_signal_is_raised_again,
    a_signal_to_the_launcher_arrives_once,
    a_signal_to_the_launchers_group_arrives_once,
    an_unhandled_signal_ends_the_command_and_the_launcher,
    a_command_can_clean_up_after_a_signal,
    signal_dispositions_are_as_outside,
    an_ignored_sigchld_does_not_lose_the_status,
    the_umask_limits_and_priority_are_as_outside,
];

fn the_exit_status_is_the_commands_own(world: &mut World) {
    for status in [0, 1, 42, 124, 125, 126, 127, 130, 137, 255] {
        let outcome = world.inside("", &format!("exit {status}")).run();
        assert_eq!((outcome.status.code(), &*outcome.stderr), (Some(status), ""));
    }
}

fn death_by_a_signal_is_raised_again(world: &mut World) {
    for signal in [SIGHUP, SIGINT, SIGABRT, SIGKILL, SIGSEGV, SIGPIPE, SIGTERM, SIGRTMIN() + 1] {
        let outcome = world.outside(&format!("ulimit -c 0; exec $JAIL probe die {signal}")).run();
        assert_eq!(outcome.status.signal(), Some(signal), "{outcome:?}");
    }
}

/// A real-time signal queues, so a second copy of it cannot merge with the first.
fn relayed_signals() -> [c_int; 9] {
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGRTMIN() + 1]
}

#[track_caller]
fn assert_each_arrives_once(world: &World, send: fn(&Running, c_int)) {
    for signal in relayed_signals() {
        let mut jail = ready(&mut world.launch(&format!("probe count-signals {signal}")));
        for _ in 0..3 {
            send(&jail, signal);
            jail.expect("signal\n");
        }
        assert!(jail.finish().success().ends_with("total=3\nok"), "signal {signal}");
    }
}

fn a_signal_to_the_launcher_arrives_once(world: &mut World) {
    assert_each_arrives_once(world, Running::signal);
}

fn a_signal_to_the_launchers_group_arrives_once(world: &mut World) {
    assert_each_arrives_once(world, Running::signal_group);
}

fn an_unhandled_signal_ends_the_command_and_the_launcher(world: &mut World) {
    for signal in [SIGHUP, SIGINT, SIGTERM, SIGUSR1] {
        let jail = ready(&mut world.launch("probe hold"));
        jail.signal(signal);
        assert_eq!(jail.wait().status.signal(), Some(signal));
    }
}

fn a_command_can_clean_up_after_a_signal(world: &mut World) {
    let script =
        "trap 'echo saved > work; exit 3' TERM; echo ready; while :; do sleep 0.01 || :; done";
    let jail = ready(&mut world.inside("", script));
    jail.signal(SIGTERM);
    assert_eq!(jail.wait().status.code(), Some(3));
    assert_eq!(world.read("project/work"), "saved\n");
}

/// Asserts that `command` prints the same with and without a jail, once a shell has run `setup`.
#[track_caller]
fn assert_as_outside(world: &World, setup: &str, command: &str) {
    let output = |jail| world.outside(&format!("{setup} {jail} {command}")).run().success();
    assert_eq!(output("$JAIL"), output(""), "{setup} {command}");
}

fn signal_dispositions_are_as_outside(world: &mut World) {
    for setup in ["exec", "trap '' HUP INT; exec", "trap '' PIPE; exec"] {
        assert_as_outside(world, setup, "grep -E 'SigIgn|SigBlk' /proc/self/status");
    }
}

fn an_ignored_sigchld_does_not_lose_the_status(world: &mut World) {
    let script = "exec bash -c \"trap '' CHLD; exec $JAIL sh -c 'exit 7'\"";
    assert_eq!(world.outside(script).run().status.code(), Some(7));
}

fn the_umask_limits_and_priority_are_as_outside(world: &mut World) {
    assert_as_outside(world, "umask 027; ulimit -Sn 200; nice", "sh -c 'umask; ulimit -Sn; nice'");
    assert_as_outside(world, "umask 077;", "sh -c 'umask; head -c5 /etc/passwd'");
}
