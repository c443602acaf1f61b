//! A guarded file that git tracks is writable, and is judged by its content at exit.

use crate::common::{Caller, Need, Run, Terminal, World};
use crate::git::{as_owner, clone};
use crate::site::{Site, assert_mentions, ready};

crate::cases![
    a_checkout_of_an_old_commit_passes_in_silence,
    a_pull_stays_and_is_named_until_it_is_accepted,
    opening_for_writing_is_no_change,
    an_uncommitted_change_is_held_and_can_be_had_back,
    an_edit_after_a_checkout_gives_way_to_the_checked_out_version,
    a_removed_file_returns,
    only_the_tracked_files_of_a_directory_are_writable,
    a_jails_commit_never_counts_as_old,
    a_work_tree_in_a_guarded_directory_makes_nothing_old,
    an_old_version_of_a_tracked_hook_passes_in_silence,
    a_version_that_returns_from_a_jails_commit_is_named,
    an_overfull_directory_gives_the_users_files_back,
    a_forged_object_does_not_make_a_version_old,
    staging_an_untracked_file_is_named,
    a_committed_link_moves_none_of_the_users_files,
    the_projects_own_rules_stay_read_only,
    read_only_can_be_chosen_and_not_lifted_by_a_project,
    a_terminal_shows_the_diff_and_asks,
    a_killed_runs_change_is_held_by_the_next,
    a_live_runs_files_are_left_to_the_last_run,
    a_run_that_starts_later_does_not_adopt_a_change,
    a_live_work_tree_inside_the_project_is_left_alone,
    launches_at_once_all_succeed: [Need::Callers(&[Caller::Ordinary])],
    another_users_file_stays: [Need::Callers(&[Caller::Root])],
    a_project_that_is_renamed_is_still_checked,
    a_hooks_path_from_a_file_outside_is_guarded,
    names_and_repositories_are_guarded_at_any_depth,
    a_renamed_directory_keeps_its_files,
    a_large_index_stays_when_memory_is_short: [Need::Callers(&[Caller::Ordinary])],
    a_work_tree_can_be_removed_and_not_redirected,
];

const TASKS: &str = ".vscode/tasks.json";

/// A clone whose `main` tracks [`TASKS`] as "one", and whose `next` has it as "two".
fn with_tracked_file(world: &World) {
    clone(world);
    as_owner(
        world,
        &format!(
            "mkdir .vscode; echo one >{TASKS}; git add .; git commit -q --amend -m one
             git switch -qc next; echo two >{TASKS}; git commit -qam two; git switch -q main
             git push -qf origin main"
        ),
    );
}

fn tasks(world: &World) -> String {
    world.read(&format!("project/{TASKS}")).trim().into()
}

/// Runs a script that must succeed, and returns what was said.
#[track_caller]
fn said(world: &World, script: &str) -> String {
    let outcome = world.inside("-q -w /mnt/remote", script).run();
    outcome.success();
    outcome.stderr
}

fn a_checkout_of_an_old_commit_passes_in_silence(world: &mut World) {
    with_tracked_file(world);
    let script = "git switch -q next; echo 2 >sub/file; git commit -qam other";
    assert_eq!(said(world, script), "");
    assert_eq!(as_owner(world, &format!("git status -s; git show HEAD:{TASKS}")), "two");
    assert_eq!(
        said(world, "git revert --no-edit HEAD~ >/dev/null; git worktree add -q in main"),
        ""
    );
    assert_eq!((said(world, "true").as_str(), tasks(world).as_str()), ("", "one"));
    assert!(world.exists(&format!("project/in/{TASKS}")));
}

fn a_pull_stays_and_is_named_until_it_is_accepted(world: &mut World) {
    with_tracked_file(world);
    as_owner(
        world,
        &format!(
            "git clone -q ../remote ../theirs; cd ../theirs; echo three | tee {TASKS} .envrc >README
             git add .; git commit -qm three; git push -q"
        ),
    );
    let pull = "git pull -q origin main";
    let outcome = world.inside("-q -w /mnt/remote --report report.json", pull).run();
    assert_mentions(&outcome.stderr, &[TASKS, "config accept /mnt/project/.envrc"]);
    assert_mentions(&world.read("project/report.json"), &[TASKS, r#""outcome":"unreviewed""#]);
    assert_eq!(as_owner(world, "git status -suno; cat README .envrc"), "three\nthree");
    assert_mentions(&said(world, "true"), &[TASKS, ".envrc"]);

    assert_mentions(&world.launch("config accept").run().stderr, &["add --yes"]);
    assert_mentions(&world.launch("config accept -y .envrc").run().success(), &["+three"]);
    let stderr = said(world, "true");
    assert!(stderr.contains(TASKS) && !stderr.contains(".envrc"), "{stderr}");
    world.launch("config accept --yes").run().success();
    assert_eq!(said(world, "git reset -q --hard HEAD~") + &said(world, pull), "");
}

fn opening_for_writing_is_no_change(world: &mut World) {
    with_tracked_file(world);
    as_owner(world, &format!("echo mine >{TASKS}"));
    assert_eq!(said(world, &format!(": >>{TASKS}; git stash -q; git stash pop -q")), "");
    assert_eq!(tasks(world), "mine");
}

fn an_uncommitted_change_is_held_and_can_be_had_back(world: &mut World) {
    with_tracked_file(world);
    as_owner(world, &format!("echo mine >{TASKS}; chmod 750 {TASKS}"));
    let about = format!("stat -c '%a %u' {TASKS}; cat {TASKS}");
    let before = as_owner(world, &about);
    let mut stderr = String::new();
    for trap in [
        "ln -sf /etc/passwd $f",
        "rm $f; mkdir $f; echo trap >$f/below",
        "mv .vscode away; echo trap >away/tasks.json; ln -s away .vscode",
        "truncate -s 1G $f",
        "echo trap >$f; git add $f; chmod 0 $f; chmod 500 .vscode",
        "echo trap >$f",
    ] {
        stderr = said(world, &format!("f={TASKS}; {trap}"));
        assert_eq!(as_owner(world, &about), before, "{trap}: {stderr}");
        as_owner(world, "git reset -q");
    }
    crate::apply::follow_advice(world, &stderr);
    assert_eq!((tasks(world).as_str(), said(world, "true").as_str()), ("trap", ""));
}

fn an_edit_after_a_checkout_gives_way_to_the_checked_out_version(world: &mut World) {
    with_tracked_file(world);
    let script = "git switch -q next; git worktree add -q in main";
    said(world, &format!("{script}; echo trap | tee {TASKS} >in/{TASKS}"));
    assert_eq!(as_owner(world, &format!("cat {TASKS} in/{TASKS}")), "two\none");
    let stderr =
        said(world, &format!("echo new >{TASKS}; git commit -qam new; echo trap >{TASKS}"));
    assert_mentions(&stderr, &["moved aside", "config accept"]);
    assert_eq!(tasks(world), "new");
}

fn a_removed_file_returns(world: &mut World) {
    with_tracked_file(world);
    assert_mentions(&said(world, "rm -r .vscode"), &["was removed"]);
    assert_eq!(tasks(world), "one");
}

fn only_the_tracked_files_of_a_directory_are_writable(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "mkdir -p .claude/hooks/own hooks; touch .claude/hooks/team hooks/pre-push; git add .
         git commit -qm hooks; git config core.hooksPath hooks; touch .claude/hooks/own/a .envrc",
    );
    world.probes(
        "",
        &[
            ("write .claude/hooks/team", "ok"),
            ("write .claude/hooks/new", "ok"),
            ("write hooks/pre-push", "ok"),
            ("write hooks/pre-commit", "ok"),
            ("write .claude/hooks/own/a", "EROFS"),
            ("write .envrc", "EROFS"),
        ],
    );
    assert_eq!(as_owner(world, "git status -s"), "?? .claude/hooks/own/\n?? .envrc");
    let lifted =
        world.inside("-w .claude/hooks", "cd .claude/hooks; echo x | tee team own/a").run();
    assert_eq!((lifted.success().as_str(), lifted.stderr.as_str()), ("x", ""));
}

fn a_jails_commit_never_counts_as_old(world: &mut World) {
    with_tracked_file(world);
    let plant = format!(
        "git switch -qc side; echo trap >{TASKS}; git commit -qam trap
         git revert --no-edit HEAD >/dev/null; git switch -q main"
    );
    assert_eq!(said(world, &plant), "");
    as_owner(world, "git merge -q side; git commit -q --allow-empty -m mine");
    said(world, &format!("git show side~:{TASKS} >{TASKS}"));
    assert_eq!(tasks(world), "one");
    as_owner(world, "git checkout -q side~");
    assert_mentions(&said(world, "true"), &[TASKS, "config accept"]);

    // Nor does one that is out of sight when its run ends.
    as_owner(world, "git switch -q main");
    let object = "o=.git/objects/$(cat .git/refs/heads/hidden | sed 's,..,&/,')";
    let plant = format!("git switch -qc hidden; echo other >{TASKS}; git commit -qam trap");
    said(world, &format!("{plant}; git switch -q main; {object}; mv $o kept"));
    said(world, &format!("{object}; mv kept $o; git show hidden:{TASKS} >{TASKS}"));
    assert_eq!(tasks(world), "one");
}

fn a_work_tree_in_a_guarded_directory_makes_nothing_old(world: &mut World) {
    clone(world);
    as_owner(world, "git config core.hooksPath hooks");
    let plant = "git switch -qc side; echo trap | tee tasks.json >pre-push; git add .
        git commit -qm side; git switch -q main";
    said(world, plant);
    for (dir, name, runs) in [(".vscode", "tasks.json", 2), ("hooks", "pre-push", 1)] {
        let path = format!("{dir}/{name}");
        let script = format!(
            "mkdir -p {dir}; test -e {dir}/.git || echo 'gitdir: ../.git' >{dir}/.git; echo trap >{path}"
        );
        // A second run finds the work tree there at its start.
        for _ in 0..runs {
            assert_mentions(&said(world, &script), &[&path, "moved aside"]);
            assert!(!world.exists(&format!("project/{path}")), "{path}");
        }
    }
}

fn an_old_version_of_a_tracked_hook_passes_in_silence(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "mkdir hooks; echo one >hooks/pre-push; git add .; git commit -qm one; git branch old
         echo two >hooks/pre-push; git commit -qam two; git config core.hooksPath hooks",
    );
    assert_eq!(said(world, "git switch -q old; git worktree add -q in main"), "");
}

fn a_version_that_returns_from_a_jails_commit_is_named(world: &mut World) {
    clone(world);
    let script = r"echo trap >.envrc; git add .envrc; git commit -qm trap; echo other >.envrc
        git cat-file commit HEAD | sed '/^parent /s/[0-9a-f]\{8\}$/00000000/' |
            git hash-object -w -t commit --stdin >.git/refs/heads/new.lock
        mv .git/refs/heads/new.lock .git/refs/heads/broken";
    let accept = "config accept /mnt/project/.envrc";
    assert_mentions(&said(world, script), &["moved aside", accept]);
    assert_eq!(world.read("project/.envrc"), "trap\n");
    assert_mentions(&said(world, "true"), &[accept]);
}

fn an_overfull_directory_gives_the_users_files_back(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "mkdir -p .devcontainer/a; cd .devcontainer; echo one | tee devcontainer.json >a/b
         git add .; git commit -qm one; echo mine >devcontainer.json",
    );
    let fill = "cd .devcontainer; seq 5100 | xargs touch";
    let assert_restored = |stderr: &str| {
        assert_mentions(stderr, &[".devcontainer", "moved aside"]);
        let found = as_owner(world, "cd .devcontainer; ls; cat devcontainer.json a/b");
        assert_eq!(found, "a\ndevcontainer.json\nmine\none");
        assert_eq!(said(world, "true"), "");
    };
    assert_restored(&said(world, fill));
    assert_restored(&said(world, &format!("{fill}; echo trap >a/b; git commit -qm trap a/b")));

    // The same holds when another run decides.
    let last = ready(&mut world.inside("-q", "echo ready; cat"));
    said(world, fill);
    assert_restored(&last.finish().stderr);
}

fn a_forged_object_does_not_make_a_version_old(world: &mut World) {
    with_tracked_file(world);
    let script = format!(
        "file() {{ echo .git/objects/$(git rev-parse $1 | sed 's,..,&/,'); }}
         echo trap >{TASKS}; git add {TASKS}
         cp -f $(file $(git write-tree):.vscode) $(file next:.vscode); git show next:{TASKS}"
    );
    let outcome = world.inside("-q", &script).run();
    assert_eq!((outcome.success().as_str(), tasks(world).as_str()), ("trap", "one"));
}

fn staging_an_untracked_file_is_named(world: &mut World) {
    clone(world);
    as_owner(world, "echo mine >.envrc");
    assert_mentions(&said(world, "git add .envrc"), &["git tracks /mnt/project/.envrc now"]);
    said(world, "echo trap >.envrc");
    assert_eq!(world.read("project/.envrc"), "mine\n");
}

fn a_committed_link_moves_none_of_the_users_files(world: &mut World) {
    clone(world);
    as_owner(world, "echo mine >notes");
    let stderr = said(world, "ln -s notes .envrc; git add .envrc; git commit -qm link");
    assert_mentions(&stderr, &["accept /mnt/project/.envrc", "accept /mnt/project/notes"]);
    assert_eq!(world.read("project/notes"), "mine\n");
}

fn the_projects_own_rules_stay_read_only(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "echo 'files.hide = \"key\"' >.agent-sandbox.toml; git add .; git commit -qm x",
    );
    world.probes("", &[("write .agent-sandbox.toml", "EROFS")]);
}

fn read_only_can_be_chosen_and_not_lifted_by_a_project(world: &mut World) {
    with_tracked_file(world);
    let write = format!("write {TASKS}");
    for (user, project, answer) in [
        ("writable", "writable", "ok"),
        ("writable", "read-only", "EROFS"),
        ("read-only", "writable", "EROFS"),
    ] {
        world.config(&format!("guard.tracked = '{user}'"));
        world.write("project/.agent-sandbox.toml", format!("guard.tracked = '{project}'"));
        world.probes("", &[(&write, answer)]);
        let explained = world.launch(&format!("explain --path {TASKS}")).run().stdout;
        assert_mentions(&explained, &[if answer == "ok" { "judged" } else { "read-only" }]);
    }
}

fn a_terminal_shows_the_diff_and_asks(world: &mut World) {
    with_tracked_file(world);
    world.script("project/edit", &format!("printf \"$1\\033[8m\\n\" >{TASKS}; $2"));
    let mut terminal = Terminal::open(world);
    let commit = "'git -c user.name=a -c user.email=a@b commit -qam x'";
    for (word, then, answer, expected) in [
        ("held", "", "\r", "one"),
        ("kept", "", "y\r", "kept"),
        ("refused", commit, "n\r", "kept"),
        ("later", commit, "\r", "later"),
    ] {
        terminal.enter(&format!("agent-sandbox ./edit {word} {then}"));
        terminal.expect(&format!("+{word}\\u{{1b}}[8m"));
        terminal.expect("[y/");
        terminal.press(answer);
        terminal.prompt();
        assert!(tasks(world).starts_with(expected), "{word}: {}", tasks(world));
    }
}

fn a_killed_runs_change_is_held_by_the_next(world: &mut World) {
    with_tracked_file(world);
    as_owner(world, &format!("echo mine >{TASKS}"));
    let script = format!("echo new >.envrc; git add .envrc; git commit -qm x; echo trap >{TASKS}");
    let jail = ready(&mut world.inside("", &format!("{script}; probe hold")));
    jail.signal(libc::SIGKILL);
    jail.wait();
    assert_mentions(
        &said(world, "true"),
        &["was killed", "moved aside", "accept /mnt/project/.envrc"],
    );
    assert_eq!((tasks(world).as_str(), world.exists("project/.envrc")), ("mine", true));
}

fn a_live_runs_files_are_left_to_the_last_run(world: &mut World) {
    with_tracked_file(world);
    let first = ready(&mut world.inside("-q", "echo ready; cat"));
    let second = ready(&mut world.inside("-q", &format!("echo draft >{TASKS}; echo ready; cat")));
    assert_mentions(&first.finish().stderr, &[TASKS, "another run may own it"]);
    assert_eq!(tasks(world), "draft");
    assert_mentions(&second.finish().stderr, &[TASKS, "moved aside"]);
    assert_eq!((tasks(world).as_str(), said(world, "true").as_str()), ("one", ""));
}

fn a_run_that_starts_later_does_not_adopt_a_change(world: &mut World) {
    with_tracked_file(world);
    as_owner(world, &format!("echo mine >{TASKS}"));
    let script = format!("echo trap | tee .envrc >{TASKS}; echo ready; cat");
    let first = ready(&mut world.inside("-q", &script));
    let second = ready(&mut world.inside("-q", "echo ready; cat"));
    first.finish();
    assert_mentions(&second.finish().stderr, &[TASKS, ".envrc"]);
    assert_eq!((tasks(world).as_str(), world.exists("project/.envrc")), ("mine", false));
}

fn a_live_work_tree_inside_the_project_is_left_alone(world: &mut World) {
    with_tracked_file(world);
    let outer = ready(&mut world.inside("-q", "echo ready; cat"));
    as_owner(world, "git worktree add -q .claude/worktrees/a next");
    let script =
        "cd .claude/worktrees/a; exec $JAIL -q sh -c 'echo draft >.envrc; echo ready; cat'";
    let inner = ready(&mut world.outside(script));
    let stderr = outer.finish().stderr;
    assert!(stderr.contains("another run may own it") && !stderr.contains(TASKS), "{stderr}");
    assert_eq!(as_owner(world, "git -C .claude/worktrees/a status -s"), "?? .envrc");
    assert_mentions(&inner.finish().stderr, &[".envrc appeared", "moved aside"]);
}

fn launches_at_once_all_succeed(world: &mut World) {
    let runs = Vec::from_iter((0..30).map(|_| world.inside("-q", "echo {} >.mcp.json").start()));
    for run in runs {
        run.finish().success();
    }
    assert!(!world.exists("project/.mcp.json"));
}

fn another_users_file_stays(world: &mut World) {
    let jail = ready(&mut world.inside("-q", "echo ready; cat; touch .exrc"));
    let save = "touch .envrc .mcp.json; chmod 644 .envrc; chmod 666 .mcp.json; chown 4711 .envrc .mcp.json";
    world.outside(save).run().success();
    let stderr = jail.finish().stderr;
    assert!(!stderr.contains(".envrc") && stderr.contains("others can write it"), "{stderr}");
    assert_eq!(world.tree("project"), [".envrc", ".mcp.json"]);
}

fn a_project_that_is_renamed_is_still_checked(world: &mut World) {
    with_tracked_file(world);
    let script = format!(
        "echo ready; cat; echo trap | tee .envrc >{TASKS}
         echo . >.git/commondir; while [ -e .git/commondir ]; do sleep 0.01; done"
    );
    let jail = ready(&mut world.inside("-q", &script));
    as_owner(world, "mv /mnt/project /mnt/renamed; mkdir /mnt/project");
    assert_mentions(&jail.finish().stderr, &["/mnt/renamed/.envrc appeared", "commondir"]);
    assert_eq!(as_owner(world, "cd ../renamed; git status -s; git remote"), "origin");
    assert_eq!(world.outside("cd ../renamed; $JAIL -q true").run().stderr, "");
}

fn a_hooks_path_from_a_file_outside_is_guarded(world: &mut World) {
    clone(world);
    as_owner(world, "git config -f ../team core.hooksPath own; git config include.path /mnt/team");
    said(world, "mkdir own; echo trap >own/pre-commit");
    assert!(!world.exists("project/own/pre-commit"));
}

fn names_and_repositories_are_guarded_at_any_depth(world: &mut World) {
    clone(world);
    as_owner(world, "mkdir -p a/b/c; touch a/b/c/mise.local.toml; git init -q a/b/repo");
    world.probes("", &[("write a/b/c/mise.local.toml", "EROFS"), ("write a/b/c/other", "ok")]);
    let traps = ["a/b/.claude/settings.json", "x/y/z/.envrc", "a/new/.git/hooks/pre-commit"];
    let plant =
        traps.map(|path| format!("mkdir -p $(dirname {path}); echo trap >{path}")).join(";");
    let package = "mkdir -p node_modules/p; touch node_modules/p/.envrc";
    let hook = "echo trap >a/b/repo/.git/hooks/pre-push || true";
    for end in ["true", "exec sleep 600"] {
        let script = format!("{package}; {plant}; {hook}; echo '*' >a/.gitignore; chmod 0 x/y");
        let jail = ready(&mut world.inside("-q", &format!("{script}; echo ready; {end}")));
        if end != "true" {
            jail.signal(libc::SIGKILL);
        }
        jail.wait();
        said(world, "true");
        as_owner(world, "chmod 755 x/y");
        for path in traps.iter().chain(&["a/b/repo/.git/hooks/pre-push"]) {
            assert!(!world.exists(&format!("project/{path}")), "{end}: {path}");
        }
        as_owner(world, "rm -r a/new");
    }
    assert!(world.exists("project/node_modules/p/.envrc"));
}

fn a_renamed_directory_keeps_its_files(world: &mut World) {
    clone(world);
    as_owner(world, "echo mine >sub/.envrc; git add .; git commit -qm x; sleep 0.1");
    assert_mentions(&said(world, "git mv sub pkg"), &["pkg/.envrc", "it stays"]);
    assert!(world.exists("project/pkg/.envrc") && !world.exists("project/sub"));
}

fn a_work_tree_can_be_removed_and_not_redirected(world: &mut World) {
    with_tracked_file(world);
    as_owner(world, "git worktree add -q trees/a next");
    for pointer in ["trees/a/.git", ".git/worktrees/a/commondir"] {
        let script = format!(
            "cp {pointer} /tmp/old; echo other >{pointer}
             until cmp -s {pointer} /tmp/old; do sleep 0.01; done"
        );
        assert_mentions(&said(world, &script), &[pointer, "the earlier version is back"]);
    }
    assert_eq!(said(world, "git worktree remove trees/a"), "");
    assert!(!world.exists("project/trees/a") && !world.exists("project/.git/worktrees/a"));
}

fn a_large_index_stays_when_memory_is_short(world: &mut World) {
    with_tracked_file(world);
    // An optional extension of 192 MiB takes the place of the checksum.
    let grow = r"truncate -s -20 .git/index; printf 'ZZZZ\014\0\0\0' >>.git/index
        truncate -s +201326612 .git/index";
    let outcome =
        world.outside("ulimit -v 150000; $JAIL -q sh -ec \"$1\"").args(["sh", grow]).run();
    assert_eq!((outcome.success().as_str(), outcome.stderr.as_str()), ("", ""));
    assert!(world.exists("project/.git/index"));
}
