//! The host's processes are out of reach, and the jail's own end with it.

use std::fs;

use crate::common::{Run, World, wait_until};
use crate::site::{Site, ready};

crate::cases![
    every_namespace_is_new,
    a_host_process_cannot_be_seen_or_signalled,
    no_process_inside_shows_the_launchers_environment,
    init_cannot_be_inspected,
    signalling_its_group_spares_the_caller,
    orphans_are_reaped,
    a_jail_works_after_it_has_given_back_the_launchs_memory,
    nothing_survives_the_command,
    nothing_survives_a_killed_launcher,
    nothing_is_left_in_the_project,
    jails_can_start_at_the_same_moment,
];

fn every_namespace_is_new(world: &mut World) {
    let script = "cd /proc/self/ns; readlink user mnt pid ipc uts net cgroup";
    let (host, jail) = (world.outside(script).run().success(), world.output("", script));
    assert_eq!(jail.lines().count(), 7);
    for (host, jail) in host.lines().zip(jail.lines()) {
        assert_ne!(host, jail);
    }
}

fn a_host_process_cannot_be_seen_or_signalled(world: &mut World) {
    let host = ready(&mut world.outside("exec probe hold"));
    let attempts = |pid: &str| {
        [format!("read /proc/{pid}/environ"), format!("syscall {} {pid} 0", libc::SYS_kill)]
    };
    let [read_host, signal_host] = attempts(&host.pid().to_string());
    let [read_own, signal_own] = attempts("$$");
    world.probes_outside(&[(&read_host, "ok"), (&signal_host, "ok")]);
    world.probes(
        "",
        &[(&read_own, "ok"), (&signal_own, "ok"), (&read_host, "ENOENT"), (&signal_host, "ESRCH")],
    );
    let visible = world.output("", "echo /proc/[0-9]*");
    assert!(visible.split(' ').count() <= 2, "more than init and the command: {visible}");
}

fn no_process_inside_shows_the_launchers_environment(world: &mut World) {
    let mut jail = world.inside("", "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline || true");
    let seen = jail.env("MY_TOKEN", "dropped-value").env("PLAIN", "kept-value").run().success();
    assert!(seen.contains("kept-value") && !seen.contains("dropped-value"), "{seen}");
}

fn init_cannot_be_inspected(world: &mut World) {
    world.probes(
        "",
        &[
            ("open-for-reading /proc/$$/environ", "ok"),
            ("open-for-reading /proc/1/environ", "EACCES|ENOENT"),
            ("open-for-reading /proc/self/mem", "ok"),
            ("open-for-reading /proc/1/mem", "EACCES|ENOENT"),
            ("list /proc/$$/fd", "ok"),
            ("open-for-reading /proc/1/fd/0", "EACCES|ENOENT"),
        ],
    );
    // Its capabilities and Landlock would each refuse those too. This shows that it is undumpable.
    if world.caller_ids().0 != 0 {
        let owners =
            "for process in $$ 1; do [ -O /proc/$process/mem ] && echo own || echo not; done";
        assert_eq!(world.output("", owners), "own\nnot");
    }
}

fn a_jail_works_after_it_has_given_back_the_launchs_memory(world: &mut World) {
    let script = "sleep 1; agent-sandbox explain --path /usr >/dev/null; echo alive";
    assert_eq!(world.output("", script), "alive");
}

fn signalling_its_group_spares_the_caller(world: &mut World) {
    let script =
        "trap 'echo caller' USR1; $JAIL sh -c 'trap \"echo jail\" USR1; kill -USR1 0'; true";
    assert_eq!(world.outside(script).run().success(), "jail");
}

fn orphans_are_reaped(world: &mut World) {
    let script = "orphan=$(sleep 600 >/dev/null & echo $!); probe stat /proc/$orphan; kill $orphan
        while [ -e /proc/$orphan ]; do sleep 0.01; done; echo reaped";
    assert_eq!(world.output("", script), "ok\nreaped");
}

/// Leaves a background job and a daemon, both deaf to polite signals.
const STUBBORN: &str = "trap '' TERM HUP INT; sleep 600 &
    setsid sh -c 'touch /tmp/up; exec sleep 600' >/dev/null 2>&1 &
    until [ -e /tmp/up ]; do sleep 0.01; done; probe hold";

/// The state and the parent of a process, while it exists.
fn state_and_parent(pid: i32) -> Option<(String, i32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.to_owned(), fields.next()?.parse().ok()?))
}

fn descendants(ancestor: i32) -> Vec<i32> {
    let children = (fs::read_dir("/proc").unwrap())
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(|&pid| state_and_parent(pid).is_some_and(|(_, parent)| parent == ancestor));
    children.flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

fn is_running(pid: &i32) -> bool {
    state_and_parent(*pid).is_some_and(|(state, _)| state != "Z" && state != "X")
}

fn nothing_survives_the_command(world: &mut World) {
    let jail = ready(&mut world.inside("", STUBBORN));
    let members = descendants(jail.pid());
    assert!(members.len() >= 4, "{members:?}");
    jail.finish().success();
    wait_until("the jail's processes are gone", || !members.iter().any(is_running));
}

fn nothing_survives_a_killed_launcher(world: &mut World) {
    let jail = ready(&mut world.inside("", STUBBORN));
    let members = descendants(jail.pid());
    assert!(members.len() >= 4, "{members:?}");
    jail.signal(libc::SIGKILL);
    wait_until("the jail's processes are gone", || !members.iter().any(is_running));
    jail.wait();
    assert_eq!(world.tree("project"), [""; 0]);
    assert_eq!(world.output("", "echo again"), "again");
}

fn nothing_is_left_in_the_project(world: &mut World) {
    world.write("project/a/rules", "");
    world.write("project/b/key", "");
    let before = world.tree("project");
    let jail = ready(&mut world.launch("--protect a/rules --hide b/key probe hold"));
    assert_eq!(world.tree("project"), before);
    jail.finish().success();
    assert_eq!(world.tree("project"), before);
}

fn jails_can_start_at_the_same_moment(world: &mut World) {
    world.write("~/data/deep/file", "text");
    let start = |_| world.launch("--read ~/data/deep cat ~/data/deep/file").start();
    for jail in Vec::from_iter((0..8).map(start)) {
        assert_eq!(jail.finish().success(), "text");
    }
}
