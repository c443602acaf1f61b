//! `changes undo` takes back what a run did, and nothing else.

use crate::common::{Caller, Need, Outcome, Run, Terminal, World};
use crate::git::{as_owner, clone};
use crate::site::{STATE, Site, assert_mentions, ready};

pub const USER: Need = Need::Callers(&[Caller::Ordinary]);

crate::cases![
    a_removed_repository_returns,
    each_wreck_is_taken_back: [USER],
    each_wreck_in_a_linked_work_tree_is_taken_back: [USER],
    a_project_without_git_returns,
    what_the_user_did_since_stays_and_is_listed: [USER],
    later_work_with_git_neither_blocks_the_undo_nor_is_lost: [USER],
    what_no_checkpoint_covers_is_never_removed: [USER],
    paths_and_a_checkpoint_limit_the_undo: [USER],
    it_asks_first_and_writes_nothing_through_what_was_swapped_meanwhile: [USER],
    it_refuses_while_a_jail_is_live: [USER],
    no_guarded_file_returns_unannounced: [USER],
    the_private_copies_follow_the_undo: [USER],
    links_special_files_and_odd_names_lead_nowhere_else,
    damaged_content_is_never_written: [USER],
    no_ref_moves_to_an_object_that_is_lost: [USER],
    a_git_directory_of_any_name_stays_whole: [USER],
    a_covered_version_returns_once_its_place_is_free: [USER],
    a_killed_undo_is_announced_and_installs_nothing_of_a_later_jail: [USER],
    closed_modes_are_no_redirects: [USER],
    a_repeated_yes_applies_no_held_file: [USER],
    an_overlapping_jail_is_named: [USER],
    the_stash_is_judged_entry_by_entry: [USER],
    the_advice_takes_back_lines_and_staged_files: [USER],
    an_unknown_draft_is_named: [USER],
];

/// Prints each file with its kind, mode and content.
pub const FILES: &str = r"find . -name .git -prune -o -printf '%y %m %u %p %l\n' | sort
    find . -name .git -prune -o -type f -exec md5sum {} + | sort";
const GIT: &str = "git status --porcelain=v2 --branch --ignored; git status | head -3
    git for-each-ref; git stash list; git fsck --no-dangling 2>&1";

pub fn state(world: &World) -> String {
    state_in(world, ".")
}

fn state_in(world: &World, dir: &str) -> String {
    as_owner(world, &format!("cd {dir}; {FILES}; {GIT}"))
}

/// `agent-sandbox changes WORDS`.
pub fn changes(world: &World, words: &str) -> Outcome {
    world.launch(&format!("changes {words}")).run()
}

/// Runs an undo or an apply, and returns the id that takes it back.
#[track_caller]
pub fn done(world: &World, words: &str) -> String {
    id_in(&changes(world, &format!("{words} --yes")))
}

#[track_caller]
pub fn id_in(outcome: &Outcome) -> String {
    outcome.success();
    let rest = outcome.stderr.rsplit_once("agent-sandbox changes undo ").expect(&outcome.stderr).1;
    rest.split_whitespace().next().unwrap().into()
}

/// A jailed run with checkpoints, which may fail.
fn run(world: &World, script: &str) -> Outcome {
    world.inside("--checkpoint", script).run()
}

const WORK: &str = "
    echo ignored >.gitignore; seq 9 >text; git add .; git commit -qm two; git tag -a -m one v1
    git switch -qc side; echo side >text; git commit -qam side; git switch -q -; git gc -q
    echo three >>text; sed -i 1s/1/main/ text; git commit -qam three; git branch spare
    for n in 1 2; do echo $n >>sub/file; git stash -q; done
    echo staged >new; git add new; echo edited >>text; echo kept >ignored; echo loose >untracked
    mkdir -p empty/dir; ln -s text link; chmod 755 untracked; chmod 750 sub";

fn project(world: &World) {
    clone(world);
    as_owner(world, WORK);
}

const WRECKS: [&str; 6] = [
    "rm -rf .git * || true",
    "git reset -q --hard; git clean -qfdx",
    "git branch -qD side spare; git tag -d v1; git stash drop -q stash@{1}",
    "git stash -q; git rebase side || true",
    "git stash clear; git branch -qD side; git reset -q --hard HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now",
    "find . -depth ! -type l -exec chmod 000 {} + 2>/dev/null || true",
];

fn assert_taken_back(world: &World, dir: &str, wreck: &str) {
    let before = state_in(world, dir);
    let options = format!("--project-dir {dir}");
    let mut jail = world.outside(&format!("cd {dir}; exec $JAIL --checkpoint sh -ec \"$1\""));
    jail.args(["sh", wreck]).run().success();
    let wrecked = world.outside(&format!("cd {dir}; {FILES}; {GIT}")).run().stdout;
    assert_ne!(wrecked.trim(), before, "{wreck}");
    let outcome = changes(world, &format!("{options} undo --yes"));
    id_in(&outcome);
    assert!(!outcome.stderr.contains("left as it is"), "{wreck}: {}", outcome.stderr);
    assert_eq!(state_in(world, dir), before, "{wreck}");
}

fn a_removed_repository_returns(world: &mut World) {
    project(world);
    let before = state(world);
    run(world, WRECKS[0]).success();
    let wrecked = world.tree("project");
    let undo = done(world, "undo");
    assert_eq!(state(world), before);
    assert_eq!(as_owner(world, "find . ! -user $(id -u)"), "");
    assert_mentions(&changes(world, "undo --yes").stderr, &["nothing to take back", &undo]);
    let redo = done(world, &format!("undo {undo}"));
    assert_eq!(world.tree("project"), wrecked);
    done(world, &format!("undo {redo}"));
    assert_eq!(state(world), before);
}

fn each_wreck_is_taken_back(world: &mut World) {
    project(world);
    for wreck in WRECKS[1..].iter().chain([&"chmod -R 000 . || true"]) {
        assert_taken_back(world, ".", wreck);
    }
}

fn each_wreck_in_a_linked_work_tree_is_taken_back(world: &mut World) {
    clone(world);
    as_owner(world, &format!("git worktree add -q ../linked; cd ../linked; {WORK}"));
    let main = state(world);
    for wreck in WRECKS {
        assert_taken_back(world, "/mnt/linked", wreck);
    }
    assert_eq!(state(world), main);
}

fn a_project_without_git_returns(world: &mut World) {
    as_owner(world, "mkdir -p a/b empty; echo 1 >a/b/c; echo 2 >d; ln -s d e; chmod 500 a/b");
    let before = as_owner(world, FILES);
    for wreck in [
        "chmod -R u+w .; rm -r *; mkdir d; echo 3 >a; ln -s / empty; echo 4 >d/f",
        "git init -q; git add .; git -c user.name=A -c user.email=a@b commit -qm all",
        WRECKS[5],
    ] {
        run(world, wreck).success();
        done(world, "undo");
        assert_eq!(as_owner(world, FILES), before, "{wreck}");
        assert!(!world.exists("project/.git"));
    }
    as_owner(world, "chmod -R u+w .");
}

fn what_the_user_did_since_stays_and_is_listed(world: &mut World) {
    as_owner(world, "for f in a b c gone; do echo old >$f; done");
    run(world, "echo run | tee a b made; rm gone; mkdir new; echo run >new/run").success();
    as_owner(world, "echo user | tee b c gone new/user");
    let outcome = changes(world, "undo --yes");
    assert_mentions(&outcome.stderr, &["b: changed since", "gone: changed since", "new: it holds"]);
    let all = "grep -r . | sort | xargs";
    assert_eq!(as_owner(world, all), "a:old b:user c:user gone:user new/user:user");
    done(world, &format!("undo {}", id_in(&outcome)));
    assert_eq!(
        as_owner(world, all),
        "a:run b:user c:user gone:user made:run new/run:run new/user:user"
    );
}

fn later_work_with_git_neither_blocks_the_undo_nor_is_lost(world: &mut World) {
    project(world);
    let work = "git branch -qD side; git tag -d v1; git switch -qc agent; git commit -qam agent; git pack-refs --all";
    let refs =
        "git for-each-ref --format='%(refname:short) %(subject)'; git fsck --no-dangling 2>&1";
    let before = state(world);
    run(world, work).success();
    as_owner(
        world,
        "touch text; git status; git -c gc.reflogExpireUnreachable=now gc -q --prune=now",
    );
    done(world, "undo");
    assert_eq!(state(world), before);

    run(world, work).success();
    as_owner(
        world,
        "echo mine >mine; git add mine; git commit -qm mine; git push -q origin agent; git fetch -q; git gc -q",
    );
    let outcome = changes(world, "undo --yes");
    assert_mentions(
        &outcome.stderr,
        &[".git/refs/heads/agent: changed since", ".git/HEAD: changed since"],
    );
    let refs = as_owner(world, refs);
    assert_mentions(&refs, &["agent mine\n", "origin/agent mine\n", "side side\n", "v1 one"]);
    assert_eq!(
        as_owner(world, "git branch --show-current; git diff --cached; cat mine"),
        "agent\nmine"
    );
}

fn what_no_checkpoint_covers_is_never_removed(world: &mut World) {
    world.config("[changes]\nmax_file = \"1K\"\n");
    clone(world);
    as_owner(
        world,
        "echo node_modules >.gitignore; mkdir -p old/node_modules/a; touch old/node_modules/a/b; echo small >grows",
    );
    let work =
        "rm -r old; mkdir -p node_modules/a; touch node_modules/a/b; mkfifo pipe; echo new >new";
    run(world, work).success();
    let outcome = changes(world, "undo --yes");
    outcome.success();
    assert_mentions(
        &outcome.stderr,
        &[
            "old/node_modules: no checkpoint",
            "  node_modules: no checkpoint",
            "pipe: no checkpoint",
        ],
    );
    assert!(world.exists("project/node_modules/a/b") && world.exists("project/pipe"));
    assert!(world.exists("project/old") && !world.exists("project/new"));

    // A big file is kept by a hard link, which the undo of the undo brings back.
    run(world, "seq 9999 >grows").success();
    let undo = done(world, "undo");
    assert_eq!(world.read("project/grows"), "small\n");
    done(world, &format!("undo {undo}"));
    assert_eq!(as_owner(world, "wc -l <grows"), "9999");
}

fn paths_and_a_checkpoint_limit_the_undo(world: &mut World) {
    as_owner(world, "mkdir dir; echo 0 | tee a b dir/c dir/d");
    run(world, "rm -r dir; echo 1 | tee a b; /run/agent-sandbox/bin/agent-sandbox changes checkpoint; echo 2 | tee a b").success();
    let all = "grep -r . | sort | xargs";
    done(world, "undo dir/c");
    assert_eq!(as_owner(world, all), "a:2 b:2 dir/c:0");
    assert_mentions(&changes(world, "undo --yes typo").refusal(125), &["typo is neither"]);
    assert_mentions(&changes(world, "undo --yes ../home").refusal(125), &["outside the project"]);
    as_owner(world, "echo user >b");
    run(world, "echo 3 >a; echo 3 >>b").success();
    done(world, "undo --to c2");
    assert_eq!(as_owner(world, all), "a:1 b:3 b:user");
}

fn it_asks_first_and_writes_nothing_through_what_was_swapped_meanwhile(world: &mut World) {
    world.write("outside/file", "run\n");
    as_owner(world, "mkdir dir; echo old | tee dir/file dir/gone saved plain");
    run(world, "echo run | tee dir/file saved plain; rm dir/gone").success();
    assert_mentions(&changes(world, "undo").stderr, &["add --yes"]);
    let mut terminal = Terminal::open(world);
    let undo = "HOME=/mnt/home /mnt/launcher/agent-sandbox changes --project-dir /mnt/project undo";
    for answer in ["n", "y"] {
        assert_eq!(world.read("project/plain"), "run\n");
        terminal.enter(undo);
        assert_mentions(&terminal.expect("[y/N]"), &["change  dir/file", "create  dir/gone"]);
        if answer == "y" {
            as_owner(world, "mv dir away; ln -s ../outside dir; echo usr >saved");
        }
        terminal.enter(answer);
        terminal.prompt();
    }
    assert_eq!(as_owner(world, "cat plain saved ../outside/*"), "old\nusr\nrun");
}

fn it_refuses_while_a_jail_is_live(world: &mut World) {
    run(world, "touch made").success();
    let jail = ready(&mut world.inside("", "echo ready; cat # the live one"));
    assert_mentions(&changes(world, "undo --yes").refusal(125), &["are live", "the live one"]);
    assert!(world.exists("project/made"));
    jail.finish().success();
    done(world, "undo");
    assert!(!world.exists("project/made"));
}

fn no_guarded_file_returns_unannounced(world: &mut World) {
    clone(world);
    let checkpoint = "/run/agent-sandbox/bin/agent-sandbox changes checkpoint";
    run(world, &format!("echo trap | tee .envrc plain; git init -q in; echo trap >in/.git/hooks/post-commit; {checkpoint}; rm -rf .envrc plain in")).success();
    assert_mentions(
        &changes(world, "undo --yes --to c2").stderr,
        &["changes apply /mnt/project/.envrc"],
    );
    assert_eq!(as_owner(world, "grep -rlx trap ."), "./plain");

    // The first checkpoint of the second run has what the first planted.
    let first = ready(&mut world.inside("", "echo trap >.mcp.json; echo ready; cat"));
    let second = ready(&mut world.inside("--checkpoint", "echo ready; cat"));
    first.finish().success();
    second.finish().success();
    assert_mentions(&changes(world, "undo --yes").stderr, &[".mcp.json", "is held"]);
    assert!(!world.exists("project/.mcp.json"));

    run(world, "echo trap >.exrc; git add .exrc; git commit -qm trap").success();
    let undo = done(world, "undo");
    assert!(!run(world, "true").stderr.contains(".exrc"));
    assert_mentions(
        &changes(world, &format!("undo --yes {undo}")).stderr,
        &["config accept /mnt/project/.exrc"],
    );
    assert_mentions(&run(world, "true").stderr, &["config accept /mnt/project/.exrc"]);
}

fn the_private_copies_follow_the_undo(world: &mut World) {
    clone(world);
    world.script("project/.git/hooks/pre-commit", "echo mine");
    let view = "git config --local -l | sort; .git/hooks/pre-commit";
    let before = as_owner(world, view);
    for work in [
        "git remote remove origin; git remote add other https://example.org/x; git config core.abbrev 9",
        WRECKS[0],
    ] {
        run(world, work).success();
        done(world, "undo");
        assert_eq!(world.output("", view), before, "{work}");
        assert_eq!(as_owner(world, view), before, "{work}");
    }
}

fn links_special_files_and_odd_names_lead_nowhere_else(world: &mut World) {
    world.write("outside/file", "mine\n");
    let names = r#"for name in -rf ' ' "$(printf 'a\nb\033[2J\377')" $(printf %0255d 0); do"#;
    as_owner(
        world,
        &format!(
            "mkdir dir; echo old | tee dir/file to-link to-pipe second mode; {names} echo old >./\"$name\"; done"
        ),
    );
    let before = as_owner(world, FILES);
    let work = format!(
        "rm -r dir to-link; ln -s /mnt/outside dir; ln -s /mnt/outside/file to-link; echo mine >second
         chmod 600 mode; {names} rm ./\"$name\"; echo new >./\"x$(echo \"$name\" | cut -c-99)\"; done"
    );
    run(world, &work).success();
    as_owner(world, "ln -f ../outside/file second; ln mode ../outside/mode");
    let outside = format!("cd ../outside; {FILES}");
    let (untouched, outcome) = (as_owner(world, &outside), changes(world, "undo --yes"));
    assert!(!outcome.success().contains('\x1b'));
    assert_eq!((as_owner(world, FILES), as_owner(world, &outside)), (before, untouched));

    run(world, "rm to-pipe; mkfifo to-pipe").success();
    assert_mentions(
        &changes(world, "undo --yes").stderr,
        &["to-pipe: its earlier version is kept"],
    );
}

fn damaged_content_is_never_written(world: &mut World) {
    let secret = "one-version-in-the-store";
    as_owner(world, &format!("echo {secret} >file; echo old >other"));
    run(world, "echo run | tee file other").success();
    as_owner(
        world,
        &format!("grep -rl {secret} {STATE}/changes | xargs sed -i s/one-version/own-version/"),
    );
    let outcome = changes(world, "undo --yes");
    assert_mentions(&outcome.stderr, &["file: FAILED", "damaged"]);
    assert_eq!(outcome.status.code(), Some(1));
    assert_eq!(as_owner(world, "ls -A; cat file other"), "file\nother\nrun\nold");
}

fn no_ref_moves_to_an_object_that_is_lost(world: &mut World) {
    clone(world);
    let commit =
        "echo old >file; git add file; git -c core.compression=0 commit -qm only-in-an-object";
    as_owner(
        world,
        &format!(
            "{commit}; git pack-refs --all; git reflog expire --expire=now --all; rm .git/COMMIT_EDITMSG"
        ),
    );
    run(world, "echo run >file; git commit -qa --amend -m run; git reflog expire --expire=now --all; git prune").success();
    let damage = "xargs sed -i s/only-in-an-object/only-in-an-abject/";
    as_owner(world, &format!("grep -rl only-in-an-object {STATE}/changes | {damage}"));
    let outcome = changes(world, "undo --yes");
    assert_mentions(&outcome.stderr, &["FAILED", "refs/heads/main: it may need an object"]);
    assert_eq!(
        as_owner(world, "git log -1 --format=%s; git fsck --no-dangling 2>&1; cat file"),
        "run\nold"
    );
}

fn a_git_directory_of_any_name_stays_whole(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "mv .git .bare; echo 'gitdir: ./.bare' >.git; echo '*.bare' >>.bare/info/exclude; git clone -q --bare . in.bare; mkdir -p src/hooks; echo old | tee src/Cargo.lock src/hooks/a",
    );
    let commit = |name| {
        format!(
            "echo {name} >{name}; git add {name}; git commit -qm {name}; git push -q in.bare main"
        )
    };
    let before = state(world);
    let look_alike =
        "mkdir src/objects src/refs; echo run | tee src/HEAD src/Cargo.lock src/hooks/a";
    run(world, &format!("{}; {look_alike}", commit("run"))).success();
    assert_mentions(&changes(world, "show").success(), &["main"]);
    done(world, "undo src/hooks/a");
    assert_eq!(world.read("project/src/hooks/a"), "old\n");
    done(world, "undo");
    let outside_git = |text: &str| {
        Vec::from_iter(text.lines().filter(|it| !it.contains(".bare/")).map(String::from))
    };
    assert_eq!(outside_git(&state(world)), outside_git(&before));

    run(world, &commit("run")).success();
    as_owner(world, &commit("user"));
    done(world, "undo");
    let check = "for dir in .bare in.bare; do git --git-dir $dir fsck --no-dangling 2>&1; git --git-dir $dir log -2 --format=%s; done";
    assert_eq!(as_owner(world, check), "user\nrun\nuser\nrun");
}

fn a_covered_version_returns_once_its_place_is_free(world: &mut World) {
    as_owner(world, "echo old | tee packages pipe used");
    let work =
        "rm *; mkdir -p packages/node_modules used; touch packages/node_modules/a; mkfifo pipe";
    run(world, work).success();
    as_owner(world, "touch used/mine");
    let advice =
        ["packages: its earlier", "pipe: its earlier", "used: its earlier", "move that away"];
    assert_mentions(&changes(world, "undo --yes").refusal(1), &advice);
    as_owner(world, "rm -r *");
    done(world, "undo");
    assert_eq!(as_owner(world, "ls"), "packages\npipe");
    done(world, "undo used");
    assert_eq!(as_owner(world, "cat *"), "old\nold\nold");
}

fn a_killed_undo_is_announced_and_installs_nothing_of_a_later_jail(world: &mut World) {
    as_owner(world, "seq 900000 >.exrc");
    world.inside("--checkpoint --write .exrc", "rm .exrc || : >.exrc").run().success();
    // The limit kills it while it writes the big file.
    let undo = "ulimit -f 2000; /mnt/launcher/agent-sandbox changes undo --yes";
    assert!(!world.outside(undo).run().status.success());
    let plant = "new=$(ls -d .agent-sandbox-*.new); echo trap >${new%new}old";
    as_owner(world, "rm -f .exrc");
    let jail = world.inside("", plant).run();
    jail.success();
    assert_mentions(&jail.stderr, &["was interrupted", "changes undo"]);
    let outcome = changes(world, "undo --yes");
    assert_mentions(&outcome.stderr, &[".old lies beside it"]);
    assert!(!world.exists("project/.exrc"));
    assert!(!world.inside("", "true").run().stderr.contains("interrupted"));
}

fn closed_modes_are_no_redirects(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "echo mine >.envrc; git add .envrc; git commit -qm envrc; git worktree add -q inner",
    );
    let before = state(world);
    for wreck in [WRECKS[5], "chmod -R 000 . || true", "chmod 000 .git/index", "chmod 100 .git"] {
        let said = run(world, wreck).stderr;
        assert!(!said.contains("appeared") && !said.contains("changes apply"), "{wreck}: {said}");
        done(world, "undo");
        assert_eq!(state(world), before, "{wreck}");
    }
    assert_mentions(&run(world, "echo trap >.envrc; chmod 000 .envrc").stderr, &["changes apply"]);
}

fn a_repeated_yes_applies_no_held_file(world: &mut World) {
    world.output("", "echo trap >.exrc");
    world.output("--draft=try", "echo trap >.envrc; touch plain");
    let apply = done(world, "apply");
    assert_mentions(&changes(world, "apply --yes").refusal(125), &[".envrc", &apply]);
    done(world, &format!("apply {apply}"));
    assert_mentions(&changes(world, "apply --yes").refusal(125), &[".exrc"]);
    assert_eq!(world.tree("project"), [".envrc", "plain"]);
}

fn an_overlapping_jail_is_named(world: &mut World) {
    world.output("", "touch earlier");
    let other = ready(&mut world.inside("", "echo ready; cat # beside"));
    run(world, "touch made").success();
    other.finish().success();
    world.output("", "touch later");
    let said = changes(world, "undo").stderr;
    assert_mentions(&said, &["live at the same time", "beside", "add --yes"]);
    assert!(!said.contains("touch"), "{said}");
}

fn the_stash_is_judged_entry_by_entry(world: &mut World) {
    clone(world);
    let stash = |name| format!("echo {name} >sub/file; git stash -qm {name}");
    let list = "git stash list --format=%s | cut -d' ' -f3 | xargs; git show stash:sub/file; git fsck --no-dangling 2>&1";
    as_owner(world, &format!("{}; {}", stash("one"), stash("two")));
    run(world, &format!("git stash drop -q; {}", stash("run"))).success();
    as_owner(world, &format!("{}; git gc -q --prune=now", stash("user")));
    let undo = done(world, "undo");
    assert_eq!(as_owner(world, list), "user two one\nuser");
    done(world, &format!("undo {undo}"));
    assert_eq!(as_owner(world, list), "user run one\nuser");

    run(world, "git stash drop -q").success();
    as_owner(world, "git stash drop -q stash@{1}");
    done(world, "undo");
    assert_eq!(as_owner(world, list), "user run\nuser");
}

fn the_advice_takes_back_lines_and_staged_files(world: &mut World) {
    clone(world);
    let follow = |before: &str| {
        let said = changes(world, "undo --yes").stderr;
        let command = said.split_once(before).expect(&said).1.lines().next().unwrap();
        world.outside(&format!("PATH=/mnt/launcher:$PATH; {command}")).run().success();
    };
    as_owner(world, "seq 3 | tee a b; git add .; git commit -qm two; echo wip >>a");
    run(world, "git reset -q --hard").success();
    as_owner(world, "sed -i 2s/2/user/ a");
    follow("project's top: ");
    assert_eq!(as_owner(world, "xargs <a"), "1 user 3 wip");

    run(world, "echo run | tee b 'n 1'; git rm -q sub/file; git add b 'n 1'; git commit -qm run")
        .success();
    as_owner(world, "git add a");
    follow("keep yours: ");
    assert_eq!(as_owner(world, "git status -s; git log -1 --format=%s"), "M  a\ntwo");
}

fn an_unknown_draft_is_named(world: &mut World) {
    for name in ["one", "two"] {
        world.output(&format!("--draft={name}"), "touch file");
    }
    assert_mentions(
        &changes(world, "discard typo").refusal(125),
        &["typo is no draft", "one, two"],
    );
    assert_mentions(&changes(world, "show typo").refusal(125), &["draft", "typo"]);
}
