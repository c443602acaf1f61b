//! The host's sockets are out of reach unless granted. Each listener here is the test's own.

use crate::common::{Need, World};
use crate::site::Site;

crate::cases![
    a_host_socket_needs_a_socket_grant,
    sockets_in_the_hosts_runtime_directories_are_absent,
    a_read_grant_does_not_open_the_sockets_below_it: [Need::Landlock(9)],
    a_socket_grant_opens_one_socket_below_a_read_grant,
    the_jails_own_sockets_work,
    the_hosts_loopback_and_abstract_sockets_are_out_of_reach,
    host_networking_shares_the_loopback,
    host_networking_keeps_abstract_sockets_closed: [Need::Landlock(6)],
];

fn a_host_socket_needs_a_socket_grant(world: &mut World) {
    world.mkdir("service");
    let _listeners = [world.listen("/mnt/service/one"), world.listen("/mnt/service/other")];
    world.probes("", &[("connect /mnt/service/one", "ENOENT")]);
    world.probes(
        "--socket /mnt/service/one",
        &[("connect /mnt/service/one", "ok"), ("connect /mnt/service/other", "ENOENT")],
    );
}

fn sockets_in_the_hosts_runtime_directories_are_absent(world: &mut World) {
    world.mkdir("runtime");
    world.settle(&[("runtime", "/run")]);
    let _listener = world.listen("/run/service");
    let (in_run, in_tmp) =
        ("connect /run/service", format!("connect {}/service", world.path("runtime")));
    world.probes_outside(&[(in_run, "ok"), (&in_tmp, "ok")]);
    world.probes("", &[(in_run, "ENOENT"), (&in_tmp, "ENOENT")]);
    world.probes("--socket /run/service", &[(in_run, "ok")]);
}

fn a_read_grant_does_not_open_the_sockets_below_it(world: &mut World) {
    world.mkdir("service");
    let _listener = world.listen("/mnt/service/socket");
    world.probes(
        "--read /mnt/service",
        &[("stat /mnt/service/socket", "ok"), ("connect /mnt/service/socket", "EACCES")],
    );
}

fn a_socket_grant_opens_one_socket_below_a_read_grant(world: &mut World) {
    world.mkdir("service");
    let _listener = world.listen("/mnt/service/socket");
    let options = "--read /mnt/service --socket /mnt/service/socket";
    world.probes(options, &[("connect /mnt/service/socket", "ok")]);
}

fn the_jails_own_sockets_work(world: &mut World) {
    for mode in ["allowlist", "none"] {
        world.probes(
            &format!("--network {mode}"),
            &[
                (&format!("connect-to-self ./{mode}"), "ok"),
                (&format!("connect-to-self ~/{mode}"), "ok"),
                ("connect-to-self /tmp/socket", "ok"),
                ("connect-to-self @abstract", "ok"),
                ("connect-to-self 8000", "ok"),
            ],
        );
    }
}

fn the_hosts_loopback_and_abstract_sockets_are_out_of_reach(world: &mut World) {
    let _listeners = [world.listen("8000"), world.listen("@service")];
    world.probes_outside(&[("connect 8000", "ok"), ("connect @service", "ok")]);
    for options in ["", "--network none"] {
        world.probes(
            options,
            &[("connect 8000", "ECONNREFUSED"), ("connect @service", "ECONNREFUSED")],
        );
    }
}

fn host_networking_shares_the_loopback(world: &mut World) {
    let _listener = world.listen("8000");
    world.probes("--network host", &[("connect 8000", "ok"), ("connect 8001", "ECONNREFUSED")]);
}

fn host_networking_keeps_abstract_sockets_closed(world: &mut World) {
    let _listener = world.listen("@service");
    world
        .probes("--network host", &[("connect-to-self @own", "ok"), ("connect @service", "EPERM")]);
}
