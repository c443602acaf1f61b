//! A draft lies at its project's path, works as the project does, and lets nothing through to it.

use std::{fs, os::unix::fs::MetadataExt};

use crate::common::{Caller, Need, Run, World};
use crate::git::{as_owner, clone};
use crate::site::{STATE, Site, assert_mentions, ready};

crate::cases![
    a_draft_is_a_faithful_copy_and_is_resumed_by_name,
    nothing_that_a_draft_does_reaches_the_project,
    no_grant_or_other_name_leads_past_a_draft,
    a_linked_work_tree_and_a_submodule_get_a_repository_of_their_own,
    a_repository_that_holds_the_project_is_read_only,
    borrowed_objects_cannot_be_written_and_outlast_a_gc,
    big_ignored_trees_are_borrowed_and_builds_are_not,
    a_write_grant_turns_what_is_borrowed_into_a_copy,
    masks_and_rules_hold_in_a_draft_and_in_what_it_borrows,
    a_save_from_outside_uncovers_nothing_that_is_borrowed,
    drafts_run_at_once_and_no_other_jail_sees_them,
    the_projects_own_rules_come_from_the_real_project,
    a_draft_keeps_guarded_files_and_other_grants_stay_guarded,
    a_copy_that_fails_or_is_killed_leaves_no_draft,
    a_preview_or_a_refusal_makes_no_draft,
    a_refused_resume_copies_nothing,
    a_command_that_is_not_found_leaves_no_new_draft,
    more_files_can_be_hidden_than_opened: [Need::Callers(&[Caller::Ordinary])],
    root_without_the_right_to_mount_gets_a_draft: [Need::Callers(&[Caller::Root, Caller::RootAsGuest])],
];

/// Every name, kind, mode, time and content below the current directory.
const SNAPSHOT: &str =
    "find . -printf '%p %y %m %T@ %l\\n' | sort; find . -type f -exec cksum {} + | sort";
const SECRET: &str = "API_TOKEN=hunter2hunter2hunter2\n";

fn snapshot(world: &World, dir: &str) -> String {
    world.outside(&format!("cd {dir}; {SNAPSHOT}")).run().success()
}

/// The directories of the project's drafts, whole or not.
fn draft_dirs(world: &World) -> Vec<String> {
    let script = "ls -Ad ~/.local/state/agent-sandbox/projects/*/drafts/* 2>/dev/null || true";
    world
        .outside(script)
        .run()
        .success()
        .lines()
        .map(|it| world.path(&it["/mnt/".len()..]))
        .collect()
}

/// A file that counts as big, and takes no space.
fn big(world: &World, path: &str) {
    let file = fs::File::options().write(true).open(world.write(path, "start")).unwrap();
    file.set_len(21 << 20).unwrap();
}

fn a_draft_is_a_faithful_copy_and_is_resumed_by_name(world: &mut World) {
    as_owner(
        world,
        "mkdir -p empty sub/closed; echo 1 >sub/closed/file; chmod 555 sub/closed; echo 2 >run; chmod 751 run
         ln -s /etc/passwd out; ln -s absent dangling; mkfifo pipe; touch \"$(printf 'odd\\377\\nname')\"
         truncate -s 3M holes; echo end >>holes; seq 50000 >long; touch -d 2001-02-03 run sub",
    );
    let listing = format!("({SNAPSHOT}) | cat -v");
    let outcome = world.inside("--draft", &format!("pwd; {listing}; echo 3 >run")).run();
    assert_eq!(outcome.success(), format!("/mnt/project\n{}", as_owner(world, &listing)));
    let steps = ["changes diff draft-1", "apply draft-1", "--draft=draft-1 sh", "discard draft-1"];
    assert_mentions(&outcome.stderr, &steps);
    assert!(fs::metadata(format!("{}/files/holes", draft_dirs(world)[0])).unwrap().blocks() < 1000);

    assert_eq!(world.output("--draft=draft-1", "cat run"), "3");
    let other = world.inside("-q --draft", "cat run").run();
    assert_eq!(other.success(), "2");
    assert_mentions(&other.stderr, &["draft-2"]);
    let below = "cd sub; $JAIL -q --project-dir .. --draft=draft-1 pwd";
    assert_eq!(world.outside(below).run().success(), "/mnt/project/sub");
}

fn nothing_that_a_draft_does_reaches_the_project(world: &mut World) {
    clone(world);
    world.write("project/.claude/settings.local.json", "{}");
    let before = snapshot(world, ".");
    let script = "echo 2 >>sub/file; git commit -qam two; git config pull.rebase true; git branch new
        git remote add fork https://example.org/f; git worktree add -q inner; git stash list; git gc -q
        printf '#!/bin/sh\\n' >.git/hooks/pre-commit; echo /tmp >.git/commondir; mkdir .vscode
        echo {} >.vscode/tasks.json; echo '{\"a\":1}' >.claude/settings.local.json; echo 1 >key.lock; rm -r sub";
    world.output("--draft=a -p claude --protect '*.lock'", script);
    assert_eq!(snapshot(world, "."), before);
    assert_eq!(
        world.output("--draft=a", "git log --format=%s; git config pull.rebase"),
        "two\none\ntrue"
    );
    // The next run in the project has nothing to carry back, or to put right.
    let next = world.inside("-q", "git config pull.rebase || echo unset").run();
    assert_eq!((next.success().as_str(), next.stderr.as_str()), ("unset", ""));
    // The report is the user's, and so is not in the draft.
    world.output("--draft=a --report report.json", "test ! -e report.json");
    assert_mentions(&world.read("project/report.json"), &["\"draft\":\"a\""]);
}

fn no_grant_or_other_name_leads_past_a_draft(world: &mut World) {
    world.write("work/project/sub/file", "real");
    world.link("work/link", "project");
    for dir in ["work/twin", "work/part", "other"] {
        world.mkdir(dir);
    }
    world.settle(&[("work/project", "/mnt/work/twin"), ("work/project/sub", "/mnt/work/part")]);
    world.config("files.write = [{ path = \"/mnt/work\", at = \"/moved\" }]");
    let before = snapshot(world, "/mnt/work/project");
    let options = format!(
        "--draft=a --project-dir /mnt/work/project -w /mnt/work -w /mnt/work/project/sub -w {}",
        world.path("work")
    );
    let script = format!(
        "for dir in /mnt/work/project/sub /mnt/work/link/sub /mnt/work/twin/sub /mnt/work/part /moved/project/sub {}
         do printf + >>$dir/file; done; echo kept >/mnt/work/beside; cat /mnt/work/project/sub/file",
        world.path("work/project/sub")
    );
    assert_eq!(world.output(&options, &script), "real++++++");
    assert_eq!(snapshot(world, "/mnt/work/project"), before);
    assert_eq!(world.read("work/beside"), "kept\n");
}

fn a_linked_work_tree_and_a_submodule_get_a_repository_of_their_own(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "git submodule -q add /mnt/remote module; git commit -qm module; git worktree add -q ../linked
         cd ../linked; git submodule -q update --init; echo staged >sub/file; git add sub",
    );
    let before = [".", "../linked"].map(|dir| snapshot(world, dir));
    let work = "git branch --show-current; git status --short; git commit -qam two --allow-empty; git fsck";
    let script = format!(
        "{work}; cd module; git commit -qm in --allow-empty; git status --short
        probe write /mnt/project/.git/HEAD"
    );
    let linked = world.output(
        "--draft=a --project-dir /mnt/linked -w /mnt/project",
        &format!("cd /mnt/linked; {script}"),
    );
    assert_eq!(linked, "linked\nM  sub/file\nEROFS");
    assert_eq!(world.output("--draft=a --project-dir module", work), "main");
    assert_eq!(world.output("--draft=a", &format!("cd module; {work}")), "main");
    assert_eq!([".", "../linked"].map(|dir| snapshot(world, dir)), before);

    // A pointer that the repository does not answer brings none of it in.
    world.write("stray/.git", "gitdir: /mnt/project/.git/worktrees/linked\n");
    assert_eq!(world.output("--draft=a --project-dir /mnt/stray", "test -f .git; ls -A"), ".git");
}

fn a_repository_that_holds_the_project_is_read_only(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "git clone -q --bare . repo.git; git -C repo.git worktree add -q wt; mkdir repo.git/state",
    );
    let script = "git commit -qm two --allow-empty; git branch own; echo 1 >new
        git --git-dir=.. branch real 2>/dev/null || echo refused; probe write ../HEAD";
    // The state directory may lie in the repository too.
    for state in ["/mnt/project/state", "/mnt/project/repo.git/state"] {
        let command = format!(
            "cd repo.git/wt; XDG_STATE_HOME={state} $JAIL -q --draft=a -w .. sh -ec '{script}'"
        );
        assert_eq!(world.outside(&command).run().success(), "refused\nEROFS");
        let real =
            "cd repo.git/wt; git branch --format='%(refname:short) %(subject)'; git status -s";
        assert_eq!(as_owner(world, real), "main one\nwt one");
    }
}

fn borrowed_objects_cannot_be_written_and_outlast_a_gc(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "git gc -q; git switch -qc gone; echo 2 >sub/file; git commit -qam two; git switch -q main",
    );
    let script = "test -z \"$(find .git/objects -type f ! -name alternates)\"
        for file in $(find .git/borrowed-objects -type f); do chmod u+w $file 2>&1 || true; done |
        sed 's/.*: //' | sort -u";
    assert_eq!(world.output("--draft=a -w .git -w .git/objects", script), "Read-only file system");
    let linked = format!("find {}/files -type f -links +1", draft_dirs(world)[0]);
    assert_eq!(world.host_sh(&linked).run().success(), "");
    as_owner(
        world,
        "git branch -qD gone; git reflog expire --expire=now --all; git gc -q --prune=now",
    );
    assert_eq!(world.output("--draft=a", "git fsck; git show gone:sub/file"), "2");
}

fn with_big_trees(world: &World) {
    clone(world);
    world.write("project/.gitignore", "data\nsmall\ntarget\nobjs\nforced\n");
    for dir in ["data/set", "target", "objs", "forced", "node_modules/a", "env/lib"] {
        big(world, &format!("project/{dir}/big"));
    }
    for file in ["small/file", "objs/a.o", "forced/kept", "env/pyvenv.cfg", "data/out/file"] {
        world.write(&format!("project/{file}"), "real");
    }
    as_owner(world, "git add -f .gitignore forced/kept; git commit -qm two");
}

fn big_ignored_trees_are_borrowed_and_builds_are_not(world: &mut World) {
    with_big_trees(world);
    let before = snapshot(world, ".");
    let outcome =
        world.inside("--draft=a", "head -c5 data/set/big; echo 1 >node_modules/.cache/x").run();
    assert_eq!(outcome.success(), "start");
    assert_mentions(&outcome.stderr, &["borrows data, env, node_modules from", "--write data"]);
    world.probes(
        "--draft=a",
        &[
            ("write data/out/file", "EROFS"),
            ("write env/lib/big", "EROFS"),
            ("write node_modules/a/big", "EROFS"),
            ("write node_modules/.cache/x", "ok"),
            ("write small/file", "ok"),
            ("write target/big", "ok"),
            ("write objs/a.o", "ok"),
            ("write forced/kept", "ok"),
        ],
    );
    assert_eq!(snapshot(world, "."), before);

    // What takes the place of a borrowed tree in the project is not followed.
    world.write("other/file", "");
    as_owner(world, "rm -r data; ln -s /mnt/other data");
    let outcome = world.inside("--draft=a", "ls data").run();
    assert_eq!(outcome.success(), "");
    assert_mentions(&outcome.stderr, &["borrows data, which the project no longer has"]);
}

fn a_write_grant_turns_what_is_borrowed_into_a_copy(world: &mut World) {
    with_big_trees(world);
    let before = snapshot(world, ".");
    world.probes(
        "--draft=a -w env",
        &[("write env/lib/big", "ok"), ("write data/out/file", "EROFS")],
    );
    let part = [("write data/out/file", "ok"), ("write data/set/big", "EROFS")];
    world.probes("--draft=a -w data/out", &part);
    world.probes("--draft=a", &part);
    assert_eq!(
        world.output("--draft=a -w data", "echo 1 >>data/set/big; head -c5 data/set/big"),
        "start"
    );
    assert_eq!(snapshot(world, "."), before);

    // Such a tree is not applied, so the draft that has the only copy of its changes stays.
    world.output("--draft=a", "echo 1 >new");
    world.output("--draft=b", "echo 1 >other");
    let applied = world.launch("changes apply a --yes").run();
    applied.success();
    assert_mentions(&applied.stderr, &["data/set/big is ignored and big"]);
    world.launch("changes apply b --yes").run().success();
    assert!(world.exists("project/new") && world.exists("project/other"));
    assert_eq!(draft_dirs(world).len(), 1);
    assert_eq!(world.output("--draft=a", "tail -c2 data/set/big"), "1");
}

fn masks_and_rules_hold_in_a_draft_and_in_what_it_borrows(world: &mut World) {
    with_big_trees(world);
    for file in
        [".env", "data/.env", "key.pem", "data/key.pem", "clinical/row", "real.env", "late/x"]
    {
        world.write(&format!("project/{file}"), SECRET);
    }
    world.link("project/sub/.env", "/mnt/project/real.env");
    as_owner(world, "git add clinical; git commit -qm three; git config credential.helper hunter2");
    let rules = "--draft=a --hide '*.pem' --hide clinical --protect sub/file";
    let script =
        "grep -rl hunter2 . || true; git commit -qam none --allow-empty; git show --format= --stat
        probe write sub/file";
    assert_eq!(world.output(rules, script), "./late/x\nEROFS");
    // A rule holds from the run that has it, and what was hidden from the start was never copied.
    assert_eq!(world.output(&format!("{rules} --hide late"), script), "EROFS");
    let files = format!("{}/files", draft_dirs(world)[0]);
    assert_eq!(world.tree(&format!("{files}/clinical")), [""; 0]);
    assert_eq!(world.read(&format!("{files}/key.pem")), "");
}

fn a_save_from_outside_uncovers_nothing_that_is_borrowed(world: &mut World) {
    with_big_trees(world);
    for file in ["key.pem", "data/key.pem", "data/.env"] {
        world.write(&format!("project/{file}"), SECRET);
    }
    let script = "echo ready; read -r _; cat key.pem data/key.pem 2>/dev/null || true
        # As in the project, the mask of a saved file returns a moment later.
        while grep -q hunter2 data/.env; do sleep 0.05; done";
    let mut jail = ready(&mut world.inside("--draft=a --hide '*.pem'", script));
    as_owner(
        world,
        "for file in key.pem data/key.pem data/.env; do cp $file new; mv new $file; done",
    );
    jail.send("\n");
    assert!(!jail.finish().success().contains("hunter2"));
}

fn drafts_run_at_once_and_no_other_jail_sees_them(world: &mut World) {
    world.write("project/file", "real");
    let script = |name| format!("echo only-in-{name} >file; echo ready; read -r _; cat file");
    let jails =
        ["a", "b"].map(|name| ready(&mut world.inside(&format!("--draft={name}"), &script(name))));
    assert_eq!(world.output("--draft=a", "cat file"), "only-in-a");
    let search = "grep -rl only-in- /mnt 2>/dev/null --exclude-dir=launcher || true";
    assert_eq!(world.output("-r /mnt", search), "");
    assert_eq!(world.output("-r /mnt --draft=a", search), "/mnt/project/file");
    for (mut jail, name) in jails.into_iter().zip(["a", "b"]) {
        jail.send("\n");
        assert_mentions(&jail.finish().success(), &[&format!("only-in-{name}")]);
    }
    assert_eq!(world.read("project/file"), "real");
}

fn the_projects_own_rules_come_from_the_real_project(world: &mut World) {
    world.write("project/secret", "hunter2");
    assert_eq!(world.output("--draft=a", "cat secret"), "hunter2");
    world.write("project/.agent-sandbox.toml", "files.hide = [\"secret\"]");
    assert_eq!(world.output("--draft=a", "test ! -e .agent-sandbox.toml; cat secret"), "");

    // A secret's file is hidden from the jail, and not from the supervisor.
    world.write("project/token", "hunter2");
    let secret = "[secrets.KEY]\nfile = \"/mnt/project/token\"\nhosts = [\"example.org\"]";
    world.write("extra.toml", secret);
    assert_eq!(world.output("--draft=c -c /mnt/extra.toml", "test \"$KEY\"; cat token"), "");

    // An ignore rule that a jail wrote in the project hides no `.env` file from a draft's search.
    as_owner(world, "git init -q");
    world.write("project/a/b/c/d/.env", SECRET);
    world.output("", "echo a >.gitignore");
    assert!(!world.output("--draft=b", "cat a/b/c/d/.env").contains("hunter2"));
}

fn a_draft_keeps_guarded_files_and_other_grants_stay_guarded(world: &mut World) {
    clone(world);
    world.mkdir("other");
    let script =
        "for dir in . /mnt/other; do mkdir $dir/.vscode; echo {} >$dir/.vscode/tasks.json; done";
    world.output("--draft=a -w /mnt/other", script);
    assert!(!world.exists("other/.vscode/tasks.json"));
    assert_eq!(world.output("--draft=a", "cat .vscode/tasks.json"), "{}");
}

fn a_copy_that_fails_or_is_killed_leaves_no_draft(world: &mut World) {
    world.write("project/file", "x".repeat(1 << 20));
    // The limit on a file's size kills the copy, or makes it fail as a full disk does.
    let limited = |first: &str| {
        world.outside(&format!("{first}; ulimit -c 0; ulimit -f 100; $JAIL --draft=a true")).run()
    };
    assert_mentions(
        &limited("trap '' XFSZ").refusal(125),
        &["cannot copy /mnt/project/file", "no draft was made"],
    );
    assert_eq!(draft_dirs(world), [""; 0]);
    for name in ["a", "b"] {
        if name == "b" {
            fs::remove_dir_all(&draft_dirs(world)[0]).unwrap();
        }
        limited("true");
        assert!(world.exists(&format!("{}/files/file", draft_dirs(world)[0])));
        assert_eq!(world.output(&format!("--draft={name}"), "wc -c <file"), "1048576");
        assert_eq!(draft_dirs(world).len(), 1);
    }
}

fn a_preview_or_a_refusal_makes_no_draft(world: &mut World) {
    with_big_trees(world);
    for command in ["explain --draft=a", "--dry-run --draft=a true"] {
        assert_mentions(
            &world.launch(command).run().success(),
            &["makes the draft `a`", "borrows data"],
        );
    }
    assert_mentions(
        &world.launch("explain --draft --path data/set").run().success(),
        &["read-only", "the draft"],
    );
    assert!(!world.exists(STATE));
    for (options, words) in [
        ("--draft=../up", "cannot name a draft"),
        ("--draft=c12", "cannot name a draft"),
        ("--draft --backend landlock", "cannot mount a draft"),
        ("--draft -r /mnt/absent", "does not exist"),
    ] {
        assert_mentions(&world.inside(options, "true").run().refusal(125), &[words]);
    }
    assert_eq!(draft_dirs(world), [""; 0]);
    let inside = world.inside("--draft", "true").env("XDG_STATE_HOME", "/mnt/project/state").run();
    assert_mentions(&inside.refusal(125), &["lies in the project"]);
    assert_mentions(
        &world.output("--draft=a", "agent-sandbox explain"),
        &["this is the draft `a`"],
    );
}

fn a_refused_resume_copies_nothing(world: &mut World) {
    world.write("project/key.pem", SECRET);
    world.output("--draft=a --hide key.pem", "true");
    let copy = format!("{}/files/key.pem", draft_dirs(world)[0]);
    let refused = world.inside("--draft=a -w key.pem -r /mnt/absent", "true").run();
    assert_eq!(world.read(&copy), "");
    refused.refusal(125);
    world.output("--draft=a -w key.pem", "true");
    assert_eq!(world.read(&copy), SECRET);
}

fn a_command_that_is_not_found_leaves_no_new_draft(world: &mut World) {
    clone(world);
    let refusal = world.launch("--draft p true").run().refusal(127);
    assert_mentions(&refusal, &["--draft=p"]);
    assert!(!refusal.contains("draft-1"), "{refusal}");
    world.launch("--draft=a ./sub").run().refusal(126);
    assert_eq!(draft_dirs(world), [""; 0]);
    let copies = format!("find {STATE} -path '*/files/sub/file'");
    assert_eq!(world.outside(&copies).run().success(), "");
    assert!(world.exists("project/sub/file"));

    world.output("--draft=a", "true");
    world.launch("--draft=a absent").run().refusal(127);
    assert_eq!(draft_dirs(world).len(), 1);
}

fn more_files_can_be_hidden_than_opened(world: &mut World) {
    for number in 0..150 {
        world.write(&format!("project/{number}.pem"), SECRET);
    }
    let command = "ulimit -Sn 128; $JAIL -q --draft=a --hide '*.pem' sh -c 'cat *.pem; ulimit -Sn'";
    assert_eq!(world.outside(command).run().success(), "128");
}

fn root_without_the_right_to_mount_gets_a_draft(world: &mut World) {
    world.write("project/file", "real");
    let command =
        "setpriv --bounding-set -sys_admin $JAIL -q --draft=a sh -c 'printf + >>file; cat file'";
    assert_eq!(world.outside(command).run().success(), "real+");
    assert_eq!(world.read("project/file"), "real");
}
