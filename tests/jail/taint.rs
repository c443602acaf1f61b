//! What a jail could have written is neither run nor followed outside, even in a later run.

use std::os::unix::fs::lchown;

use crate::common::{Caller, Need, Outcome, Run, World};
use crate::site::{Site, assert_mentions};

crate::cases![
    a_secrets_command_is_not_found_in_an_earlier_project,
    a_secrets_command_is_not_found_through_a_relative_path_entry,
    a_secrets_command_names_no_path_in_an_earlier_project,
    a_secrets_command_follows_no_link_on_path_into_a_project,
    a_secrets_command_has_no_interpreter_in_a_project,
    a_secrets_command_loads_nothing_from_a_project_by_a_variable,
    a_file_that_was_granted_for_writing_is_not_run,
    a_dry_run_refuses_the_same_command,
    a_link_in_a_colleagues_project_is_not_followed: [Need::Host("root", is_root)],
    a_link_below_a_grant_that_root_owns_is_not_followed: [Need::Host("root", is_root)],
    a_grant_does_not_taint_what_only_root_can_write: [
        Need::Host("root", is_root),
        Need::Callers(&[Caller::Ordinary])
    ],
    a_report_follows_no_link_of_a_jail_by_any_spelling,
 a_plain_reader_may_take_a_secret_from_a_project,
];

/// Leaves `/mnt/out/ran` if it runs outside a jail, and prints a key.
const PROGRAM: &str = "#!/bin/sh\ntouch /mnt/out/ran\necho key-0123456789\n";

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Has a jail write `mytoken` at the top of the project `/mnt/other`. The user's own twin is
/// `/mnt/own/mytoken`.
fn plant(world: &World) {
    for dir in ["other", "out"] {
        world.mkdir(dir);
    }
    world.script("own/mytoken", PROGRAM);
    let mut jail =
        world.inside("--project-dir /mnt/other", "echo \"$P\" > mytoken; chmod +x mytoken");
    jail.env("P", PROGRAM).run().success();
}

/// Starts a jail in the usual project whose secret has this `command`, in TOML.
fn fetch(world: &World, setup: &str, command: &str) -> Outcome {
    world.config(&format!("[secrets.LAB_KEY]\nhosts = ['h.test']\ncommand = {command}"));
    world.outside(&format!("{setup}\nexec $JAIL true")).run()
}

/// The messages of a launch that was refused. The command's shell may have added one.
#[track_caller]
fn refused(outcome: Outcome) -> String {
    assert_eq!(outcome.status.code(), Some(125), "{outcome:?}");
    assert_mentions(&outcome.stderr, &["the secret LAB_KEY"]);
    outcome.stderr
}

/// With `DIR` as the user's own directory the program runs. With the earlier project it does not.
#[track_caller]
fn assert_only_own_runs(world: &World, setup: &str, command: &str) -> Outcome {
    let with = |dir| fetch(world, &setup.replace("DIR", dir), &command.replace("DIR", dir));
    with("own").success();
    std::fs::remove_file(world.path("out/ran")).expect("the user's own program did not run");
    let outcome = with("other");
    assert!(!world.exists("out/ran"), "a jail's program ran: {setup}; {command}");
    outcome
}

fn a_secrets_command_is_not_found_in_an_earlier_project(world: &mut World) {
    plant(world);
    world.script("tools/bin/wrapper", "mytoken");
    for command in ["'mytoken'", "['mytoken']", "['env', 'mytoken']", "['wrapper']"] {
        for entry in ["/mnt/DIR", "/mnt/DIR/", "/mnt/tools/../DIR"] {
            refused(assert_only_own_runs(world, &format!("PATH={entry}:$PATH"), command));
        }
        let linked = "ln -sfn /mnt/DIR /mnt/out/alias; PATH=/mnt/out/alias:$PATH";
        let refusal = refused(assert_only_own_runs(world, linked, command));
        assert_mentions(&refusal, &["a jail could have written"]);
    }
}

fn a_secrets_command_is_not_found_through_a_relative_path_entry(world: &mut World) {
    plant(world);
    world.script("project/mytoken", PROGRAM);
    for entry in ["", ".", "../other", "mnt/other"] {
        for command in ["'mytoken'", "['mytoken']", "'./mytoken'", "['./mytoken']"] {
            refused(fetch(world, &format!("PATH={entry}:$PATH"), command));
            assert!(!world.exists("out/ran"), "{command} ran with {entry:?} on PATH");
        }
    }
    fetch(world, "PATH=.:/mnt/own:$PATH", "'mytoken'").success();
    assert!(world.exists("out/ran"));
}

fn a_secrets_command_names_no_path_in_an_earlier_project(world: &mut World) {
    plant(world);
    for command in [
        "'/mnt/DIR/mytoken'",
        "'~/../DIR/mytoken 2>/dev/null'",
        r#"'echo "$("$HOME"/../DIR/mytoken)"'"#,
        "'cd /mnt/DIR && ./mytoken'",
        "'PATH=/mnt/DIR:$PATH mytoken'",
        "'sh </mnt/DIR/mytoken'",
        "['sh', '/mnt/DIR/mytoken']",
        r#"['sh', '-c', 'sh -c ". /mnt/DIR/mytoken"']"#,
    ] {
        let refusal = refused(assert_only_own_runs(world, "", command));
        assert_mentions(&refusal, &["LAB_KEY", "a jail could have written /mnt/other"]);
    }
}

fn a_plain_reader_may_take_a_secret_from_a_project(world: &mut World) {
    plant(world);
    world.write("other/.env", "KEY=key-0123456789\n");
    for command in [
        "['cat', '/mnt/other/.env']",
        r#""sed -n 's/^KEY=//p' ~/../other/.env""#,
        "'grep KEY \"$HOME/../other/.env\" | cut -d= -f2'",
    ] {
        fetch(world, "", command).success();
    }
    world.link("other/link", "/mnt/own/mytoken");
    for command in [
        "'cat /mnt/other/mytoken | sh'",
        "'cat /dev/null; sh /mnt/other/mytoken'",
        "'cat \"$(/mnt/other/mytoken)\"'",
        "['sed', '-f', '/mnt/other/mytoken']",
        "'awk --file=/mnt/other/mytoken'",
        "'cat /mnt/other/link'",
    ] {
        assert_mentions(&refused(fetch(world, "", command)), &["a jail could have"]);
    }
    assert!(!world.exists("out/ran"));
}

fn a_secrets_command_follows_no_link_on_path_into_a_project(world: &mut World) {
    plant(world);
    world.script("tools/bin/wrapper", "linked");
    let setup = "ln -sf /mnt/DIR/mytoken /mnt/tools/bin/linked";
    for command in ["'linked'", "['linked']", "['wrapper']"] {
        let refusal = refused(assert_only_own_runs(world, setup, command));
        assert_mentions(&refusal, &["a jail could have written"]);
    }
    // The rest of that directory can still be used.
    world.script("tools/bin/beside", "echo key-0123456789");
    fetch(world, "", "'beside'").success();
}

fn a_secrets_command_has_no_interpreter_in_a_project(world: &mut World) {
    plant(world);
    for line in ["/mnt/DIR/mytoken", "/usr/bin/env /mnt/DIR/mytoken", "/usr/bin/env mytoken"] {
        let setup = format!(
            "echo '#!{line}' > /mnt/tools/bin/script; chmod +x /mnt/tools/bin/script; PATH=$PATH:/mnt/DIR"
        );
        for command in ["'script'", "['script']"] {
            refused(assert_only_own_runs(world, &setup, command));
        }
    }
}

fn a_secrets_command_loads_nothing_from_a_project_by_a_variable(world: &mut World) {
    plant(world);
    let command = "['bash', '-c', 'true']\noptional = true";
    assert_only_own_runs(world, "export BASH_ENV=/mnt/DIR/mytoken", command).success();
    let lists = "export PYTHONPATH=/mnt/other:/mnt/own:/mnt/project/missing PERL5OPT=-I/mnt/other";
    let outcome = fetch(world, lists, "'printenv PYTHONPATH PERL5OPT >&2; echo key'");
    assert_eq!((outcome.status.code(), outcome.stderr.trim()), (Some(0), "/mnt/own"));
}

fn a_file_that_was_granted_for_writing_is_not_run(world: &mut World) {
    plant(world);
    fetch(world, "", "['/mnt/own/mytoken']").success();
    std::fs::remove_file(world.path("out/ran")).unwrap();
    world.config("");
    world.output("--write /mnt/own/mytoken", "echo >> /mnt/own/mytoken");
    for command in ["'mytoken'", "['mytoken']"] {
        refused(fetch(world, "PATH=/mnt/own:$PATH", command));
        assert!(!world.exists("out/ran"), "{command}");
    }
}

fn a_dry_run_refuses_the_same_command(world: &mut World) {
    plant(world);
    refused(fetch(world, "", "['/mnt/other/mytoken']"));
    world.launch("--dry-run true").run().refusal(125);
    world.config("secrets.LAB_KEY = { hosts = ['h.test'], command = ['/mnt/own/mytoken'] }");
    world.launch("--dry-run true").run().success();
    assert!(!world.exists("out/ran"));
}

/// A jail that is started with `options` links `/mnt/shared/data` to a private directory. Its twin
/// leads to a directory beside it.
#[track_caller]
fn assert_link_is_refused(world: &World, options: &str) {
    world.write("private/diary", "private");
    let script = "cd /mnt/shared; mkdir real; ln -s real twin; ln -s /mnt/private data";
    world.output(options, script);
    let refusal = world.launch("--read /mnt/shared/data cat /mnt/private/diary").run().refusal(125);
    assert_mentions(&refusal, &["/mnt/shared/data", "a link that a jail could have made"]);
    world.launch("--read /mnt/shared/twin true").run().success();
}

fn a_link_in_a_colleagues_project_is_not_followed(world: &mut World) {
    lchown(world.mkdir("shared"), Some(54322), Some(world.owner_ids().1)).unwrap();
    world.chmod("shared", 0o775);
    assert_link_is_refused(world, "--project-dir /mnt/shared");
}

fn a_link_below_a_grant_that_root_owns_is_not_followed(world: &mut World) {
    lchown(world.mkdir("shared"), Some(0), Some(0)).unwrap();
    world.chmod("shared", 0o1777);
    assert_link_is_refused(world, "--write /mnt/shared");
}

fn a_grant_does_not_taint_what_only_root_can_write(world: &mut World) {
    for path in [world.script("site/mytoken", "echo key-0123456789"), world.path("site")] {
        lchown(path, Some(0), Some(0)).unwrap();
    }
    world.script("site/mine/mytoken", "echo key-0123456789");
    world.output("--write /mnt/site", "true");
    fetch(world, "", "['/mnt/site/mytoken']").success();
    refused(fetch(world, "", "['/mnt/site/mine/mytoken']"));
}

fn a_report_follows_no_link_of_a_jail_by_any_spelling(world: &mut World) {
    world.write("private/diary", "private");
    world.output("", "ln -s /mnt/private out");
    for path in ["out/diary", "/dev/../mnt/project/out/diary"] {
        let refusal = world.launch(&format!("--report {path} true")).run().refusal(125);
        assert_mentions(&refusal, &["a jail could have made the link /mnt/project/out"]);
        assert_eq!(world.read("private/diary"), "private");
    }
    world.launch("--report /dev/../mnt/private/report true").run().success();
    assert_mentions(&world.read("private/report"), &["\"status\""]);
}
