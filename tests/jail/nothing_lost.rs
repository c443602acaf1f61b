//! Undo and apply lose no version, whatever was edited and wherever they are killed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::common::{Need, Run, World};
use crate::git::{as_owner, clone};
use crate::site::Site;
use crate::undo::{USER, changes, done, id_in, state};

crate::cases![
    undo_and_its_undo_keep_every_version: [USER],
    apply_and_its_undo_keep_every_version: [USER],
    a_killed_undo_is_finished_by_the_next: [USER, Need::Program("strace")],
    a_killed_apply_is_finished_by_the_next: [USER, Need::Program("strace")],
];

const ROUNDS: u8 = 12;
const PATHS: [&str; 10] = ["a", "b", "c", "d", "a/a", "a/b", "b/a", "b/b", "a/a/a", "e"];

/// Each path with its mode and its content or target. A directory has neither of the two.
type Files = BTreeMap<String, (u32, Option<String>)>;

fn files(world: &World) -> Files {
    use std::os::unix::fs::MetadataExt;
    let read = |name: String| {
        let path = world.path(&format!("project/{name}"));
        let link = fs::read_link(&path).map(|target| target.display().to_string());
        let content = link.or_else(|_| fs::read_to_string(&path)).ok();
        (name, (fs::symlink_metadata(&path).unwrap().mode(), content))
    };
    world.tree("project").into_iter().map(read).collect()
}

fn versions(files: &Files) -> BTreeSet<&String> {
    files.values().flat_map(|(_, content)| content).collect()
}

/// A script of random edits. Each writes a version that no other does.
fn edits(random: &mut TestRng, who: &str, count: usize) -> String {
    let mut script = String::new();
    for _ in 0..count {
        let [path, other] = [(); 2].map(|()| PATHS[random.random_range(..PATHS.len())]);
        let version = format!("{who}-{}", random.random::<u32>());
        let write = format!("mkdir -p $(dirname {path}); rm -rf {path}; echo {version} >{path}");
        script += &match random.random_range(0..9) {
            0 => format!("rm -rf {path}"),
            1 => format!("rm -f {path}; mkdir -p {path}"),
            2 => format!("rm -rf {path}; ln -s {version}/nowhere {path}"),
            3 => format!("test -f {path} && chmod +x {path}"),
            4 => format!("mv -T {path} {other}"),
            5 => format!("test -f {path} && echo {version} >{path}"),
            _ => write,
        };
        script += "\n";
    }
    format!("set +e; exec 2>/dev/null\n{script}true")
}

fn rounds() -> impl Iterator<Item = (u8, TestRng)> {
    (0..ROUNDS).map(|seed| (seed, TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32])))
}

/// The user's later edits may stand in the way of a path, which makes the status 1.
fn undone_as_far_as_safe(world: &World, words: &str) -> String {
    let outcome = changes(world, &format!("{words} --yes"));
    let is_blocked = outcome.stderr.contains("move that away");
    assert_eq!(outcome.status.code(), Some(is_blocked.into()), "{outcome:?}");
    outcome.stderr.split_whitespace().last().unwrap().into()
}

fn undo_and_its_undo_keep_every_version(world: &mut World) {
    for (seed, mut random) in rounds() {
        let random = &mut random;
        as_owner(world, &edits(random, "old", 6));
        let before = files(world);
        world.output("--checkpoint", &format!("echo {seed} >round; {}", edits(random, "run", 6)));
        let after = files(world);
        as_owner(world, &edits(random, "user", 3));
        let now = files(world);
        let undo = undone_as_far_as_safe(world, "undo");
        let undone = files(world);
        for path in PATHS.map(String::from) {
            let [before_it, after_it, now_it, undone_it] =
                [&before, &after, &now, &undone].map(|side| side.get(&path));
            let is_users = |other: &&str| after.get(*other) != now.get(*other);
            let is_related = |other: &&str| other.starts_with(&path) || path.starts_with(other);
            if now_it != after_it || before_it == after_it {
                assert_eq!(undone_it, now_it, "seed {seed}: {path}");
            } else if !PATHS.iter().filter(|it| is_related(it)).any(is_users) {
                assert_eq!(undone_it, before_it, "seed {seed}: {path}");
            }
        }
        let redo = done(world, &format!("undo {undo}"));
        assert_eq!(files(world), now, "seed {seed}");
        done(world, &format!("undo {redo}"));
        assert_eq!(files(world), undone, "seed {seed}");
    }
}

fn apply_and_its_undo_keep_every_version(world: &mut World) {
    let mut applied = 0;
    for (seed, mut random) in rounds() {
        as_owner(world, &edits(&mut random, "old", 6));
        let base = files(world);
        let list = "find . -type l -printf '%l\\n' -o -type f -exec cat {} +";
        let work = format!("echo {seed} >round; {}; {list}", edits(&mut random, "draft", 4));
        let drafts = world.output("--draft=try", &work);
        as_owner(world, &edits(&mut random, "user", 2));
        let now = files(world);
        let outcome = changes(world, "apply try --yes");
        if outcome.stderr.contains("conflicts with the project") {
            assert_eq!(files(world), now, "seed {seed}");
            changes(world, "discard try --yes").success();
            continue;
        }
        applied += 1;
        let merged = files(world);
        let is_new = |version: &&str| versions(&base).iter().all(|old| old.trim() != *version);
        let users = versions(&now).into_iter().map(|version| version.trim());
        for version in drafts.lines().chain(users).filter(is_new) {
            assert!(
                versions(&merged).iter().any(|it| it.trim() == version),
                "seed {seed}: {version}"
            );
        }
        let undo = done(world, &format!("undo {}", id_in(&outcome)));
        assert_eq!(files(world), now, "seed {seed}");
        done(world, &format!("undo {undo}"));
        assert_eq!(files(world), merged, "seed {seed}");
    }
    assert!((ROUNDS / 3..ROUNDS).contains(&applied), "{applied} were applied");
}

/// The calls by which the project, the journal and the store change.
const CALLS: [&str; 8] =
    ["renameat2", "renameat", "unlinkat", "unlink", "mkdirat", "symlinkat", "fchmod", "fsync"];

/// Calls `attempt` with a prefix that kills a command at each of these calls in turn. It returns
/// whether the command was killed.
fn at_each_step(calls: &[&str], mut attempt: impl FnMut(&str) -> bool) {
    let mut kills = 0;
    for call in calls {
        let kill = |turn| {
            format!(
                "strace -o /dev/null -e trace=?{call} -e inject=?{call}:signal=KILL:when={turn}"
            )
        };
        kills += (1..).take_while(|&turn: &u32| attempt(&kill(turn))).count();
    }
    assert!(kills >= 5, "only {kills} kills");
}

fn is_killed(world: &World, kill: &str, words: &str) -> bool {
    let script = format!("{kill} $JAIL changes {words} --yes >/dev/null 2>&1; echo $?");
    let status = world.outside(&script).run().success();
    assert!(status == "0" || status == "137", "{kill}: {status}");
    status == "137"
}

const WORK: &str = "echo new >sub/file; rm link; mkdir link; echo new >link/file; ln -s new soft";

fn a_killed_undo_is_finished_by_the_next(world: &mut World) {
    as_owner(world, "mkdir sub; echo old >sub/file; ln -s old link; chmod 500 sub");
    let mut wanted = files(world);
    world.output("--checkpoint", WORK);
    let mut id = String::new();
    // Each undo is taken back by the next, so that both directions are tried.
    at_each_step(&CALLS, |kill| {
        let (now, undo) = (files(world), format!("undo {id}"));
        let is_killed = is_killed(world, kill, &undo);
        id = done(world, &undo);
        assert_eq!(files(world), std::mem::replace(&mut wanted, now), "{kill}");
        is_killed
    });
    as_owner(world, "chmod 700 sub");
}

fn a_killed_apply_is_finished_by_the_next(world: &mut World) {
    clone(world);
    as_owner(world, "ln -s old link");
    let (before, mut applied) = (state(world), None);
    let work = "export GIT_AUTHOR_DATE='@1 +0000' GIT_COMMITTER_DATE='@1 +0000'";
    // The writer is the undo's, so the steps within one file are tried there.
    at_each_step(&["renameat2", "unlink", "fsync"], |kill| {
        world.output(
            "--draft=try",
            &format!("{work}; echo new >sub/file; git commit -qam new; ln -sf new link"),
        );
        let is_killed = is_killed(world, kill, "apply try");
        // The draft is gone if the kill came after the last step.
        changes(world, "apply try --yes");
        let now = state(world);
        assert!(now != before && now == *applied.get_or_insert(now.clone()), "{kill}: {now}");
        done(world, "undo");
        assert_eq!(state(world), before, "{kill}");
        is_killed
    });
}
