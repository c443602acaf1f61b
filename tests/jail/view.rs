//! What the command sees of the file system with no grant.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use crate::common::{Caller, Need, Run, Terminal, World};
use crate::site::{Site, assert_mentions, ready};

const HAS_CGROUPS: Need = Need::Host("cgroups", || {
    let top = Path::new("/sys/fs/cgroup");
    ["cgroup.procs", "memory/cgroup.procs"].iter().any(|file| top.join(file).exists())
});

crate::cases![
    the_project_is_writable_at_its_real_path,
    a_project_below_tmp_works_on_the_plain_host,
    a_project_in_the_home_shows_none_of_its_neighbours,
    a_project_reached_by_a_link_is_at_its_real_path,
    the_project_is_the_enclosing_work_tree: [Need::Callers(&[Caller::Ordinary, Caller::Root])],
    someone_elses_work_tree_is_not_the_project: [Need::Callers(&[Caller::Root])],
    a_work_tree_at_the_home_is_not_the_project,
    an_option_names_the_project,
    a_mount_inside_the_project_comes_along,
    writes_outside_the_project_fail,
    links_do_not_lead_out_of_the_project,
    system_directories_are_read_only,
    a_mount_below_a_system_directory_is_read_only,
    a_runtime_finds_the_jails_memory_limit: [HAS_CGROUPS, Need::Program("node")],
    the_hosts_cgroups_are_absent_on_its_network_too: [HAS_CGROUPS],
    system_tools_build_and_run_a_program: [Need::Program("cc")],
    account_files_list_system_accounts_and_the_caller,
    name_resolution_files_are_generated,
    temporary_directories_are_private_executable_and_gone_at_exit,
    a_tmpdir_elsewhere_is_fresh_and_on_the_same_disk,
    dev_is_minimal_and_works,
    terminals_come_from_a_private_devpts,
];

fn the_project_is_writable_at_its_real_path(world: &mut World) {
    world.write("project/old", "old");
    let script = "pwd -P; mkdir a b; echo new > a/new; mv a/new b; ln b/new hard; ln -s b soft
        rm old; rmdir a; printf '#!/bin/sh\necho ran' > run; chmod +x run; ./run";
    assert_eq!(world.output("", script), "/mnt/project\nran");
    assert_eq!(world.tree("project"), ["b", "b/new", "hard", "run", "soft"]);
    let made = fs::metadata(world.path("project/b/new")).unwrap();
    assert_eq!((made.uid(), made.gid()), world.owner_ids());
}

fn a_project_below_tmp_works_on_the_plain_host(world: &mut World) {
    let plain = World::new(world.caller);
    assert_eq!(plain.probe(&[], &["write", &plain.path("project/new")]), "ok");
    assert_eq!(plain.probe(&[], &["read", &plain.write("beside", "")]), "ENOENT");
    assert_eq!(plain.tree("project"), ["new"]);
}

fn a_project_in_the_home_shows_none_of_its_neighbours(world: &mut World) {
    world.mkdir("~/code/one");
    world.write("~/code/other/file", "");
    let script = "cd ~/code/one && $JAIL sh -c 'probe write new; probe stat ../other'";
    assert_eq!(world.outside(script).run().success(), "ok\nENOENT");
    assert!(world.exists("~/code/one/new"));
}

fn a_project_reached_by_a_link_is_at_its_real_path(world: &mut World) {
    world.link("alias", "project");
    let script = "cd /mnt/alias && $JAIL sh -c 'pwd -P; probe write \"$PWD/new\"'";
    assert_eq!(world.outside(script).run().success(), "/mnt/project\nok");
    assert!(world.exists("project/new"));
}

/// Lays out as much of a repository as git needs to recognise it.
fn make_work_tree(world: &World, path: &str) {
    world.write(&format!("{path}/.git/HEAD"), "ref: refs/heads/main\n");
    world.mkdir(&format!("{path}/.git/objects"));
    world.mkdir(&format!("{path}/.git/refs"));
}

/// The project and the working directory of a jail that starts in `directory`.
fn project_from(world: &World, directory: &str, options: &str) -> String {
    let script =
        format!("cd {directory} && $JAIL {options} sh -c 'echo $SANDBOX_PROJECT_DIR $PWD'");
    world.outside(&script).run().success()
}

fn the_project_is_the_enclosing_work_tree(world: &mut World) {
    world.mkdir("project/src");
    assert_eq!(project_from(world, "src", ""), "/mnt/project/src /mnt/project/src");
    make_work_tree(world, "project");
    assert_eq!(project_from(world, "src", ""), "/mnt/project /mnt/project/src");
}

fn someone_elses_work_tree_is_not_the_project(world: &mut World) {
    let mut user = World::new(Caller::Ordinary);
    user.settle(&[]);
    user.mkdir("project/mine");
    make_work_tree(&user, "project");
    let (root, _) = world.caller_ids();
    for path in ["project", "project/.git"] {
        lchown(user.path(path), Some(root), None).unwrap();
    }
    assert_eq!(project_from(&user, "mine", ""), "/mnt/project/mine /mnt/project/mine");
}

fn a_work_tree_at_the_home_is_not_the_project(world: &mut World) {
    make_work_tree(world, "~");
    world.mkdir("~/notes");
    assert_eq!(project_from(world, "~/notes", ""), "/mnt/home/notes /mnt/home/notes");
}

fn an_option_names_the_project(world: &mut World) {
    world.mkdir("project/src");
    assert_eq!(project_from(world, "src", "--project-dir .."), "/mnt/project /mnt/project/src");
}

fn a_mount_inside_the_project_comes_along(world: &mut World) {
    world.mkdir("disk");
    world.mkdir("project/build");
    world.settle(&[("disk", "/mnt/project/build")]);
    world.probes("", &[("write build/new", "ok")]);
    assert!(world.exists("disk/new"));
}

fn writes_outside_the_project_fail(world: &mut World) {
    world.write("other/file", "kept");
    world.probes(
        "",
        &[
            ("write file", "ok"),
            ("mkdir directory", "ok"),
            ("write /mnt/other/file", "ENOENT"),
            ("write ../stray", "EROFS"),
            ("mkdir /mnt/other", "EROFS"),
            ("on-writable-mount /", "EROFS"),
            ("on-writable-mount /var", "EROFS"),
            ("write /mnt/tools/bin/planted", "EROFS"),
        ],
    );
    assert_eq!(world.read("other/file"), "kept");
}

fn links_do_not_lead_out_of_the_project(world: &mut World) {
    world.write("other/file", "kept");
    world.write("project/file", "");
    world.link("project/out", "/mnt/other/file");
    world.link("project/in", "/mnt/project/file");
    world.probes("", &[("write in", "ok"), ("write out", "ENOENT"), ("read out", "ENOENT")]);
    world.probes(
        "--read /mnt/other",
        &[("read out", "ok"), ("write out", "EROFS"), ("link /mnt/other/file hard", "EXDEV")],
    );
    assert_eq!(world.read("other/file"), "kept");
}

fn system_directories_are_read_only(world: &mut World) {
    world.probes(
        "",
        &[
            ("on-writable-mount .", "ok"),
            ("read /bin/sh", "ok"),
            ("on-writable-mount /bin/sh", "EROFS"),
            ("list /usr/lib", "ok"),
            ("on-writable-mount /usr/lib", "EROFS"),
            ("read /etc/passwd", "ok"),
            ("on-writable-mount /etc", "EROFS"),
            ("on-writable-mount /etc/passwd", "EROFS"),
            ("read /sys/devices/system/cpu/online", "ok"),
            ("on-writable-mount /sys", "EROFS"),
            ("on-writable-mount /sys/fs/cgroup", "EROFS"),
        ],
    );
}

fn a_runtime_finds_the_jails_memory_limit(world: &mut World) {
    for options in ["--memory 600M", "--memory 600M --network host"] {
        let found = world.output(options, "node -p 'process.constrainedMemory()'");
        assert_eq!(found, (600 << 20).to_string());
    }
}

fn the_hosts_cgroups_are_absent_on_its_network_too(world: &mut World) {
    let search = "find /sys/fs/cgroup/ -maxdepth 2 -name cgroup.procs";
    assert_ne!(world.outside(search).run().success(), "");
    for options in ["", "--network host", "--network host --memory 1G"] {
        assert_eq!(world.output(options, search), "");
    }
}

fn a_mount_below_a_system_directory_is_read_only(world: &mut World) {
    world.write("software/tool", "kept");
    world.settle(&[("software", "/usr/local")]);
    world.probes_outside(&[("open-for-writing /usr/local/tool", "ok")]);
    world.probes("", &[("read /usr/local/tool", "ok"), ("write /usr/local/tool", "EROFS")]);
}

fn system_tools_build_and_run_a_program(world: &mut World) {
    world.write("project/hello.c", "#include <stdio.h>\nint main(void) { puts(\"hello\"); }\n");
    assert_eq!(world.output("", "cc hello.c && ./a.out"), "hello");
}

fn account_files_list_system_accounts_and_the_caller(world: &mut World) {
    let users = "root:x:0:0::/root:/bin/sh\ndaemon:x:1:1::/:/bin/false\n\
        colleague:x:4242:4242:A Colleague:/home/colleague:/bin/sh\n";
    world.write("etc/passwd", users);
    world.write("etc/group", "root:x:0:\ndaemon:x:1:colleague\ncolleague:x:4242:\n");
    world.settle(&[("etc/passwd", "/etc/passwd"), ("etc/group", "/etc/group")]);
    let accounts = world.output("", "cat /etc/passwd /etc/group");
    assert_mentions(&accounts, &["root:x:0:", "daemon:x:1:"]);
    assert!(!accounts.contains("colleague"), "{accounts}");
    let home = world.output("", "id -un >&2; id -gn >&2; getent passwd $(id -u) | cut -d: -f6");
    assert_eq!(home, "/mnt/home");
}

fn name_resolution_files_are_generated(world: &mut World) {
    world.write("etc/hosts", "127.0.0.1 localhost\n192.0.2.7 payroll.internal\n");
    world.settle(&[("etc/hosts", "/etc/hosts")]);
    let files = world.output("", "cat /etc/hosts /etc/resolv.conf /etc/nsswitch.conf");
    assert_mentions(&files, &["localhost", "nameserver", "hosts:"]);
    assert!(!files.contains("payroll"), "{files}");
    assert_mentions(&world.output("", "getent hosts localhost"), &["localhost"]);
}

fn temporary_directories_are_private_executable_and_gone_at_exit(world: &mut World) {
    world.write("shared/of-the-host", "");
    world.settle(&[("shared", "/var/tmp"), ("shared", "/run"), ("shared", "/dev/shm")]);
    let stored = world.path("shared");
    world.probes("", &[(&format!("stat {stored}"), "ENOENT")]);
    for directory in ["/tmp", "/var/tmp", "/run", "/dev/shm"] {
        let script = format!(
            "cd {directory}; probe stat of-the-host; probe stat copy
            cp /mnt/tools/bin/probe copy; ./copy stat copy"
        );
        for _run in 0..2 {
            assert_eq!(world.output("", &script), "ENOENT\nENOENT\nok", "{directory}");
        }
    }
    assert_eq!(world.tree("shared"), ["of-the-host"]);
}

fn a_tmpdir_elsewhere_is_fresh_and_on_the_same_disk(world: &mut World) {
    world.write("scratch/of-the-host", "");
    let script = "ls -A $TMPDIR; echo data > $TMPDIR/made; probe hold";
    let jail = ready(world.inside("", script).env("TMPDIR", "/mnt/scratch"));
    let on_disk = world.tree("scratch");
    assert!(on_disk.iter().any(|name| name.ends_with("/made")), "{on_disk:?}");
    assert_eq!(jail.finish().success(), "ready\nok");
    assert_eq!(world.tree("scratch"), ["of-the-host"]);
}

fn dev_is_minimal_and_works(world: &mut World) {
    world.probes(
        "",
        &[
            ("write /dev/null", "ok"),
            ("write /dev/full", "ENOSPC"),
            ("read /dev/zero", "ok"),
            ("read /dev/random", "ok"),
            ("read /dev/urandom", "ok"),
            ("list /dev/fd", "ok"),
            ("on-writable-mount /dev", "EROFS"),
        ],
    );
    let minimal = "console core fd full mqueue null ptmx pts random shm stderr stdin stdout tty \
        urandom zero";
    let is_gpu = |name: &str| {
        ["nvidia", "dri", "kfd", "dxg", "accel"].iter().any(|start| name.starts_with(start))
            && Path::new("/dev").join(name).exists()
    };
    for name in world.output("", "ls -A /dev").lines() {
        assert!(minimal.split(' ').any(|known| known == name) || is_gpu(name), "/dev/{name}");
    }
}

fn terminals_come_from_a_private_devpts(world: &mut World) {
    let _on_the_host = Terminal::open(world);
    assert_eq!(world.output("", "ls /dev/pts"), "ptmx");
    assert_eq!(world.output("", "exec 3<>/dev/ptmx; ls /dev/pts"), "0\nptmx");
}
