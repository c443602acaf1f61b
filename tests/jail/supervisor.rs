//! The supervisor keeps working, whatever its peers do.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::common::{Caller, Need, Run, Terminal, World, wait_until};
use crate::site::{Site, assert_mentions, ready};

crate::cases![
    the_time_limit_holds_on_a_terminal_that_nobody_reads,
    the_time_limit_holds_when_stderr_is_a_full_pipe, the_guards_question_ends_with_the_time_limit,
    the_guard_works_while_nobody_reads_the_terminal: [Need::Program("git"), Need::Callers(&[Caller::Ordinary])],
    a_stalled_terminal_gets_all_output_in_the_end,
    a_suspended_jail_can_be_changed_and_stopped,
    the_guard_watches_before_the_command_starts:
        [Need::Program("git"), Need::Program("strace"), Need::Callers(&[Caller::Ordinary])],
    a_dry_run_refuses_what_a_run_refuses,
    a_dry_run_takes_no_port_and_leaves_no_state,
    init_holds_no_secret: [Need::Callers(&[Caller::Root])],
];

/// Gives `command` a terminal as its streams. Nobody reads the master that is returned.
fn unread_terminal(command: &mut Command, controls: bool) -> OwnedFd {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap();
    unlockpt(&master).unwrap();
    let device = ioctl_tiocgptpeer(&master, flags).unwrap();
    let copy = || device.try_clone().unwrap();
    command.stdin(copy()).stdout(copy()).stderr(copy());
    if controls {
        // SAFETY: the closure makes one system call.
        unsafe {
            command.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?))
        };
    }
    master
}

fn the_time_limit_holds_on_a_terminal_that_nobody_reads(world: &mut World) {
    for controls in [true, false] {
        let mut command = world.inside("--timeout 1s", "yes & sleep 600");
        let _master = unread_terminal(&mut command, controls);
        assert_eq!(command.run().status.code(), Some(124));
    }
}

fn the_time_limit_holds_when_stderr_is_a_full_pipe(world: &mut World) {
    let (_reader, writer) = std::io::pipe().unwrap();
    let outcome = world.inside("--timeout 1s", "yes >&2").stderr(writer).run();
    assert_eq!(outcome.status.code(), Some(124));
}

fn the_guards_question_ends_with_the_time_limit(world: &mut World) {
    for (limit, rest, status) in [(6, "sleep 600", 124), (15, "true", 0)] {
        let mut command =
            world.inside(&format!("--timeout {limit}s"), &format!("echo planted >.envrc; {rest}"));
        let _master = unread_terminal(&mut command, true);
        assert_eq!(command.run().status.code(), Some(status));
        assert!(!world.exists("project/.envrc"));
    }
}

fn the_guard_works_while_nobody_reads_the_terminal(world: &mut World) {
    world.outside("git init -q").run().success();
    // `yes` fills the terminal long before its time is up.
    let script = "timeout 1 yes || true; echo . >.git/commondir
        while [ -e .git/commondir ]; do sleep 0.01; done; touch moved; sleep 600";
    let mut command = world.inside("", script);
    let _master = unread_terminal(&mut command, true);
    let mut jail = command.spawn().unwrap();
    wait_until("the redirect is moved", || world.exists("project/moved"));
    jail.kill().unwrap();
    jail.wait().unwrap();
}

fn a_stalled_terminal_gets_all_output_in_the_end(world: &mut World) {
    let mut command = world.inside("-q --report report.json", "seq 1000");
    let master = unread_terminal(&mut command, true);
    let device =
        ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)
            .unwrap();
    // As after Ctrl-S.
    rustix::termios::tcflow(&device, rustix::termios::Action::OOff).unwrap();
    let mut launcher = command.spawn().unwrap();
    wait_until("the run is reported", || {
        world.exists("project/report.json") && !world.read("project/report.json").is_empty()
    });
    rustix::termios::tcflow(&device, rustix::termios::Action::OOn).unwrap();
    drop((command, device));
    let mut shown = Vec::new();
    // The end of a terminal's output is an error.
    File::from(master).read_to_end(&mut shown).unwrap_err();
    assert!(launcher.wait().unwrap().success());
    let shown = String::from_utf8(shown).unwrap();
    assert!(shown.split_whitespace().eq((1..=1000).map(|number| number.to_string())), "{shown}");
}

fn a_suspended_jail_can_be_changed_and_stopped(world: &mut World) {
    world.script(
        "project/work",
        "trap 'touch continued' CONT; echo ready; while :; do read line; done",
    );
    let mut terminal = Terminal::open(world);
    terminal.enter("agent-sandbox -q ./work");
    terminal.expect("ready");
    terminal.press("\x1a");
    assert_mentions(&terminal.prompt(), &["Stopped"]);
    let pid = terminal.run("jobs -p");
    let state = || std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();

    for request in [["jails", "allow", "one.test"], ["config", "allow", "two.test"]] {
        let outcome = world.jail(&request).run();
        assert!(outcome.status.success() && !outcome.stderr.contains("cannot"), "{outcome:?}");
        wait_until("the run is suspended again", || state().contains("T (stopped)"));
    }
    assert_mentions(&world.jail(&["jails", "log"]).run().success(), &["one.test", "two.test"]);
    assert!(!world.exists("project/continued"));

    world.jail(&["jails", "stop"]).run().success();
    wait_until("the run has ended", || state().is_empty());
}

fn the_guard_watches_before_the_command_starts(world: &mut World) {
    let trace =
        "git init -q && strace -f -o ~/calls -e trace=setpgid,inotify_add_watch $JAIL /bin/true";
    world.outside(trace).run().success();
    let calls = world.read("~/calls");
    // That is the first call of the process that becomes the command.
    let (before, _) = calls.split_once("setpgid(").unwrap();
    assert_mentions(before, &["inotify_add_watch(", "/mnt/project/.git\""]);
}

fn a_dry_run_refuses_what_a_run_refuses(world: &mut World) {
    for (variables, options) in [
        ("", "--read /mnt/absent"),
        ("", "--publish 8000 --host-port 8000"),
        ("", "--keep-fd 9"),
        ("", "--keep-fd 9 9</"),
    ] {
        let refusal = |mode| {
            world.outside(&format!("{variables} $JAIL {mode} {options} true")).run().refusal(125)
        };
        assert_eq!(refusal("--dry-run"), refusal(""));
    }
}

fn a_dry_run_takes_no_port_and_leaves_no_state(world: &mut World) {
    let before = world.tree("~");
    world.launch("--dry-run --memory 1G claude").run().success();
    assert_eq!(world.tree("~"), before);
    let _holder = ready(&mut world.launch("--publish 8000 probe hold"));
    world.launch("explain --publish 8000").run().success();
    assert_mentions(&world.launch("--publish 8000 true").run().refusal(125), &["port 8000"]);
}

fn init_holds_no_secret(world: &mut World) {
    world.write("~/key", "canary-of-a-file-0123456789abcdef\n");
    world.config(
        "[secrets.FROM_FILE]\nfile = '~/key'\nhosts = ['h.test']\n\
         [secrets.FROM_COMMAND]\ncommand = 'sed s/file/command/ ~/key'\nhosts = ['h.test']\n",
    );
    let mut command = world.launch("--secret LAB_KEY=h.test --env SHOWN probe hold");
    command
        .env("LAB_KEY", "0123456789abcdef-canary-of-a-variable")
        .env("OTHER_TOKEN", "0123456789abcdef-canary-of-a-blocked-variable")
        .env("HTTPS_PROXY", "http://me:canary-of-a-proxy@proxy.test:3128")
        .env("SHOWN", "0123456789abcdef-meant-for-the-jail");
    let jail = ready(&mut command);
    let children = format!("/proc/{0}/task/{0}/children", jail.pid());
    let init = memory_of(std::fs::read_to_string(children).unwrap().trim());
    assert_mentions(
        &memory_of(&jail.pid().to_string()),
        &["canary-of-a-file", "canary-of-a-command"],
    );
    assert!(init.contains("meant-for-the-jail"));
    let leaks = Vec::from_iter(
        init.match_indices("canary-of")
            .map(|(at, _)| init[at..].chars().take(30).collect::<String>()),
    );
    assert!(leaks.is_empty(), "{leaks:?}");
}

/// All of a process's writable memory.
fn memory_of(pid: &str) -> String {
    let mut memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let mut bytes = Vec::new();
    for line in std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines() {
        let Some((range, _)) = line.split_once(" rw") else { continue };
        let (start, end) = range.split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
        memory.seek(SeekFrom::Start(start)).unwrap();
        memory.by_ref().take(end - start).read_to_end(&mut bytes).unwrap();
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
