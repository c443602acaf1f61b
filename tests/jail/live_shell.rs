//! `jails shell`: one more command in a running jail, confined as the first is.

use std::os::unix::{fs::MetadataExt, process::ExitStatusExt};
use std::process::Command;

use crate::common::{Caller, Need, Run, Terminal, World, wait_until};
use crate::live_paths::{Live, NEW_MOUNTS};
use crate::site::{Site, assert_mentions, ready};

const USER: Need = Need::Callers(&[Caller::Ordinary]);

crate::cases![
    a_shell_has_every_layer_of_the_jails_own_command,
    landlock_confines_a_shell: [Need::Landlock(6), USER],
    a_link_made_during_the_run_gives_a_shell_nothing: [Need::Landlock(6), USER],
    nothing_of_the_caller_enters_with_a_shell,
    a_secret_on_a_shells_command_line_is_refused: [USER],
    the_process_behind_a_shell_cannot_be_inspected: [USER],
    a_shell_shares_the_jails_files_processes_and_ports,
    a_shell_counts_towards_the_limit_on_processes: [USER],
    a_shell_has_the_paths_granted_before_and_after_it: [NEW_MOUNTS, USER],
    what_a_shell_plants_is_guarded: [USER],
    streams_and_statuses_are_the_commands: [USER],
    signals_reach_the_command_as_its_caller_set_them: [USER],
    a_shell_ends_with_the_jail,
    only_a_running_jail_is_entered_and_only_from_outside: [USER],
    a_shell_has_a_terminal_of_its_own_with_job_control,
    a_suspended_jail_serves_a_shell_and_resumes: [USER],
];

/// `agent-sandbox jails shell -- sh -c SCRIPT`.
fn shell(world: &World, script: &str) -> Command {
    let mut command = world.launch("jails shell -- sh -c \"$1\"");
    command.args(["sh", script]);
    command
}

fn a_shell_has_every_layer_of_the_jails_own_command(world: &mut World) {
    world.write("~/.ssh/id_ed25519", "key");
    world.write("project/.env", "API_KEY=sk-canary0123456789abcdef0123456789\n");
    world.write("shown/file", "text");
    let survey = format!(
        "cd /proc/self/ns; readlink user mnt pid ipc uts net cgroup; cd /mnt/project
        grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp|Cpus_allowed:)' /proc/self/status
        cat /proc/self/cgroup /proc/self/limits .env
        echo key $(probe read /mnt/home/.ssh/id_ed25519) shown $(probe write /mnt/shown/file)
        echo namespace $(probe clone {}) memfd $(probe syscall {} name 0)",
        libc::CLONE_NEWUSER,
        libc::SYS_memfd_create
    );
    let mut jail = Live::start(world, "--read /mnt/shown --seccomp strict --cpus 1 --processes 99");
    let seen = shell(world, &survey).run().success();
    assert_eq!(seen, jail.run(&survey));
    assert_mentions(&seen, &["CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"]);
    assert_mentions(&seen, &["secret-hidden", "key ENOENT shown EROFS", "namespace E", "memfd E"]);
}

fn landlock_confines_a_shell(world: &mut World) {
    world.mkdir("shown");
    world.outside("mkfifo /mnt/shown/fifo").run().success();
    // A read-only mount lets a FIFO be opened for writing, and the host's network has this socket.
    let _listener = world.listen("@host");
    let attempts = "(exec 3<>/mnt/shown/fifo) 2>/dev/null && echo opened; probe connect @host";
    assert_eq!(world.outside(attempts).run().success(), "opened\nok");
    let _jail = Live::start(world, "--read /mnt/shown --network host");
    assert_eq!(shell(world, attempts).run().success(), "EPERM");
}

/// With this backend, Landlock is all that keeps a shell from the host's files and processes.
fn a_link_made_during_the_run_gives_a_shell_nothing(world: &mut World) {
    world.write("private/data/file", "text");
    world.write("other/sub/data/file", "text");
    let host = ready(&mut world.outside("exec probe hold"));
    let _jail = Live::start(world, "--backend landlock --network none -w /mnt/other/sub/data");
    // As a second jail could, with the directory above.
    world.outside("cd /mnt/other; mv sub moved; ln -s /mnt/private sub").run().success();
    let attempts = format!(
        "probe write /mnt/project/file; probe read /mnt/private/data/file
        probe syscall {} {} 0",
        libc::SYS_kill,
        host.pid()
    );
    assert_eq!(world.outside(&attempts).run().success(), "ok\nok\nok");
    assert_eq!(shell(world, &attempts).run().success(), "ok\nEACCES\nEPERM");
}

fn nothing_of_the_caller_enters_with_a_shell(world: &mut World) {
    world.write("private/file", "text");
    let _jail = Live::start(world, "--env OF_THE_JAIL=kept --keep-fd 5 5</mnt/private/file");
    let look = "cat /proc/[0-9]*/environ 2>/dev/null | tr '\\0' '\\n'; probe descriptors
        echo own $OF_THE_JAIL; readlink /proc/self/fd/0";
    let mut call = world.launch("jails shell -- sh -c \"$1\" 7</mnt/private </mnt/private/file");
    call.args(["sh", look]).env("MY_TOKEN", "canary").env("PLAIN", "canary");
    let seen = call.run().success();
    assert_mentions(&seen, &["own kept", "\n0 1 2 ok\n", "pipe:"]);
    assert!(!seen.contains("canary"), "{seen}");
}

fn a_secret_on_a_shells_command_line_is_refused(world: &mut World) {
    const KEY: &str = "canary-0123456789abcdef";
    world.config("secrets.LAB_KEY = { hosts = ['h.test'] }");
    let _jail = ready(world.launch("-q probe hold").env("LAB_KEY", KEY));
    let refusal = shell(world, &format!("echo {KEY}")).run().refusal(125);
    assert_mentions(&refusal, &["value of a secret"]);
    let placeholder = shell(world, "echo $LAB_KEY").env("LAB_KEY", KEY).run().success();
    assert!(!placeholder.is_empty() && placeholder != KEY, "{placeholder}");
    assert!(!world.launch("jails log").run().success().contains(KEY));
}

/// It has neither Landlock nor seccomp, and holds the connection to the caller.
fn the_process_behind_a_shell_cannot_be_inspected(world: &mut World) {
    let _jail = Live::start(world, "");
    let look = "for pid in $$ $PPID; do [ -O /proc/$pid/mem ] && echo own || echo not; done
        grep -h CapPrm /proc/$PPID/status";
    assert_eq!(shell(world, look).run().success(), "own\nnot\nCapPrm:\t0000000000000000");
}

fn a_shell_shares_the_jails_files_processes_and_ports(world: &mut World) {
    world.mkdir("project/sub");
    let mut jail = Live::start(world, "");
    jail.run("echo shared >/tmp/note; sleep 600 | probe listen 8000 >/tmp/up & server=$!");
    jail.run("echo $server >/tmp/pid; until [ -s /tmp/up ]; do sleep 0.01; done");
    let work = "cat /tmp/note; probe connect 8000; kill $(cat /tmp/pid) && echo killed";
    assert_eq!(shell(world, work).run().success(), "shared\nok\nkilled");
    wait_until("the server is gone", || jail.run("probe connect 8000") == "ECONNREFUSED");

    let log = world.launch("jails log --json").run().success();
    let id = log.split("\"id\":\"").nth(1).unwrap().split('"').next().unwrap();
    assert_mentions(&log, &[r#""event":"shell","command":["sh","-c","cat /tmp/note;"#]);
    for (from, start) in [("sub", "/mnt/project/sub"), ("/mnt", "/mnt/project")] {
        let pwd = world.outside(&format!("cd {from}; $JAIL jails shell {id} -- pwd")).run();
        assert_eq!(pwd.success(), start);
    }
}

fn a_shell_counts_towards_the_limit_on_processes(world: &mut World) {
    let _jail = ready(&mut world.launch("-q --processes 8 probe hold"));
    // With the jail's command, the shell and its parent, that would make nine.
    let storm = "for n in 1 2 3 4 5 6; do sleep 60 & echo $n; done; wait";
    let outcome = shell(world, storm).run();
    // Where the kernel does not refuse the fork, the watchdog ends the jail.
    assert!(outcome.stdout.starts_with("1\n2\n3\n") && !outcome.status.success(), "{outcome:?}");
}

fn a_shell_has_the_paths_granted_before_and_after_it(world: &mut World) {
    let _jail = Live::start(world, "");
    let allow = |path: &str| {
        world.mkdir(path);
        world.launch(&format!("jails allow --write /mnt/{path}")).run().success();
    };
    allow("one/before");
    let mut entered = Live(ready(&mut shell(world, "echo ready; exec sh")));
    entered.probes(&[("write /mnt/one/before/file", "ok"), ("stat /mnt/two", "ENOENT")]);
    for path in ["one/after", "two/after"] {
        allow(path);
        entered.probes(&[(&format!("write /mnt/{path}/file"), "ok")]);
    }
}

fn what_a_shell_plants_is_guarded(world: &mut World) {
    let jail = Live::start(world, "");
    shell(world, "echo planted >.envrc; echo work >file").run().success();
    assert_mentions(&jail.0.finish().stderr, &[".envrc"]);
    assert_eq!(world.tree("project"), ["file"]);
}

fn streams_and_statuses_are_the_commands(world: &mut World) {
    world.write("project/plain", "");
    let mut jail = Live::start(world, "");
    let outcome = shell(world, "echo out; echo err >/dev/stderr; exit 7").run();
    assert_eq!((outcome.status.code(), &*outcome.stdout), (Some(7), "out\n"));
    assert_eq!(outcome.stderr, "err\n");
    let killed = world.launch("jails shell -- probe die 10").run();
    assert_eq!(killed.status.signal(), Some(10));
    assert_mentions(&world.launch("jails shell -- absent").run().refusal(127), &["absent"]);
    assert_mentions(&world.launch("jails shell -- ./plain").run().refusal(126), &["./plain"]);

    for (script, expected) in [
        ("head -c 3000000 /dev/urandom >in; $IN cat <in | cmp - in && echo same", "same"),
        ("$IN sh -c 'echo 1; echo 2 >&2; echo 3' 2>&1", "1\n2\n3"),
        ("$IN yes | head -n 1", "y"),
        ("echo 'echo $SANDBOX_ACTIVE' | $JAIL jails shell", "1"),
        ("$IN echo lost 2>&1 >/dev/full | grep -c 'No space'", "1"),
    ] {
        let script = format!("IN=\"$JAIL jails shell --\"; {script}");
        assert_eq!(world.outside(&script).run().success(), expected, "{script}");
    }
    // What it leaves in the background goes on, and does not hold the caller.
    let left = shell(world, "sleep 600 & echo $!").start().wait().success();
    jail.probes(&[(&format!("stat /proc/{left}"), "ok")]);
}

fn signals_reach_the_command_as_its_caller_set_them(world: &mut World) {
    // As under `nohup`, or after `&` in a script.
    let launch = "trap '' INT HUP; exec $JAIL -q sh -c 'echo ready; exec sh'";
    let mut jail = Live(ready(&mut world.outside(launch)));
    let ignored = "grep SigIgn /proc/self/status";
    for set_up in ["", "trap '' USR1 PIPE;"] {
        let seen = |prefix| world.outside(&format!("{set_up} {prefix} {ignored}")).run().success();
        assert_eq!(seen("$JAIL jails shell --"), seen(""));
    }
    let mut counter = ready(&mut world.launch("jails shell -- probe count-signals 15"));
    counter.signal(libc::SIGTERM);
    counter.expect("signal");
    counter.signal(libc::SIGINT);
    assert_eq!(counter.wait().status.signal(), Some(libc::SIGINT));

    let abandoned = ready(&mut shell(world, "echo $$ >/tmp/pid; echo ready; exec sleep 600"));
    abandoned.signal(libc::SIGKILL);
    wait_until("it is hung up on", || jail.run("probe stat /proc/$(cat /tmp/pid)") == "ENOENT");
    jail.0.finish().success();
}

fn a_shell_ends_with_the_jail(world: &mut World) {
    for is_killed in [false, true] {
        let jail = Live::start(world, "");
        let entered = ready(&mut shell(world, "trap '' TERM HUP; exec probe hold"));
        if is_killed {
            jail.0.signal(libc::SIGKILL);
        }
        assert_eq!(jail.0.finish().status.success(), !is_killed);
        let outcome = entered.wait();
        assert_eq!(outcome.status.code(), Some(137), "{outcome:?}");
        assert_mentions(&outcome.stderr, &["the jail has ended"]);
    }
}

fn only_a_running_jail_is_entered_and_only_from_outside(world: &mut World) {
    assert_mentions(&shell(world, "true").run().refusal(125), &["no jail runs in this project"]);
    let mut jail = Live::start(world, "");
    assert_mentions(&world.launch("jails shell ls").run().refusal(125), &["goes after `--`"]);
    let list = world.launch("jails list").run().success();
    let id = list.lines().nth(1).unwrap().split(' ').next().unwrap();
    let enter = format!("jails shell {id} -- touch entered");
    assert_mentions(&jail.run(&format!("agent-sandbox {enter}")), &["does not work inside a jail"]);
    assert_mentions(
        &jail.run(&format!("env -u SANDBOX_ACTIVE agent-sandbox {enter}")),
        &["no run"],
    );
    assert!(!world.exists("project/entered"));
    world.launch(&enter).run().success();
    assert!(world.exists("project/entered"));
    jail.0.finish().success();
    assert_mentions(&world.launch(&enter).run().refusal(125), &["it has ended"]);
}

fn a_shell_has_a_terminal_of_its_own_with_job_control(world: &mut World) {
    world.script("project/device", "stat -L -c %d /proc/$$/fd/[012] | uniq");
    let watch = "trap 'stty size' WINCH; echo ready $TERM; stty size; while :; do sleep 0.01; done";
    world.script("project/watch", watch);
    world.script("project/echo", "echo ready; while read word; do echo got $word; done; exit 7");
    let _jail = ready(world.jail(&["-q", "probe", "hold"]).env("TERM", "dumb"));
    let mut terminal = Terminal::open(world);
    let settings = terminal.run("stty -g");
    let device = terminal.run("agent-sandbox jails shell -- ./device");
    assert_ne!(device.parse::<u64>().unwrap(), std::fs::metadata("/dev/pts").unwrap().dev());

    terminal.enter("agent-sandbox jails shell -- ./watch");
    terminal.expect("ready xterm");
    terminal.expect("24 80");
    terminal.resize(50, 132);
    terminal.expect("50 132");
    terminal.press("\x03");
    terminal.prompt();
    assert_eq!(terminal.run("echo $?"), "130");

    terminal.enter("agent-sandbox jails shell -- ./echo");
    terminal.expect("ready");
    terminal.press("\x1a");
    assert_mentions(&terminal.prompt(), &["Stopped"]);
    terminal.enter("fg");
    terminal.expect_foreground_job();
    terminal.press("on\r");
    terminal.expect("got on");
    terminal.press("\x04");
    terminal.prompt();
    assert_eq!(terminal.run("echo $?"), "7");
    assert_eq!(terminal.run("stty -g"), settings);
}

/// The supervisor stops with its command, yet it is the shell's way to the network and to `explain`.
fn a_suspended_jail_serves_a_shell_and_resumes(world: &mut World) {
    // It starts nothing once it is ready: dash cannot stop while its child of `vfork` is stopped.
    world.script("project/agent", "trap 'echo resumed; exit' CONT; sleep 600 & echo ready; wait");
    let mut terminal = Terminal::open(world);
    terminal.enter("set +b; agent-sandbox -q ./agent");
    terminal.expect("ready");
    terminal.press("\x1a");
    assert_mentions(&terminal.prompt(), &["Stopped"]);
    let script = "echo ready; exec sh";
    let mut entered = Live(ready(&mut world.jail(&["jails", "shell", "--", "sh", "-c", script])));
    assert_mentions(&entered.run("agent-sandbox explain --path /usr"), &["read-only"]);
    terminal.enter("fg");
    terminal.expect("resumed");
}
