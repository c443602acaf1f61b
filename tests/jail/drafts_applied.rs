//! All of a draft's work arrives, and only once: big files, what it got a copy of later, and what it
//! does after an apply.

use crate::common::{Run, World};
use crate::git::{as_owner, clone};
use crate::site::{Site, assert_mentions};
use crate::undo::{USER, changes, done, state};

crate::cases![
    big_files_arrive_and_can_be_taken_back,
    nothing_changes_if_a_big_file_cannot_be_kept: [USER],
    lfs_objects_arrive_checked: [USER],
    a_draft_goes_on_from_what_was_applied: [USER],
    an_undo_gives_the_work_back_to_the_draft: [USER],
    commits_go_on_from_what_was_applied: [USER],
    commits_for_another_branch_never_turn_into_edits: [USER],
    work_in_what_was_granted_later_is_seen_and_applied,
    a_copy_that_nobody_wrote_to_is_no_work: [USER],
];

fn draft(world: &World, script: &str) {
    world.output("--draft=p", script);
}

fn has_draft(world: &World) -> bool {
    world.outside("ls ~/.local/state/*/projects/*/drafts/p/draft.json || true").run().success()
        != ""
}

fn diff(world: &World) -> String {
    changes(world, "diff p").success()
}

fn big_files_arrive_and_can_be_taken_back(world: &mut World) {
    world.config("changes.max_file = \"64K\"");
    as_owner(
        world,
        "for name in edited removed mode both; do (echo $name; seq 20000) >$name; done",
    );
    let before = as_owner(world, "cksum *; ls -l mode | cut -c4");
    for has_checkpoint in [false, true] {
        if has_checkpoint {
            world.output("--checkpoint", "true");
        }
        draft(world, "echo x >>edited; rm removed; chmod +x mode; seq 30000 >new");
        let apply = done(world, "apply p");
        let result = "ls | xargs; tail -qn1 edited new; test -x mode";
        assert_eq!(as_owner(world, result), "both edited mode new\nx\n30000");
        assert!(!has_draft(world));
        done(world, &format!("undo {apply}"));
        assert_eq!(as_owner(world, "cksum *; ls -l mode | cut -c4"), before);
    }
    draft(world, "echo draft >>both");
    as_owner(world, "echo user >>both");
    assert_mentions(&changes(world, "apply p --yes").refusal(1), &["both: both changed it"]);
}

fn nothing_changes_if_a_big_file_cannot_be_kept(world: &mut World) {
    world.config("changes.max_file = \"64K\"\nchanges.max_store = \"1M\"");
    as_owner(world, "seq 300000 >big");
    draft(world, "echo x >>big; echo 1 >small");
    let refusal = changes(world, "apply p --yes").refusal(1);
    assert_mentions(&refusal, &["nothing was changed", "big: ", "changes.max_store"]);
    assert!(!world.exists("project/small"));
    world.config("changes.max_file = \"9M\"");
    done(world, "apply p");
    assert_eq!(as_owner(world, "tail -qn1 big small"), "x\n1");
}

fn lfs_objects_arrive_checked(world: &mut World) {
    world.config("changes.max_file = \"64K\"");
    clone(world);
    let add = "for count in 5 30000; do id=$(seq $count | sha256sum | cut -c-64)
        dir=.git/lfs/objects/$(echo $id | cut -c-2)/$(echo $id | cut -c3-4); mkdir -p $dir; seq $count >$dir/$id
        done; git commit -qm pointers --allow-empty; echo forged >$dir/0000";
    draft(world, add);
    let before = state(world);
    assert_mentions(
        &changes(world, "apply p --yes").refusal(1),
        &["0000: it is not the LFS object"],
    );
    assert_eq!(state(world), before);
    draft(world, "rm .git/lfs/objects/*/*/0000");
    done(world, "apply p");
    let result = "git log -1 --format=%s; cat .git/lfs/objects/*/*/* | wc -l";
    assert_eq!(as_owner(world, result), "pointers\n30005");
}

fn a_draft_goes_on_from_what_was_applied(world: &mut World) {
    as_owner(world, "echo 0 >b; echo old >gone");
    draft(world, "mkdir d; echo new >d/n; echo 1 >>b; rm gone");
    done(world, "apply p d gone");
    let rest = diff(world);
    assert!(rest.contains("+1") && !rest.contains("+new") && !rest.contains("-old"), "{rest}");
    // A FIFO is not applied, and keeps the draft.
    draft(world, "echo more >>d/n; echo old >gone; mkfifo pipe");
    done(world, "apply p");
    assert_eq!(as_owner(world, "cat b d/n gone | xargs"), "0 1 new more old");
    assert_eq!(diff(world), "");
    draft(world, "echo 0 >b; rm -r d pipe");
    done(world, "apply p");
    assert_eq!(as_owner(world, "ls | xargs; cat b"), "b gone\n0");
    assert!(!has_draft(world));
}

fn an_undo_gives_the_work_back_to_the_draft(world: &mut World) {
    as_owner(world, "seq 9 >a");
    draft(world, "sed -i 1s/.*/first/ a; echo new >n; echo 1 >other");
    let first = done(world, "apply p a n");
    draft(world, "sed -i 2s/.*/second/ a");
    let second = done(world, "apply p a");
    let added = || {
        Vec::from_iter(
            diff(world)
                .lines()
                .filter_map(|it| it.strip_prefix('+'))
                .filter(|it| !it.starts_with('+')),
        )
        .join(" ")
    };
    assert_eq!(added(), "1");
    let undo = done(world, &format!("undo {second}"));
    assert_eq!(added(), "second 1");
    done(world, &format!("undo {undo}"));
    assert_eq!(added(), "1");
    done(world, &format!("undo {second}"));
    done(world, &format!("undo {first} a"));
    assert_eq!(added(), "first second 1");
    as_owner(world, "sed -i 9s/.*/user/ a");
    done(world, "apply p");
    assert_eq!(as_owner(world, "grep -h '[a-z]' a n | xargs"), "first second user new");
}

fn commits_go_on_from_what_was_applied(world: &mut World) {
    clone(world);
    draft(world, "echo 1 >n; git add n; git commit -qm two; git branch side; mkfifo pipe");
    let apply = done(world, "apply p");
    as_owner(world, "git pack-refs --all");
    done(world, &format!("undo {apply}"));
    done(world, "apply p");
    assert_eq!(as_owner(world, "git log -1 --format=%s side; git status -s"), "two");
    draft(world, "git switch -qc next; echo 2 >>n; git commit -qam three; rm pipe");
    assert_mentions(&changes(world, "show p").success(), &["three"]);
    done(world, "apply p");
    let result = "git branch --show-current; git log --format=%s | xargs; git status -s";
    assert_eq!(as_owner(world, result), "next\nthree two one");
}

fn commits_for_another_branch_never_turn_into_edits(world: &mut World) {
    clone(world);
    draft(world, "echo 1 >n; git add n; git commit -qm two; mkfifo pipe");
    as_owner(world, "git switch -qc elsewhere");
    done(world, "apply p");
    draft(world, "echo 1 >loose; rm pipe");
    done(world, "apply p");
    assert_eq!(as_owner(world, "git log -1 --format=%s main; git status -s"), "two\n?? loose");
}

/// `data` is ignored, and big enough to be borrowed.
fn with_data(world: &World) {
    clone(world);
    as_owner(
        world,
        "echo data >.gitignore; mkdir -p data/results data/raw data/many; truncate -s 21M data/raw/big
         echo old >data/results/table; echo API_TOKEN=hunter2hunter2hunter2 >data/results/.env",
    );
}

fn work_in_what_was_granted_later_is_seen_and_applied(world: &mut World) {
    with_data(world);
    as_owner(world, "echo old >notes");
    world.output("--draft=p --hide notes", "echo early >early");
    world.output("--draft=p -w data/results -w notes", "true");
    let untouched = diff(world);
    assert!(untouched.contains("+early") && !untouched.contains("data"), "{untouched}");
    draft(world, "echo new | tee -a notes data/results/table >data/results/plot");
    let seen = diff(world);
    // What any of its runs hid is shown only by name.
    assert_mentions(&changes(world, "diff p notes").success(), &[" old\n+new"]);
    assert_mentions(&seen, &["b/data/results/table", "b/data/results/plot"]);
    assert!(!seen.contains("hunter2") && !seen.contains("+old"), "{seen}");
    done(world, "apply p");
    assert_eq!(
        as_owner(world, "cat early notes data/results/* | xargs"),
        "early old new new old new"
    );
    assert!(!has_draft(world));
}

fn a_copy_that_nobody_wrote_to_is_no_work(world: &mut World) {
    with_data(world);
    as_owner(world, "cd data/many; seq 2001 | xargs touch");
    for (script, stays) in
        [("echo 1 >one", false), ("echo 1 >data/many/7", true), ("rm data/many/7", true)]
    {
        draft(world, "true");
        world.output("--draft=p -w data", script);
        let applied = changes(world, "apply p --yes");
        applied.success();
        assert_eq!(applied.stderr.contains("data is ignored and big"), stays, "{}", applied.stderr);
        assert_eq!(has_draft(world), stays);
        if stays {
            changes(world, "discard p --yes").success();
        }
    }
}
