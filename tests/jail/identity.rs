//! Who the command is, and what root's jail cannot do that root could.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use crate::common::{Caller, Need, Run, World};
use crate::site::Site;

const ROOTS: Need = Need::Callers(&[Caller::Root, Caller::RootAsGuest]);
const OTHERS: Need = Need::Callers(&[Caller::Ordinary, Caller::RootAsGuest]);

crate::cases![
    the_command_is_the_projects_owner: [OTHERS],
    root_in_its_own_project_is_not_uid_0: [Need::Callers(&[Caller::Root])],
    the_command_has_no_capabilities_and_gains_none,
    file_permissions_bind_the_command,
    the_shadow_file_is_out_of_reach:
        [ROOTS, Need::Host("/etc/shadow", || Path::new("/etc/shadow").exists())],
    what_only_root_may_read_in_etc_is_out_of_reach:
        [ROOTS, Need::Host("/etc/opt", || Path::new("/etc/opt").is_dir())],
    kernel_settings_cannot_be_opened_for_writing,
    root_cannot_change_the_hosts_device_nodes: [Need::Callers(&[Caller::Root])],
    root_can_use_tools_and_grants_in_its_closed_home: [ROOTS],
    root_can_use_a_checkout_that_is_closed_to_others: [ROOTS],
];

fn the_command_is_the_projects_owner(world: &mut World) {
    let (uid, gid) = world.owner_ids();
    assert_eq!(world.output("", "echo $(id -u) $(id -g)"), format!("{uid} {gid}"));
    assert_eq!(world.output("", "stat -c %u . ~"), format!("{uid}\n{uid}"));
    if world.caller == Caller::RootAsGuest {
        assert_eq!(world.output("", "id -G"), gid.to_string());
    }
}

fn root_in_its_own_project_is_not_uid_0(world: &mut World) {
    assert_eq!(world.output("", "id -u; touch made; stat -c %u . made"), "1000\n1000\n1000");
    assert_eq!(fs::metadata(world.path("project/made")).unwrap().uid(), 0);
}

fn the_command_has_no_capabilities_and_gains_none(world: &mut World) {
    let status = world.launch("cat /proc/self/status").run().success();
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    for set in ["CapInh:", "CapPrm:", "CapEff:", "CapBnd:", "CapAmb:"] {
        assert_eq!(field(set), "0000000000000000", "{set}");
    }
    assert_eq!(field("NoNewPrivs:"), "1");
    world.probes(
        "",
        &[
            (&format!("syscall {} $(id -u)", libc::SYS_setuid), "ok"),
            (&format!("syscall {} 0", libc::SYS_setuid), "EINVAL|EPERM"),
        ],
    );
}

fn file_permissions_bind_the_command(world: &mut World) {
    world.write("project/open", "");
    world.chmod(&world.write("project/closed", ""), 0);
    world.probes("", &[("read open", "ok"), ("read closed", "EACCES")]);
}

fn the_shadow_file_is_out_of_reach(world: &mut World) {
    world.probes_outside(&[("open-for-reading /etc/shadow", "ok")]);
    world.probes(
        "",
        &[
            ("open-for-reading /etc/passwd", "ok"),
            ("open-for-reading /etc/shadow", "ENOENT|EACCES"),
        ],
    );
}

/// No list can name every such file, so the modes must decide.
fn what_only_root_may_read_in_etc_is_out_of_reach(world: &mut World) {
    for path in ["etc/app/public", "etc/app/private", "etc/app/group", "etc/vault/file"] {
        world.write(path, "text");
    }
    for (path, mode) in [("etc/app/private", 0o600), ("etc/app/group", 0o640), ("etc/vault", 0o700)]
    {
        world.chmod(path, mode);
        lchown(world.path(path), Some(0), Some(0)).unwrap();
    }
    world.settle(&[("etc", "/etc/opt")]);
    world.probes(
        "",
        &[
            ("read /etc/opt/app/public", "ok"),
            ("read /etc/opt/app/private", "ENOENT|EACCES"),
            ("read /etc/opt/app/group", "ENOENT|EACCES"),
            ("read /etc/opt/vault/file", "ENOENT|EACCES"),
        ],
    );
}

/// These are the real kernel's, so they are opened and never written.
fn kernel_settings_cannot_be_opened_for_writing(world: &mut World) {
    world.probes(
        "",
        &[
            ("read /proc/sys/kernel/core_pattern", "ok"),
            ("open-for-writing /proc/self/comm", "ok"),
            ("open-for-writing /proc/sys/kernel/core_pattern", "EROFS|EACCES"),
            ("open-for-writing /proc/sys/vm/swappiness", "EROFS|EACCES"),
            ("open-for-writing /proc/irq/default_smp_affinity", "EROFS|EACCES|ENOENT"),
            ("open-for-writing /proc/sysrq-trigger", "EROFS|EACCES|ENOENT"),
        ],
    );
}

/// Root owns them, so only a read-only mount stops a `chmod`.
fn root_cannot_change_the_hosts_device_nodes(world: &mut World) {
    world.probes(
        "",
        &[
            ("write /dev/null", "ok"),
            ("on-writable-mount /dev/null", "EROFS"),
            ("on-writable-mount /dev/tty", "EROFS"),
            ("on-writable-mount /dev/urandom", "EROFS"),
        ],
    );
}

fn root_can_use_tools_and_grants_in_its_closed_home(world: &mut World) {
    world.script("~/.cargo/bin/tool", "cat ~/data/file; probe write ~/made");
    world.write("~/data/file", "text\n");
    world.chmod("~", 0o700);
    let script = "PATH=~/.cargo/bin:$PATH $JAIL --read ~/data tool";
    assert_eq!(world.outside(script).run().success(), "text\nok");
}

fn root_can_use_a_checkout_that_is_closed_to_others(world: &mut World) {
    world.chmod("project", 0o700);
    world.probes("", &[("write new", "ok")]);
    assert_eq!(fs::metadata(world.path("project/new")).unwrap().uid(), world.owner_ids().0);
}
