//! `--read`, `--write`, `--hide`, `--protect`, `--device`, and how their rules combine.

use crate::common::{Run, World};
use crate::site::Site;

crate::cases![
    a_read_grant_cannot_be_changed_in_any_way,
    a_read_grant_covers_the_mounts_below_it,
    a_write_grant_reaches_the_host,
    a_single_file_can_be_granted,
    a_grant_can_be_relative_or_through_a_link,
    a_link_that_a_jail_made_earns_no_grant,
    a_grant_can_have_any_bytes_in_its_name,
    a_grant_can_appear_at_another_path,
    hidden_paths_stay_hidden_where_a_grant_is_moved,
    hiding_below_a_read_grant_removes_the_name,
    hiding_in_the_project_leaves_an_empty_read_only_entry,
    hiding_works_in_system_directories,
    a_protected_path_is_read_only_and_cannot_be_replaced,
    the_ancestors_of_a_restricted_path_cannot_be_moved,
    the_more_specific_rule_wins_in_any_order,
    a_restriction_wins_a_tie_in_any_order,
    a_device_needs_a_device_grant,
];

fn a_read_grant_cannot_be_changed_in_any_way(world: &mut World) {
    world.write("data/file", "kept");
    world.probes("", &[("stat /mnt/data", "ENOENT")]);
    world.probes(
        "--read /mnt/data",
        &[
            ("read /mnt/data/file", "ok"),
            ("list /mnt/data", "ok"),
            ("write /mnt/data/file", "EROFS"),
            ("write /mnt/data/new", "EROFS"),
            ("truncate /mnt/data/file", "EROFS"),
            ("chmod /mnt/data/file", "EROFS"),
            ("mkdir /mnt/data/new", "EROFS"),
            ("remove /mnt/data/file", "EROFS"),
            ("rename /mnt/data/file /mnt/data/new", "EROFS"),
        ],
    );
    assert_eq!(world.tree("data"), ["file"]);
    assert_eq!(world.read("data/file"), "kept");
}

fn a_read_grant_covers_the_mounts_below_it(world: &mut World) {
    world.write("disk/file", "kept");
    world.mkdir("data/with space");
    world.settle(&[("disk", "/mnt/data/with space")]);
    world.probes(
        "--read /mnt/data",
        &[
            ("read '/mnt/data/with space/file'", "ok"),
            ("write '/mnt/data/with space/file'", "EROFS"),
        ],
    );
}

fn a_write_grant_reaches_the_host(world: &mut World) {
    world.write("out/old", "");
    world.write("beside/file", "");
    world.probes(
        "--write /mnt/out",
        &[
            ("write /mnt/out/draft", "ok"),
            ("mkdir /mnt/out/done", "ok"),
            ("rename /mnt/out/draft /mnt/out/done/result", "ok"),
            ("chmod /mnt/out/done/result", "ok"),
            ("truncate /mnt/out/old", "ok"),
            ("remove /mnt/out/old", "ok"),
            ("write /mnt/out/../beside/file", "ENOENT"),
        ],
    );
    assert_eq!(world.tree("out"), ["done", "done/result"]);
}

fn a_single_file_can_be_granted(world: &mut World) {
    for name in ["input", "log", "beside"] {
        world.write(&format!("data/{name}"), "");
    }
    world.probes(
        "-r /mnt/data/input -w /mnt/data/log",
        &[
            ("read /mnt/data/input", "ok"),
            ("write /mnt/data/input", "EROFS"),
            ("write /mnt/data/log", "ok"),
            ("read /mnt/data/beside", "ENOENT"),
            ("write /mnt/data/new", "EROFS"),
        ],
    );
    assert_eq!(world.read("data/log"), "probe\n");
}

fn a_grant_can_be_relative_or_through_a_link(world: &mut World) {
    world.write("data/file", "");
    world.link("alias", "data");
    world.probes("--read ../data/./", &[("read /mnt/data/file", "ok")]);
    world.probes(
        "--read /mnt/alias",
        &[("read /mnt/alias/file", "ok"), ("write /mnt/alias/file", "EROFS")],
    );
}

fn a_link_that_a_jail_made_earns_no_grant(world: &mut World) {
    world.write("data/diary", "private");
    world.output("", "ln -s /mnt/data inputs");
    let outcome = world.inside("--read inputs", "cat inputs/diary").run();
    assert!(
        outcome.stdout.is_empty() && outcome.stderr.contains("a link that a jail could have made")
    );
    assert_eq!(world.output("--read /mnt/data", "cat inputs/diary"), "private");

    // This grant would make the link's target a place that the jail can write anyway.
    world.output("", "ln -s .. outputs");
    let outcome = world.inside("--write outputs", "cat /mnt/data/diary").run();
    assert!(
        outcome.stdout.is_empty() && outcome.stderr.contains("a link that a jail could have made")
    );
}

fn a_grant_can_have_any_bytes_in_its_name(world: &mut World) {
    let script = r#"name=$(printf '/mnt/out/a, b:\\\377\nc'); mkdir "$name"; echo text > "$name/file"
        $JAIL --read "$name" cat "$name/file""#;
    world.mkdir("out");
    assert_eq!(world.outside(script).run().success(), "text");
}

fn a_grant_can_appear_at_another_path(world: &mut World) {
    world.chmod(&world.write("~/data/v2/file", ""), 0o666);
    world.mkdir("out");
    world.config(
        "[files]
        read = [{ from = '~/data/v2', at = '/data' }]
        write = [{ from = '/mnt/out', at = '/results/today' }]",
    );
    world.probes(
        "",
        &[
            ("read /data/file", "ok"),
            ("write /data/file", "EROFS"),
            ("stat ~/data/v2", "ENOENT"),
            ("write /results/today/new", "ok"),
            ("stat /mnt/out", "ENOENT"),
        ],
    );
    assert!(world.exists("out/new"));
}

fn hidden_paths_stay_hidden_where_a_grant_is_moved(world: &mut World) {
    for path in ["~/notes", "~/diary", "~/.ssh/id_ed25519"] {
        world.write(path, "text");
    }
    world.config("files.read = [{ from = '~', at = '/data' }]");
    world.probes(
        "--hide ~/diary",
        &[
            ("read /data/notes", "ok"),
            ("stat /data/diary", "ENOENT"),
            ("stat /data/.ssh", "ENOENT"),
        ],
    );
}

fn hiding_below_a_read_grant_removes_the_name(world: &mut World) {
    for path in ["data/lab/public", "data/lab/clinical/names", "data/key"] {
        world.write(path, "text");
    }
    world.link("data/to-names", "lab/clinical/names");
    world.link("data/to-public", "lab/public");
    let options = "--read /mnt/data --hide /mnt/data/lab/clinical --hide /mnt/data/key";
    world.probes(
        options,
        &[
            ("read /mnt/data/lab/public", "ok"),
            ("read /mnt/data/to-public", "ok"),
            ("stat /mnt/data/lab/clinical", "ENOENT"),
            ("read /mnt/data/to-names", "ENOENT"),
            ("stat /mnt/data/key", "ENOENT"),
            ("write /mnt/data/key", "EROFS"),
            ("write /mnt/data/lab/public", "EROFS"),
        ],
    );
    assert_eq!(world.output(options, "ls -A /mnt/data/lab"), "public");
}

fn hiding_in_the_project_leaves_an_empty_read_only_entry(world: &mut World) {
    world.write("project/secrets/key", "secret");
    world.write("project/token", "secret");
    world.write("project/plain", "plain");
    let options = "--hide secrets/ --hide token";
    assert_eq!(world.output(options, "ls -A secrets; cat token plain"), "plain");
    world.probes(
        options,
        &[
            ("read secrets/key", "ENOENT"),
            ("write secrets/new", "EROFS"),
            ("write token", "EROFS"),
            ("remove token", "EBUSY"),
            ("rename secrets shown", "EBUSY"),
            ("link token shown", "EXDEV"),
            ("write plain", "ok"),
            ("link plain shown", "ok"),
        ],
    );
    assert_eq!(world.read("project/token"), "secret");
}

fn hiding_works_in_system_directories(world: &mut World) {
    world.write("software/tool", "");
    world.write("software/licence", "");
    world.settle(&[("software", "/usr/local")]);
    world.probes(
        "--hide /usr/local/licence",
        &[("read /usr/local/tool", "ok"), ("stat /usr/local/licence", "ENOENT")],
    );
}

fn a_protected_path_is_read_only_and_cannot_be_replaced(world: &mut World) {
    world.write("project/Makefile", "kept");
    world.write("project/ci/run", "kept");
    world.probes(
        "--protect Makefile --protect ci",
        &[
            ("read Makefile", "ok"),
            ("write draft", "ok"),
            ("write Makefile", "EROFS"),
            ("truncate Makefile", "EROFS"),
            ("chmod Makefile", "EROFS"),
            ("remove Makefile", "EBUSY"),
            ("rename draft Makefile", "EBUSY"),
            ("link Makefile hard", "EXDEV"),
            ("read ci/run", "ok"),
            ("write ci/new", "EROFS"),
            ("rename ci old", "EBUSY"),
        ],
    );
    assert_eq!(world.read("project/Makefile"), "kept");
}

fn the_ancestors_of_a_restricted_path_cannot_be_moved(world: &mut World) {
    for path in ["project/a/b/rules", "project/c/d/key", "project/e/file"] {
        world.write(path, "text");
    }
    world.probes(
        "--protect a/b/rules --hide c/d/key",
        &[
            ("rename a moved", "EBUSY"),
            ("rename a/b a/moved", "EBUSY"),
            ("rename c moved", "EBUSY"),
            ("rename e moved", "ok"),
            ("write a/b/new", "ok"),
        ],
    );
}

/// The options as given, and reversed.
fn both_orders(options: &[&str]) -> [String; 2] {
    [options.join(" "), Vec::from_iter(options.iter().copied().rev()).join(" ")]
}

fn the_more_specific_rule_wins_in_any_order(world: &mut World) {
    for path in ["data/file", "data/out/frozen/file", "data/closed/file", "data/closed/open/file"] {
        world.write(path, "text");
    }
    for options in both_orders(&[
        "--read /mnt/data",
        "--write /mnt/data/out",
        "--protect /mnt/data/out/frozen",
        "--hide /mnt/data/closed",
        "--read /mnt/data/closed/open",
    ]) {
        world.probes(
            &options,
            &[
                ("write /mnt/data/file", "EROFS"),
                ("write /mnt/data/out/new", "ok"),
                ("write /mnt/data/out/frozen/file", "EROFS"),
                ("read /mnt/data/closed/file", "ENOENT"),
                ("read /mnt/data/closed/open/file", "ok"),
            ],
        );
    }
}

fn a_restriction_wins_a_tie_in_any_order(world: &mut World) {
    world.write("data/file", "text");
    world.link("alias", "data");
    for options in both_orders(&["--read /mnt/data", "--hide ../alias/"]) {
        world.probes(&options, &[("read /mnt/data/file", "ENOENT")]);
    }
    for options in both_orders(&["--write /mnt/data", "--protect /mnt//data/."]) {
        world.probes(&options, &[("read /mnt/data/file", "ok"), ("write /mnt/data/file", "EROFS")]);
    }
}

fn a_device_needs_a_device_grant(world: &mut World) {
    world.write("devices/zero", "");
    world.settle(&[("/dev/zero", "/mnt/devices/zero")]);
    world.probes("", &[("read /mnt/devices/zero", "ENOENT")]);
    world.probes("--write /mnt/devices", &[("read /mnt/devices/zero", "EACCES")]);
    world.probes(
        "--device /mnt/devices/zero",
        &[("read /mnt/devices/zero", "ok"), ("write /mnt/devices/zero", "ok")],
    );
}
