//! `changes apply` and `changes discard`, for drafts and for held files.

use crate::common::{Run, Terminal, World};
use crate::git::{as_owner, clone};
use crate::site::{STATE, Site, assert_mentions, ready};
use crate::undo::{FILES, USER, changes, done, state};

crate::cases![
    files_and_commits_arrive_although_the_project_has_moved_on,
    a_new_branch_arrives_in_a_linked_work_tree: [USER],
    a_conflict_changes_nothing_and_says_where: [USER],
    guarded_files_of_a_draft_are_held,
    on_a_terminal_each_guarded_file_is_shown: [USER],
    nothing_of_a_drafts_repository_arrives_but_checked_objects: [USER],
    hidden_protected_and_masked_files_stay: [USER],
    a_draft_stays_until_all_of_it_has_arrived: [USER],
    links_lead_no_file_out_of_the_project: [USER],
    held_files_are_applied_or_discarded,
    a_file_that_the_release_moved_is_applied: [USER],
];

/// Runs the command that the guard's message gives for a held file.
#[track_caller]
pub fn follow_advice(world: &World, message: &str) {
    let words = message.split_once("with: agent-sandbox changes ").expect(message).1;
    done(world, words.lines().next().unwrap());
}

pub fn draft(world: &World, script: &str) {
    world.output("--draft=try", script);
}

fn project(world: &World) {
    clone(world);
    as_owner(world, "seq 20 | tee both dirty; echo old >gone; git add .; git commit -qm two");
}

pub fn has_draft(world: &World) -> bool {
    !world.outside(&format!("ls {STATE}/projects/*/drafts/try/draft.json")).run().stdout.is_empty()
}

fn files_and_commits_arrive_although_the_project_has_moved_on(world: &mut World) {
    project(world);
    draft(
        world,
        "sed -i 1s/.*/draft/ both; git rm -q gone; git commit -qam draft; git tag v1; git branch extra
         sed -i 1s/.*/draft/ dirty; chmod +x dirty; mkdir -p new/empty; ln -s ../both new/link",
    );
    as_owner(
        world,
        "sed -i 20s/.*/user/ both; git commit -qam user; sed -i 20s/.*/user/ dirty; echo 1 >staged; git add staged",
    );
    let before = state(world);
    assert_mentions(&changes(world, "apply try").stderr, &["add --yes"]);
    assert_eq!(state(world), before);
    let apply = done(world, "apply try");
    let result = "git log --format=%s/%an | sort | xargs -d'\\n'; git status -s | xargs; git tag; git log -1 --format=%s extra
        grep -h '[a-z]' both dirty new/link | xargs; test -x dirty -a -d new/empty; git fsck --no-dangling 2>&1; find . ! -user $(id -u)";
    assert_eq!(
        as_owner(world, result),
        "Merge draft 'try'/Tester draft/Tester one/Tester two/Tester user/Tester\nM dirty A staged ?? new/\nv1\ndraft\ndraft user draft user draft user"
    );
    assert!(!has_draft(world));
    let applied = state(world);
    let undo = done(world, &format!("undo {apply}"));
    assert_eq!(state(world), before);
    done(world, &format!("undo {undo}"));
    assert_eq!(state(world), applied);
}

fn a_new_branch_arrives_in_a_linked_work_tree(world: &mut World) {
    project(world);
    as_owner(
        world,
        "git worktree add -q ../linked; cd ../linked; echo staged >>both; git add both",
    );
    let work =
        "git switch -qc feature; echo more >>both; git commit -qam feature; git rev-parse HEAD";
    let mut jail = world.outside("cd ../linked; exec $JAIL --draft=try sh -ec \"$1\"");
    let commit = jail.args(["sh", work]).run().success();
    done(world, "--project-dir ../linked apply");
    let result = "git status -sb; cd ../linked; git status -sb; git rev-parse HEAD; git fsck --no-dangling 2>&1";
    assert_eq!(as_owner(world, result), format!("## main\n## feature\n{commit}"));
}

fn a_conflict_changes_nothing_and_says_where(world: &mut World) {
    project(world);
    draft(
        world,
        "sed -i 3s/.*/draft/ both; git commit -qam draft; echo draft | tee made gone fine; sed -i 7s/.*/draft/ dirty",
    );
    as_owner(
        world,
        "sed -i 3s/.*/user/ both; git commit -qam user; echo user >made; rm gone; sed -i 7s/.*/user/ dirty",
    );
    let before = (state(world), world.tree("project"));
    let places = [
        "both: both changed it at line 3",
        "dirty: both changed it at line 7",
        "made: both made it",
        "gone: the draft changed it",
        "refs/heads/main: the commits of both conflict in both",
    ];
    assert_mentions(&changes(world, "apply try --yes").refusal(1), &places);
    assert_eq!((state(world), world.tree("project")), before);
    done(world, "apply try fine");
    assert_eq!(as_owner(world, "cat fine made; git log -1 --format=%s"), "draft\nuser\nuser");

    let jail = ready(&mut world.inside("--draft=try", "echo ready; cat"));
    for verb in ["apply", "discard"] {
        changes(world, &format!("{verb} try --yes")).refusal(125);
    }
    jail.finish().success();
    assert_mentions(&changes(world, "discard try").refusal(125), &["add --yes"]);
    assert!(has_draft(world));
    changes(world, "discard try --yes").success();
    assert!(!has_draft(world));
}

fn guarded_files_of_a_draft_are_held(world: &mut World) {
    project(world);
    as_owner(world, "git config core.hooksPath hooks");
    draft(
        world,
        "mkdir .vscode away hooks; echo trap | tee .vscode/tasks.json .envrc away/settings.json hooks/pre-commit
         git add .envrc; git commit -qm trap; ln -s away .zed; echo fine >fine
         git init -q inner",
    );
    let plant = "echo trap >hooks/pre-push; git config --file config core.fsmonitor trap";
    world
        .outside(&format!("cd {STATE}/projects/*/drafts/try/files/inner/.git && {plant}"))
        .run()
        .success();
    let outcome = changes(world, "apply try --yes");
    outcome.success();
    assert_mentions(
        &outcome.stderr,
        &[
            "changes apply /mnt/project/.envrc",
            ".vscode/tasks.json",
            "inner/.git/config would act outside the jail, so its new version is held",
        ],
    );
    let traps = "grep -Rlw 'trap$' . --exclude-dir=logs --exclude-dir=objects; cat fine; git log -1 --format=%s";
    assert_eq!(as_owner(world, traps), "./away/settings.json\nfine\ntrap");
    done(world, "apply .envrc");
    assert_eq!(world.read("project/.envrc"), "trap\n");
    assert!(!world.inside("", "true").run().stderr.contains(".envrc"));
}

fn on_a_terminal_each_guarded_file_is_shown(world: &mut World) {
    draft(world, "echo first >.envrc; echo second >.exrc");
    let mut terminal = Terminal::open(world);
    terminal.enter(
        "HOME=/mnt/home /mnt/launcher/agent-sandbox changes --project-dir /mnt/project apply",
    );
    for (shown, answer) in [("create  .envrc", "y"), ("+first", "y"), ("+second", "n")] {
        assert_mentions(&terminal.expect("[y/N]"), &[shown]);
        terminal.enter(answer);
    }
    terminal.prompt();
    assert_eq!(world.tree("project"), [".envrc"]);
}

fn nothing_of_a_drafts_repository_arrives_but_checked_objects(world: &mut World) {
    project(world);
    draft(
        world,
        "echo new >new; git add new; git commit -qm new; git update-ref refs/replace/$(git rev-parse HEAD~) HEAD",
    );
    let in_draft = |script: &str| {
        as_owner(world, &format!("cd {STATE}/projects/*/drafts/try/files; {script}"))
    };
    let (blob, other) = (
        in_draft("echo new | git hash-object --stdin"),
        in_draft("echo bad | git hash-object -w --stdin"),
    );
    let [blob, other] = [blob, other].map(|id| format!(".git/objects/{}/{}", &id[..2], &id[2..]));
    in_draft(&format!(
        "mv {blob} ../blob; cp {other} {blob}; echo /mnt/elsewhere >>.git/objects/info/alternates
         mkdir -p .git/hooks .git/info; echo '* merge=trap' >.git/info/attributes
         for name in post-checkout post-merge reference-transaction; do echo 'touch /mnt/ran # trap' >.git/hooks/$name; done
         chmod +x .git/hooks/*; git config core.fsmonitor 'touch /mnt/ran # trap'"
    ));
    as_owner(world, "git commit -q --allow-empty -m user");
    let before = state(world);
    assert_mentions(
        &changes(world, "apply try --yes").refusal(125),
        &["nothing was changed", "git failed"],
    );
    in_draft(&format!("rm -f {blob}; mkfifo {blob}"));
    assert_mentions(&changes(world, "apply try --yes").refusal(125), &["not a plain file"]);
    assert_eq!(state(world), before);

    in_draft(&format!("mv ../blob {blob}"));
    assert_mentions(
        &changes(world, "apply try --yes").stderr,
        &["refs/replace/", "the draft stays"],
    );
    let result = "git show HEAD:new; git fsck --no-dangling 2>&1; git replace -l; grep -rlE '# trap|=trap|elsewhere' .git || true";
    assert_eq!(as_owner(world, result), "new");
    assert!(!world.exists("ran"));
}

fn hidden_protected_and_masked_files_stay(world: &mut World) {
    project(world);
    as_owner(
        world,
        "echo API_KEY=hunter2hunter2 >.env; mkdir private; echo secret >private/file; echo mine >.envrc",
    );
    let rules = "[files]\nhide = [\"/mnt/project/private\"]\nprotect = [\"/mnt/project/gone\"]\n";
    world.config(rules);
    let before = as_owner(world, "cat .env private/file gone .envrc");
    draft(world, "echo new >new");
    let edit = "rm -rf private .envrc; echo MORE=1 >>.env; echo changed >gone";
    as_owner(world, &format!("cd {STATE}/projects/*/drafts/try/files; {edit}"));
    let outcome = changes(world, "apply try --yes");
    assert_mentions(
        &outcome.stderr,
        &[".env: it is hidden", "gone: it is hidden", ".envrc: it is hidden"],
    );
    assert_eq!(as_owner(world, "cat .env private/file gone .envrc"), before);
    assert_eq!(world.read("project/new"), "new\n");
}

fn a_draft_stays_until_all_of_it_has_arrived(world: &mut World) {
    world.config("[changes]\nmax_file = \"1K\"\n");
    project(world);
    draft(world, "echo stashed >>both; git stash -q; seq 9999 >big; mkfifo pipe");
    assert_mentions(
        &changes(world, "apply --yes").stderr,
        &["refs/stash", "pipe", "the draft stays"],
    );
    assert_eq!(as_owner(world, "wc -l <big; git status -s"), "9999\n?? big");
    assert!(has_draft(world));
}

fn links_lead_no_file_out_of_the_project(world: &mut World) {
    world.write("outside/file", "old\n");
    as_owner(world, "mkdir dir kept; echo old | tee dir/file kept/file second");
    draft(world, "echo draft | tee dir/file dir/new second; rm -r kept; ln -s /mnt/outside kept");
    as_owner(world, "mv dir ../home/dir; ln -s ../outside dir; ln -f ../outside/file second");
    let outside = format!("cd ../outside; {FILES}");
    let untouched = as_owner(world, &outside);
    assert_mentions(&changes(world, "apply --yes").refusal(1), &["dir/file", "dir/new"]);
    as_owner(world, "rm dir; mv ../home/dir dir");
    done(world, "apply");
    assert_eq!(
        as_owner(world, "cat dir/* second; readlink kept"),
        "draft\ndraft\ndraft\n/mnt/outside"
    );
    assert_eq!(as_owner(world, &outside), untouched);
}

fn held_files_are_applied_or_discarded(world: &mut World) {
    project(world);
    as_owner(world, "echo old >.envrc; git add .envrc; git commit -qm envrc");
    let plant = "echo new | tee .envrc .exrc; mkdir -p .claude/hooks; echo new >.claude/hooks/a";
    assert_mentions(
        &world.inside("", plant).run().stderr,
        &["agent-sandbox changes apply /mnt/project/.envrc"],
    );
    assert_mentions(&changes(world, "apply").stderr, &["add --yes"]);
    changes(world, "discard .exrc --yes").success();
    let outcome = changes(world, "apply --yes");
    assert_mentions(&outcome.success(), &["-old\n+new"]);
    assert_eq!(
        as_owner(world, "cat .envrc .claude/hooks/a; test ! -e .exrc; find . ! -user $(id -u)"),
        "new\nnew"
    );
    assert_mentions(&changes(world, "apply --yes").stderr, &["no draft and no held file"]);
    done(world, "undo");
    assert_eq!(as_owner(world, "cat .envrc; git status -s"), "old");
}

fn a_file_that_the_release_moved_is_applied(world: &mut World) {
    world.output("", "echo new >.envrc");
    // All that the release kept about it is the record.
    as_owner(
        world,
        &format!(
            "rm -r {STATE}/projects/*/held; sed -i 's/,\"outcome\":\"held\"//' {STATE}/records/*"
        ),
    );
    done(world, "apply");
    assert_eq!(world.read("project/.envrc"), "new\n");
}
