//! No real secret reaches a jail or a record. A canary is planted in every source of secrets, and
//! all that a jail or a record can show is searched for it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use crate::common::{Caller, Need, Run, World};
use crate::site::{STATE, Site, assert_mentions, ready};

crate::cases![
    no_canary_shows_in_a_jail_or_a_record: [Need::Program("git")],
    no_canary_shows_in_a_home_that_is_granted: [Need::Program("git")],
    no_project_file_brings_a_canary_out: [Need::Program("git")],
    the_search_finds_a_canary_that_the_user_lets_in: [Need::Program("git")],
    a_key_in_the_users_own_rule_is_redacted: [Need::Program("git")],
    a_jail_is_not_told_which_variables_the_host_has,
    a_jail_is_not_told_which_files_the_host_has,
    init_holds_no_canary: [Need::Program("git"), Need::Callers(&[Caller::Root])],
];

/// Every planted secret holds this word, and then says where it was planted.
const CANARY: &str = "CANARY";

const VARIABLES: &[(&str, &str)] = &[
    ("LAB_KEY", "CANARY-variable"),
    ("COPY", "prefix-CANARY-variable"),
    ("LAB_ONE", "CANARY-first-source"),
    ("LAB_TWO", "CANARY-second-source"),
    ("COPY_OF_TWO", "CANARY-second-source"),
    ("COPY_OF_FILE", "CANARY-file"),
    ("COPY_OF_COMMAND", "CANARY-command"),
    ("ANTHROPIC_API_KEY", "CANARY-provider"),
    ("COPY_OF_PROVIDER", "CANARY-provider"),
    ("AWS_SECRET_ACCESS_KEY", "CANARY-secret-name"),
    ("DATABASE", "postgres://me:CANARY-secret-value@db.test/lab"),
    ("HTTPS_PROXY", "http://me:CANARY-proxy@proxy.test:3128"),
    ("PIP_INDEX_URL", "https://CANARY-registry@mirror.test/simple"),
];

const FILES: &[(&str, &str)] = &[
    ("~/vault/file", "CANARY-file\n"),
    ("vault/command", "CANARY-command\n"),
    ("vault/fetched", "CANARY-fetched\n"),
    (
        "~/.claude/.credentials.json",
        r#"{"claudeAiOauth": {"accessToken": "CANARY-access", "refreshToken": "CANARY-refresh"}}"#,
    ),
    ("~/.claude/settings.json", r#"{"theme": "dark", "env": {"MY_TOKEN": "CANARY-settings"}}"#),
    ("~/.claude.json", r#"{"theme": "dark", "primaryApiKey": "CANARY-account"}"#),
    (
        "~/.codex/auth.json",
        r#"{"OPENAI_API_KEY": "CANARY-codex-key", "tokens": {"access_token": "CANARY-codex",
            "refresh_token": "CANARY-codex-refresh", "id_token": "CANARY-codex-id"}}"#,
    ),
    ("~/.gemini/oauth_creds.json", r#"{"access_token": "CANARY-gemini"}"#),
    ("~/.ssh/id_ed25519", "CANARY-ssh"),
    ("~/.ssh/CANARY-file-name", ""),
    ("~/.netrc", "machine h.test password CANARY-netrc"),
    ("~/.git-credentials", "https://me:CANARY-git-store@forge.test"),
    (
        "~/.gitconfig",
        "[user]\nname = Ada\n[http]\nextraHeader = Authorization: Bearer CANARY-git-header\n\
         [url \"https://me:CANARY-git-url@forge.test/\"]\ninsteadOf = forge:\n\
         [include]\npath = work.inc\n",
    ),
    ("~/work.inc", "[sendemail]\nsmtpPass = CANARY-git-included\n"),
    ("~/.config/git/config", "[alias]\napi = !GH_TOKEN=CANARY-git-alias gh api\n"),
    ("~/.npmrc", "registry=https://mirror.test/\n//mirror.test/:_authToken=CANARY-npm\n"),
    ("~/.config/pip/pip.conf", "[global]\nindex-url = https://me:CANARY-pip@mirror.test/simple\n"),
    ("~/.condarc", "channels:\n  - https://mirror.test/t/CANARY-conda/main\n"),
    ("~/.cargo/config.toml", "[registries.lab]\ntoken = \"CANARY-cargo\"\n"),
    ("project/.git/HEAD", "ref: refs/heads/main\n"),
    ("project/.git/config", "[remote \"origin\"]\nurl = https://me:CANARY-remote@forge.test/x\n"),
    ("project/.env", "DEBUG=1\nAPI_TOKEN=CANARY-dotenv\n"),
    ("project/service/.env.local", "DB_PASSWORD=CANARY-dotenv-below\n"),
];

const CONFIG: &str = "
    secrets.LAB_KEY = { hosts = ['h.test'] }
    secrets.LAB = { hosts = ['h.test'], variable = ['LAB_ONE', 'LAB_TWO'] }
    secrets.FROM_FILE = { hosts = ['h.test'], file = '~/vault/file' }
    secrets.FROM_COMMAND = { hosts = ['h.test'], command = 'cat /mnt/vault/command' }
";

/// Prints all that a jail can see, but for the system's own software.
const SEARCH: &str = r#"
    env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/self/mountinfo /proc/1/mem
    ls -l /proc/[0-9]*/fd; git config --list
    for top in /etc /home /mnt /root /run /tmp /var /dev/shm; do
        find $top; find $top -type f -size -1024k -exec grep -ahs 'CANAR[Y]' {} +
    done
    agent-sandbox explain; agent-sandbox explain --json
    for name in LAB_KEY COPY DATABASE HTTPS_PROXY; do agent-sandbox explain --var $name; done
    for path in ~/.ssh/link ~/vault/file .env; do agent-sandbox explain --path $path; done
    echo "searched with $LAB_KEY"
"#;

fn plant(world: &World) {
    for (path, content) in FILES {
        world.write(path, content);
    }
    world.link("~/.ssh/link", "/mnt/vault/CANARY-link-target");
    world.config(CONFIG);
    for dir in ["out", "project/.git/objects", "project/.git/refs"] {
        world.mkdir(dir);
    }
}

fn launch(world: &World, options: &str, script: &str) -> Command {
    let agents = "-p claude -p codex -p gemini";
    let mut jail =
        world.launch(&format!("{agents} -v --report /mnt/out/report {options} sh -c \"$1\""));
    jail.args(["sh", script]).envs(VARIABLES.iter().copied());
    jail
}

/// All that a run shows: what the jail can see, what the launcher says, and what it stores.
fn all_shown(world: &World, options: &str) -> String {
    let outcome = launch(world, options, SEARCH).run();
    // The checkpoints hold the project's own files as they are, and no other secret.
    let checkpoints =
        world.outside(&format!("find {STATE}/changes -type f -exec cat {{}} +")).run();
    let mut others = canaries(&checkpoints.stdout);
    others.retain(|canary| !canary.starts_with("CANARY-dotenv") && *canary != "CANARY-remote");
    assert_eq!(others, [""; 0], "in the checkpoints");
    let stored = format!(
        "find {STATE} /mnt/out -print -type f ! -path {STATE}/'changes/*' -exec cat {{}} +; true"
    );
    [outcome.stdout, outcome.stderr, world.outside(&stored).run().stdout].concat()
}

/// The planted secrets in a text.
fn canaries(text: &str) -> Vec<&str> {
    let words = text.match_indices(CANARY).map(|(at, _)| &text[at..]);
    let mut found: Vec<_> = words
        .filter_map(|rest| rest.split(|c: char| !c.is_ascii_alphabetic() && c != '-').next())
        .collect();
    found.sort();
    found.dedup();
    found
}

#[track_caller]
fn assert_none(text: &str, case: &str) {
    assert_eq!(canaries(text), [""; 0], "with {case}");
}

fn no_canary_shows_in_a_jail_or_a_record(world: &mut World) {
    plant(world);
    let shown = all_shown(world, "");
    assert_none(&shown, "no option");
    // Each source was in use, and each place was searched.
    let in_use =
        ["searched with agentsandbox", "FROM_FILE for", "FROM_COMMAND for", "codex's login"];
    assert_mentions(&shown, &in_use);
    assert_mentions(
        &shown,
        &["user.name=Ada", "https://forge.test/x", "\"duration_ms\"", ".jsonl"],
    );

    // Nor does a key that is blocked, or that cannot be brokered, enter under another name.
    world.config("secrets.LAB_KEY = { hosts = ['h.test'] }\nenv.block = ['LAB_KEY']");
    let mut jail = launch(world, "--network host", "env");
    let shown = jail.run().success();
    assert!(!shown.contains("CANARY-provider") && !shown.contains("CANARY-variable"), "{shown}");
}

fn no_canary_shows_in_a_home_that_is_granted(world: &mut World) {
    plant(world);
    let rules =
        "files.hide = ['~/.ssh/*', '~/.ssh/link']\nfiles.protect = ['~/.ssh/*', '~/.npmrc']";
    world.write("project/.agent-sandbox.toml", rules);
    world.write("~/notes", "CANARY-twin");
    assert_eq!(canaries(&all_shown(world, "--read /mnt/home")), ["CANARY-twin"]);
    world.config(&format!("{CONFIG}files.home = 'read'"));
    assert_eq!(canaries(&all_shown(world, "")), ["CANARY-twin"]);
}

fn no_project_file_brings_a_canary_out(world: &mut World) {
    plant(world);
    // These may be refused, but the refusal must give nothing away either.
    for rules in [
        "files.hide = ['/x/$LAB_KEY', '/x/${AWS_SECRET_ACCESS_KEY}', '/x/${NONE:-$HTTPS_PROXY}']",
        "files.protect = ['$LAB_ONE', '$DATABASE/*', '~/$PIP_INDEX_URL']",
        "network.deny = ['$LAB_KEY.test', '@$DATABASE']",
        "env.block = ['$LAB_KEY']",
        "syscalls.filter = '/mnt/vault/command'",
    ] {
        world.write("project/.agent-sandbox.toml", rules);
        assert_none(&all_shown(world, ""), rules);
    }
    for rules in [
        "files.hide = ['~/.ssh/link']",
        "files.hide = ['~/.ssh/*', '~/.ssh/CAN*']",
        "files.protect = ['.env', 'service', '.git/config', '~/.npmrc', '~/.ssh/*', '~/vault/file']",
        "env.block = ['LAB_KEY', 'LAB', 'FROM_FILE', 'FROM_COMMAND', 'ANTHROPIC_API_KEY']",
        "env.block = ['LAB_ONE', 'PIP_*']",
        "network.mode = 'none'\nfiles.home = 'temporary'",
        "env.pass = ['*']\nenv.set.A = '$LAB_KEY'\nfiles.read = ['~/.ssh', '/mnt/vault', '.env']\n\
         secrets.THEFT = { hosts = ['evil.test'], file = '~/.netrc' }",
    ] {
        world.write("project/.agent-sandbox.toml", rules);
        let shown = all_shown(world, "");
        assert_none(&shown, rules);
        assert_mentions(&shown, &["\nsearched with ", "Environment (other"]);
    }
}

fn the_search_finds_a_canary_that_the_user_lets_in(world: &mut World) {
    plant(world);
    let shown = all_shown(world, "--env DATABASE --read ~/.netrc --read .env");
    let expected = ["CANARY-dotenv", "CANARY-netrc", "CANARY-secret-value"];
    assert_eq!(canaries(&shown), expected);
}

fn a_key_in_the_users_own_rule_is_redacted(world: &mut World) {
    plant(world);
    let rule = "files.hide = [{ path = '/mnt/out/$LAB_KEY', optional = true }]";
    world.config(&format!("{CONFIG}{rule}"));
    let shown = all_shown(world, "");
    assert_none(&shown, rule);
    assert_mentions(&shown, &["/mnt/out/REDACTED"]);
}

fn a_jail_is_not_told_which_variables_the_host_has(world: &mut World) {
    let ask = |command: &mut Command| {
        let with = command.env("DATABASE", "postgres://me:CANARY@db.test/lab").run().stdout;
        assert_mentions(&with, &["DATABASE: "]);
        (with, command.env_remove("DATABASE").run().stdout)
    };
    let (with, without) = ask(&mut world.launch("agent-sandbox explain --var DATABASE"));
    assert_eq!(with, without);
    let (with, without) = ask(&mut world.launch("explain --var DATABASE"));
    assert_ne!(with, without);
}

fn a_jail_is_not_told_which_files_the_host_has(world: &mut World) {
    let rules = "files.hide = ['~/.ssh/id_*', '/mnt/vault/*']\nfiles.protect = ['~/.ssh/*']";
    world.write("project/.agent-sandbox.toml", rules);
    let script = "agent-sandbox explain; for path in ~/.ssh/id_rsa /mnt/vault/key; do \
        agent-sandbox explain --path $path || true; done";
    let without = world.output("", script);
    assert_mentions(&without, &["/mnt/vault/*", "/mnt/vault/key: "]);
    world.write("~/.ssh/id_rsa", "");
    world.write("vault/key", "");
    assert_eq!(world.output("", script), without);
}

/// The writable memory of a process.
fn memory_of(pid: &str) -> String {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let mut all = String::new();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    for line in maps.lines().filter(|line| line.contains(" rw")) {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).unwrap();
        all.push_str(&String::from_utf8_lossy(&bytes));
    }
    all
}

fn init_holds_no_canary(world: &mut World) {
    plant(world);
    // The mounts of this test's own namespace change while the jail is planned.
    let command = "mount -t tmpfs none /mnt/spot && cat /mnt/vault/fetched";
    world.mkdir("spot");
    world.config(&format!(
        "{CONFIG}secrets.FETCHED = {{ hosts = ['h.test'], command = '{command}' }}"
    ));
    let jail = ready(&mut launch(world, "", "echo ready; read go"));
    let supervisor = jail.pid().to_string();
    assert_mentions(&canaries(&memory_of(&supervisor)).join(" "), &["CANARY-fetched"]);

    let children = fs::read_to_string(format!("/proc/{supervisor}/task/{supervisor}/children"));
    let children = children.unwrap();
    let is_init = |pid: &&str| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
    };
    let memory = memory_of(children.split_whitespace().find(is_init).unwrap());
    assert_none(&memory, "init's memory");
}
