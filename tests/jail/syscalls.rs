//! The seccomp filters, as the kernel applies them.
//!
//! Refused calls get arguments that the kernel itself would reject with another errno. So the
//! answer is the filter's, and a call that slipped through would do nothing.

use libc::*;

use crate::common::{Run, World};
use crate::site::Site;

crate::cases![
    a_filter_is_in_force,
    no_namespace_can_be_made_or_joined,
    mounts_are_refused,
    risky_kernel_interfaces_are_refused,
    unfilterable_and_unknown_calls_seem_not_to_exist,
    only_ordinary_sockets_can_be_made,
    nothing_can_be_typed_into_a_terminal,
    strict_also_refuses_inspection_and_fileless_programs,
    strict_runs_ordinary_programs,
];

const FILTERS: [&str; 2] = ["", "--seccomp strict"];

/// Checks a table whose lines were formatted.
#[track_caller]
fn check(world: &World, options: &str, table: &[(String, &str)]) {
    world.probes(options, &Vec::from_iter(table.iter().map(|(line, answer)| (&**line, *answer))));
}

#[track_caller]
fn check_both_filters(world: &World, table: &[(String, &str)]) {
    FILTERS.iter().for_each(|options| check(world, options, table));
}

fn call(number: c_long, arguments: &str) -> String {
    format!("syscall {number} {arguments}")
}

fn a_filter_is_in_force(world: &mut World) {
    assert_eq!(world.output("", "grep Seccomp: /proc/self/status"), "Seccomp:\t2");
    let join_nothing = call(SYS_setns, "-1 0");
    world.probes_outside(&[(&join_nothing, "EBADF")]);
    check_both_filters(world, &[(join_nothing, "EPERM"), (call(SYS_close, "-1"), "EBADF")]);
}

fn no_namespace_can_be_made_or_joined(world: &mut World) {
    let mut table = vec![
        (format!("clone {CLONE_FS}"), "ok"),
        (call(SYS_unshare, &CLONE_FS.to_string()), "ok"),
        (call(SYS_setns, "-1 0"), "EPERM"),
    ];
    // Of these only a user namespace needs no capability, so it shows the filter at work.
    for flags in [CLONE_NEWUSER, CLONE_NEWUSER | CLONE_NEWNS, CLONE_NEWNET, CLONE_NEWPID] {
        table.push((format!("clone {flags}"), "EPERM"));
        table.push((call(SYS_unshare, &flags.to_string()), "EPERM"));
    }
    check_both_filters(world, &table);
}

fn mounts_are_refused(world: &mut World) {
    check_both_filters(
        world,
        &[
            (call(SYS_chdir, "0"), "EFAULT"),
            (call(SYS_chroot, "0"), "EPERM"),
            (call(SYS_mount, "0 0 0 0 0"), "EPERM"),
            (call(SYS_umount2, "0 -1"), "EPERM"),
            (call(SYS_pivot_root, "0 0"), "EPERM"),
            (call(SYS_open_tree, "-1 0 0"), "EPERM"),
            (call(SYS_move_mount, "-1 0 -1 0 -1"), "EPERM"),
            (call(SYS_fsopen, "0 -1"), "EPERM"),
            (call(SYS_mount_setattr, "-1 0 -1 0 0"), "EPERM"),
        ],
    );
}

fn risky_kernel_interfaces_are_refused(world: &mut World) {
    check_both_filters(
        world,
        &[
            (call(SYS_personality, "0xffffffff"), "ok"),
            (call(SYS_personality, &READ_IMPLIES_EXEC.to_string()), "EPERM"),
            (call(SYS_bpf, "-1 0 0"), "EPERM"),
            (call(SYS_keyctl, "-1"), "EPERM"),
            (call(SYS_add_key, "0 0 0 0 0"), "EPERM"),
            (call(SYS_request_key, "0 0 0 0"), "EPERM"),
            (call(SYS_userfaultfd, "-1"), "EPERM"),
            (call(SYS_open_by_handle_at, "-1 0 0"), "EPERM"),
        ],
    );
}

fn unfilterable_and_unknown_calls_seem_not_to_exist(world: &mut World) {
    const X32: c_long = 0x4000_0000;
    check_both_filters(
        world,
        &[
            (call(SYS_getpid, ""), "ok"),
            (call(SYS_getpid | X32, ""), "ENOSYS"),
            (call(SYS_clone3, "0 0"), "ENOSYS"),
            (call(SYS_io_uring_setup, "0 0"), "ENOSYS"),
            (call(SYS_io_uring_enter, "-1"), "ENOSYS"),
            (call(SYS_io_uring_register, "-1"), "ENOSYS"),
            (call(999, ""), "ENOSYS"),
        ],
    );
}

fn only_ordinary_sockets_can_be_made(world: &mut World) {
    let socket = |family, kind, protocol| format!("socket {family} {kind} {protocol}");
    check_both_filters(
        world,
        &[
            (socket(AF_UNIX, SOCK_SEQPACKET, 0), "ok"),
            (socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, IPPROTO_TCP), "ok"),
            (socket(AF_INET, SOCK_DGRAM, 0), "ok"),
            (socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), "ok"),
            (socket(AF_VSOCK, SOCK_STREAM, 0), "EAFNOSUPPORT"),
            (socket(AF_PACKET, SOCK_RAW, 0), "EAFNOSUPPORT"),
            (socket(AF_ALG, SOCK_SEQPACKET, 0), "EAFNOSUPPORT"),
            (socket(AF_NETLINK, SOCK_RAW, NETLINK_KOBJECT_UEVENT), "EPROTONOSUPPORT"),
            (socket(AF_INET, SOCK_STREAM, IPPROTO_SCTP), "EPROTONOSUPPORT"),
            (socket(AF_INET, SOCK_RAW, IPPROTO_ICMP), "EPERM"),
        ],
    );
}

/// Unfiltered, these give success, EIO or ENOTTY on the probe's own terminal.
fn nothing_can_be_typed_into_a_terminal(world: &mut World) {
    // The kernel ignores the high half of the request, so the filter must too.
    let with_high_half = |request| format!("terminal-ioctl 0x1{request:08x}");
    check_both_filters(
        world,
        &[
            (format!("terminal-ioctl {TIOCGWINSZ}"), "ok"),
            (with_high_half(TIOCGWINSZ), "ok"),
            (format!("terminal-ioctl {TIOCSTI}"), "EPERM"),
            (with_high_half(TIOCSTI), "EPERM"),
            (format!("terminal-ioctl {TIOCLINUX}"), "EPERM"),
            (with_high_half(TIOCLINUX), "EPERM"),
        ],
    );
}

fn strict_also_refuses_inspection_and_fileless_programs(world: &mut World) {
    let by_default = [
        (call(SYS_ptrace, &format!("{PTRACE_PEEKDATA} $$")), "ESRCH"),
        (call(SYS_process_vm_readv, "$$ 0 0 0 0 -1"), "EINVAL"),
        (call(SYS_process_vm_writev, "$$ 0 0 0 0 -1"), "EINVAL"),
        (call(SYS_memfd_create, "name 0"), "ok"),
    ];
    let strictly = by_default.clone().map(|(line, _)| (line, "EPERM"));
    check(world, "--seccomp default", &by_default);
    check(world, "--seccomp strict", &strictly);
    world.config("syscalls.filter = 'strict'");
    check(world, "", &strictly);
}

fn strict_runs_ordinary_programs(world: &mut World) {
    let script = "printf 'b\\na\\n' | sort > sorted; tar cf all.tar sorted; tar xOf all.tar";
    assert_eq!(world.inside("--seccomp strict", script).run().success(), "a\nb");
}
