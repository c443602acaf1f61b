//! Captures of real directories.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, symlink},
    },
    path::{Path, PathBuf},
    process::Command,
};

use proptest::prelude::*;
use tempfile::TempDir;

use super::{
    capture::{Capture, capture, end_of},
    compare::compare,
    entry::{Version, Why, order},
    listing::Checkpoint,
    source::Source,
};
use crate::{
    policy::changes::StoreLimits,
    state::changes_dir,
    workspace::changes::store::{Reason, RunInfo, RunKind, RunState, Store, StoreError},
};

struct Fixture {
    source: Source,
    store: Store,
    store_dir: PathBuf,
    _top: TempDir,
}

impl Fixture {
    fn new(max_file: u64, max_store: u64, script: &str) -> Self {
        let top = tempfile::tempdir().unwrap();
        let [root, state] =
            ["project", "state"].map(|name| top.path().canonicalize().unwrap().join(name));
        fs::create_dir(&root).unwrap();
        let store = Store::open(&state, &root, StoreLimits { max_file, max_store }).unwrap();
        let store_dir = changes_dir(&state, &root);
        let fixture = Self { source: Source::directory(&root), store, store_dir, _top: top };
        fixture.sh(script);
        fixture
    }

    fn sh(&self, script: &str) {
        let script = format!("noise() {{ head -c $1 /dev/urandom; }}; {script}");
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", &script])
            .current_dir(&self.source.root)
            .env("GIT_CONFIG_GLOBAL", "/dev/null");
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    fn take(&self, like: Option<&Checkpoint>) -> Checkpoint {
        let request = Capture { like, ..Capture::new(&self.source, Reason::Asked) };
        let id = capture(&self.store, &request).unwrap().header.id;
        Checkpoint::load(&self.store, id).unwrap()
    }

    fn in_run(&self, id: &str, reason: Reason) -> Checkpoint {
        let run =
            Some(RunInfo { id: id.into(), kind: RunKind::Jail, command: "sh".into(), draft: None });
        capture(&self.store, &Capture { run, ..Capture::new(&self.source, reason) }).unwrap()
    }

    fn content(
        &self,
        checkpoint: &Checkpoint,
        path: impl AsRef<Path>,
    ) -> Result<Vec<u8>, StoreError> {
        self.store.read(checkpoint.get(path.as_ref()).unwrap().content_id().unwrap())
    }

    /// The number and the total size of the store's files.
    fn stored(&self) -> (usize, u64) {
        let dirs = fs::read_dir(&self.store_dir)
            .unwrap()
            .filter_map(|it| fs::read_dir(it.unwrap().path()).ok());
        let sizes =
            Vec::from_iter(dirs.flatten().map(|file| file.unwrap().metadata().unwrap().size()));
        (sizes.len(), sizes.iter().sum())
    }

    fn assert_all_readable(&self) {
        for header in self.store.headers().unwrap() {
            for entry in Checkpoint::load(&self.store, header.id).unwrap().entries {
                if let Version::File { content, .. } = entry.version {
                    self.store.read(content).unwrap();
                }
            }
        }
    }
}

fn changed(before: &Checkpoint, after: &Checkpoint) -> Vec<String> {
    let changes = compare(before, after).into_iter().filter(|it| !it.path.starts_with(".git"));
    let mark = |before: bool, after: bool| {
        if !before {
            '+'
        } else if !after {
            '-'
        } else {
            '~'
        }
    };
    changes
        .map(|it| format!("{}{}", mark(it.before.is_some(), it.after.is_some()), it.path.display()))
        .collect()
}

fn uncovered(checkpoint: &Checkpoint) -> Vec<(&str, Why)> {
    checkpoint.uncovered().map(|(path, why)| (path.to_str().unwrap(), why)).collect()
}

#[test]
fn every_kind_of_entry_is_listed_and_no_link_is_followed() {
    let it = Fixture::new(
        20 << 20,
        1 << 30,
        "mkdir -p empty a/b; echo 1 > a/b/c; echo 2 > a.b; noise 2000000 > long; mkfifo pipe; chmod 4711 a.b",
    );
    let odd = OsStr::from_bytes(b"odd\xff\n name");
    fs::write(it.source.root.join(odd), "odd").unwrap();
    symlink("..", it.source.root.join("up")).unwrap();
    let before = it.take(None);
    let paths = Vec::from_iter(before.entries.iter().map(|entry| entry.path.to_string_lossy()));
    assert_eq!(
        paths,
        ["", "a", "a/b", "a/b/c", "a.b", "empty", "long", "odd\u{fffd}\n name", "pipe", "up"]
    );
    assert_eq!(it.content(&before, odd).unwrap(), b"odd");
    assert_eq!(
        it.content(&before, "long").unwrap(),
        fs::read(it.source.root.join("long")).unwrap()
    );
    assert!(matches!(
        before.get("a.b".as_ref()).unwrap().version,
        Version::File { mode: 0o4711, .. }
    ));
    assert_eq!(uncovered(&before), [("pipe", Why::Special)]);
    assert_eq!(before.below("a".as_ref()).len(), 3);

    it.sh("rmdir empty; rm -r a/b; ln -s /etc a/b; chmod 600 a.b; ln -sfn . up; touch long");
    assert_eq!(
        changed(&before, &it.take(Some(&before))),
        ["~a/b", "-a/b/c", "~a.b", "-empty", "~up"]
    );
}

#[test]
fn a_write_is_seen_though_it_keeps_the_size_and_the_time() {
    let it = Fixture::new(1 << 20, 1 << 30, "");
    let path = it.source.root.join("file");
    for round in 0..40 {
        fs::write(&path, format!("{round:04}")).unwrap();
        fs::File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        if round % 2 == 0 {
            std::thread::sleep(std::time::Duration::from_millis(12));
        }
        assert_eq!(it.content(&it.take(None), "file").unwrap(), format!("{round:04}").as_bytes());
    }
}

#[test]
fn an_unchanged_file_is_not_read_again_unless_the_store_lost_it() {
    let it = Fixture::new(1 << 20, 1 << 30, "for n in $(seq 300); do echo $n > $n; done");
    let bytes_read = || {
        let progress = super::progress::Progress::default();
        capture(
            &it.store,
            &Capture { progress: Some(&progress), ..Capture::new(&it.source, Reason::Asked) },
        )
        .unwrap();
        progress.read.into_inner()
    };
    assert_eq!(bytes_read(), 1092);
    assert_eq!(it.stored().0, 2, "one pack and one header");
    let first_pack =
        fs::read_dir(it.store_dir.join("packs")).unwrap().next().unwrap().unwrap().path();
    // The files' times must first lie in the past.
    assert!((0..1000).any(|_| bytes_read() == 0));
    fs::remove_file(first_pack).unwrap();
    assert_eq!(it.content(&it.take(None), "7").unwrap(), b"7\n");
}

#[test]
fn ignored_trees_are_left_out_by_the_rules_from_before() {
    let it = Fixture::new(50_000, 1 << 30, "git init -q; printf '%s\\n' .env node_modules data .idea '*.bin' > .gitignore
        mkdir -p node_modules/x data .idea venv src; echo k > .env; echo i > .idea/w; echo n > node_modules/x/y; echo s > src/s
        echo '*' > venv/.gitignore; touch venv/pyvenv.cfg; for n in 1 2 3 4 5 6; do noise 45000 > data/$n; done
        noise 60000 > big.bin; noise 60000 > tracked.bin; echo t > node_modules/x/patched; echo g > data/gone
        git add -f node_modules/x/patched data/gone tracked.bin; rm data/gone");
    let before = it.take(None);
    assert!(before.header.is_whole);
    let left_out = [
        ("data", Why::Ignored),
        ("node_modules", Why::Rebuildable),
        ("venv", Why::Rebuildable),
        ("big.bin", Why::Ignored),
    ];
    assert_eq!(uncovered(&before), left_out);
    for path in [".env", ".idea/w", "node_modules/x/patched", "tracked.bin"] {
        it.content(&before, path).unwrap();
    }
    it.sh("echo '*' > .gitignore; touch src/CACHEDIR.TAG .idea/CACHEDIR.TAG; rm -r node_modules/x data/1 src/s; touch data/gone
        mkdir new; touch new/CACHEDIR.TAG; echo more >> big.bin");
    let expected = [
        "~.gitignore",
        "+.idea/CACHEDIR.TAG",
        "~big.bin",
        "+data/gone",
        "+new",
        "+new/CACHEDIR.TAG",
        "-node_modules/x",
        "-node_modules/x/patched",
        "+src/CACHEDIR.TAG",
        "-src/s",
    ];
    assert_eq!(changed(&before, &it.take(Some(&before))), expected);
}

#[test]
fn without_git_all_is_covered_but_what_a_tool_rebuilds() {
    let it = Fixture::new(
        1 << 20,
        1 << 30,
        "mkdir node_modules env build; touch node_modules/a env/pyvenv.cfg build/b",
    );
    let checkpoint = it.take(None);
    assert_eq!(
        uncovered(&checkpoint),
        [("env", Why::Rebuildable), ("node_modules", Why::Rebuildable)]
    );
    it.content(&checkpoint, "build/b").unwrap();
}

#[test]
fn a_big_file_survives_removal_and_is_never_given_back_overwritten() {
    let it = Fixture::new(
        1000,
        1 << 20,
        "noise 5000 > removed; noise 5000 > written; noise 5000 > twin; cp twin other; truncate -s 1T sparse",
    );
    let original = |name| fs::read(it.source.root.join(name)).unwrap();
    let (removed, written, twin) = (original("removed"), original("written"), original("twin"));
    let before = it.take(None);
    assert_eq!(uncovered(&before), [("sparse", Why::TooBig)]);
    assert!(changed(&before, &it.take(Some(&before))).is_empty());
    it.sh("rm removed; noise 5000 > written; noise 5000 > twin");
    assert_eq!(it.content(&before, "removed").unwrap(), removed);
    assert_eq!(it.content(&before, "other").unwrap(), twin);
    match it.content(&before, "written") {
        // The file system makes clones.
        Ok(content) => assert_eq!(content, written),
        Err(error) => assert!(matches!(error, StoreError::Damaged) && before.linked().count() == 4),
    }
    let after = it.take(Some(&before));
    assert_eq!(changed(&before, &after), ["-removed", "~twin", "~written"]);
    assert_eq!(it.content(&after, "written").unwrap(), original("written"));
}

#[test]
fn the_oldest_checkpoints_go_first_and_pinned_ones_stay() {
    let it = Fixture::new(1 << 20, 1 << 20, "echo same > same; noise 100000 > file");
    let pinned = it.take(None);
    it.store.pin("draft", &[pinned.header.id]).unwrap();
    let held = it.store.keep("held", &b"held"[..]).unwrap();
    for _ in 0..20 {
        it.sh("noise 100000 > file");
        assert!(it.take(None).header.is_whole);
        assert!(it.stored().1 <= 1 << 20);
    }
    let ids = Vec::from_iter(it.store.headers().unwrap().iter().map(|header| header.id.0));
    assert!(ids.len() > 5 && ids[1] > 2);
    assert_eq!(ids, Vec::from_iter([1].into_iter().chain(ids[1]..=21)));
    it.assert_all_readable();
    assert_eq!(it.store.read(held).unwrap(), b"held");
}

#[test]
fn a_jail_cannot_push_out_the_first_checkpoint_of_its_run() {
    let it = Fixture::new(200_000, 1 << 20, "noise 150000 > work");
    it.in_run("earlier", Reason::Before);
    it.in_run("earlier", Reason::After);
    let live = it.store.mark_live("run").unwrap();
    let before = it.in_run("run", Reason::Before);
    for _ in 0..150 {
        it.in_run("run", Reason::Asked);
    }
    assert!(
        it.store.runs().unwrap()[0].before().is_some(),
        "asking costs no other run its checkpoints"
    );
    assert!(it.stored().0 < 150);
    for _ in 0..3 {
        it.sh("rm -f *; for n in $(seq 12); do noise 150000 > $n; done; noise 250000 > big; echo small > small");
        let checkpoint = it.in_run("run", Reason::Asked);
        assert!(!checkpoint.header.is_whole && it.stored().1 <= 1 << 20);
        assert_eq!(it.content(&checkpoint, "small").unwrap(), b"small\n");
    }
    it.in_run("run", Reason::After);
    drop(live);
    it.sh("rm *; for n in $(seq 12); do noise 150000 > $n; done");
    it.take(None);
    assert!(it.stored().1 <= 1 << 20);
    it.content(&Checkpoint::load(&it.store, before.header.id).unwrap(), "work").unwrap();
    it.assert_all_readable();
}

#[test]
fn a_killed_run_gets_its_end_once() {
    let it = Fixture::new(1 << 20, 1 << 30, "touch a");
    let live = it.store.mark_live("run").unwrap();
    let before = it.in_run("run", Reason::Before);
    assert_eq!(it.store.runs().unwrap()[0].state, RunState::Live);
    drop(live);
    for script in ["rm a", "touch later"] {
        it.sh(script);
        let run = &it.store.runs().unwrap()[0];
        assert_eq!(run.state, RunState::Killed);
        assert_eq!(changed(&before, &end_of(&it.store, run, &it.source).unwrap()), ["-a"]);
    }
}

#[test]
fn damage_to_the_store_is_an_error_and_never_other_content() {
    let it = Fixture::new(1 << 20, 1 << 30, "echo precious > file");
    let checkpoint = it.take(None);
    it.sh(&format!("sed -i s/precious/replaced/ {}/packs/*", it.store_dir.display()));
    assert!(matches!(it.content(&checkpoint, "file"), Err(StoreError::Damaged)));
    fs::write(it.store_dir.join("version"), "2\n").unwrap();
    let state = it.store_dir.ancestors().nth(2).unwrap();
    assert!(matches!(
        Store::open(state, &it.source.root, StoreLimits::default()),
        Err(StoreError::Newer(_))
    ));
}

proptest! {
    #[test]
    fn paths_are_ordered_as_the_standard_library_orders_them(
        left in "(/?[ab+]{1,2}(/[ab+]{1,2}){0,2})?",
        right in "(/?[ab+]{1,2}(/[ab+]{1,2}){0,2})?",
    ) {
        let (left, right) = (Path::new(&left), Path::new(&right));
        prop_assert_eq!(order(left, right), left.cmp(right));
    }
}
