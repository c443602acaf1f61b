//! Seeding as a whole, on real files.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, SystemTime},
};

use rusqlite::Connection;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Seeding;
use crate::{policy::seed::Seed, sys::dir::Dir};

/// `host/a` is seeded into `state/a`. The policy hides `host/hidden`.
struct Scene {
    top: TempDir,
    seed: Seed,
    project: PathBuf,
    resolved: AtomicUsize,
}

impl Scene {
    fn new(rules: &str) -> Self {
        let top = tempfile::tempdir().unwrap();
        let seed = toml::from_str(&format!("from = '~/a'\nto = '~/a'\n{rules}")).unwrap();
        Self { top, seed, project: "/lab/my-app".into(), resolved: 0.into() }
    }

    fn path(&self, path: &str) -> PathBuf {
        let path = self.top.path().canonicalize().unwrap().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, path: &str, content: impl ToString) {
        fs::write(self.path(path), content.to_string()).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    fn json(&self, path: &str) -> Value {
        serde_json::from_str(&self.read(path)).unwrap()
    }

    fn try_run(&self) -> std::io::Result<Vec<String>> {
        let resolve = |path: &Path| {
            self.resolved.fetch_add(1, Relaxed);
            let real =
                if path.starts_with("/lab") { path.into() } else { path.canonicalize().ok()? };
            Some(real).filter(|real| !real.starts_with(self.path("host/hidden")))
        };
        Seeding {
            edits: &[],
            seeds: std::slice::from_ref(&self.seed),
            variables: &[("HOME".into(), self.path("host").into())].into(),
            project: &[&self.project],
            state: &Dir::create(&self.path("state"))?,
            ledger: &Dir::create(&self.path("ledger"))?,
            resolve: &resolve,
        }
        .run()
    }

    fn run(&self) -> String {
        self.try_run().unwrap().join("\n")
    }

    /// Whether a launch walks nothing.
    fn is_warm(&self) -> bool {
        self.resolved.store(0, Relaxed);
        self.run();
        self.resolved.load(Relaxed) == 0
    }

    /// Launches until the host's files are old enough for their stamps to be trusted.
    fn settle(&self) {
        let wait = |_: &_| thread::sleep(Duration::from_millis(20));
        assert!((0..1000).inspect(wait).any(|_| self.is_warm()));
    }

    /// The files in the private state.
    fn copies(&self) -> Vec<String> {
        let (top, mut files) = (self.path("state/a"), Vec::new());
        let mut pending = vec![top.clone()];
        while let Some(path) = pending.pop() {
            match fs::read_dir(&path) {
                Ok(entries) => pending.extend(entries.map(|entry| entry.unwrap().path())),
                Err(_) => files.push(path.strip_prefix(&top).unwrap().display().to_string()),
            }
        }
        files.sort();
        files
    }
}

#[test]
fn only_the_chosen_files_are_copied_and_scripts_stay_executable() {
    let scene = Scene::new("only = ['*.md', 'skills', 'absent']\nexcept = ['skills/.own']");
    for name in ["A.md", "history", "skills/s/run", "skills/.own/x", "skills/s/.git/config"] {
        scene.write(&format!("host/a/{name}"), name);
    }
    fs::set_permissions(scene.path("host/a/skills/s/run"), Permissions::from_mode(0o755)).unwrap();
    assert_eq!(scene.run(), "");
    assert_eq!(scene.copies(), ["A.md", "skills/s/run"]);
    let mode = |path| fs::metadata(scene.path(path)).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode("state/a/A.md"), mode("state/a/skills/s/run")), (0o600, 0o700));

    scene.settle();
    scene.write("host/a/absent", "");
    scene.write("host/a/B.md", "");
    scene.run();
    assert_eq!(scene.copies(), ["A.md", "B.md", "absent", "skills/s/run"]);
}

#[test]
fn each_side_keeps_its_changes_to_files() {
    let scene = Scene::new("");
    for name in ["host", "jail", "both", "gone", "gone-edited", "deleted"] {
        scene.write(&format!("host/a/{name}"), "old");
    }
    scene.settle();
    for name in ["host", "both", "twin"] {
        scene.write(&format!("host/a/{name}"), "new");
    }
    for name in ["jail", "both", "gone-edited", "twin"] {
        scene.write(&format!("state/a/{name}"), "mine");
    }
    for path in ["host/a/gone", "host/a/gone-edited", "state/a/deleted"] {
        fs::remove_file(scene.path(path)).unwrap();
    }
    let notice = scene.run();
    assert!(notice.ends_with("NAME.from-host: ~/a/both, ~/a/twin"), "{notice}");
    let show = |name: &String| format!("{name}={}", scene.read(&format!("state/a/{name}")));
    assert_eq!(
        scene.copies().iter().map(show).collect::<Vec<_>>().join(" "),
        "both=mine both.from-host=new gone-edited=mine host=new jail=mine twin=mine twin.from-host=new"
    );
    assert_eq!(scene.run(), "", "a conflict is told once");
}

#[test]
fn settings_merge_by_key() {
    let scene = Scene::new("only = ['s.json']");
    scene.write("host/a/s.json", json!({"model": "a", "theme": "a", "both": 0, "apiKey": "k"}));
    assert!(scene.run().ends_with("~/a/s.json (apiKey)"));
    let edited = r#"{"model": "a", "theme": "b", "both": 1, "apiKey": "inside"} // mine"#;
    scene.write("state/a/s.json", edited);
    scene.write("host/a/s.json", json!({"model": "b", "theme": "a", "both": 2, "apiKey": "k"}));
    assert!(scene.run().contains("NAME.from-host: ~/a/s.json (both)"));
    let mut merged = json!({"model": "b", "theme": "b", "both": 1, "apiKey": "inside"});
    assert_eq!(scene.json("state/a/s.json"), merged);
    assert_eq!(
        scene.json("state/a/s.json.from-host"),
        json!({"model": "b", "theme": "a", "both": 2})
    );
    assert_eq!(scene.read("state/a/s.json.before-merge"), edited);

    scene.write("host/a/s.json", r#"{"apiKey": "k", "#);
    let notice = scene.run();
    assert!(notice.contains("syntax") && notice.ends_with("host/a/s.json"), "{notice}");
    assert_eq!(scene.json("state/a/s.json"), merged);

    fs::remove_file(scene.path("host/a/s.json")).unwrap();
    scene.run();
    merged.as_object_mut().unwrap().remove("model");
    assert_eq!(scene.json("state/a/s.json"), merged);
}

#[test]
fn set_keys_are_written_though_the_host_has_no_file() {
    let scene = Scene::new("only = ['s.toml']\nset = { ready = true }");
    scene.run();
    assert_eq!(scene.read("state/a/s.toml"), "ready = true\n");
    scene.write("host/a/s.toml", "model = 'a'\nready = false\n# api_key = 'old'");
    assert_eq!(scene.run(), "");
    let copy = scene.read("state/a/s.toml");
    assert_eq!(toml::from_str::<Value>(&copy).unwrap(), json!({"ready": true, "model": "a"}));
    assert!(!copy.contains("old"));
}

#[test]
fn no_secret_comes_along_in_a_tree() {
    let scene = Scene::new("settings = ['*/mcp.json']");
    scene.write("host/a/p/mcp.json", json!({"env": {"TOKEN": "plain", "A": "b"}}));
    scene.write("host/a/p/data.json", json!({"key": "plain"}));
    scene.write("host/a/notes.md", "use ghp_0123456789");
    scene.write("host/a/binary", "\0 ghp_0123456789");
    for path in ["host/a/p/.env", "host/auth.json", "host/hidden/file"] {
        scene.write(path, "plain");
    }
    symlink("../auth.json", scene.path("host/a/innocent")).unwrap();
    symlink("../hidden", scene.path("host/a/linked")).unwrap();
    let notices = scene.run();
    for name in ["mcp.json (env.TOKEN)", "notes.md", "binary", ".env", "innocent", "linked"] {
        assert!(notices.contains(name), "{name} in {notices}");
    }
    assert_eq!(scene.copies(), ["notes.md", "p/data.json", "p/mcp.json"]);
    assert_eq!(scene.read("state/a/notes.md"), "use REDACTED-BY-AGENT-SANDBOX");
    assert_eq!(scene.json("state/a/p/mcp.json"), json!({"env": {"A": "b"}}));
    assert_eq!(scene.json("state/a/p/data.json"), json!({"key": "plain"}));
    scene.write("host/a/new", "");
    assert_eq!(scene.run(), "", "what lasts is told once");
}

#[test]
fn linked_dotfiles_are_followed_but_not_in_circles() {
    let scene = Scene::new("");
    scene.write("host/one/file", "one");
    scene.write("host/two/file", "two");
    symlink(".", scene.path("host/one/again")).unwrap();
    symlink("..", scene.path("host/one/up")).unwrap();
    symlink("nowhere", scene.path("host/one/dangling")).unwrap();
    symlink("knot", scene.path("host/one/knot")).unwrap();
    symlink("one", scene.path("host/a")).unwrap();
    let notices = scene.run();
    assert!(notices.contains("leads back") && notices.contains("a/knot"), "{notices}");
    assert_eq!(scene.copies(), ["file"]);
    scene.settle();
    fs::remove_file(scene.path("host/a")).unwrap();
    symlink("two", scene.path("host/a")).unwrap();
    scene.run();
    assert_eq!(scene.read("state/a/file"), "two");
}

#[test]
fn what_a_jail_left_in_the_way_is_neither_followed_nor_lost() {
    let names = ["link.json", "pipe.json", "huge.json", "link", "pipe", "huge", "directory"];
    let scene = Scene::new(&format!("only = {:?}", [&names[..], &["linked"]].concat()));
    scene.write("outside/file", json!({"private": 1}));
    scene.write("state/a/directory/work", "work");
    symlink(scene.path("outside"), scene.path("state/a/linked")).unwrap();
    for ending in ["", ".json"] {
        let path = |name| scene.path(&format!("state/a/{name}{ending}"));
        symlink(scene.path("outside/file"), path("link")).unwrap();
        nix::unistd::mkfifo(&path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        File::create(path("huge")).unwrap().set_len(1 << 30).unwrap();
    }
    symlink(scene.path("outside/file"), scene.path("state/a/link.from-host")).unwrap();
    for name in names.iter().chain(&["linked/file"]) {
        scene.write(&format!("host/a/{name}"), "{}\n");
    }
    let notices = scene.run();
    assert!(notices.contains("will try again") && notices.contains("~/a/linked/file"), "{notices}");
    for name in names {
        assert_eq!(scene.read(&format!("state/a/{name}.from-host")), "{}\n");
    }
    assert_eq!(scene.json("outside/file"), json!({"private": 1}));
    assert_eq!(scene.read("state/a/directory/work"), "work");

    fs::remove_file(scene.path("state/a/linked")).unwrap();
    assert_eq!(scene.run(), "");
    assert_eq!(scene.read("state/a/linked/file"), "{}\n");
}

#[test]
fn a_lost_state_or_ledger_is_made_again_and_a_newer_one_is_left_alone() {
    let scene = Scene::new("");
    scene.write("host/a/file", "host");
    scene.settle();
    fs::remove_dir_all(scene.path("state")).unwrap();
    scene.run();
    assert_eq!(scene.read("state/a/file"), "host");

    scene.write("state/a/file", "mine");
    for entry in fs::read_dir(scene.path("ledger")).unwrap() {
        fs::write(entry.unwrap().path(), "damaged").unwrap();
    }
    assert!(scene.run().contains("from-host"));
    assert_eq!(scene.read("state/a/file"), "mine");

    scene.write("ledger/manifest.json", json!({"version": 2}));
    scene.write("host/a/file", "later");
    assert!(scene.try_run().unwrap_err().to_string().contains("newer"));
}

#[test]
fn racing_launches_tell_each_thing_once() {
    let scene = Scene::new("only = ['s.json', 'tree']");
    (0..20).for_each(|number| scene.write(&format!("host/a/tree/{number}"), number));
    scene.write("host/a/s.json", json!({"token": "k", "a": 1}));
    let notices: Vec<_> = thread::scope(|scope| {
        let launches: Vec<_> = (0..64).map(|_| scope.spawn(|| scene.try_run().unwrap())).collect();
        launches.into_iter().flat_map(|launch| launch.join().unwrap()).collect()
    });
    assert_eq!((notices.len(), scene.copies().len()), (1, 21), "{notices:?}");
}

#[test]
fn projects_that_share_a_state_keep_their_entries() {
    let mut scene = Scene::new("only = ['s.json']\nby_project = ['']");
    scene.write("host/a/s.json", json!({"/lab/my-app": 1, "/lab/next": 2, "/lab/third": 3}));
    scene.settle();
    assert_eq!(scene.json("state/a/s.json"), json!({"/lab/my-app": 1}));
    scene.project = "/lab/next".into();
    assert_eq!(scene.run(), "");
    assert_eq!(scene.json("state/a/s.json"), json!({"/lab/my-app": 1, "/lab/next": 2}));
}

fn conversation(directory: &str) -> String {
    format!("{{\"title\":\"no directory\"}}\n{}\n", json!({"cwd": directory}))
}

#[test]
fn conversations_under_a_path_are_judged_one_by_one() {
    let scene =
        Scene::new("conversations = { layout = 'by-path', file = '*.jsonl', directory = '/cwd' }");
    for (path, directory) in [
        ("-lab-my-app/ours.jsonl", "/lab/my-app"),
        ("-lab-my-app-src/ours.jsonl", "/lab/my-app/src"),
        ("-lab-my-app-src/twin.jsonl", "/lab/my-app-src"),
        ("-lab-my-app-2/sibling.jsonl", "/lab/my-app-2"),
        ("-lab-other/other.jsonl", "/lab/other"),
    ] {
        scene.write(&format!("host/a/{path}"), conversation(directory));
        scene.write(&format!("host/a/{}/memory/m", path.split_once('/').unwrap().0), "");
    }
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    File::open(scene.path("host/a/-lab-my-app/ours.jsonl")).unwrap().set_modified(time).unwrap();
    scene.settle();
    let ours = ["-lab-my-app-src/ours.jsonl", "-lab-my-app/memory/m", "-lab-my-app/ours.jsonl"];
    assert_eq!(scene.copies(), ours);
    let copy = fs::metadata(scene.path("state/a/-lab-my-app/ours.jsonl")).unwrap();
    assert_eq!(copy.modified().unwrap(), time);

    scene.write("host/a/-lab-other/new.jsonl", conversation("/lab/other"));
    assert!(scene.is_warm());
    fs::remove_file(scene.path("host/a/-lab-my-app/ours.jsonl")).unwrap();
    scene.run();
    assert_eq!(scene.copies(), ours, "the host's clean-up leaves the jail's conversations");
}

#[test]
fn dated_conversations_of_other_projects_cost_a_warm_launch_nothing() {
    let scene =
        Scene::new("conversations = { layout = 'by-date', file = '*', directory = '/cwd' }");
    scene.write("host/a/2025/01/01/ours", conversation("/lab/my-app"));
    scene.write("host/a/2025/01/01/other", conversation("/lab/other"));
    scene.write("host/a/2025/12/31/starting", "");
    scene.settle();
    assert_eq!(scene.copies(), ["2025/01/01/ours"]);
    fs::remove_file(scene.path("host/a/2025/01/01/other")).unwrap();
    assert!(scene.is_warm());

    for path in ["2025/12/31/starting", "2025/12/31/next", "2026/01/01/later", "2025/01/01/ours"] {
        let content = conversation("/lab/my-app") + path;
        scene.write(&format!("host/a/{path}"), &content);
        scene.settle();
        assert_eq!(scene.read(&format!("state/a/{path}")), content);
    }
}

const LONG_HOST: &str = "host/a/2025/01/01/long";
const LONG_COPY: &str = "state/a/2025/01/01/long";
const LONG_SIZE: u64 = 1 << 20;

impl Scene {
    /// Has a conversation of [`LONG_SIZE`] with a secret in it, and has copied it.
    fn with_long_conversation() -> Self {
        let scene =
            Self::new("conversations = { layout = 'by-date', file = '*', directory = '/cwd' }");
        let filler = format!("{}\n", "-".repeat(1023)).repeat(LONG_SIZE as usize / 1024);
        scene.write(LONG_HOST, conversation("/lab/my-app") + "ghp_0123456789\n" + &filler);
        scene.settle();
        scene
    }

    fn append(&self, path: &str, text: &str) {
        let mut file = File::options().append(true).open(self.path(path)).unwrap();
        file.write_all(text.as_bytes()).unwrap();
    }

    /// The notices of a launch, which must read and write far less than the long conversation.
    #[track_caller]
    fn run_cheaply(&self) -> String {
        let bytes_moved = || -> u64 {
            let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
            let counts = counts.lines().filter_map(|line| line.split_once("char: "));
            counts.map(|(_, count)| count.parse::<u64>().unwrap()).sum()
        };
        let before = bytes_moved();
        let notices = self.run();
        let moved = bytes_moved() - before;
        assert!(moved > 0 && moved < LONG_SIZE / 3, "{moved} bytes");
        notices
    }

    #[track_caller]
    fn assert_is_clean_copy(&self, path: &str) {
        let expected = self.read(LONG_HOST).replace("ghp_0123456789", "REDACTED-BY-AGENT-SANDBOX");
        assert!(self.read(path) == expected);
    }
}

#[test]
fn a_line_added_to_a_long_conversation_costs_only_that_line() {
    let scene = Scene::with_long_conversation();
    for line in ["one\n", "use ghp_0123456789\n", "half a", " line\n"] {
        scene.append(LONG_HOST, line);
        assert_eq!(scene.run_cheaply(), "");
        scene.assert_is_clean_copy(LONG_COPY);
    }
    let modified = |path| fs::metadata(scene.path(path)).unwrap().modified().unwrap();
    assert_eq!(modified(LONG_COPY), modified(LONG_HOST));
}

#[test]
fn a_secret_that_arrives_in_two_parts_is_blanked() {
    let scene = Scene::with_long_conversation();
    for part in ["use ghp_01", "23456789\n"] {
        scene.append(LONG_HOST, part);
        assert_eq!(scene.run(), "");
    }
    scene.assert_is_clean_copy(LONG_COPY);
}

#[test]
fn a_long_conversation_that_was_rewritten_is_copied_again() {
    let scene = Scene::with_long_conversation();
    let edits: [fn(String) -> String; 3] = [
        |text| text.replacen("no directory", "new headline", 1) + "more\n",
        |text| format!("{}+{}", &text[..500_000], &text[500_001..]),
        |text| text[..600_000].into(),
    ];
    for edit in edits {
        scene.append(LONG_HOST, "line\n");
        scene.settle();
        scene.write(LONG_HOST, edit(scene.read(LONG_HOST)));
        assert_eq!(scene.run(), "");
        scene.assert_is_clean_copy(LONG_COPY);
    }
}

#[test]
fn a_long_conversation_that_both_sides_continue_keeps_both() {
    let scene = Scene::with_long_conversation();
    scene.append(LONG_HOST, "shared\n");
    scene.run();
    scene.append(LONG_COPY, "the jail's\n");
    let jails = scene.read(LONG_COPY);
    assert_eq!(scene.run(), "");
    scene.append(LONG_HOST, "the host's\n");
    assert!(scene.run().contains("from-host"));
    scene.append(LONG_HOST, "the host's again\n");
    assert!(scene.run_cheaply().contains("from-host"));
    scene.assert_is_clean_copy(&format!("{LONG_COPY}.from-host"));
    assert!(scene.read(LONG_COPY) == jails);
}

#[test]
fn a_launch_that_was_killed_while_copying_leaves_no_conflict_and_no_litter() {
    let scene = Scene::with_long_conversation();
    scene.append(LONG_HOST, "one\ntwo\n");
    scene.append(LONG_COPY, "one\nt");
    scene.write("state/.seeding-0123", "part of another file");
    assert_eq!(scene.run(), "");
    scene.assert_is_clean_copy(LONG_COPY);
    assert!(!scene.path("state/.seeding-0123").exists());
}

#[test]
fn a_link_in_place_of_a_long_conversation_is_not_appended_to() {
    let scene = Scene::with_long_conversation();
    fs::rename(scene.path(LONG_COPY), scene.path("outside")).unwrap();
    symlink(scene.path("outside"), scene.path(LONG_COPY)).unwrap();
    scene.append(LONG_HOST, "more\n");
    assert!(scene.run().contains("from-host"));
    assert!(!scene.read("outside").ends_with("more\n"));
}

#[test]
fn a_manifest_that_has_only_a_digest_is_continued() {
    let scene = Scene::with_long_conversation();
    let mut manifest = scene.json("ledger/manifest.json");
    let copied = manifest["copies"]["a/2025/01/01/long"].as_object_mut().unwrap();
    copied.remove("progress").unwrap();
    let digest = crate::text::hex(&<sha2::Sha256 as sha2::Digest>::digest(scene.read(LONG_COPY)));
    assert_eq!(copied["base"], json!({"conversation": digest}));
    scene.write("ledger/manifest.json", manifest);
    scene.append(LONG_HOST, "one\n");
    assert_eq!(scene.run(), "");
    scene.append(LONG_HOST, "two\n");
    assert_eq!(scene.run_cheaply(), "");
    scene.assert_is_clean_copy(LONG_COPY);
}

#[test]
fn a_label_speaks_for_its_directory() {
    let scene = Scene::new("conversations = { layout = 'labelled', file = 'root' }");
    for name in ["ours", "other", "late"] {
        scene.write(&format!("host/a/{name}/chat"), "");
    }
    scene.write("host/a/ours/root", "/lab/my-app\n");
    scene.write("host/a/other/root", "/lab/my-app2");
    scene.settle();
    assert_eq!(scene.copies(), ["ours/chat", "ours/root"]);
    scene.write("host/a/other/more", "");
    assert!(scene.is_warm());
    scene.write("host/a/late/root", "/lab/my-app");
    scene.run();
    assert_eq!(scene.copies(), ["late/chat", "late/root", "ours/chat", "ours/root"]);
}

#[test]
fn a_database_starts_with_our_rows_and_is_then_left_to_the_jail() {
    let scene = Scene::new(
        "[database]\nconversations = 'SELECT id, directory FROM chat'\n\
         rows = ['chat WHERE id IN ours', 'retired']",
    );
    // The connection stays open, so the rows are only in the write-ahead log.
    let host = Connection::open(scene.path("host/a")).unwrap();
    host.execute_batch(
        "PRAGMA journal_mode = WAL;
         CREATE TABLE login (token); INSERT INTO login VALUES ('swordfish');
         CREATE TABLE chat (id PRIMARY KEY, directory, text); CREATE INDEX by_text ON chat (text);
         INSERT INTO chat VALUES (1, '/lab/my-app', 'see ghp_0123456789'), (2, '/lab/x', 'walrus')",
    )
    .unwrap();
    assert_eq!(scene.run(), "");
    let query =
        "SELECT group_concat(text), (SELECT count(*) FROM login) FROM chat INDEXED BY by_text";
    let copy = Connection::open(scene.path("state/a")).unwrap();
    let found = copy.query_row(query, [], |row| <(String, i64)>::try_from(row)).unwrap();
    assert_eq!(found, ("see REDACTED-BY-AGENT-SANDBOX".into(), 0));

    scene.write("state/a", "the jail's own");
    host.execute_batch("DELETE FROM chat; PRAGMA wal_checkpoint").unwrap();
    scene.run();
    assert_eq!(scene.read("state/a"), "the jail's own");
}
