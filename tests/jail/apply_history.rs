//! After `changes apply`, branches, index and files agree as after a merge with git. Otherwise
//! nothing changes.

use crate::apply::{draft, has_draft};
use crate::common::World;
use crate::git::{as_owner, clone};
use crate::site::assert_mentions;
use crate::undo::{USER, changes, done, state};

crate::cases![
    a_stash_in_the_draft_is_warned_of: [USER],
    a_file_that_one_side_renamed_gets_the_others_changes: [USER],
    a_merge_never_brings_back_dropped_commits: [USER],
    rewritten_history_arrives_if_the_branch_has_not_moved: [USER],
    commits_for_another_branch_leave_the_files_alone: [USER],
    the_files_follow_the_commits_after_the_user_has_cleaned_up: [USER],
    unfinished_work_of_git_keeps_the_draft: [USER],
    a_work_tree_of_the_draft_is_listed_and_its_branch_arrives: [USER],
    commits_in_a_submodule_arrive: [USER],
    a_clone_must_not_depend_on_the_draft: [USER],
    the_preview_and_the_reflog_say_what_happens: [USER],
];

/// `c NAME` commits a new line in the file NAME.
const COMMIT: &str = "c() { echo $1 >>$1; git add $1; git commit -qm $1; }";
const RESULT: &str =
    "git status -sb; git log --format=%s | sort | xargs; git fsck --no-dangling 2>&1";

fn project(world: &World) {
    clone(world);
    user(world, "c a; git tag start; c secret");
}

fn user(world: &World, script: &str) -> String {
    as_owner(world, &format!("{COMMIT}; {script}"))
}

fn agent(world: &World, script: &str) {
    draft(world, &format!("{COMMIT}; {script}"));
}

#[track_caller]
fn assert_refused(world: &World, words: &str) {
    let before = state(world);
    assert_mentions(&changes(world, "apply try --yes").refusal(1), &[words]);
    assert_eq!(state(world), before);
}

fn start_again(world: &World) {
    changes(world, "discard try --yes").success();
    user(world, "git checkout -qfB main start; c secret");
}

fn a_merge_never_brings_back_dropped_commits(world: &mut World) {
    project(world);
    for (drafted, since, who) in [
        ("git reset -q --hard HEAD~", "c mine", "draft"),
        (
            "c x",
            "git reset -q --hard HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now",
            "project",
        ),
        ("c x", "git commit -q --amend -m other", "project"),
    ] {
        agent(world, drafted);
        user(world, since);
        assert_refused(world, &format!("the {who} has dropped or rewritten commits"));
        start_again(world);
    }
    agent(world, "git reset -q --hard HEAD~; c clean");
    user(world, "c mine");
    assert_refused(world, "`git branch -m main main-try`");
    agent(world, "git branch -m main main-try");
    done(world, "apply try");
    assert_eq!(user(world, RESULT), "## main\na mine one secret");
    assert_eq!(user(world, "git log --format=%s main-try | xargs"), "clean a one");
}

fn rewritten_history_arrives_if_the_branch_has_not_moved(world: &mut World) {
    project(world);
    agent(world, "git reset -q --hard HEAD~");
    assert_mentions(&changes(world, "apply try --yes").success(), &["main loses 1 of its commits"]);
    assert_eq!(user(world, RESULT), "## main\na one");
}

fn commits_for_another_branch_leave_the_files_alone(world: &mut World) {
    project(world);
    agent(world, "c a; mkdir new; c new/file; git rm -qr sub; git commit -qm gone");
    user(world, "git switch -qc other; c mine");
    done(world, "apply try");
    assert_eq!(user(world, &format!("test ! -e new; {RESULT}")), "## other\na mine one secret");
    assert_eq!(user(world, "git log -1 --format=%s main"), "gone");

    agent(world, "c first; git switch -qc feature; c a; echo loose | tee -a a loose");
    user(world, "c mine");
    assert_refused(world, "a: its uncommitted changes in the draft build on another branch");
    agent(world, "git commit -qam more");
    done(world, "apply try");
    assert_eq!(
        user(world, RESULT),
        "## other\n?? loose\nMerge draft try a first mine mine one secret"
    );

    agent(world, "c second; git switch -q main");
    user(world, "c mine");
    assert_refused(world, "second: the draft has committed it for the project's branch");
    agent(world, "git switch -q --detach; c detached");
    assert_refused(world, "commits on no branch");
}

fn the_files_follow_the_commits_after_the_user_has_cleaned_up(world: &mut World) {
    project(world);
    user(world, "echo edit >>a; echo new >new");
    agent(world, "git add .; git commit -qm all");
    user(world, "git stash -qu");
    done(world, "apply try");
    assert_eq!(user(world, RESULT), "## main\na all one secret");
}

fn unfinished_work_of_git_keeps_the_draft(world: &mut World) {
    project(world);
    user(world, "git switch -qc side; echo side >a; git commit -qam side; git switch -q main; c a");
    for (script, words) in [
        ("git merge side || true", "a merge is under way in the draft"),
        ("git merge --abort; git rebase side || true", "a rebase is under way in the draft"),
        (
            "git rebase --abort; git merge --squash side || true",
            "a: git has an unresolved conflict",
        ),
    ] {
        agent(world, script);
        assert_refused(world, words);
    }
    agent(world, "git reset -q --hard; echo 1 | tee staged kept; git add .; rm staged");
    let outcome = changes(world, "apply try --yes");
    assert_mentions(&outcome.stderr, &["the staged version of staged;", "the draft stays"]);
    agent(world, "git reset -q; c done; echo more >>done");
    done(world, "apply try");
    assert!(!has_draft(world));
}

fn a_work_tree_of_the_draft_is_listed_and_its_branch_arrives(world: &mut World) {
    project(world);
    agent(
        world,
        "git worktree add -q .wt/x -b x; git worktree add -q --detach .wt/y; cd .wt/x; c x; cd ../y; c y",
    );
    let outcome = changes(world, "apply try --yes");
    assert_mentions(
        &outcome.stderr,
        &[".wt/x: of a work tree", ".wt/y: of a work tree", "the draft stays"],
    );
    assert_eq!(user(world, "git log -1 --format=%s x; test ! -e .wt; git status -s"), "x");
    agent(world, "git -C .wt/y branch y; git worktree remove .wt/x; git worktree remove .wt/y");
    done(world, "apply try");
    assert_eq!(user(world, "git log -1 --format=%s y"), "y");
    assert!(!has_draft(world));
}

fn commits_in_a_submodule_arrive(world: &mut World) {
    project(world);
    user(
        world,
        "git submodule -q add /mnt/remote lib; git commit -qm lib; git -C lib switch -q --detach",
    );
    agent(world, "cd lib; c inner; cd ..; git commit -qam outer");
    user(world, "git switch -qc other");
    assert_refused(world, "lib: the draft has committed this submodule for another branch");
    user(world, "git switch -q main; c mine");
    done(world, "apply try");
    assert_eq!(
        user(world, &format!("git status -s; cd lib; {RESULT}")),
        "## HEAD (no branch)\ninner one"
    );

    // Only the outer commit still leads to the inner one.
    agent(
        world,
        "cd lib; c named; cd ..; git commit -qam outer; git -C lib switch -q --detach HEAD~",
    );
    done(world, "apply try");
    assert_eq!(
        user(world, "git submodule -q update --no-fetch; git -C lib log -1 --format=%s"),
        "named"
    );
}

fn a_clone_must_not_depend_on_the_draft(world: &mut World) {
    project(world);
    agent(world, "git clone -q . copy");
    assert_refused(world, "borrows objects from the draft");
    agent(world, "cd copy; git repack -qad; rm .git/objects/info/alternates");
    done(world, "apply try");
    assert_eq!(user(world, "git -C copy log --format=%s | xargs"), "secret a one");
}

fn the_preview_and_the_reflog_say_what_happens(world: &mut World) {
    project(world);
    agent(world, "c x; echo 1 >.envrc");
    let old = user(world, "c mine; git rev-parse HEAD");
    let preview = changes(world, "apply try --yes").success();
    assert_mentions(
        &preview,
        &["main gets a merge commit", "create  .envrc (guarded: held", "create  x\n"],
    );
    let logs = "git rev-parse main@{1} HEAD@{1}; git reflog -1 --format=%gs main; git fsck --no-dangling 2>&1";
    assert_eq!(user(world, logs), format!("{old}\n{old}\napply: draft try"));
}

fn a_file_that_one_side_renamed_gets_the_others_changes(world: &mut World) {
    clone(world);
    user(world, "seq 30 >a; c a; git tag start");
    let rename = "mkdir new; git mv a new/b; git commit -qm rename";
    let rename_and_edit = "mkdir new; git mv a new/b; sed -i 1s/1/x/ new/b; git commit -qam rename";
    let edit = "echo last >>a; git commit -qam edit";
    for (drafted, since, first) in [
        (rename, edit, "1"),
        (edit, rename, "1"),
        (rename_and_edit, edit, "x"),
        (edit, rename_and_edit, "x"),
    ] {
        agent(world, drafted);
        user(world, since);
        done(world, "apply try");
        let result = user(world, "git status -s; test ! -e a; sed -n '1p;$p' new/b");
        assert_eq!(result, format!("{first}\nlast"), "{drafted}, then {since}");
        user(world, "git reset -q --hard start");
    }
    agent(world, &format!("{rename}; echo more >>new/b"));
    user(world, edit);
    assert_refused(world, "one side renamed it");
}

fn a_stash_in_the_draft_is_warned_of(world: &mut World) {
    project(world);
    user(world, "echo mine >>a");
    agent(world, "git stash -q; c x");
    let outcome = changes(world, "apply try --yes");
    assert_mentions(&(outcome.stdout + &outcome.stderr), &["`git stash pop` in the draft"]);
    agent(world, "git stash pop -q");
    done(world, "apply try");
    assert_eq!(user(world, "cat a"), "a\nmine");
}
