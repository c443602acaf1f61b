use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use proptest::prelude::*;

use super::{NewRules, Request, Tree, stamp::Stamp, walk::Limits};
use crate::{policy::Policy, state::Storage};

struct Scene {
    top: PathBuf,
    storage: Storage,
    _scratch: tempfile::TempDir,
}

impl Scene {
    /// A repository with these files.
    fn new(files: &[(&str, &str)]) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap().join("project");
        let storage = Storage::new(&top, None, &Policy::default());
        let scene = Self { top, storage, _scratch: scratch };
        scene.write(".git/HEAD", "");
        files.iter().for_each(|(path, text)| scene.write(path, text));
        scene
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.top.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn search_within(&self, names: &[&str], directories: usize) -> Tree {
        let request = Request {
            root: &self.top,
            state_dir: self.top.parent().unwrap(),
            storage: &self.storage,
            names,
            skipped: vec![self.top.join("hidden")],
            new_rules: NewRules::Trusted,
        };
        let tree =
            Tree::search_within(&request, Limits { directories, time: Duration::from_secs(3600) });
        tree.inspect(Tree::save).unwrap()
    }

    fn search(&self) -> Tree {
        self.search_within(&[], usize::MAX)
    }

    /// Waits until a listing of what was just written may be cached.
    fn settle(&self) {
        self.write("latest/file", "");
        let latest = fs::File::open(self.top.join("latest")).unwrap();
        let mut tries = (0..300).inspect(|_| sleep(Duration::from_millis(10)));
        assert!(tries.any(|_| Stamp::before_listing(&latest).is_some()));
    }
}

fn found(tree: &Tree) -> Vec<&str> {
    let paths = tree.found.iter().map(|found| found.path.to_str().unwrap());
    paths.filter(|path| *path != ".git").collect()
}

#[test]
fn all_that_git_does_not_ignore_is_searched_and_no_link_is_followed() {
    let scene = Scene::new(&[
        (".gitignore", ".env*\n/data/\n.claude\nnode_modules\nout*\n!outer\n{a,b}\n"),
        (".claude/worktrees/a/.git", ""),
        (".claude/worktrees/a/data/1/2/3/.env", ""),
        ("a/b/c/d/e/.env.local", ""),
        ("a/data/1/2/3/prod.env", ""),
        ("data/.env", ""),
        ("data/1/2/3/.env", ""),
        ("hidden/.env", ""),
        ("node_modules/.env", ""),
        ("outer/1/2/3/.envrc", ""),
        ("../elsewhere/.env", ""),
    ]);
    symlink("../elsewhere", scene.top.join("link")).unwrap();
    let expected = [
        ".claude/worktrees/a/.git",
        ".claude/worktrees/a/data/1/2/3/.env",
        "a/b/c/d/e/.env.local",
        "a/data/1/2/3/prod.env",
        "data/.env",
        "outer/1/2/3/.envrc",
    ];
    assert_eq!(found(&scene.search()), expected);
    assert_eq!(found(&scene.search()), expected);
}

#[test]
fn outside_a_repository_nothing_is_ignored() {
    let scene = Scene::new(&[(".gitignore", "*\n"), ("a/1/2/3/.env", "")]);
    fs::remove_dir_all(scene.top.join(".git")).unwrap();
    assert_eq!(found(&scene.search()), ["a/1/2/3/.env"]);
}

#[test]
fn an_ignore_line_counts_only_if_it_was_added_between_runs() {
    let scene = Scene::new(&[(".gitignore", "d*\n!dear\n")]);
    let start = scene.search();
    scene.write(".gitignore", "d*\njails\n");
    scene.write(".git/info/exclude", "excluded\n");
    scene.write("own/.gitignore", "*\n");
    start.again().save();
    scene.write(".gitignore", "d*\njails\nusers\n");
    for dir in ["data", "dear", "excluded", "jails", "own", "users"] {
        scene.write(&format!("{dir}/1/2/3/4/.env"), "");
    }
    let expected = ["dear", "excluded", "jails", "own"].map(|dir| format!("{dir}/1/2/3/4/.env"));
    assert_eq!(found(&scene.search()), expected);
}

#[test]
fn what_was_found_is_found_again_however_the_search_is_narrowed() {
    let scene = Scene::new(&[("z/1/2/3/.env", "")]);
    assert_eq!(scene.search_within(&[], 20).warning(), None);
    (0..30).for_each(|number| scene.write(&format!("filler/{number}/file"), ""));
    let cut_short = scene.search_within(&[], 20);
    assert_eq!(found(&cut_short), ["z/1/2/3/.env"]);
    assert!(cut_short.warning().unwrap().contains("too many directories"));
    scene.write(".gitignore", "*\n");
    assert_eq!(found(&scene.search()), ["z/1/2/3/.env"]);
}

#[test]
fn a_tree_that_is_too_deep_is_named() {
    let scene = Scene::new(&[(&("d/".repeat(210) + "file"), "")]);
    assert!(scene.search().warning().unwrap().contains("too deep"));
}

#[test]
fn the_cache_is_not_fooled() {
    let scene = Scene::new(&[("a/file", ""), ("b/wanted", "")]);
    scene.settle();
    scene.search();
    let modified = fs::metadata(scene.top.join("a")).unwrap().modified().unwrap();
    scene.write("a/.env", "");
    fs::File::open(scene.top.join("a")).unwrap().set_modified(modified).unwrap();
    assert_eq!(found(&scene.search()), ["a/.env"]);
    assert_eq!(found(&scene.search_within(&["want*"], 99)), ["a/.env", "b/wanted"]);

    let stored = scene.top.with_file_name(&scene.storage.project).join("trees");
    let file = fs::read_dir(stored).unwrap().next().unwrap().unwrap().path();
    let mut bytes = fs::read(&file).unwrap();
    let at = bytes.windows(6).rposition(|window| window == b"wanted").unwrap();
    bytes[at] = b'p';
    fs::write(file, bytes).unwrap();
    assert_eq!(found(&scene.search_within(&["want*"], 99)), ["a/.env", "b/wanted"]);
}

#[test]
fn a_root_that_was_renamed_is_still_searched() {
    let scene = Scene::new(&[]);
    let start = scene.search();
    scene.write("a/.env", "");
    fs::rename(&scene.top, scene.top.with_file_name("moved")).unwrap();
    assert_eq!(found(&start.again()), ["a/.env"]);
}

fn plain_walk(top: &Path, dir: &Path, all: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(top.join(dir)).unwrap().map(Result::unwrap) {
        let path = dir.join(entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            plain_walk(top, &path, all);
        } else if path.ends_with(".env") {
            all.push(path);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]
    #[test]
    fn a_cached_search_equals_a_plain_walk(
        steps in prop::collection::vec((0..5, "[ab](/[ab]){0,2}", "[ab](/[ab]){0,1}"), 1..16),
    ) {
        let scene = Scene::new(&[]);
        for (action, one, other) in steps {
            let path = scene.top.join(&one);
            match action {
                0 => scene.write(&format!("{one}/.env"), ""),
                1 => drop(fs::remove_file(path.join(".env"))),
                2 => drop(fs::rename(path, scene.top.join(other))),
                3 => drop(fs::remove_dir_all(path)),
                _ => sleep(Duration::from_millis(35)),
            }
            let mut expected = Vec::new();
            plain_walk(&scene.top, "".as_ref(), &mut expected);
            expected.sort();
            let tree = scene.search();
            prop_assert_eq!(Vec::from_iter(found(&tree).into_iter().map(PathBuf::from)), expected);
        }
    }
}
