//! The harness's own promises. The other tests would prove little without them.

use std::fs;

use crate::common::{Run, Terminal, World};

crate::cases![
    commands_start_as_the_caller_with_a_cleared_environment,
    an_isolated_world_has_its_own_loopback_and_mounts,
    the_terminal_has_job_control,
];

fn commands_start_as_the_caller_with_a_cleared_environment(world: &mut World) {
    assert_eq!(world.host_sh("id -u").run().success(), world.caller_ids().0.to_string());
    let environment = world.host("env").run().success();
    let names: Vec<_> = environment.lines().map(|line| line.split_once('=').unwrap().0).collect();
    assert_eq!(names, ["AGENT_SANDBOX_NO_OFFER", "HOME", "PATH"]);
}

fn an_isolated_world_has_its_own_loopback_and_mounts(world: &mut World) {
    world.write("source/file", "");
    world.mkdir("project/target");
    world.isolate_with_mounts(&[("source", "project/target")]);
    let namespace = world.host_sh("readlink /proc/self/ns/net").run().success();
    assert_ne!(namespace, fs::read_link("/proc/self/ns/net").unwrap().to_str().unwrap());
    assert_eq!(world.probe_outside(&["connect", "8000"]), "ECONNREFUSED");
    assert_eq!(world.probe_outside(&["connect-to-self", "8000"]), "ok");
    assert_eq!(world.probe_outside(&["read", "target/file"]), "ok");
    assert!(!world.exists("project/target/file"));
}

fn the_terminal_has_job_control(world: &mut World) {
    let mut terminal = Terminal::open(world);
    assert_eq!(terminal.run("stty size"), "24 80");
    terminal.enter("probe hold");
    terminal.expect("ready");
    terminal.press("\x1a");
    assert!(terminal.prompt().contains("Stopped"));
}
