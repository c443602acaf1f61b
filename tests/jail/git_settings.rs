//! A repository's settings and hooks are private and writable, and nothing in them runs outside.

use crate::common::{Caller, Need, Run, Running, Terminal, World, wait_until};
use crate::git::{as_owner, clone};
use crate::site::{STATE, Site, assert_mentions, ready};

crate::cases![
    commands_that_write_settings_leave_what_they_do_outside,
    carrying_back_keeps_comments_and_secrets,
    other_settings_hold_in_jails_only_and_are_said_once,
    changes_cross_in_both_directions_during_a_run,
    changes_on_both_sides_are_merged_between_runs,
    carrying_back_never_uncovers_the_real_file,
    a_locked_file_is_left_alone_until_the_next_run,
    an_address_is_named_after_a_killed_run,
    jails_at_once_lose_no_setting,
    submodules_and_work_trees_have_private_settings,
    a_submodules_remote_is_removed_in_jails_only,
    only_so_many_removed_remotes_are_carried_back,
    no_remote_stays_removed_among_too_many_work_trees,
    a_sparse_checkout_holds_outside,
    a_partial_clone_made_inside_keeps_its_settings,
    a_rule_of_the_users_keeps_settings_and_hooks_read_only,
    no_setting_from_a_jail_runs_outside: [Need::Callers(&[Caller::Ordinary])],
    a_copy_that_is_no_settings_file_is_made_anew,
    hooks_hold_in_jails_only_and_the_users_arrive,
    a_hooks_directory_that_is_replaced_outside_stays_private,
    huskys_directory_is_private_from_its_first_install,
    a_hooks_path_from_an_outer_include_is_private,
    a_user_on_a_terminal_can_accept_settings_and_hooks: [Need::Callers(&[Caller::Ordinary])],
];

/// `hook DIR WORD` writes a hook that prints `WORD`.
const HOOK: &str = r#"hook() { mkdir -p $1; printf '#!/bin/sh\necho %s\n' "$2" >$1/pre-commit; chmod +x $1/pre-commit; }"#;
const COMMIT: &str = "git commit -q --allow-empty -m x 2>&1";

/// A jail that runs each line that [`ask`] sends it.
fn shell(world: &World) -> Running {
    let script = "echo ready; while read -r line; do eval \"$line\" || true; echo done; done";
    ready(&mut world.inside("", script))
}

fn ask(jail: &mut Running, line: &str) -> String {
    jail.send(format!("{line}\n"));
    jail.expect("done\n").trim_end().into()
}

fn outside(world: &World, key: &str) -> String {
    as_owner(world, &format!("git config --local --get-all {key} || true"))
}

fn commands_that_write_settings_leave_what_they_do_outside(world: &mut World) {
    let script = "git switch -qc mine; git push -qu origin mine; git switch -q --track origin/topic
        git branch -m mine ours; git remote add fork https://example.org/fork.git
        git remote add old git@example.org:a/b.git; git remote rename old new; git remote remove fork
        git config pull.rebase true; git config user.name 'A. N. Other'; git pull -q";
    let settings = "git config --local --list | sort; stat -c %U:%a .git/config; ls .git";
    let mut plain = World::new(world.caller);
    plain.settle(&[]);
    clone(&plain);
    as_owner(&plain, script);
    clone(world);
    let outcome = world.inside("-w /mnt/remote", script).run();
    outcome.success();
    assert_eq!(as_owner(world, settings), as_owner(&plain, settings));
    assert_mentions(&outcome.stderr, &["remote.new.url is now git@example.org:a/b.git"]);
    assert!(!outcome.stderr.contains("jails only"), "{outcome:?}");
    // Without `-q`, the new remote brings advice if the system's settings name a credential helper.
    assert_eq!(world.launch("-q true").run().stderr, "");
}

fn carrying_back_keeps_comments_and_secrets(world: &mut World) {
    clone(world);
    let own = "# hunter2\n[remote \"fork\"]\n  url=https://me:hunter2@example.org/f ; mine\n[credential]\n\thelper = hunter2\n";
    let before = world.read("project/.git/config") + own;
    world.write("project/.git/config", &before);
    let script =
        "cat .git/config; git config pull.ff only; git remote set-url fork https://example.org/g";
    let outcome = world.inside("", script).run();
    assert!(!(outcome.success() + &outcome.stderr).contains("hunter2"), "{outcome:?}");
    assert_eq!(world.read("project/.git/config"), before + "[pull]\n\tff = only\n");
    assert_mentions(&outcome.stderr, &["jails only", "remote.fork.url"]);
}

fn other_settings_hold_in_jails_only_and_are_said_once(world: &mut World) {
    clone(world);
    let stderr = world.inside("-q", "git config alias.hi \"!echo it's\\\\'\"").run().stderr;
    assert_eq!(outside(world, "alias.hi"), "");
    let again = world.launch("git config alias.hi").run();
    assert_eq!(again.stderr, "");
    as_owner(world, stderr.lines().last().unwrap());
    assert_eq!(outside(world, "alias.hi"), again.success());
    assert_eq!(world.launch("true").run().stderr, "");
}

fn changes_cross_in_both_directions_during_a_run(world: &mut World) {
    clone(world);
    let mut jail = shell(world);
    for turn in ["7", "8"] {
        ask(&mut jail, &format!("git config core.pager own{turn}; git config core.abbrev {turn}"));
        wait_until("it is carried back", || outside(world, "core.abbrev") == turn);
        wait_until("the lock is gone", || !world.exists("project/.git/config.lock"));
        as_owner(world, &format!("git config core.editor ed{turn}; git config my.token hunter2"));
        wait_until("it arrives", || {
            ask(&mut jail, "test -L .git/config && git config core.editor") == format!("ed{turn}")
        });
        assert_eq!(
            ask(&mut jail, "git config my.token; git config core.pager"),
            format!("own{turn}")
        );
    }
    assert_eq!(outside(world, "core.pager"), "");
    assert_mentions(&jail.finish().stderr, &["set in the real", "core.editor"]);
}

fn changes_on_both_sides_are_merged_between_runs(world: &mut World) {
    clone(world);
    as_owner(world, "git config a.gone 1; git config a.list 1");
    world.output("", "git config a.own 1; git config a.both inside; git config --add a.list 2");
    as_owner(
        world,
        "git config --unset a.gone; git config a.both outside; git config --add a.list 3",
    );
    let outcome = world.inside("", "git config --get-regexp '^a\\.' | sort").run();
    assert_eq!(outcome.success(), "a.both outside\na.list 1\na.list 2\na.list 3\na.own 1");
    assert_mentions(&outcome.stderr, &["a.both changed outside too", "inside"]);
    assert_eq!(outside(world, "a.list"), "1\n3");
}

/// If carrying back replaced the real file, the jail could choose when its mount falls off.
fn carrying_back_never_uncovers_the_real_file(world: &mut World) {
    clone(world);
    as_owner(world, "ln .git/config /mnt/second-name");
    let stderr = world.launch("git config core.abbrev 9").run().stderr;
    assert_mentions(&stderr, &["second name"]);
    let inode = as_owner(world, "rm /mnt/second-name; stat -c %i .git/config");
    let script = "probe remove .git/config; touch new; mv new .git/config 2>/dev/null || echo busy";
    assert_eq!(world.output("", script), "EBUSY\nbusy");
    assert_eq!(outside(world, "core.abbrev"), "9");
    assert_eq!(as_owner(world, "stat -c %i .git/config"), inode);
}

fn a_locked_file_is_left_alone_until_the_next_run(world: &mut World) {
    clone(world);
    world.write("victim", "mine");
    let script = "ln -s /mnt/victim .git/config.lock; git config pull.ff only";
    assert_mentions(&world.inside("", script).run().stderr, &["is locked", "config.lock"]);
    assert_eq!((world.read("victim").as_str(), outside(world, "pull.ff").as_str()), ("mine", ""));
    as_owner(world, "rm .git/config.lock");
    world.output("", "true");
    assert_eq!(outside(world, "pull.ff"), "only");
}

fn an_address_is_named_after_a_killed_run(world: &mut World) {
    clone(world);
    let mut jail = shell(world);
    ask(&mut jail, "git remote set-url origin https://example.org/a");
    wait_until("it is carried back", || {
        outside(world, "remote.origin.url").ends_with("/a")
            && !world.exists("project/.git/config.lock")
    });
    ask(&mut jail, "touch .git/config.lock; git remote add fork https://example.org/b");
    jail.signal(libc::SIGKILL);
    jail.wait();
    as_owner(world, "rm .git/config.lock");
    assert_mentions(&world.launch("-q true").run().stderr, &["example.org/a", "example.org/b"]);
    assert_eq!(outside(world, "remote.fork.url"), "https://example.org/b");
}

fn jails_at_once_lose_no_setting(world: &mut World) {
    clone(world);
    // As outside, git gives up at once on a lock that another git holds.
    let script = |n| format!("until git config branch.b{n}.rebase true 2>/dev/null; do :; done");
    let jails = Vec::from_iter((0..8).map(|n| world.inside("", &script(n)).start()));
    for jail in jails {
        let outcome = jail.finish();
        assert_eq!((outcome.success(), outcome.stderr), Default::default());
    }
    assert_eq!(as_owner(world, "git config --get-regexp 'rebase$' | wc -l"), "8");
}

fn submodules_and_work_trees_have_private_settings(world: &mut World) {
    clone(world);
    world.output("", "true");
    as_owner(
        world,
        "git submodule -q add /mnt/remote part; git submodule -q add /mnt/remote fresh; git commit -qm x
         git submodule -q deinit fresh; rm -rf .git/modules/fresh; git -C part config my.token hunter2
         git config extensions.worktreeConfig true; git worktree add -q side
         git -C side config --worktree core.abbrev 9",
    );
    let script = format!(
        "{HOOK}; git submodule -q update --init; hook .git/modules/part/hooks own; cat .git/modules/part/config
         git -C part config pull.ff only; git -C part config core.pager own
         git -C side config --worktree core.abbrev 8; git -C side config --worktree core.pager own"
    );
    assert!(!world.output("-r /mnt/remote", &script).contains("hunter2"));
    let check = format!(
        "git config submodule.fresh.url; git -C fresh log --format=%s; git -C side config core.abbrev
         git -C side config core.pager || true; cd part; git config --get-regexp 'pull|token|pager'; {COMMIT}"
    );
    assert_eq!(as_owner(world, &check), "/mnt/remote\none\n8\nmy.token hunter2\npull.ff only");
}

fn a_submodules_remote_is_removed_in_jails_only(world: &mut World) {
    clone(world);
    as_owner(world, "git submodule -q add /mnt/remote part; git commit -qm x");
    let outcome = world.launch("git -C part config --unset remote.origin.url").run();
    world.output("", &format!("{TRAP_TOOLS} cd part; bare origin"));
    as_owner(world, "git -C part push -q origin HEAD:refs/heads/new");
    assert!(!world.exists("sprung"));
    assert_eq!(as_owner(world, "git -C /mnt/remote log --format=%s new"), "one");
    assert_mentions(&outcome.stderr, &["jails only", "--unset-all remote.origin.url"]);
}

fn only_so_many_removed_remotes_are_carried_back(world: &mut World) {
    clone(world);
    as_owner(world, "for n in $(seq 103); do git config remote.r$n.url /mnt/remote; done");
    let script = "for n in $(seq 103); do git config --unset remote.r$n.url; done";
    let outcome = world.inside("", script).run();
    assert_eq!(as_owner(world, "git remote | grep -c ^r || true"), "3");
    assert_mentions(&outcome.stderr, &["jails only"]);
}

fn no_remote_stays_removed_among_too_many_work_trees(world: &mut World) {
    clone(world);
    as_owner(world, "git remote add fork /mnt/remote");
    world.output("", "git remote remove fork");
    assert_eq!(as_owner(world, "git remote"), "origin");
    as_owner(world, "mkdir .git/worktrees; cd .git/worktrees; mkdir $(seq 51)");
    let outcome = world.launch("git remote remove origin").run();
    assert_eq!(as_owner(world, "git remote"), "fork\norigin");
    assert_mentions(&outcome.stderr, &["remote.fork.url is back", "jails only"]);
}

fn a_sparse_checkout_holds_outside(world: &mut World) {
    clone(world);
    let outcome = world.launch("git sparse-checkout set other").run();
    assert_eq!((outcome.success(), outcome.stderr), Default::default());
    assert_eq!(as_owner(world, "git sparse-checkout list; git status -s; ls"), "other");
}

fn a_partial_clone_made_inside_keeps_its_settings(world: &mut World) {
    clone(world);
    as_owner(world, "rm -rf .git sub; git -C /mnt/remote config uploadpack.allowFilter true");
    world.output("-r /mnt/remote", "git clone -q --filter=blob:none file:///mnt/remote .");
    assert_eq!(outside(world, "remote.origin.promisor"), "true");
}

fn a_rule_of_the_users_keeps_settings_and_hooks_read_only(world: &mut World) {
    clone(world);
    world.write("project/.git/hooks/notes", "hunter2");
    let both = |answer| [("write .git/config", answer), ("write .git/hooks/new", answer)];
    for options in
        ["--read .git", "--protect .git", "--protect .git/config --hide .git/hooks/notes"]
    {
        world.probes(options, &both("EROFS"));
    }
    world.probes("--nested", &[("write .git/config", "EROFS"), ("write .git/hooks/new", "ok")]);
    world.probes("", &both("ok"));
    assert_eq!(world.output("--hide .git/hooks/notes", "cat .git/hooks/notes || true"), "");
}

/// Each is a set-up outside, a script that lays a trap, and what the user then runs outside.
#[rustfmt::skip]
const TRAPS: &[(&str, &str, &str)] = &[
    ("git config protocol.ext.allow always", "git remote set-url origin 'ext::touch /mnt/sprung'", "git fetch"),
    ("git config protocol.ext.allow always", "git config branch.main.remote 'ext::touch /mnt/sprung'", "git fetch"),
    ("", "run git-remote-x; git remote set-url origin x://example.org/a", "PATH=$PATH:$PWD git fetch"),
    ("", "git config core.sshCommand 'touch /mnt/sprung #'; git remote set-url origin git@localhost:a", "git fetch"),
    ("", "git config remote.origin.uploadpack 'touch /mnt/sprung #'", "git fetch"),
    ("", "bare evil; git remote set-url origin /mnt/project/evil", "git push origin main"),
    ("", "bare evil; git remote set-url --push origin evil", "git push origin main"),
    ("", "bare evil; git config remote.pushDefault evil", "git -c push.default=current push"),
    ("", "bare origin; git remote remove origin", "git push origin main"),
    ("", "git remote remove origin; AND THEN bare origin", "git push origin main"),
    // A git that fetches by itself leaves a pack with this ending.
    ("git -C /mnt/remote config uploadpack.allowFilter true",
     "git config remote.origin.promisor true; rm .git/objects/$(git rev-parse HEAD:sub/file | sed 's,..,&/,')",
     "git show HEAD:sub/file; ls .git/objects/pack/*.promisor && touch /mnt/sprung"),
    ("", "git config extensions.worktreeConfig true; arm .git/config.worktree", "git status"),
    ("", "bare evil; git config extensions.worktreeConfig true; git config --worktree remote.origin.pushurl evil", "git push origin main"),
    ("git config extensions.worktreeConfig true", "bare evil; git config --worktree remote.origin.pushurl evil", "git push origin main"),
    ("git worktree add -q side", "git config extensions.worktreeConfig true; arm .git/worktrees/side/config.worktree", "git -C side status"),
    ("git submodule -q add /mnt/remote part; git commit -qm x; git -C part commit -q --allow-empty -m y",
     "git config submodule.part.update '!touch /mnt/sprung #'", "git submodule update"),
    ("", "arm team; git config include.path ../team", "git status"),
    ("", "arm team; git config includeIf.onbranch:main.path ../team", "git status"),
    ("", "run own/pre-commit; git config core.hooksPath own", "git commit --allow-empty -m x"),
    ("", "git config alias.st '!touch /mnt/sprung'", "git st"),
    ("", "touch sprung; git add sprung; git commit -qm x; git config core.worktree /mnt", "git reset --hard"),
    ("", r#"printf '[user]name = x\n[CORE] FSMonitor = "touch /mnt/sprung #"\n' >>.git/config"#, "git status"),
    ("", "arm team; cat team >>.git/config; head -c 2000000 /dev/zero | tr '\\0' '\\n' >>.git/config", "git status"),
    ("", "arm team; ln -sf $PWD/team $(readlink -f .git/config)", "git status"),
    ("", "run .husky/_/pre-commit; echo '*' >.husky/_/.gitignore; git config core.hooksPath .husky/_", "git commit --allow-empty -m x"),
    ("git config core.hooksPath .husky/_", "run .husky/_/pre-commit; echo '*' >.husky/_/.gitignore", "git commit --allow-empty -m x"),
];
const TRAP_TOOLS: &str = r#"
    arm() { git config -f "$1" core.fsmonitor 'touch /mnt/sprung #'; }
    run() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\ntouch /mnt/sprung\n' >"$1"; chmod +x "$1"; }
    bare() { git init -q --bare "$1"; run "$1/hooks/pre-receive"; }
"#;

fn no_setting_from_a_jail_runs_outside(world: &mut World) {
    for (set_up, trap, work) in TRAPS {
        let is_sprung = |is_jailed: bool| {
            let mut world = World::new(world.caller);
            world.settle(&[]);
            clone(&world);
            as_owner(&world, set_up);
            // Each part is a run of its own.
            for part in trap.split("; AND THEN ") {
                let script = format!("{TRAP_TOOLS} {part}");
                if is_jailed {
                    world.output("", &script)
                } else {
                    as_owner(&world, &script)
                };
            }
            as_owner(&world, &format!("set +e; {work}; true"));
            world.exists("sprung")
        };
        assert!(is_sprung(false), "without a jail this does nothing: {trap}");
        assert!(!is_sprung(true), "{set_up}; {trap}");
    }
    // git itself refuses or escapes these, and an older one or another parser might not.
    clone(world);
    let before = world.read("project/.git/config");
    let script = r#"key=$(printf 'x\n[core]\nfsmonitor = y'); git config user.name "$key"
        git config user.email "$(printf 'x\r[core]fsmonitor=y')"; git config 'branch.a"][core]fsmonitor=y;.rebase' true
        git config branch.main.description "$(printf %1100s x)"; git config -- branch.main.remote -oProxyCommand=x
        git config remote.a.url ssh://-oProxyCommand=x/a; git config remote.--upload-pack.url https://example.org/a
        git config remote.origin.mirror true; git config remote.origin.push '+refs/*:refs/*'"#;
    world.output("", script);
    assert_eq!(world.read("project/.git/config"), before);
}

fn a_copy_that_is_no_settings_file_is_made_anew(world: &mut World) {
    clone(world);
    world.write("victim", "[user]\nname = hunter2\n");
    let before = world.read("project/.git/config");
    for damage in [
        "ln -sf /mnt/victim $copy",
        "rm $copy; mkfifo $copy",
        "rm $copy; mkdir $copy",
        "truncate -s 1G $copy",
        "echo '[broken' >>$copy",
    ] {
        let outcome = world.inside("", &format!("copy=$(readlink .git/config); {damage}")).run();
        assert_mentions(&outcome.stderr, &["made anew"]);
        assert_eq!(world.output("", "git remote; git config user.name"), "origin\nTester");
    }
    world.output("", "rm $(readlink .git/config)");
    world
        .outside(&format!("for it in {STATE}/projects/*/git/*/ledger*; do echo x >$it; done"))
        .run()
        .success();
    assert_eq!(world.output("", "git remote"), "origin");
    assert_eq!(world.read("project/.git/config"), before);
    assert_eq!(world.read("victim"), "[user]\nname = hunter2\n");
}

fn hooks_hold_in_jails_only_and_the_users_arrive(world: &mut World) {
    clone(world);
    let outcome = world.inside("-q", &format!("{HOOK}; hook .git/hooks inner; {COMMIT}")).run();
    assert_eq!(outcome.success(), "inner");
    assert_mentions(&outcome.stderr, &["pre-commit", "jails only"]);
    assert_eq!(as_owner(world, COMMIT), "");
    let again = world.inside("", COMMIT).run();
    assert_eq!((again.success().as_str(), again.stderr.as_str()), ("inner", ""));

    let mut jail = shell(world);
    as_owner(world, &format!("{HOOK}; hook .git/hooks outer"));
    wait_until("the hook arrives", || ask(&mut jail, COMMIT) == "outer");
    assert_eq!(ask(&mut jail, ".git/hooks/pre-commit.from-jail; rm .git/hooks/*-jail"), "inner");
    jail.finish();
    as_owner(world, &format!("{HOOK}; hook s linked; ln -sf ../../s/pre-commit .git/hooks/"));
    assert_eq!(world.output("", COMMIT), "linked");
    as_owner(world, "rm .git/hooks/pre-commit");
    assert_eq!(world.output("", COMMIT), "");
    let stderr = world.inside("-q", "echo git lfs pre-push >.git/hooks/pre-push").run().stderr;
    assert_mentions(&stderr, &["run `git lfs install` outside"]);
}

fn a_hooks_directory_that_is_replaced_outside_stays_private(world: &mut World) {
    clone(world);
    let mut jail = shell(world);
    as_owner(world, &format!("{HOOK}; hook new outer; rm -r .git/hooks; mv new .git/hooks"));
    wait_until("the mount is back", || {
        ask(&mut jail, &format!("grep -q project/.git/hooks /proc/self/mountinfo && {COMMIT}"))
            == "outer"
    });
    assert_eq!(ask(&mut jail, &format!("{HOOK}; hook .git/hooks inner; {COMMIT}")), "inner");
    assert_eq!(as_owner(world, COMMIT), "outer");
}

fn huskys_directory_is_private_from_its_first_install(world: &mut World) {
    clone(world);
    as_owner(world, &format!("{HOOK}; hook .husky tracked; git add .; git commit -qm husky"));
    let install = |word| {
        format!(
            "{HOOK}; hook .husky/_ {word}; echo '*' >.husky/_/.gitignore; git config core.hooksPath .husky/_"
        )
    };
    for word in ["first", "second"] {
        assert_mentions(
            &world.inside("", &install(word)).run().stderr,
            &["core.hookspath", "pre-commit"],
        );
        assert_eq!(world.output("", COMMIT), word);
        assert_eq!(as_owner(world, &format!("ls -A .husky/_; git status -s; {COMMIT}")), "");
        world.output("", "git config --unset core.hooksPath");
    }
    as_owner(world, &install("outer"));
    assert_eq!(world.output("", COMMIT), "outer");
}

fn a_hooks_path_from_an_outer_include_is_private(world: &mut World) {
    clone(world);
    world.write("team.inc", "[core]\nhooksPath = own\n");
    as_owner(world, &format!("{HOOK}; hook own outer; git config include.path /mnt/team.inc"));
    let script = format!("{HOOK}; hook own inner; {COMMIT}");
    assert_eq!(world.output("-r /mnt/team.inc", &script), "inner");
    assert_eq!(as_owner(world, COMMIT), "outer");
}

fn a_user_on_a_terminal_can_accept_settings_and_hooks(world: &mut World) {
    clone(world);
    let mut terminal = Terminal::open(world);
    for (word, answer, expected) in [("one", "\r", ""), ("two", "y\r", "two")] {
        world.script(
            "project/change",
            &format!("{HOOK}; hook .git/hooks {word}; git config core.pager {word}"),
        );
        terminal.enter("agent-sandbox ./change");
        for shown in [format!("core.pager = {word}"), format!("| echo {word}")] {
            assert_mentions(&terminal.expect("[y/N]"), &[&shown]);
            terminal.press(answer);
        }
        terminal.prompt();
        assert_eq!([outside(world, "core.pager"), as_owner(world, COMMIT)], [expected; 2]);
    }
}
