//! Which runs get checkpoints, where they are kept, and what happens when one cannot be taken.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use crate::common::{Caller, Need, Run, Terminal, World};
use crate::site::{STATE, Site, assert_mentions, ready};

const USER: Need = Need::Callers(&[Caller::Ordinary]);

crate::cases![
    the_first_run_ever_does_not_see_the_store,
    agents_get_checkpoints_and_other_runs_make_no_store,
    an_untrusted_project_can_only_add_checkpoints: [USER],
    a_site_can_demand_checkpoints_and_bound_the_store: [USER],
    a_jail_can_ask_for_a_checkpoint,
    no_jail_sees_the_store: [Need::Callers(&[Caller::Ordinary, Caller::Root])],
    a_jail_cannot_push_out_its_first_checkpoint: [USER],
    what_the_user_hides_is_not_copied: [USER],
    closed_files_are_read_and_keep_their_modes: [USER],
    a_linked_work_tree_is_covered_with_its_history: [USER, Need::Program("git")],
    the_next_run_ends_a_run_whose_supervisor_was_killed: [USER],
    a_slow_checkpoint_shows_progress_and_can_be_skipped: [USER],
    a_small_disk_warns_and_the_run_goes_on: [Need::Callers(&[Caller::Root])],
];

const STORE: &str = "~/.local/state/agent-sandbox/changes/*";

fn count(world: &World) -> usize {
    world.outside(&format!("ls {STORE}/checkpoints | wc -l")).run().success().parse().unwrap()
}

/// Whether a small file with this text was copied into the store.
fn is_stored(world: &World, text: &str) -> bool {
    !world.outside(&format!("grep -rl {text} {STORE} || true")).run().success().is_empty()
}

fn agents_get_checkpoints_and_other_runs_make_no_store(world: &mut World) {
    world.write("~/.config/agent-sandbox/profiles/bot.toml", "agent.directories = ['~/.bot']");
    world.output("", "true");
    world.output("-p bot --no-checkpoint", "true");
    assert!(!world.exists(&format!("{STATE}/changes")));
    world.output("-p bot", "true");
    assert_eq!(count(world), 2);
    world.output("--no-checkpoint --checkpoint", "true");
    assert_eq!(count(world), 4);
    world.config("changes.checkpoint = 'never'");
    world.output("-p bot", "true");
    assert_eq!(count(world), 4);
    world.config("changes.max_file = 'lots'");
    let refusal = world.launch("true").run().refusal(125);
    assert_mentions(&refusal, &["config.toml:1", "`lots` is not a value for max_file"]);
}

fn an_untrusted_project_can_only_add_checkpoints(world: &mut World) {
    world.config("changes.checkpoint = 'always'");
    world.write("project/work", "precious ".repeat(1000));
    let shrinking =
        "files.hide = 'work'\n[changes]\ncheckpoint = 'never'\nmax_file = '1K'\nmax_store = '64K'";
    world.write("project/.agent-sandbox.toml", shrinking);
    let said = world.launch("true 2>&1").run().success();
    assert_mentions(&said, &["changes.checkpoint", "changes.max_file", "changes.max_store"]);
    assert!(is_stored(world, "precious"));
    assert_mentions(&world.launch("explain").run().success(), &["max_file  20M", "max_store 2G"]);

    world.config("");
    world.write("project/.agent-sandbox.toml", "changes.checkpoint = 'always'");
    world.output("", "true");
    assert_eq!(count(world), 4);
}

fn a_site_can_demand_checkpoints_and_bound_the_store(world: &mut World) {
    let rules = "[enforce.changes]\ncheckpoint = 'always'\nmax_store = '10M'";
    world.write("etc/agent-sandbox/config.toml", rules);
    world.settle(&[("etc", "/etc")]);
    world.output("", "true");
    assert_eq!(count(world), 2);
    assert_mentions(&world.launch("explain").run().success(), &["max_store 10M"]);
    assert_mentions(
        &world.launch("--no-checkpoint true").run().refusal(125),
        &["not allowed at this site"],
    );
    world.config("changes.max_store = '1G'");
    assert_mentions(&world.launch("true").run().refusal(125), &["changes.max_store above 10M"]);
}

fn a_jail_can_ask_for_a_checkpoint(world: &mut World) {
    let script =
        |text| format!("echo {text}$((1 + 1)) > file; agent-sandbox changes checkpoint; rm file");
    assert_eq!(world.output("--checkpoint", &script("first")), "c2");
    assert_eq!(world.output("", &script("second")), "c4");
    assert!(is_stored(world, "first2") && is_stored(world, "second2"));
    let refusal = world.inside("--no-checkpoint", &script("third")).run().refusal(125);
    assert_mentions(&refusal, &["no checkpoint was taken", "--no-checkpoint"]);
    assert_eq!(world.launch("changes checkpoint").run().success(), "c5");
}

fn no_jail_sees_the_store(world: &mut World) {
    world.write("project/.env", "API_TOKEN=dummy-0123456789abcdef\n");
    world.write("~/kept/other", "");
    world.config("state_dir = '~/kept/state'");
    world.launch("true").run().success();
    // The first run with checkpoints makes the store while its jail is being built.
    let look =
        "ls -A /mnt/home/kept/state/changes 2>/dev/null || true; cat /mnt/home/kept/state/version";
    assert_eq!(world.output("--checkpoint --read ~/kept/state", look), "1");
    let store = world.outside("echo ~/kept/state/changes/*").run().success();
    world.outside(&format!("grep -rq dummy-0123456789abcdef {store}")).run().success();
    assert_eq!(world.outside("find ~/kept/state/changes -perm /077").run().success(), "");
    let read = format!("read {store}/version");
    for grant in ["--read ~", "--write ~/kept", "--read /mnt/home/kept"] {
        let table = [("read /mnt/home/kept/other", "ok"), (&read, "ENOENT|EACCES")];
        world.probes(&format!("--checkpoint {grant}"), &table);
    }
    world.probes(&format!("--read {store}"), &[(&read, "ENOENT|EACCES")]);
}

fn the_first_run_ever_does_not_see_the_store(world: &mut World) {
    world.write("~/other", "");
    let script = format!("probe read /mnt/home/other; ls -A {STATE} 2>/dev/null || true");
    assert_eq!(
        world.output("--checkpoint --read /mnt/home", &script.replace('~', "/mnt/home")),
        "ok"
    );
    assert!(world.exists(&format!("{STATE}/changes")));
}

fn a_jail_cannot_push_out_its_first_checkpoint(world: &mut World) {
    world.config("changes.max_store = '1M'");
    world.write("project/work", "precious ".repeat(10_000));
    let script = "for round in 1 2 3; do
            rm *; for n in $(seq 15); do head -c 100000 /dev/urandom > $n; done
            head -c 900000 /dev/urandom > work
            agent-sandbox changes checkpoint
        done";
    let outcome = world.inside("--checkpoint", script).run();
    assert_eq!(outcome.success(), "c2 (partial)\nc3 (partial)\nc4 (partial)");
    assert_mentions(&outcome.stderr, &["after this run is partial", "changes.max_store"]);
    assert!(is_stored(world, "precious"));
    let size = world.outside(&format!("cat {STORE}/*/* | wc -c")).run().stdout;
    assert!(size.trim().parse::<u32>().unwrap() <= 1 << 20, "{size}");
    let undo = world.launch("changes undo --yes").run();
    assert_mentions(&undo.stderr, &["work: its earlier version is kept", "move that away"]);
    assert_eq!(undo.status.code(), Some(1));
    world.outside("rm work").run().success();
    world.launch("changes undo --yes").run().success();
    assert_eq!(world.read("project/work"), "precious ".repeat(10_000));
}

fn what_the_user_hides_is_not_copied(world: &mut World) {
    for (path, text) in
        [("clinical/list", "patient"), ("a/key.pem", "private"), ("notes", "public")]
    {
        world.write(&format!("project/{path}"), text);
    }
    world.config("files.hide = ['clinical', '*.pem']");
    world.output("--checkpoint", "true");
    world.launch("changes checkpoint").run().success();
    assert!(
        is_stored(world, "public") && !is_stored(world, "patient") && !is_stored(world, "private")
    );
}

fn closed_files_are_read_and_keep_their_modes(world: &mut World) {
    let script = "mkdir -p a/b; echo inner$((1 + 1)) > a/b/c; chmod 0 a/b/c a/b a
        $JAIL changes checkpoint";
    assert_eq!(world.outside(script).run().success(), "c1");
    for path in ["project/a", "project/a/b", "project/a/b/c"] {
        assert_eq!(std::fs::metadata(world.path(path)).unwrap().mode() & 0o777, 0, "{path}");
        world.chmod(path, 0o700);
    }
    assert!(is_stored(world, "inner2"));
    let said =
        world.inside("--checkpoint", "echo inner$((1 + 2)) > a/b/c; chmod 0 a/b/c a/b a .").run();
    world.chmod("project", 0o700);
    assert!(is_stored(world, "inner3") && !said.stderr.contains("partial"), "{said:?}");
}

fn a_linked_work_tree_is_covered_with_its_history(world: &mut World) {
    let script = "git init -q; git -c user.name=a -c user.email=a@b commit -qm first-commit --allow-empty
        echo main-only > file; git worktree add -q ../linked; cd ../linked; $JAIL --checkpoint true";
    world.mkdir("linked");
    world.outside(script).run().success();
    assert!(is_stored(world, "first-commit") && !is_stored(world, "main-only"));
}

fn the_next_run_ends_a_run_whose_supervisor_was_killed(world: &mut World) {
    let running = ready(&mut world.inside("--checkpoint", "touch new; exec probe hold"));
    running.signal(libc::SIGKILL);
    running.wait();
    assert_eq!(count(world), 1);
    world.output("--checkpoint", "true");
    assert_eq!(count(world), 4);
}

fn a_slow_checkpoint_shows_progress_and_can_be_skipped(world: &mut World) {
    let mut terminal = Terminal::open(world);
    let settings = terminal.run("stty -g");
    assert_eq!(terminal.run("agent-sandbox changes checkpoint"), "c1");
    // While another writer has the store, a checkpoint takes as long as the test likes.
    let stores = format!("{STATE}/changes");
    let lock = world.path(&format!("{stores}/{}/lock", world.tree(&stores)[0]));
    let lock = File::options().append(true).open(lock).unwrap();
    lock.lock().unwrap();
    for (key, outcome) in [("\x1b", "ran-2"), ("\x03", "")] {
        terminal.enter("agent-sandbox -q --checkpoint sh -c 'echo ran-$((1 + 1))'");
        terminal.expect("Esc skips it");
        terminal.press(key);
        let shown = terminal.prompt();
        assert_eq!(shown.contains("ran-2"), !outcome.is_empty(), "{shown}");
        assert_eq!(shown.contains("cannot be undone"), !outcome.is_empty(), "{shown}");
        assert_eq!(terminal.run("stty -g"), settings);
    }
}

fn a_small_disk_warns_and_the_run_goes_on(world: &mut World) {
    let script = "mkdir /mnt/disk; mount -t tmpfs -o size=4m small /mnt/disk; export XDG_STATE_HOME=/mnt/disk
        for n in $(seq 20); do head -c 50000 /dev/urandom > $n; done
        $JAIL --checkpoint echo first 2>&1; du -sk /mnt/disk/agent-sandbox/changes | cut -f1";
    let said = world.outside(script).run().success();
    assert_mentions(&said, &["partial", "no room in the store", "first"]);
    let kilobytes: u32 = said.lines().last().unwrap().parse().unwrap();
    assert!((100..4096 / 10).contains(&kilobytes), "{said}");

    let script = "export XDG_STATE_HOME=/mnt/disk; rm -r /mnt/disk/agent-sandbox/changes/*/packs/*
        cat /dev/zero > /mnt/disk/filler; $JAIL --checkpoint echo second 2>&1";
    let said = world.outside(script).run().success();
    assert_mentions(&said, &["this run has no checkpoint", "No space left", "second"]);
}
