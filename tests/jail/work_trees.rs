//! Work trees can be added, used and removed, and those of one repository share what the user gave it.

use crate::common::{Run, World};
use crate::git::{as_owner, clone};
use crate::site::{STATE, Site, assert_mentions, ready};

crate::cases![
    one_in_the_project_is_added_used_and_removed,
    one_outlives_the_jail_beside_it,
    one_outside_the_project_is_named_at_once,
    one_that_the_user_adds_meanwhile_is_not_named,
    they_share_trust_grants_and_caches,
    a_pointer_joins_no_other_project,
    one_that_has_its_own_home_keeps_it,
];

/// With a guarded file among the tracked ones, as most projects have.
fn clone_with_guarded_file(world: &World) {
    clone(world);
    as_owner(world, "mkdir .vscode; echo {} >.vscode/settings.json; git add .; git commit -qm two");
}

fn one_in_the_project_is_added_used_and_removed(world: &mut World) {
    clone_with_guarded_file(world);
    for script in [
        "git worktree add -q trees/a; git worktree add -q trees/b; git worktree remove trees/b",
        "cd trees/a; echo 2 >sub/file; git commit -qam work",
        "git merge -q a; git worktree remove trees/a; git branch -qd a; git worktree add -q trees/c",
    ] {
        let outcome = world.inside("", script).run();
        assert_eq!((outcome.success().as_str(), outcome.stderr.as_str()), ("", ""), "{script}");
    }
    world.output("", "git worktree move trees/c trees/d");
    assert_eq!(world.read("project/trees/d/.vscode/settings.json"), "{}\n");
    world.output("", "git worktree remove trees/d");
    let state =
        "git worktree list | wc -l; git status --porcelain; git log -1 --format=%s; ls trees";
    assert_eq!(as_owner(world, state), "1\nwork");
}

fn one_outlives_the_jail_beside_it(world: &mut World) {
    clone_with_guarded_file(world);
    let mut first = ready(&mut world.inside("", "echo ready; read go"));
    world.output("", "git worktree add -q .claude/worktrees/a");
    let script =
        "echo ready; read go; echo 2 >sub/file; git commit -qam work; git status --porcelain";
    let mut second = ready(&mut world.inside("--project-dir .claude/worktrees/a", script));
    first.send("\n");
    assert_eq!(first.finish().stderr, "");
    second.send("\n");
    let outcome = second.finish();
    assert_eq!((outcome.success().as_str(), outcome.stderr.as_str()), ("ready", ""));
    assert_eq!(as_owner(world, "git show --format=%s --name-only a"), "work\n\nsub/file");
}

fn one_outside_the_project_is_named_at_once(world: &mut World) {
    clone(world);
    let script = "exec $JAIL sh -c 'git worktree add -q ~/side; read go' 2>&1";
    let mut jail = world.outside(script).start();
    jail.expect("the work tree /mnt/home/side exists only in the jail");
    jail.expect("--write /mnt/home/side\n");
    jail.send("\n");
    jail.finish().success();

    // Also if the command ends at once, and not once the option is given.
    let outcome = world.inside("", "git worktree add -q /tmp/other").run();
    assert_mentions(&outcome.stderr, &["/tmp/other exists only in the jail"]);
    world.mkdir("real");
    assert_eq!(world.inside("--write /mnt/real", "git worktree add -q ../real").run().stderr, "");
    assert_eq!(as_owner(world, "git -C ../real branch --show-current"), "real");
}

fn one_that_the_user_adds_meanwhile_is_not_named(world: &mut World) {
    clone(world);
    let mut jail = ready(&mut world.inside("", "echo ready; read go"));
    as_owner(world, "git worktree add -q ../linked");
    jail.send("\n");
    assert_eq!(jail.finish().stderr, "");
}

/// Gives the main work tree a trusted file, a grant and a cache, and adds a linked work tree.
fn furnish(world: &World) {
    clone(world);
    world.write("data/file", "granted\n");
    world.config("[projects.'/mnt/project']\nfiles.read = ['/mnt/data']");
    world.write("project/.agent-sandbox.toml", "env.set.FROM_FILE = 'trusted'");
    as_owner(world, "git add .; git commit -qm rules; git worktree add -q ../linked");
    world.launch("config trust --yes").run().success();
    world.output("", "mkdir ~/.cache; echo cached >~/.cache/file");
}

fn what_is_shared(world: &World, project: &str) -> String {
    let script = "echo $FROM_FILE; cat /mnt/data/file ~/.cache/file || true";
    world.output(&format!("--project-dir /mnt/{project}"), script)
}

fn they_share_trust_grants_and_caches(world: &mut World) {
    furnish(world);
    assert_eq!(what_is_shared(world, "linked"), "trusted\ngranted\ncached");

    // What is given in a linked work tree holds in the main one too.
    let in_linked = |words| world.outside(&format!("cd ../linked; $JAIL {words}")).run().success();
    world.write("more/file", "");
    in_linked("config allow --project /mnt/more");
    world.probes("", &[("read /mnt/more/file", "ok")]);
    world.write("linked/.agent-sandbox.toml", "env.set.FROM_FILE = 'edited'");
    assert!(!what_is_shared(world, "linked").contains("edited"));
    in_linked("config trust --yes");
    assert_mentions(&what_is_shared(world, "project"), &["trusted"]);
    world.write("project/.agent-sandbox.toml", "env.set.FROM_FILE = 'edited'");
    assert_mentions(&what_is_shared(world, "project"), &["edited"]);
    world.launch("config trust --revoke").run().success();
    for project in ["project", "linked"] {
        assert!(!what_is_shared(world, project).contains("edited"));
    }
}

fn a_pointer_joins_no_other_project(world: &mut World) {
    furnish(world);
    world.write("intruder/.agent-sandbox.toml", world.read("project/.agent-sandbox.toml"));
    // A git directory of its own can point back, and name any other as the common one.
    world.write("intruder/own/worktrees/x/gitdir", "/mnt/intruder/.git\n");
    world.write("intruder/own/worktrees/x/commondir", "/mnt/project/.git\n");
    for target in [
        "/mnt/project/.git",
        "/mnt/project/.git/worktrees/linked",
        "/mnt/intruder/own/worktrees/x",
        "/mnt/project/.git/worktrees/../../../intruder/own/worktrees/x",
    ] {
        world.write("intruder/.git", format!("gitdir: {target}\n"));
        assert_eq!(what_is_shared(world, "intruder"), "", "{target}");
    }
}

fn one_that_has_its_own_home_keeps_it(world: &mut World) {
    furnish(world);
    // Without its pointer it is a project by itself, and gets what a work tree used to get.
    as_owner(world, "mv ../linked/.git ../pointer");
    world.output("--project-dir /mnt/linked", "mkdir ~/.cache; echo own >~/.cache/file");
    as_owner(world, "mv ../pointer ../linked/.git");
    assert_eq!(what_is_shared(world, "linked"), "trusted\ngranted\nown");
    world.launch("jails prune --project /mnt/linked").run().success();
    assert_eq!(what_is_shared(world, "linked"), "trusted\ngranted\ncached");
    let homes = world.outside(&format!("ls -d {STATE}/projects/*/home | wc -l")).run().success();
    assert_eq!(homes, "1");
}
