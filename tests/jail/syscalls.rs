//! The seccomp filters, as the kernel applies them.
//!
//! Refused calls get arguments that the kernel itself would reject with another errno. So the
//! answer is the filter's, and a call that slipped through would do nothing. The tables
//! check that, by making each refused call with no jail too.
//!
//! `pivot_root`, `move_mount`, `fsopen` and `open_by_handle_at` have no such arguments, because
//! some kernels check for a capability first. `tests/seccomp.rs` covers them, and unknown calls.

use libc::*;

use crate::common::{Caller, Run, World};
use crate::site::Site;

crate::cases![
    a_filter_is_in_force,
    no_namespace_can_be_made_or_joined,
    mounts_are_refused,
    risky_kernel_interfaces_are_refused,
    unfilterable_calls_seem_not_to_exist,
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

/// Checks that each line gives `errno` in a jail, and something else outside.
#[track_caller]
fn check_refused(world: &World, errno: &str, lines: &[String]) {
    check_both_filters(world, &Vec::from_iter(lines.iter().map(|line| (line.clone(), errno))));
    // Only an ordinary user is without capabilities outside, as a jail is.
    if world.caller != Caller::Ordinary || is_filtered_outside() {
        return;
    }
    for line in lines {
        let outside = world.outside(&format!("probe {line}")).run().success();
        assert_ne!(outside, errno, "probe {line} is refused with no jail too");
    }
}

/// A container's own filter refuses many of the same calls.
fn is_filtered_outside() -> bool {
    !std::fs::read_to_string("/proc/self/status").unwrap().contains("Seccomp:\t0")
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
    check_both_filters(
        world,
        &[
            (format!("clone {CLONE_FS}"), "ok"),
            (call(SYS_unshare, &CLONE_FS.to_string()), "ok"),
            (format!("clone {CLONE_NEWUSER}"), "EPERM"),
            (call(SYS_unshare, &CLONE_NEWUSER.to_string()), "EPERM"),
        ],
    );
    let mut lines = vec![call(SYS_setns, "-1 0")];
    // The kernel rejects the second flag of each pair before it checks for a capability.
    for flag in [CLONE_NEWUSER, CLONE_NEWNS, CLONE_NEWNET, CLONE_NEWPID] {
        lines.push(format!("clone {}", flag | CLONE_SIGHAND));
        lines.push(call(SYS_unshare, &(flag | CLONE_VFORK).to_string()));
    }
    check_refused(world, "EPERM", &lines);
}

fn mounts_are_refused(world: &mut World) {
    check_both_filters(world, &[(call(SYS_chdir, "0"), "EFAULT")]);
    let lines = [
        call(SYS_chroot, "0"),
        call(SYS_mount, "0 0 0 0 0"),
        call(SYS_umount2, "0 -1"),
        call(SYS_open_tree, "-1 0 0"),
        call(SYS_mount_setattr, "-1 0 -1 0 0"),
    ];
    check_refused(world, "EPERM", &lines);
}

fn risky_kernel_interfaces_are_refused(world: &mut World) {
    check_both_filters(world, &[(call(SYS_personality, "0xffffffff"), "ok")]);
    let lines = [
        call(SYS_personality, &READ_IMPLIES_EXEC.to_string()),
        call(SYS_keyctl, "-1"),
        call(SYS_add_key, "0 0 0 0 0"),
        call(SYS_request_key, "0 0 0 0"),
        call(SYS_userfaultfd, "-1"),
    ];
    check_refused(world, "EPERM", &lines);
    // On older kernels a host that turns unprivileged BPF off gives EPERM for any arguments.
    check_both_filters(world, &[(call(SYS_bpf, "-1 0 0"), "EPERM")]);
}

/// A kernel that lacks a call gives the same answer, so nothing is asked of it here.
fn unfilterable_calls_seem_not_to_exist(world: &mut World) {
    check_both_filters(
        world,
        &[
            (call(SYS_getpid, ""), "ok"),
            (call(SYS_clone3, "0 0"), "ENOSYS"),
            (call(SYS_io_uring_setup, "0 0"), "ENOSYS"),
            (call(SYS_io_uring_enter, "-1"), "ENOSYS"),
            (call(SYS_io_uring_register, "-1"), "ENOSYS"),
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
        ],
    );
    // With this unknown flag the kernel gives EINVAL, whatever it supports and whoever asks.
    let odd = |family, kind: c_int, protocol| socket(family, kind | 0x100, protocol);
    let families = [
        odd(AF_VSOCK, SOCK_STREAM, 0),
        odd(AF_PACKET, SOCK_RAW, 0),
        odd(AF_ALG, SOCK_SEQPACKET, 0),
    ];
    check_refused(world, "EAFNOSUPPORT", &families);
    let protocols = [
        odd(AF_NETLINK, SOCK_RAW, NETLINK_KOBJECT_UEVENT),
        odd(AF_INET, SOCK_STREAM, IPPROTO_SCTP),
    ];
    check_refused(world, "EPROTONOSUPPORT", &protocols);
    check_refused(world, "EPERM", &[odd(AF_INET, SOCK_RAW, IPPROTO_ICMP)]);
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
