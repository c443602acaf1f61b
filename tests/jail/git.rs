//! Git does its daily work in each layout, with the user's identity and none of their secrets.

use crate::common::{Run, World};
use crate::site::{Site, assert_mentions};

crate::cases![
    daily_work_in_a_plain_repository,
    daily_work_in_a_subdirectory,
    daily_work_in_a_linked_work_tree,
    daily_work_with_and_in_a_submodule,
    a_pointer_earns_no_grant_without_its_back_link,
    other_work_trees_survive_a_prune,
    identity_and_aliases_carry_over_and_secrets_do_not,
    repositories_made_inside_behave_as_usual,
    a_checkout_that_changes_a_guarded_file_says_how_to_finish,
    known_hosts_carry_over_and_keys_do_not,
];

/// Runs a script outside as the project's owner, whom git would otherwise not trust.
pub fn as_owner(world: &World, script: &str) -> String {
    let (uid, gid) = world.owner_ids();
    let is_other = world.caller_ids().0 != uid;
    let switch = if is_other {
        format!("setpriv --reuid {uid} --regid {gid} --clear-groups")
    } else {
        String::new()
    };
    world.outside(&format!("exec {switch} sh -ec \"$1\"")).args(["sh", script]).run().success()
}

/// The project becomes a clone of `/mnt/remote`, which has a branch `topic` too.
pub fn clone(world: &World) {
    let settings = "[user]\nname = Tester\nemail = t@example.org\n[init]\ndefaultBranch = main\n[protocol \"file\"]\nallow = always\n";
    world.write("~/.gitconfig", settings);
    world.chmod("", 0o1777);
    as_owner(
        world,
        "git init -q --bare ../remote; git init -q; git remote add origin /mnt/remote
         mkdir sub; echo 1 >sub/file; git add .; git commit -qm one; git push -q origin main main:topic",
    );
}

const DAILY_WORK: &str = "
    git switch -qc mine; echo 2 >own; git add own; git commit -qm mine
    git fetch -q; git switch -q topic; echo 3 >other; git add other; git stash -q; git stash pop -q
    git commit -qm topic; git push -q; git switch -q mine; git rebase -q topic; git push -qu origin mine
    git status --porcelain";

fn assert_daily_work(world: &World, directory: &str) {
    let mut command =
        world.outside(&format!("cd {directory}; exec $JAIL -w /mnt/remote sh -ec \"$1\""));
    let outcome = command.args(["sh", DAILY_WORK]).run();
    assert_eq!((outcome.success().as_str(), outcome.stderr.as_str()), ("", ""));
    assert_eq!(
        as_owner(world, "git -C ../remote log --format=%s/%an mine"),
        "mine/Tester\ntopic/Tester\none/Tester"
    );
}

fn daily_work_in_a_plain_repository(world: &mut World) {
    clone(world);
    assert_daily_work(world, ".");
}

fn daily_work_in_a_subdirectory(world: &mut World) {
    clone(world);
    assert_daily_work(world, "sub");
}

fn daily_work_in_a_linked_work_tree(world: &mut World) {
    clone(world);
    as_owner(world, "git worktree add -q ../linked");
    assert_daily_work(world, "../linked");
    world.probes(
        "--project-dir /mnt/linked",
        &[
            ("write /mnt/project/.git/description", "ok"),
            ("write /mnt/project/.git/config", "ok"),
            ("write /mnt/project/.git/hooks/pre-commit", "ok"),
            ("write /mnt/project/.git/worktrees/linked/commondir", "EROFS"),
            ("write /mnt/linked/.git", "EROFS"),
            ("read /mnt/project/sub/file", "ENOENT"),
        ],
    );
}

fn daily_work_with_and_in_a_submodule(world: &mut World) {
    clone(world);
    as_owner(world, "git submodule -q add /mnt/remote lib/part; git commit -qm part");
    assert_daily_work(world, "lib/part");
    world.output("", "git -C lib/part commit -q --allow-empty -m more; git commit -qam bump; git submodule status");
    world.probes(
        "",
        &[
            ("write lib/part/new", "ok"),
            ("write .git/modules/lib/part/config", "ok"),
            ("write .git/modules/lib/part/hooks/pre-commit", "ok"),
        ],
    );
    // The pointer is watched and not mounted over, so that git can remove or move the submodule.
    let pointer = world.read("project/lib/part/.git");
    let script = "echo 'gitdir: /tmp' >lib/part/.git
        until grep -qs modules lib/part/.git; do sleep 0.01; done";
    assert_mentions(&world.inside("", script).run().stderr, &["lib/part/.git"]);
    assert_eq!(world.read("project/lib/part/.git"), pointer);
}

fn a_pointer_earns_no_grant_without_its_back_link(world: &mut World) {
    clone(world);
    as_owner(world, "git worktree add -q ../linked");
    for target in ["/mnt/project/.git", "/mnt/project/.git/worktrees/linked"] {
        world.write("intruder/.git", format!("gitdir: {target}\n"));
        let outcome =
            world.launch("--project-dir /mnt/intruder probe read /mnt/project/.git/HEAD").run();
        assert_eq!(outcome.success(), "ENOENT");
        assert_mentions(&outcome.stderr, &["does not point back"]);
    }
}

fn other_work_trees_survive_a_prune(world: &mut World) {
    clone(world);
    as_owner(world, "git worktree add -q ../linked");
    world.output("", "git worktree prune; git gc -q");
    assert_eq!(as_owner(world, "git -C ../linked branch --show-current"), "linked");
}

fn identity_and_aliases_carry_over_and_secrets_do_not(world: &mut World) {
    clone(world);
    world.write("~/work.inc", "[user]\nemail = t@work.example\n");
    world.write(
        "~/.gitconfig",
        "[user]\nname = Tester\nemail = t@example.org\n[alias]\nlast = log -1 --format=%ae\n\
         [credential]\nhelper = hunter2\n[commit]\ngpgSign = true\n\
         [url \"https://me:hunter2@example.org/\"]\ninsteadOf = x:\n\
         [includeIf \"gitdir:/mnt/project/\"]\npath = ~/work.inc\n",
    );
    as_owner(
        world,
        "git config http.extraHeader 'AUTHORIZATION: basic hunter2'; git config commit.gpgSign true
         git remote add fork https://me:hunter2@example.org/fork",
    );
    let outcome = world
        .inside("", "git commit -q --allow-empty -m x; git last; git config -l; cat .git/config")
        .run();
    assert_mentions(&outcome.success(), &["t@work.example\n", "https://example.org/fork"]);
    assert!(!outcome.stdout.contains("hunter2"), "{outcome:?}");
    assert_mentions(&outcome.stderr, &["not signed"]);
    assert_mentions(&world.read("project/.git/config"), &["hunter2"]);
    world.write("project/.agent-sandbox.toml", "files.protect = '.git'");
    assert!(!world.output("", "cat .git/config").contains("hunter2"));
}

fn repositories_made_inside_behave_as_usual(world: &mut World) {
    clone(world);
    let script =
        "git worktree add -q trees/a; git clone -q /mnt/remote copy; git add copy 2>/dev/null
        cd copy; git switch -q topic; git rev-parse --abbrev-ref @{upstream}";
    let outcome = world.inside("-r /mnt/remote", script).run();
    assert_eq!((outcome.success().as_str(), outcome.stderr.as_str()), ("origin/topic", ""));
    assert_eq!(
        as_owner(world, "git -C trees/a branch --show-current; git -C copy remote"),
        "a\norigin"
    );
}

fn a_checkout_that_changes_a_guarded_file_says_how_to_finish(world: &mut World) {
    world.config("guard.tracked = 'read-only'");
    clone(world);
    as_owner(
        world,
        "echo old >.envrc; git add .; git commit -qm old
         git switch -qc next; echo new | tee .envrc >sub/file; git commit -qam new; git switch -q main",
    );
    let outcome = world
        .inside("", "git switch -q next || true; git branch --show-current; cat sub/file .envrc")
        .run();
    assert_eq!(outcome.success(), "next\nnew\nold");
    assert_mentions(&outcome.stderr, &["git restore /mnt/project/.envrc"]);
    assert_eq!(as_owner(world, "git restore /mnt/project/.envrc; cat .envrc"), "new");
    assert_eq!(world.output("--write .envrc", "git switch -q main; cat .envrc"), "old");
}

fn known_hosts_carry_over_and_keys_do_not(world: &mut World) {
    world.write("~/.ssh/known_hosts", "git.example ssh-ed25519 AAAA\n");
    assert_mentions(
        &world.output("", "cat /etc/ssh/ssh_known_hosts; test ! -e ~/.ssh"),
        &["git.example"],
    );
}
