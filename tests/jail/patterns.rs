//! Path rules: patterns, optional paths and missing paths.

use crate::common::{Caller, Need, Run, World};
use crate::git::{as_owner, clone};
use crate::site::{Site, assert_mentions, ready};

crate::cases![
    a_bare_pattern_matches_at_any_depth_of_the_project,
    a_pattern_with_a_slash_starts_where_a_path_would,
    a_sites_pattern_wins_at_every_depth_and_under_every_name,
    a_pattern_leaves_gits_own_files_alone,
    a_jail_does_not_learn_what_a_pattern_matches_outside_its_view,
    a_directory_that_cannot_be_searched_stops_the_launch: [Need::Callers(&[Caller::Ordinary])],
    a_literal_path_may_hold_wildcard_characters,
    a_file_named_like_a_pattern_does_not_switch_it_off,
    a_pattern_where_none_is_taken_is_an_error,
    a_pattern_that_matches_nothing_is_named,
    any_path_rule_can_be_optional,
    a_missing_protected_path_is_moved_aside_if_it_appears,
    a_missing_protected_path_cannot_be_made_in_another_way,
    a_protected_link_cannot_be_replaced_in_silence,
    a_new_match_of_a_protect_pattern_is_moved_aside,
    the_next_run_moves_a_protected_path_that_a_killed_one_made,
    a_protected_path_is_not_kept_because_an_overlapping_run_made_it,
    a_hidden_path_that_appears_is_named_and_stays,
 a_moved_match_no_longer_matches,
 a_flood_of_one_rules_matches_does_not_stop_the_others,
];

const PROJECT_FILE: &str = "project/.agent-sandbox.toml";

fn write_all(world: &World, paths: &[&str]) {
    for path in paths {
        world.write(path, "text\n");
    }
}

/// Gives the world an `/etc` of its own, whose site file has these `[enforce]` rules.
fn enforce(world: &mut World, rules: &str, binds: &[(&str, &str)]) {
    world.write("etc/agent-sandbox/config.toml", format!("[enforce]\n{rules}"));
    world.settle(&[&[("etc", "/etc")], binds].concat());
}

fn a_bare_pattern_matches_at_any_depth_of_the_project(world: &mut World) {
    write_all(world, &["project/a.pem", "project/x/.y/b.pem", "project/x/c.lock", "project/x/d"]);
    let check = |options: &str| {
        let script = "cat a.pem x/.y/b.pem x/c.lock x/d; probe write x/c.lock; probe chmod x/d";
        let outcome = world.inside(options, script).run();
        assert_eq!(outcome.success(), "text\ntext\nEROFS\nok");
        assert_eq!(outcome.stderr, "");
    };
    check("--hide '*.pem' --protect '*.lock'");
    let from_below = "cd x; $JAIL --project-dir .. --hide '*.pem' cat ../a.pem d";
    assert_eq!(world.outside(from_below).run().success(), "text");
    world.config("files = { hide = ['**/*.pem'], protect = '?.{lock,sum}' }");
    check("");
    world.config("");
    world.write(PROJECT_FILE, "files = { hide = ['*.pem'], protect = ['*.lock'] }");
    check("");
    assert_mentions(&world.output("", "agent-sandbox explain"), &["/mnt/project/**/*.pem"]);
    assert_mentions(&world.launch("explain --path x/.y/b.pem").run().stdout, &["hidden"]);
}

fn a_pattern_with_a_slash_starts_where_a_path_would(world: &mut World) {
    write_all(world, &["project/keys/a.pem", "project/keys/old/b.pem", "project/x/keys/c.pem"]);
    let script = "grep -rl text . | sort";
    assert_eq!(world.output("--hide 'keys/*.pem'", script), "./keys/old/b.pem\n./x/keys/c.pem");
    assert_eq!(world.output("--hide 'keys/**/*.pem'", script), "./x/keys/c.pem");
}

fn a_sites_pattern_wins_at_every_depth_and_under_every_name(world: &mut World) {
    for lab in ["labs/a", "labs/b", "moved"] {
        write_all(world, &[&format!("{lab}/clinical/sub/names"), &format!("{lab}/open")]);
    }
    world.link("labs/c", "../moved");
    world.mkdir("alias");
    enforce(world, "hide = ['/mnt/labs/*/clinical']", &[("labs/b", "/mnt/alias")]);
    for (options, lab) in [
        ("--read /mnt/labs", "/mnt/labs/a"),
        ("--read /mnt/labs/a --read /mnt/labs/a/clinical/sub", "/mnt/labs/a"),
        ("--read /mnt/labs/c", "/mnt/labs/c"),
        ("--read /mnt/moved", "/mnt/moved"),
        ("--read /mnt/alias", "/mnt/alias"),
        ("--write /mnt/labs", "/mnt/labs/b"),
    ] {
        let (open, names) = (format!("read {lab}/open"), format!("read {lab}/clinical/sub/names"));
        world.probes(options, &[(&open, "ok"), (&names, "ENOENT")]);
    }
    let refusal = world.launch("--project-dir /mnt/labs/a/clinical/sub true").run().refusal(125);
    assert_mentions(&refusal, &["config.toml:2", "hides the project"]);
}

fn a_pattern_leaves_gits_own_files_alone(world: &mut World) {
    clone(world);
    as_owner(world, "git branch secret-fix; echo text >secret-notes");
    let script = "cat secret-notes; git branch --list 'secret*' --format '%(refname:short)'";
    assert_eq!(world.output("--hide 'secret*'", script), "secret-fix");
}

fn a_jail_does_not_learn_what_a_pattern_matches_outside_its_view(world: &mut World) {
    write_all(world, &["~/private/diary-canary", "data/key-canary", "data/open"]);
    world.write(PROJECT_FILE, "files.hide = ['~/private/*', '/mnt/data/key*']");
    let seen = world.output("--read /mnt/data", "agent-sandbox explain; ls /mnt/data");
    assert_mentions(&seen, &["/mnt/home/private/*", "open"]);
    assert!(!seen.contains("canary"), "{seen}");
}

/// Root can list any directory.
fn a_directory_that_cannot_be_searched_stops_the_launch(world: &mut World) {
    write_all(world, &["project/a/b/key.pem", "data/lab/key.pem", "data/lab/open"]);
    for mode in [0o300, 0o000] {
        world.chmod("project/a/b", mode);
        let refusal = world.launch("--hide '*.pem' true").run().refusal(125);
        assert_mentions(&refusal, &["*.pem", "--hide /mnt/project/a/b"]);
        world.launch("--hide '*.pem' --hide a/b true").run().success();
    }
    world.chmod("project/a/b", 0o755);
    world.chmod("data", 0o111);
    let hide = "--hide '/mnt/data/*/*.pem'";
    let refusal = world.launch(&format!("{hide} --read /mnt/data true")).run().refusal(125);
    assert_mentions(&refusal, &["cannot be searched for in /mnt/data"]);
    assert_eq!(world.output(&format!("{hide} --read /mnt/data/lab"), "ls /mnt/data/lab"), "open");
    world.chmod("data", 0o755);
}

fn a_literal_path_may_hold_wildcard_characters(world: &mut World) {
    write_all(world, &["project/app/[id]/a", "project/[my-app]", "project/b[", "project/c*"]);
    write_all(world, &["data[1]/file", "project/open"]);
    world.config(
        "[files]
        read = ['/mnt/data[1]']
        write = ['app/[id]/new']
        hide = ['app/[id]/a', '[my-app]', 'b[']
        protect = ['c*']",
    );
    let script = "grep -rl text . /mnt/data* | LC_ALL=C sort; probe write 'c*'";
    assert_eq!(world.output("", script), "./c*\n./open\n/mnt/data[1]/file\nEROFS");
}

fn a_file_named_like_a_pattern_does_not_switch_it_off(world: &mut World) {
    world.write("project/key.pem", "text");
    world.write(PROJECT_FILE, "files.hide = ['*.pem']");
    world.output("", "touch '*.pem'");
    assert_eq!(world.output("", "cat key.pem"), "");
}

fn a_pattern_where_none_is_taken_is_an_error(world: &mut World) {
    world.write("data/a.csv", "");
    for option in ["read", "write", "socket", "device"] {
        let refusal = world.launch(&format!("--{option} '*.csv' true")).run().refusal(125);
        assert_mentions(&refusal, &["*.csv", "takes no pattern"]);
    }
    for rule in [
        "files.read = [{ path = '/mnt/data/*.csv', optional = true }]",
        "files.write = ['out-*']",
        "projects.'/mnt/*'.files.hide = ['a']",
    ] {
        world.config(rule);
        let refusal = world.launch("true").run().refusal(125);
        assert_mentions(&refusal, &["config.toml:1", "takes no pattern"]);
    }
    world.config("files.hide = ['*.[ch']");
    assert_mentions(&world.launch("true").run().refusal(125), &["not a valid pattern"]);
}

fn a_pattern_that_matches_nothing_is_named(world: &mut World) {
    let outcome = world.launch("--hide '*.pme' true").run();
    assert_eq!(outcome.success(), "");
    assert_mentions(&outcome.stderr, &["*.pme matches nothing"]);
}

fn any_path_rule_can_be_optional(world: &mut World) {
    for key in ["read", "write", "hide", "protect", "sockets", "devices"] {
        world.config(&format!("files.{key} = [{{ path = '/mnt/missing' }}]"));
        assert_mentions(&world.launch("true").run().refusal(125), &["does not exist"]);
        world.config(&format!("files.{key} = [{{ path = '/mnt/missing', optional = true }}]"));
        assert_eq!(world.launch("true").run().success(), "", "{key}");
    }
    write_all(world, &["data/open", "data/closed"]);
    world.config(
        "[files]
        read = [{ path = '/mnt/data', optional = true }, { from = '$UNSET', at = '/x', optional = true }]
        hide = [{ path = '/mnt/data/closed', optional = true }, { path = '*.pem', optional = true }]",
    );
    let outcome = world.launch("ls /mnt/data").run();
    assert_eq!((outcome.success().as_str(), outcome.stderr.as_str()), ("open", ""));
}

fn a_missing_protected_path_is_moved_aside_if_it_appears(world: &mut World) {
    let check = |world: &World, options: &str, path: &str| {
        let script = format!("cd /mnt; mkdir -p $(dirname {path}); echo made | tee {path} {path}2");
        let stderr = world.inside(&format!("-q {options}"), &script).run().stderr;
        assert_mentions(&stderr, &[&format!("/mnt/{path} appeared"), "is protected"]);
        assert!(!world.exists(path) && world.exists(&format!("{path}2")), "{path}");
        stderr
    };
    world.write(PROJECT_FILE, "files.protect = ['Makefile', 'ci/jobs/deploy']");
    assert_mentions(&world.launch("explain").run().success(), &["Makefile (missing"]);
    assert_mentions(&world.launch("explain --path Makefile").run().success(), &["moved aside"]);
    check(world, "", "project/ci/jobs/deploy");
    check(world, "--write Makefile", "project/Makefile");
    world.config("files.protect = [{ path = 'own', optional = true }]");
    let stderr = check(world, "", "project/own");
    crate::apply::follow_advice(world, &stderr);
    assert_eq!(world.read("project/own"), "made\n");
    world.mkdir("out");
    enforce(world, "protect = ['/mnt/out/a/b']", &[]);
    let outcome = world.inside("--write /mnt/out", "mkdir -p /mnt/out/a/b/c").run();
    assert_mentions(&outcome.stderr, &["/mnt/out/a/b appeared", "config.toml:2"]);
    assert_eq!(world.tree("out"), ["a"]);
}

fn a_missing_protected_path_cannot_be_made_in_another_way(world: &mut World) {
    world.write(PROJECT_FILE, "files.protect = ['ci/deploy']");
    world.write("project/own/deploy", "the user's");
    for script in [
        "ln -s own ci",
        "mkdir ci; ln -s ../own/deploy ci/deploy",
        "mkdir new; touch new/deploy; mv new ci",
        "mkdir ci; touch ci/deploy; chmod 0 ci",
        "mkdir ci; touch ci/deploy; chmod 500 ci",
    ] {
        assert_mentions(&world.inside("", script).run().stderr, &["is protected"]);
        assert!(!world.exists("project/ci/deploy"), "{script}");
        as_owner(world, "rm -rf ci");
        assert_eq!(world.read("project/own/deploy"), "the user's");
    }
}

fn a_protected_link_cannot_be_replaced_in_silence(world: &mut World) {
    world.write("project/real", "kept");
    world.link("project/Makefile", "real");
    assert_eq!(world.launch("--protect Makefile true").run().stderr, "");
    for script in ["rm Makefile", "rm Makefile; echo new >Makefile", "ln -sf other Makefile"] {
        let stderr = world.inside("--protect Makefile", script).run().stderr;
        assert!(!world.exists("project/Makefile"), "{script}");
        as_owner(world, stderr.rsplit_once("with: ").unwrap().1);
        assert_eq!(world.read("project/Makefile"), "kept");
    }
}

fn a_new_match_of_a_protect_pattern_is_moved_aside(world: &mut World) {
    write_all(world, &["project/old.lock", "project/sub/closed/old.lock"]);
    let script = "mkdir -p a/b; touch a/b/new.lock a/b/new.txt; chmod 0 a/b";
    let options = "--protect '*.lock' --read sub --hide sub/closed";
    let stderr = world.inside(options, script).run().stderr;
    assert_eq!(stderr.matches("appeared").count(), 1, "{stderr}");
    assert_eq!(world.tree("project/a"), ["b", "b/new.txt"]);
    assert!(world.exists("project/old.lock") && world.exists("project/sub/closed/old.lock"));
}

fn the_next_run_moves_a_protected_path_that_a_killed_one_made(world: &mut World) {
    world.write("project/old.lock", "");
    world.write(PROJECT_FILE, "files.protect = ['Makefile', '*.lock']");
    let jail = ready(&mut world.inside("", "touch Makefile new.lock; probe hold"));
    jail.signal(libc::SIGKILL);
    jail.wait();
    assert_mentions(&world.launch("true").run().stderr, &["was killed", "Makefile", "new.lock"]);
    assert_eq!(world.tree("project"), [".agent-sandbox.toml", "old.lock"]);
}

fn a_protected_path_is_not_kept_because_an_overlapping_run_made_it(world: &mut World) {
    world.write(PROJECT_FILE, "files.protect = ['Makefile']");
    let first = ready(&mut world.inside("", "touch Makefile; echo ready; cat"));
    assert_eq!(world.launch("true").run().stderr, "");
    let second = ready(&mut world.inside("", "echo ready; cat; touch new; mv new Makefile"));
    for run in [first, second] {
        assert_mentions(&run.finish().stderr, &["Makefile appeared"]);
    }
    assert!(!world.exists("project/Makefile"));
}

fn a_hidden_path_that_appears_is_named_and_stays(world: &mut World) {
    world.write(PROJECT_FILE, "files.hide = ['token', '*.pem']");
    let jail = ready(&mut world.inside("-q", "echo ready; cat"));
    write_all(world, &["project/token", "project/sub/new.pem"]);
    assert_mentions(&jail.finish().stderr, &["token appeared", "new.pem appeared", "NOT hidden"]);
    let outcome = world.inside("", "cat token sub/new.pem").run();
    assert_eq!((outcome.success().as_str(), outcome.stderr.as_str()), ("", ""));
}

fn a_moved_match_no_longer_matches(world: &mut World) {
    world.mkdir("project/plugins");
    for script in [
        "touch plugins/new",
        "mkdir plugins/new; touch plugins/new/init.lua; chmod 555 plugins/new",
        "touch plugins/$(printf %0250d 0)",
    ] {
        let outcome = world.inside("--protect 'plugins/*'", script).run();
        assert_mentions(&outcome.stderr, &["was moved aside"]);
        assert_eq!(world.tree("project/plugins"), [""; 0], "{script}");
    }
    // No file can be renamed from one mount to another.
    world.settle(&[("project", "/mnt/project")]);
    let outcome = world.inside("--protect 'plugins/*'", "touch plugins/new").run();
    assert_mentions(&outcome.stderr, &["read it at /mnt/project/new.quarantined-"]);
    assert_eq!(world.tree("project/plugins"), [""; 0]);
}

fn a_flood_of_one_rules_matches_does_not_stop_the_others(world: &mut World) {
    world.write(PROJECT_FILE, "files.protect = ['Makefile']\nfiles.hide = ['secrets/*']");
    let script = "touch Makefile; mkdir secrets; cd secrets; seq 10001 | xargs touch";
    let stderr = world.inside("", script).run().stderr;
    assert_mentions(&stderr, &["Makefile appeared", "secrets/* may have been missed"]);
    assert!(!world.exists("project/Makefile"));
}
