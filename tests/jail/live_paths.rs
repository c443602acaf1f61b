//! `jails allow --read` and `--write`: a running jail gets a path as a launch would give it.

use crate::common::{Caller, Need, Outcome, Run, Running, World, landlock_abi, wait_until};
use crate::site::{Site, Table, assert_mentions, ready};

pub const NEW_MOUNTS: Need = Need::Host("Linux 5.12", can_copy_mounts);
const GIT: Need = Need::Program("git");
const USER: Need = Need::Callers(&[Caller::Ordinary]);

crate::cases![
    a_path_is_granted_for_reading_and_then_for_writing: [NEW_MOUNTS],
    files_links_and_odd_names_are_granted: [NEW_MOUNTS],
    a_late_grant_is_not_taken_for_a_file_left_in_the_home: [NEW_MOUNTS],
    a_late_grant_hides_and_protects_what_a_launch_would: [NEW_MOUNTS],
    the_jail_never_sees_a_new_path_without_its_covers: [NEW_MOUNTS, USER],
    the_mounts_and_sockets_below_a_late_grant_stay_closed: [NEW_MOUNTS],
    what_a_launch_refuses_a_running_jail_refuses: [NEW_MOUNTS],
    the_sites_rules_hold_against_a_late_grant: [NEW_MOUNTS, USER],
    a_grant_above_the_project_leaves_it_masked_and_in_use: [NEW_MOUNTS, GIT],
    a_late_writable_tree_is_guarded: [NEW_MOUNTS, GIT],
    a_late_tree_is_checked_after_a_kill_and_stays_tainted: [NEW_MOUNTS, USER],
    a_late_grant_adopts_nothing_that_the_jail_did_before: [NEW_MOUNTS, USER],
    a_late_grant_does_not_lead_past_a_draft: [NEW_MOUNTS, GIT],
    landlock_holds_beside_a_late_grant: [NEW_MOUNTS, Need::Landlock(2), USER],
    the_landlock_backend_names_the_option_for_the_next_launch: [Need::Landlock(6), USER],
    an_old_kernel_names_the_option_for_the_next_launch: [USER],
];

fn can_copy_mounts() -> bool {
    // SAFETY: the flags are invalid, so the kernel reads no memory.
    unsafe { libc::syscall(libc::SYS_mount_setattr, -1, 0, -1, 0, 0) };
    std::io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
        && std::env::var_os("AGENT_SANDBOX_TEST_OLD_KERNEL").is_none()
}

/// One shell in a jail, which runs the lines that it is sent.
pub struct Live(pub Running);

impl Live {
    pub fn start(world: &World, options: &str) -> Self {
        Self(ready(&mut world.launch(&format!("-q {options} sh -c 'echo ready; exec sh'"))))
    }

    #[track_caller]
    pub fn run(&mut self, script: &str) -> String {
        self.0.send(format!("{{ {script}\n}} 2>&1; echo '<done>'\n"));
        self.0.expect("<done>\n").trim_end().into()
    }

    #[track_caller]
    pub fn probes(&mut self, table: Table) {
        for (line, expected) in table {
            assert_eq!(self.run(&format!("probe {line}")), *expected, "probe {line}");
        }
    }
}

fn allow(world: &World, options: &str) -> Outcome {
    world.launch(&format!("jails allow {options}")).run()
}

fn a_path_is_granted_for_reading_and_then_for_writing(world: &mut World) {
    // One lies below the private home, and one where Landlock has no rule.
    for (stored, path) in [("~/work/data", "/mnt/home/work/data"), ("data", "/mnt/data")] {
        world.write(&format!("{stored}/file"), "text");
        world.chmod(stored, 0o777);
        world.write(&format!("{stored}-beside/file"), "text");
        let mut jail = Live::start(world, "");
        let (read, write) = (&format!("read {path}/file"), &format!("write {path}/new"));
        let explain = format!("agent-sandbox explain --path {path}/file");
        jail.probes(&[(read, "ENOENT")]);
        assert_mentions(&jail.run(&explain), &["absent"]);

        allow(world, &format!("--read {path}")).success();
        jail.probes(&[(read, "ok"), (write, "EROFS"), (&format!("stat {path}-beside"), "ENOENT")]);
        assert_mentions(&jail.run(&explain), &["read-only", "jails allow"]);
        assert_mentions(&allow(world, &format!("--read {path}/file")).stderr, &["already"]);

        allow(world, &format!("--write {path}")).success();
        let rename = &format!("rename {path}/new {path}/sub/new");
        jail.probes(&[(write, "ok"), (&format!("mkdir {path}/sub"), "ok"), (rename, "ok")]);
        jail.probes(&[("write /mnt/new", "EROFS"), ("write in-the-project", "ok")]);
        assert_mentions(&jail.run(&explain), &["writable"]);
        assert_eq!(world.read(&format!("{stored}/sub/new")), "probe\n");
        let log = world.launch("jails log").run().success();
        assert_mentions(&log, &[&format!("read {path}"), &format!("write {path}")]);
        jail.0.finish().success();
        world.probes("", &[(read, "ENOENT"), (&format!("stat {path}"), "ENOENT")]);
    }
}

fn a_late_grant_is_not_taken_for_a_file_left_in_the_home(world: &mut World) {
    world.write("~/datasets/sales/table", "rows");
    let script = "echo ready; read go; mkdir -p ~/out/deep; cp ~/datasets/sales/table ~/out/deep";
    let mut jail = ready(&mut world.inside("", script));
    allow(world, "--read /mnt/home/datasets/sales").success();
    jail.send("\n");
    let message = jail.finish().stderr;
    assert!(message.contains("home/out") && !message.contains("home/datasets"), "{message}");
}

fn files_links_and_odd_names_are_granted(world: &mut World) {
    for path in ["a/one", "a/other", "a/deep/er/two", "a/deep/three", "disk/real/file"] {
        world.write(path, "text");
    }
    world.link("links/spelled", "../disk/real");
    let odd = r#""/mnt/disk/$(printf 'a b\377')""#;
    world.outside(&format!("mkdir {odd}")).run().success();
    let mut jail = Live::start(world, "--read /mnt/a/deep/er");
    allow(world, &format!("--read ../links/spelled --write /mnt/a/one --read {odd}")).success();
    allow(world, "--write /mnt/a/deep/three").success();
    jail.probes(&[
        ("write /mnt/a/one", "ok"),
        ("stat /mnt/a/other", "ENOENT"),
        ("write /mnt/a/deep/three", "ok"),
        ("write /mnt/a/deep/er/two", "EROFS"),
        ("read /mnt/links/spelled/file", "ok"),
        (&format!("list {odd}"), "ok"),
    ]);
    assert_eq!(world.read("a/one"), "textprobe\n");
}

fn a_late_grant_hides_and_protects_what_a_launch_would(world: &mut World) {
    for name in ["plain", "deep/key.pem", "secret/file", "fixed"] {
        world.write(&format!("data/{name}"), "text");
    }
    world.write("data/.env", "API_KEY=sk-canary0123456789abcdef0123456789\n");
    world.write("~/.config/gh/hosts.yml", "text");
    world.write("~/.config/editor/settings", "text");
    world.config("");
    let rules = "--hide '/mnt/data/**/*.pem' --hide /mnt/data/secret --protect /mnt/data/fixed";
    let survey = "cd /mnt; for path in data/plain data/deep/key.pem data/secret/file data/fixed data/.env \
        home/.config/gh/hosts.yml home/.config/editor/settings home/.config/agent-sandbox/config.toml \
        home/.local/state/agent-sandbox/version; \
        do echo $path $(cat $path 2>/dev/null) $(probe open-for-writing $path); done; \
        probe rename data/deep data/moved";
    let mut jail = Live::start(world, rules);
    for access in ["--read", "--write"] {
        let grants = format!("{access} /mnt/data --read ~/.config --read ~/.local");
        allow(world, &grants).success();
        let seen = jail.run(survey);
        assert_eq!(seen, world.output(&format!("{rules} {grants}"), survey));
        assert_mentions(&seen, &["plain text", "settings text", "fixed text EROFS"]);
        assert_mentions(&seen, &["key.pem E", "file ENOENT", "yml ENOENT", "version ENOENT"]);
    }
    // A save by rename takes the cover off, and init puts it back.
    world.outside("cd /mnt/data/deep; echo new >saved; mv saved key.pem").run().success();
    wait_until("it is hidden again", || jail.run("cat /mnt/data/deep/key.pem").is_empty());
}

fn the_jail_never_sees_a_new_path_without_its_covers(world: &mut World) {
    world.write("data/a-key", "canary\n");
    world.write("data/plain", "text\n");
    world.write("project/own", "own\n");
    let watch = "echo ready; until [ -e stop ]; do
        read -r key </mnt/data/a-key && echo $key; [ -e /mnt/project/own ] || echo gap
        done 2>/dev/null; cat /mnt/data/plain";
    let jail = ready(&mut world.inside("-q --hide /mnt/data/a-key", watch));
    allow(world, "--read /mnt/data").success();
    allow(world, "--write /mnt/data").success();
    world.write("project/stop", "");
    assert_eq!(jail.finish().success(), "ready\ntext");
}

fn the_mounts_and_sockets_below_a_late_grant_stay_closed(world: &mut World) {
    world.write("disk/file", "kept");
    world.mkdir("data/mounted");
    world.settle(&[("disk", "/mnt/data/mounted")]);
    let _listener = world.listen("/mnt/data/socket");
    world.chmod("data/socket", 0o777);
    let mut jail = Live::start(world, "");
    allow(world, "--read /mnt/data").success();
    let file = "/mnt/data/mounted/file";
    jail.probes(&[(&format!("read {file}"), "ok"), (&format!("write {file}"), "EROFS")]);
    allow(world, "--write /mnt/data").success();
    jail.probes(&[(&format!("write {file}"), "ok")]);
    world.probes_outside(&[("connect /mnt/data/socket", "ok")]);
    if landlock_abi() >= 9 {
        jail.probes(&[("connect /mnt/data/socket", "EACCES")]);
    }
    assert_mentions(&allow(world, "--read /mnt/data/socket").refusal(125), &["use --socket"]);
}

fn what_a_launch_refuses_a_running_jail_refuses(world: &mut World) {
    world.write("private/file", "text");
    world.write("hidden/file", "text");
    world.write("project/.env", "API_KEY=sk-0123456789abcdef0123456789\n");
    world.config("");
    let mut jail = Live::start(world, "--hide /mnt/hidden");
    jail.run("ln -s /mnt/private planted");
    for (options, words) in [
        ("--read planted", "a link that a jail could have made"),
        ("--read /mnt/absent", "does not exist"),
        ("--read /mnt/hidden", "stays hidden, by --hide"),
        ("--write ~/.config/agent-sandbox", "stays read-only"),
        ("--read /dev/null", "use --device"),
        ("--write /", "the whole file system"),
        ("--read /", "at the next launch, add --read /"),
        ("--read ~", "at the next launch, add --read /mnt/home"),
        ("--read .env", "at the next launch, add --read /mnt/project/.env"),
    ] {
        assert_mentions(&allow(world, options).refusal(125), &[words]);
    }
    let inside = jail.run("agent-sandbox jails allow --read /mnt/private");
    assert_mentions(&inside, &["does not work inside a jail"]);
    jail.probes(&[("read planted/file", "ENOENT"), ("stat /mnt/hidden", "ENOENT")]);
    assert!(!world.launch("jails log").run().success().contains("approved"));
    allow(world, "--read /mnt/private").success();
    jail.probes(&[("read planted/file", "ok")]);
}

fn the_sites_rules_hold_against_a_late_grant(world: &mut World) {
    for name in ["clinical/sub/file", "reference/file", "plain"] {
        world.write(&format!("data/{name}"), "text");
    }
    let rules = "[enforce]\nhide = ['/mnt/data/clin*']\nprotect = ['/mnt/data/reference']";
    world.write("etc/agent-sandbox/config.toml", rules);
    world.settle(&[("etc", "/etc")]);
    let mut jail = Live::start(world, "");
    for options in ["--read /mnt/data/clinical/sub", "--write /mnt/data/reference/file"] {
        assert_mentions(&allow(world, options).refusal(125), &["/etc/agent-sandbox/config.toml"]);
    }
    allow(world, "--write /mnt/data").success();
    jail.probes(&[
        ("write /mnt/data/plain", "ok"),
        ("stat /mnt/data/clinical/sub", "ENOENT"),
        ("write /mnt/data/reference/file", "EROFS"),
    ]);
}

fn a_grant_above_the_project_leaves_it_masked_and_in_use(world: &mut World) {
    const KEY: &str = "API_KEY=sk-canary0123456789abcdef0123456789\n";
    world.write("src/app/.env", KEY);
    world.write("src/lib/file", "text");
    let (uid, gid) = world.owner_ids();
    world.outside(&format!("cd ../src/app; git init -q; chown -R {uid}:{gid} .")).run().success();
    let launch = "cd ../src/app; exec $JAIL -q sh -c 'echo ready; exec sh'";
    let mut jail = Live(ready(&mut world.outside(launch)));
    for (access, answer) in [("--read", "EROFS"), ("--write", "ok")] {
        world.outside(&format!("cd ../src/app; $JAIL jails allow {access} ..")).run().success();
        jail.probes(&[
            ("read ../lib/file", "ok"),
            ("write ../lib/file", answer),
            ("write here", "ok"),
            ("write /mnt/src/app/here", "ok"),
        ]);
        assert_eq!(jail.run("pwd -P; git config core.bare"), "/mnt/src/app\nfalse");
        // The shell has stayed in the project all along.
        let mut is_masked = || !jail.run("cat .env /mnt/src/app/.env").contains("canary");
        assert!(is_masked());
        let saved = world.write("src/app/saved", KEY);
        std::fs::rename(saved, world.path("src/app/.env")).unwrap();
        wait_until("the mask is back", is_masked);
    }
    let outcome = jail.0.finish();
    assert_eq!(outcome.stderr, "");
}

fn a_late_writable_tree_is_guarded(world: &mut World) {
    world.write("other/.vscode/tasks.json", "{}");
    world.write("other/file", "text");
    let git = "git -c safe.directory='*' -c user.name=n -c user.email=e -C /mnt/other";
    world.outside(&format!("{git} init -q; {git} add .; {git} commit -qm first")).run().success();
    let (uid, gid) = world.owner_ids();
    world.outside(&format!("chown -R {uid}:{gid} /mnt/other")).run().success();
    let mut jail = Live::start(world, "");
    // The user's own work, from before the jail could write here.
    world.write("other/.envrc", "the user's");
    allow(world, "--write /mnt/other").success();

    let work = format!(
        "cd /mnt/other; echo more >>file; {git} commit -qam second; git remote add origin https://h.test/r
        git config core.fsmonitor planted; echo planted >.git/hooks/pre-commit
        echo planted >.vscode/tasks.json; mkdir sub; echo planted >sub/.envrc"
    );
    assert_eq!(jail.run(&work), "");
    jail.probes(&[("write .envrc", "EROFS"), ("rename .git moved", "EBUSY")]);
    jail.run("echo . >.git/commondir");
    wait_until("the redirect is moved", || !world.exists("other/.git/commondir"));
    assert_mentions(&jail.0.finish().stderr, &["tasks.json", "sub/.envrc", "commondir"]);

    assert_eq!(world.read("other/.vscode/tasks.json"), "{}");
    assert_eq!(world.read("other/.envrc"), "the user's");
    assert!(!world.exists("other/sub/.envrc") && !world.exists("other/.git/hooks/pre-commit"));
    let settings = world.read("other/.git/config");
    assert!(settings.contains("h.test") && !settings.contains("planted"), "{settings}");
    assert_eq!(world.outside(&format!("{git} log -1 --format=%s")).run().success(), "second");
}

fn a_late_tree_is_checked_after_a_kill_and_stays_tainted(world: &mut World) {
    world.mkdir("other");
    world.mkdir("private");
    let mut jail = Live::start(world, "--protect '/mnt/other/*.lock'");
    allow(world, "--write /mnt/other").success();
    jail.run("cd /mnt/other; echo planted >.envrc; touch new.lock; ln -s /mnt/private link");
    assert_mentions(&allow(world, "--read /mnt/other/link").refusal(125), &["could have made"]);
    jail.0.signal(libc::SIGKILL);
    jail.0.finish();
    assert_mentions(&world.launch("true").run().stderr, &["was killed", ".envrc", "new.lock"]);
    assert_eq!(world.tree("other"), ["link"]);
    let later = world.launch("--read /mnt/other/link true").run().refusal(125);
    assert_mentions(&later, &["a link that a jail could have made"]);
}

fn a_late_grant_adopts_nothing_that_the_jail_did_before(world: &mut World) {
    world.mkdir("other");
    let mut jail = Live::start(world, "");
    jail.run("echo planted >.envrc; mkdir -p .git/hooks .git/objects .git/refs");
    jail.run("echo 'ref: refs/heads/main' >.git/HEAD; echo planted >.git/hooks/pre-commit");
    allow(world, "--write /mnt/other").success();
    assert_mentions(&jail.0.finish().stderr, &[".envrc", "pre-commit"]);
    assert!(!world.exists("project/.envrc") && !world.exists("project/.git/hooks/pre-commit"));
}

fn a_late_grant_does_not_lead_past_a_draft(world: &mut World) {
    world.write("src/app/file", "real");
    world.write("src/lib/file", "text");
    let launch = "cd ../src/app; exec $JAIL -q --draft=d sh -c 'echo ready; exec sh'";
    let mut jail = Live(ready(&mut world.outside(launch)));
    world.outside("cd ../src/app; $JAIL jails allow --write ..").run().success();
    jail.probes(&[("write /mnt/src/app/file", "ok"), ("write /mnt/src/lib/file", "ok")]);
    assert_eq!(world.read("src/app/file"), "real");
    assert_eq!(world.read("src/lib/file"), "textprobe\n");
}

fn landlock_holds_beside_a_late_grant(world: &mut World) {
    world.mkdir("shown");
    world.outside("mkfifo /mnt/shown/fifo").run().success();
    let mut jail = Live::start(world, "--read /mnt/shown");
    // A read-only mount lets a FIFO be opened for writing.
    let open = "(exec 3<>/mnt/shown/fifo) 2>/dev/null && echo opened";
    assert_eq!(world.outside(open).run().success(), "opened");
    for number in 0..8 {
        world.mkdir(&format!("disk/{number}/data"));
        allow(world, &format!("--write /mnt/disk/{number}/data")).success();
        jail.probes(&[(&format!("write /mnt/disk/{number}/data/file"), "ok")]);
    }
    assert_eq!(jail.run(open), "");
    world.mkdir("disk/8/data");
    let refusal = allow(world, "--write /mnt/disk/8/data").refusal(125);
    assert_mentions(&refusal, &["Landlock", "at the next launch, add --write /mnt/disk/8/data"]);
    world.mkdir("disk/7/more");
    allow(world, "--read /mnt/disk/8/data --write /mnt/disk/7/more").success();
    jail.probes(&[("list /mnt/disk/8/data", "ok"), ("write /mnt/disk/7/more/file", "ok")]);
}

fn the_landlock_backend_names_the_option_for_the_next_launch(world: &mut World) {
    world.write("data/file", "text");
    let mut jail = Live::start(world, "--backend landlock --network none");
    let refusal = allow(world, "--read /mnt/data").refusal(125);
    assert_mentions(&refusal, &["Landlock backend", "at the next launch, add --read /mnt/data"]);
    jail.probes(&[("read /mnt/data/file", "EACCES")]);
}

fn an_old_kernel_names_the_option_for_the_next_launch(world: &mut World) {
    world.write("data/file", "text");
    let mut launch = world.launch("-q sh -c 'echo ready; exec sh'");
    crate::common::as_on_old_kernel(&mut launch);
    let mut jail = Live(ready(&mut launch));
    let refusal = allow(world, "--read /mnt/data").refusal(125);
    assert_mentions(&refusal, &["Linux 5.12", "at the next launch, add --read /mnt/data"]);
    jail.probes(&[("read /mnt/data/file", "ENOENT")]);
}
