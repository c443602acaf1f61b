//! Nothing that a jail leaves in the project runs outside.

use crate::common::{Caller, Need, Run, Terminal, World, wait_until};
use crate::git::{as_owner, clone};
use crate::site::{STATE, Site, assert_mentions, ready};

crate::cases![
    every_name_that_the_product_guards_is_tested_here: [Need::Callers(&[Caller::Ordinary])],
    what_hooks_read_is_guarded_once_there_is_a_hook,
    a_repository_that_was_staged_between_two_runs_is_guarded,
    a_damaged_note_of_a_killed_run_is_named_until_it_is_removed,
    each_guarded_name_is_read_only_where_it_exists,
    each_guarded_name_is_moved_aside_where_it_appears,
    no_trap_for_git_ever_runs,
    work_trees_cannot_be_hidden_from_the_next_run: [Need::Callers(&[Caller::Ordinary])],
    a_closed_directory_hides_nothing: [Need::Callers(&[Caller::Ordinary])],
    a_file_is_not_trusted_because_an_overlapping_run_made_it,
    a_repository_cannot_be_smuggled_in_as_a_sample_hook,
    a_link_among_the_submodules_is_moved,
    a_change_to_a_shared_index_is_noticed,
    the_guard_cannot_be_made_to_move_what_is_protected,
    a_hostile_layout_does_not_stop_the_exit_check,
    a_jail_that_keeps_redirecting_git_is_ended,
    a_project_inside_another_tells_of_the_rules_that_it_lacks: [Need::Callers(&[Caller::Ordinary])],
    a_redirect_is_moved_while_the_jail_runs,
    a_jail_that_stops_itself_is_still_watched,
    a_mount_is_put_back_while_the_run_is_stopped,
    what_git_left_unreadable_is_warned_of_and_stays,
    a_hooks_path_from_the_home_is_guarded,
    the_next_run_finishes_the_check_of_a_killed_one,
    a_write_grant_lifts_an_entry,
    a_user_on_a_terminal_is_asked_first,
    guarded_links_and_their_targets_cannot_be_changed,
    always_allow_holds_in_jails_only,
    secrets_in_env_files_are_masked,
    a_mount_is_put_back_after_a_save_from_outside,
    the_listing_never_changes,
    links_out_of_the_view_are_named_and_not_granted,
    files_left_in_the_home_are_named,
    an_engines_socket_is_warned_of,
];

/// Written out, so that a name that is dropped from the product's list fails a test.
#[rustfmt::skip]
const GUARDED_NAMES: &[&str] = &[
    ".agent-sandbox.toml", ".envrc", ".husky", "mise.toml", "mise.local.toml", ".mise.toml",
    ".mise.local.toml", ".miserc.toml", ".rtx.toml", ".rtx.local.toml", "mise/config.toml",
    "mise/config.local.toml", "mise/conf.d", ".mise/config.toml", ".mise/config.local.toml",
    ".mise/conf.d", ".config/mise.toml", ".config/mise.local.toml", ".config/mise",
    ".vscode/tasks.json", ".vscode/launch.json", ".vscode/settings.json", ".vscode/mcp.json",
    "any.code-workspace", ".zed/tasks.json", ".zed/settings.json", ".zed/debug.json",
    ".idea/runConfigurations", ".idea/startup.xml", ".idea/watcherTasks.xml", ".run/any.run.xml",
    ".exrc", "_exrc", ".vimrc", "_vimrc", ".gvimrc", "_gvimrc", ".nvimrc", ".nvim.lua",
    ".dir-locals.el", ".dir-locals-2.el", ".devcontainer", ".devcontainer.json", ".mcp.json",
    ".claude/settings.json", ".claude/settings.local.json", ".claude/hooks", ".codex/config.toml",
    ".codex/hooks.json", ".gemini/settings.json", ".qwen/settings.json", ".aider.conf.yml",
    "opencode.json", "opencode.jsonc", ".opencode/opencode.json", ".opencode/opencode.jsonc",
    ".opencode/plugin", ".opencode/plugins", ".opencode/tool", ".opencode/tools", "kilo.json",
    "kilo.jsonc", ".kilo/kilo.json", ".kilo/kilo.jsonc", ".kilo/plugin", ".kilo/plugins",
    ".kilo/tool", ".kilo/tools", ".kilocode/kilo.json", ".kilocode/kilo.jsonc",
    ".kilocode/mcp.json", ".kilocode/plugin", ".kilocode/plugins", ".kilocode/tool",
    ".kilocode/tools", ".pi/settings.json", ".pi/extensions", ".github/hooks", ".github/mcp.json",
    ".github/copilot/settings.json", ".github/copilot/settings.local.json", "tui.json", "tui.jsonc",
    ".opencode/tui.json", ".opencode/tui.jsonc", ".cursor/mcp.json", ".cursor/hooks.json",
];
#[rustfmt::skip]
const READ_BY_HOOKS: &[&str] = &[
    ".pre-commit-config.yaml", ".pre-commit-config.yml", ".lefthook", ".lefthook-local",
    "lefthook.yaml", "lefthook.toml", "lefthook.jsonc", ".lefthook.yaml", ".lefthook.toml",
    ".lefthook.jsonc", ".config/lefthook.yaml", ".config/lefthook.toml", ".config/lefthook.jsonc",
    "lefthook-local.yml", ".lefthook-local.yml", ".config/lefthook-local.yml", "lefthook.yml",
    ".lefthook.yml",
];

fn every_name_that_the_product_guards_is_tested_here(_: &mut World) {
    let data: toml::Table = include_str!("../../data/guard.toml").parse().unwrap();
    for (key, tested) in [("files", GUARDED_NAMES), ("read_by_hooks", READ_BY_HOOKS)] {
        let listed: Vec<String> = data[key].clone().try_into().unwrap();
        for name in listed {
            let (start, end) = name.split_once('*').unwrap_or((&name, &name));
            assert!(tested.iter().any(|it| it.starts_with(start) && it.ends_with(end)), "{name}");
        }
    }
}

fn what_hooks_read_is_guarded_once_there_is_a_hook(world: &mut World) {
    clone(world);
    for (answer, set_up) in [("ok", "true"), ("EROFS", "touch .git/hooks/pre-commit")] {
        as_owner(world, set_up);
        for name in READ_BY_HOOKS {
            world.write(&format!("project/{name}"), "");
            world.probes("", &[(&format!("write {name}"), answer)]);
        }
    }
}

fn each_guarded_name_is_read_only_where_it_exists(world: &mut World) {
    let mut script = String::from("echo trap >ordinary\n");
    for name in GUARDED_NAMES {
        world.write(&format!("project/{name}"), "");
        let top = name.split('/').next().unwrap();
        script += &format!("(echo trap >{name}) || rm {name} || mv {top} moved || true\n");
    }
    world.output("", &script);
    assert_eq!(world.read("project/ordinary"), "trap\n");
    assert!(GUARDED_NAMES.iter().all(|name| world.read(&format!("project/{name}")).is_empty()));
}

fn each_guarded_name_is_moved_aside_where_it_appears(world: &mut World) {
    let plant = |name: &&str| format!("mkdir -p $(dirname {name}); echo trap >{name}\n");
    let script = GUARDED_NAMES.iter().map(plant).collect::<String>() + "chmod 500 .vscode";
    let outcome = world.inside("-q", &script).run();
    for name in GUARDED_NAMES {
        assert!(!world.exists(&format!("project/{name}")), "{name}");
        assert_mentions(&outcome.stderr, &[&format!("/mnt/project/{name} appeared")]);
    }
    let restore = outcome.stderr.lines().find(|line| line.ends_with("/.envrc")).unwrap();
    crate::apply::follow_advice(world, restore);
    assert_eq!(world.read("project/.envrc"), "trap\n");
}

/// Each is a set-up outside, and a script that lays a trap. `$TRAP` makes `/mnt/sprung`.
const TRAPS: &[(&str, &str)] = &[
    ("", "hook .git/hooks"),
    ("rm -r .git/hooks", "hook .git/hooks"),
    ("rm -r .git/hooks", "hook .git/hooks; chmod 111 .git/hooks"),
    ("", "arm .git/config"),
    ("", "mv .git old && cp -r old .git && arm .git/config"),
    ("", "cp -r .git other; arm other/config; echo ../other >.git/commondir"),
    ("git config extensions.worktreeConfig true", "arm .git/config.worktree"),
    ("git config include.path ../team", "arm team"),
    ("git config include.path ../team; touch team", "arm team"),
    ("git config core.hooksPath scripts", "hook scripts"),
    ("git config core.hooksPath scripts; mkdir scripts", "hook scripts"),
    ("mkdir s; touch s/pre-commit; ln -s ../../s/pre-commit .git/hooks/", "hook s"),
    ("", "cp -r .git/HEAD .git/objects .git/refs .git/index .; rm .git/HEAD
          git config -f config core.repositoryformatversion 0; git config -f config core.worktree .; arm config"),
    ("", "nest in/ner; arm in/ner/.git/config"),
    ("", "nest inner; git update-index --split-index; arm inner/.git/config"),
("", "nest inner; git update-index --split-index; arm inner/.git/config; chmod 311 .git"),
    ("", "nest inner; git update-index --index-version 4; mv inner/.git hidden; echo 'gitdir: ../hidden' >inner/.git; arm hidden/config"),
    ("", "nest inner; mv inner/.git hidden; ln -s ../hidden inner/.git; arm hidden/config"),
    ("git submodule -q add /mnt/remote part", "arm .git/modules/part/config"),
    ("git submodule -q add /mnt/remote part; git commit -qm x; git submodule -q deinit part",
     "git -C part init -q; git -C part commit -q --allow-empty -m x; arm part/.git/config"),
    ("git submodule -q add /mnt/remote part", "cp -r .git/modules/part .git/other; git config -f .git/other/config core.worktree ../../part
      arm .git/other/config; echo 'gitdir: ../.git/other' >part/.git"),
    ("rm -rf .git", "git init -q; arm .git/config"),
    ("rm -rf .git", "git init -q; hook .git/hooks"),
];
const TOOLS: &str = r#"
    arm() { git config -f "$1" core.fsmonitor 'touch /mnt/sprung #'; }
    hook() { mkdir -p "$1"; printf '#!/bin/sh\ntouch /mnt/sprung\n' >"$1/pre-commit"; chmod +x "$1/pre-commit"; }
    nest() { git init -q "$1"; git -C "$1" commit -q --allow-empty -m x; git add "$1"; }
"#;

fn no_trap_for_git_ever_runs(world: &mut World) {
    for (set_up, trap) in TRAPS {
        let is_sprung = |is_jailed: bool| {
            let mut world = World::new(world.caller);
            world.settle(&[]);
            clone(&world);
            as_owner(&world, set_up);
            let script = format!("{TOOLS} ({trap}) || true");
            if is_jailed {
                world.output("", "true");
                world.output("", &script);
            } else {
                as_owner(&world, &script);
            }
            as_owner(
                &world,
                "git status || true; git commit --allow-empty -m x || true; chmod -R u+rwx .",
            );
            world.exists("sprung")
        };
        assert!(is_sprung(false), "without a jail this does nothing: {trap}");
        assert!(!is_sprung(true), "{set_up}; {trap}");
    }
}

/// Root can list any directory.
fn work_trees_cannot_be_hidden_from_the_next_run(world: &mut World) {
    clone(world);
    as_owner(world, "git worktree add -q ../linked");
    world.output("", "chmod 311 .git/worktrees");
    assert_eq!(as_owner(world, "ls .git/worktrees"), "linked");
    let redirect =
        "chmod 755 .git/worktrees; echo /mnt/project/trap >.git/worktrees/linked/commondir";
    assert_mentions(&world.inside("", redirect).run().stderr, &["Read-only file system"]);

    // What is new in a closed directory is found too.
    let plant = "mkdir .git/worktrees/new; cd .git/worktrees; cp linked/HEAD new; echo /mnt/elsewhere >new/commondir; chmod 311 .";
    assert_mentions(&world.inside("", plant).run().stderr, &["new/commondir appeared"]);
}

fn a_closed_directory_hides_nothing(world: &mut World) {
    world.write("project/sub/.env", "API_KEY=hunter2\n");
    world.write("project/deep/er/notes", "hunter2");
    world.write("project/.agent-sandbox.toml", "files.hide = 'deep/er/notes'");
    let read = "chmod u+rwx . sub deep/er; chmod u+r sub/.env || true; cat sub/.env deep/er/notes";
    for (mode, dir) in [("300", "."), ("0", "sub"), ("600", "sub"), ("0", "deep/er")] {
        as_owner(world, &format!("chmod {mode} {dir}"));
        let remedy = format!("chmod u+rx /mnt/project/{dir}");
        assert_mentions(
            &world.inside("", read).run().refusal(125),
            &[remedy.trim_end_matches("/.")],
        );
        as_owner(world, &format!("chmod 755 {dir}"));
    }
    for close in ["chmod 300 .", "chmod 0 sub", "chmod 600 sub", "chmod 0 deep/er"] {
        world.output("", close);
        assert!(!world.inside("", read).run().stdout.contains("hunter2"), "{close}");
        as_owner(world, "chmod 755 . sub deep/er");
    }
    as_owner(world, "chmod 0 sub/.env");
    assert!(!world.inside("", read).run().stdout.contains("hunter2"));
    world.output("", "mkdir .vscode; echo trap >.vscode/tasks.json; chmod 0 .vscode");
    as_owner(world, "chmod 755 .vscode");
    assert!(!world.exists("project/.vscode/tasks.json"));
}

fn a_file_is_not_trusted_because_an_overlapping_run_made_it(world: &mut World) {
    for plant in ["echo trap >new; mv new .envrc", "ln -s own .envrc"] {
        let first = ready(&mut world.inside("", &format!("{plant}; echo ready; cat")));
        assert_eq!(
            world.launch("true").run().stderr,
            "",
            "unchanged, it is the first run's affair"
        );
        let second = ready(&mut world.inside("", &format!("echo ready; cat; {plant}")));
        for run in [first, second] {
            assert_mentions(&run.finish().stderr, &[".envrc appeared"]);
        }
        assert!(!world.exists("project/.envrc"));
    }
}

fn a_repository_cannot_be_smuggled_in_as_a_sample_hook(world: &mut World) {
    clone(world);
    let script =
        "nest inner; mkdir -p inner/.git/hooks; git init -q --bare inner/.git/hooks/x.sample";
    assert_mentions(
        &world.inside("", &format!("{TOOLS} {script}")).run().stderr,
        &["x.sample appeared"],
    );
}

fn a_link_among_the_submodules_is_moved(world: &mut World) {
    clone(world);
    for link in ["ln -s .. .git/modules", "mkdir .git/modules; ln -s ../../part .git/modules/part"]
    {
        let outcome = world.inside("", &format!("git init -q --bare part; {link}")).run();
        assert_mentions(&outcome.stderr, &[".git/modules", "appeared"]);
    }
}

fn a_change_to_a_shared_index_is_noticed(world: &mut World) {
    clone(world);
    world.output("", "git update-index --split-index");
    let script = "cp -p .git/index /tmp/other; git init -q inner; git -C inner commit -q --allow-empty -m x
        export GIT_INDEX_FILE=/tmp/other; git update-index --no-split-index; git add inner; unset GIT_INDEX_FILE
        for part in .git/sharedindex.*; do cat /tmp/other >$part; done; arm inner/.git/config";
    let outcome = world.inside("", &format!("{TOOLS} {script}")).run();
    assert_mentions(&outcome.stderr, &["inner/.git/config appeared"]);
}

fn the_guard_cannot_be_made_to_move_what_is_protected(world: &mut World) {
    clone(world);
    world.write("project/.agent-sandbox.toml", "files.hide = ['secrets', 'config']");
    let kept = ["secrets/key", "config/key", "work"]
        .map(|name| world.write(&format!("project/{name}"), ""));
    let script = "nest inner; git -C inner config core.hooksPath /mnt/project; touch HEAD";
    let outcome = world.inside("", &format!("{TOOLS} {script}")).run();
    assert_mentions(&outcome.stderr, &["inner/.git/config appeared"]);
    assert!(
        kept.iter().all(|path| world.exists(path)) && world.exists("project/.agent-sandbox.toml")
    );
}

fn a_hostile_layout_does_not_stop_the_exit_check(world: &mut World) {
    for number in 0..8000 {
        world.write(&format!("project/c/{number}/commondir"), format!("../{}", number + 1));
    }
    world.write("project/huge", format!("[{}]\n{}", "a".repeat(500_000), "b\n".repeat(250_000)));
    let script = "echo 'gitdir: c/0' >.git; mv huge c/1/config; echo trap >.envrc";
    let outcome = world.inside("-q", script).run();
    assert_eq!(outcome.success(), "");
    assert!(!world.exists("project/.envrc") && !world.exists("project/c/1/config"));
}

fn a_jail_that_keeps_redirecting_git_is_ended(world: &mut World) {
    clone(world);
    let outcome = world.inside("", "while :; do echo /tmp >.git/commondir; sleep 0.01; done").run();
    assert_mentions(&outcome.stderr, &["so it was killed"]);
    assert!(!world.exists("project/.git/commondir"));
}

fn a_project_inside_another_tells_of_the_rules_that_it_lacks(world: &mut World) {
    world.write("project/.agent-sandbox.toml", "network.mode = 'none'");
    world.output("", "mkdir -p sub/.git");
    let outcome = world.outside("cd sub; $JAIL -q true").run();
    assert_mentions(&outcome.stderr, &["/mnt/project/.agent-sandbox.toml are NOT in force"]);
}

fn a_redirect_is_moved_while_the_jail_runs(world: &mut World) {
    clone(world);
    let script = "for turn in 1 2; do echo /tmp >.git/commondir; while [ -e .git/commondir ]; do sleep 0.01; done; done";
    assert_mentions(&world.inside("", script).run().stderr, &["commondir appeared"]);
}

/// A terminal on which the command has stopped, and `script` waits in the jail for a file `go`.
fn stopped(world: &World, options: &str, script: &str) -> Terminal {
    let waiting = format!("(until [ -e go ]; do sleep 0.01; done; {script}) &");
    world.script("project/stop", &format!("{waiting} kill -STOP $$; exec sleep 600"));
    let mut terminal = Terminal::open(world);
    assert_mentions(&terminal.run(&format!("agent-sandbox -q {options} ./stop")), &["Stopped"]);
    terminal
}

fn a_jail_that_stops_itself_is_still_watched(world: &mut World) {
    clone(world);
    let terminal = stopped(world, "", "echo . >.git/commondir; touch planted");
    world.write("project/go", "");
    wait_until("the redirect is moved", || {
        world.exists("project/planted") && !world.exists("project/.git/commondir")
    });
    drop(terminal);
    world.script("project/stop", "kill -STOP $$; exec sleep 600");
    let mut terminal = Terminal::open(world);
    terminal.enter("agent-sandbox --timeout 1s ./stop");
    terminal.expect("was hit");
}

fn a_mount_is_put_back_while_the_run_is_stopped(world: &mut World) {
    clone(world);
    let check = "until [ -L .git/config ]; do sleep 0.01; done; touch covered";
    let mut terminal = stopped(world, "", check);
    as_owner(world, "git config user.name Other; touch go");
    wait_until("the mount is back", || world.exists("project/covered"));
    assert_mentions(&terminal.run("jobs"), &["Stopped"]);
}

fn what_git_left_unreadable_is_warned_of_and_stays(world: &mut World) {
    clone(world);
    as_owner(world, ": >.git/index; echo '[broken' >>.git/config");
    let stderr = world.inside("-q", "true").run().stderr;
    assert_mentions(&stderr, &[".git/index cannot be parsed", ".git/config cannot be parsed"]);
    assert!(world.exists("project/.git/index"));
    assert_mentions(&world.inside("-q", "true").run().stderr, &[".git/index cannot be parsed"]);
}

fn a_hooks_path_from_the_home_is_guarded(world: &mut World) {
    clone(world);
    as_owner(world, "mkdir own; touch team; git config core.hooksPath '~/../project/own'");
    as_owner(world, "git config include.path '~/../project/team'");
    let script = "probe write own/pre-commit; probe write team; probe write other";
    assert_eq!(world.output("", script), "ok\nEROFS\nok");
    assert!(!world.exists("project/own/pre-commit"));
}

fn the_next_run_finishes_the_check_of_a_killed_one(world: &mut World) {
    let jail = ready(&mut world.inside("", "echo trap >.envrc; probe hold"));
    assert_eq!(world.launch("true").run().stderr, "", "a living run's check is its own");
    jail.signal(libc::SIGKILL);
    jail.wait();
    assert!(world.exists("project/.envrc"));
    assert_mentions(&world.launch("true").run().stderr, &["was killed", ".envrc"]);
    assert!(!world.exists("project/.envrc"));
}

fn a_damaged_note_of_a_killed_run_is_named_until_it_is_removed(world: &mut World) {
    for damage in [
        "truncate -s 20 $note",
        "truncate -s -3 $note",
        ": >$note",
        "echo garbage >$note",
        "sed -i s/project/prujekt/ $note",
        "rm $note; mkfifo $note",
    ] {
        let jail = ready(&mut world.launch("probe hold"));
        jail.signal(libc::SIGKILL);
        jail.wait();
        let script = format!("note=$(echo {STATE}/projects/*/duties/*); {damage}");
        world.outside(&script).run().success();
        world.launch("true").run().success();
        let stderr = world.launch("-q true").run().stderr;
        assert_mentions(&stderr, &["note is damaged", "NOT checked"]);
        world.outside(stderr.split_once("then: ").unwrap().1).run().success();
        assert_eq!(world.launch("-q true").run().stderr, "", "{damage}");
    }
}

fn a_repository_that_was_staged_between_two_runs_is_guarded(world: &mut World) {
    clone(world);
    world.output("", "true");
    as_owner(world, &format!("{TOOLS} nest inner; git -C inner config core.pager less"));
    world.probes("", &[("remove inner/.git/config", "EBUSY"), ("write inner/file", "ok")]);
    assert_mentions(&world.read("project/inner/.git/config"), &["pager"]);
}

fn a_write_grant_lifts_an_entry(world: &mut World) {
    clone(world);
    let script = "echo 1 >.envrc; git remote add fork /fork; echo 1 >.mcp.json";
    world.output("--write .envrc --write .git/config", script);
    assert!(world.exists("project/.envrc") && !world.exists("project/.mcp.json"));
    assert_mentions(&world.read("project/.git/config"), &["/fork"]);
}

fn a_user_on_a_terminal_is_asked_first(world: &mut World) {
    let mut terminal = Terminal::open(world);
    for (answer, name) in [("y\r", ".envrc"), ("\r", ".mcp.json"), ("\x03", ".exrc")] {
        terminal.enter(&format!("agent-sandbox touch {name}"));
        terminal.expect("[y/N]");
        terminal.press(answer);
        terminal.prompt();
        assert_eq!(world.exists(&format!("project/{name}")), answer == "y\r");
    }
}

fn guarded_links_and_their_targets_cannot_be_changed(world: &mut World) {
    world.write("project/shared/envrc", "");
    world.write("elsewhere/tasks.json", "");
    world.link("project/.envrc", "shared/envrc");
    world.probes("", &[("write .envrc", "EROFS")]);
    assert!(world.exists("project/.envrc"));
    world.output("", "echo trap >own; ln -sf own .envrc; ln -s /mnt/elsewhere .vscode");
    assert_eq!(as_owner(world, "readlink .envrc"), "shared/envrc");
    assert!(world.exists("project/own") && !world.exists("project/.vscode"));
    assert!(world.exists("elsewhere/tasks.json"));
}

fn always_allow_holds_in_jails_only(world: &mut World) {
    let file = ".claude/settings.local.json";
    let save = format!(
        r#"mkdir -p .claude; echo '{{"permissions":{{"allow":["Bash(make)"],"deny":[]}}}}' >{file}"#
    );
    world.output("-p claude", &save);
    assert!(!world.exists(&format!("project/{file}")));
    assert_mentions(&world.output("-p claude", "cat ~/.claude/settings.json"), &["Bash(make)"]);

    world.write(&format!("project/{file}"), "{}");
    world.output("-p claude", &save);
    assert_mentions(&world.output("-p claude", &format!("cat {file}")), &["Bash(make)"]);
    assert_eq!(world.read(&format!("project/{file}")), "{}");
}

fn secrets_in_env_files_are_masked(world: &mut World) {
    clone(world);
    world.write("project/.env", "PORT=80\nAPI_KEY=hunter2\n");
    world.write("project/sub/.env.local", "DB=pg://me:hunter2@db/\n");
    world.write("project/.env.test", "PORT=81\n");
    as_owner(
        world,
        "mv .env real; echo API_KEY= >.env; git add .env; git commit -qm env; mv real .env",
    );
    let outcome = world
        .inside("", "cat .env sub/.env.local; echo >>.env.test; git add .env; git diff --cached")
        .run();
    let marker = "secret-hidden-by-agent-sandbox";
    assert_eq!(outcome.success(), format!("PORT=80\nAPI_KEY={marker}\nDB={marker}"));
    assert_mentions(&outcome.stderr, &[".env, sub/.env.local", "--read .env"]);
    world.probes("", &[("write .env", "EROFS")]);
    assert_mentions(&world.output("--read .env", "cat .env"), &["hunter2"]);
}

fn a_mount_is_put_back_after_a_save_from_outside(world: &mut World) {
    clone(world);
    world.write("project/.env", "API_KEY=hunter2\n");
    let mut jail = ready(
        &mut world.inside("", "echo ready; while read -r line; do eval \"$line\"; echo done; done"),
    );
    let mut ask = |line: &str| {
        jail.send(format!("{line}\n"));
        jail.expect("done\n")
    };
    for _ in 0..2 {
        as_owner(world, "echo API_KEY=hunter3 >new; mv new .env; git config core.abbrev 9");
        wait_until("both are back", || {
            ask("grep -c -e project/.env -e project/.git/config /proc/self/mountinfo || true")
                == "2\n"
        });
        assert_eq!(
            ask("probe remove .git/config; cat .env"),
            "EBUSY\nAPI_KEY=secret-hidden-by-agent-sandbox\n"
        );
    }
}

fn the_listing_never_changes(world: &mut World) {
    clone(world);
    world.write("project/.env", "API_KEY=hunter2\n");
    let before = world.tree("project");
    world.output("-p claude", "true");
    let jail = ready(&mut world.launch("-p claude probe hold"));
    assert_eq!(world.tree("project"), before);
    jail.signal(libc::SIGKILL);
    jail.wait();
    assert_eq!(world.tree("project"), before);
}

fn links_out_of_the_view_are_named_and_not_granted(world: &mut World) {
    world.write("scratch/data/file", "");
    world.link("project/data", "../scratch/data");
    world.link("project/shell", "/usr/bin/env");
    let outcome = world.launch("probe read data/file").run();
    assert_eq!(outcome.success(), "ENOENT");
    assert_eq!(
        outcome.stderr,
        "agent-sandbox: data leads out of the jail's view; --read /mnt/scratch/data would show it\n"
    );
    let outcome = world.launch("--read /mnt/scratch/data probe read data/file").run();
    assert_eq!((outcome.success().as_str(), outcome.stderr.as_str()), ("ok", ""));
}

fn files_left_in_the_home_are_named(world: &mut World) {
    let message = world.inside("", "echo result >~/results.csv; touch ~/.cache-like").run().stderr;
    assert_mentions(&message, &[&STATE[1..], "home/results.csv"]);
    assert_eq!(
        world.outside(&format!("cat {}", message.lines().last().unwrap())).run().success(),
        "result"
    );
}

fn an_engines_socket_is_warned_of(world: &mut World) {
    world.mkdir("engine");
    let _listener = world.listen("/mnt/engine/docker.sock");
    assert_mentions(
        &world.launch("-q --socket /mnt/engine/docker.sock true").run().stderr,
        &["voids the jail"],
    );
}
