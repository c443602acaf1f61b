//! Compares each answer with real git's, in repositories that the tests make. Git runs without its
//! jail here; `tests/jail/objects.rs` tests that.

use std::{collections::BTreeSet, path::Path, process::Command};

use tempfile::TempDir;

use super::{
    additions,
    history::{Answer, FileKind, Version, search},
    reader::TIME_LIMIT,
    repository::Repository,
    store::Objects,
    tips::Tips,
};

struct Sample(TempDir);

impl Sample {
    fn new(options: &str, script: &str) -> Self {
        let sample = Self(tempfile::tempdir().unwrap());
        sample.sh(&format!("git init -q -b main {options}; {script}"));
        sample
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(&self.0).env("GIT_CONFIG_GLOBAL", "/dev/null");
        for role in ["AUTHOR", "COMMITTER"] {
            command.env(format!("GIT_{role}_NAME"), "T").env(format!("GIT_{role}_EMAIL"), "t@e");
        }
        command
    }

    fn sh(&self, script: &str) -> String {
        let output = self.command(script).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn at(&self, top: &str) -> Repository {
        Repository::at(&self.0.path().join(top).canonicalize().unwrap(), &|_| true).unwrap()
    }

    fn ask(&self, tips: &Tips, path: &str, text: &str, kind: FileKind) -> Answer {
        let git = self.command("exec git cat-file --batch");
        let mut objects = Objects::start(git, TIME_LIMIT).unwrap();
        let version = Version { path: path.as_ref(), content: text.as_bytes(), kind };
        search(&mut objects, self.at("").hash, tips, &[version]).remove(0)
    }
}

/// The options for each kind of repository that the installed git can make.
fn formats() -> Vec<&'static str> {
    let usage = Command::new("git").args(["init", "-h"]).output().unwrap();
    let mut formats = vec!["", "--object-format=sha256"];
    if String::from_utf8_lossy(&usage.stdout).contains("ref-format") {
        formats.extend(["--ref-format=reftable", "--ref-format=reftable --object-format=sha256"]);
    }
    formats
}

#[test]
fn the_tips_are_those_that_git_lists() {
    let script = r#"
        commit() { git commit -q --allow-empty -m "$1"; }
        commit one; git tag -a -m tag v1; git branch gone; commit two; git branch deep/er/name
        seq 400 | sed 's|.*|create refs/remotes/origin/branch-& HEAD|' | git update-ref --stdin
        git update-ref refs/remotes/origin/last $(git commit-tree -m last HEAD^{tree})
        commit three; git pack-refs --all; git branch -qD gone; commit four
        git worktree add -q --detach side; (cd side; commit five)
        echo 1 >file; git add file; git stash -q"#;
    for format in formats() {
        let sample = Sample::new(format, script);
        let listed =
            sample.sh("git for-each-ref --format='%(objectname)'; git -C side rev-parse HEAD");
        let tips = sample.at("").tips();
        assert_eq!(
            BTreeSet::from_iter(tips.0.iter().copied()),
            BTreeSet::from_iter(listed.parse::<Tips>().unwrap().0),
            "{format}"
        );
        assert_eq!(tips.to_string().parse::<Tips>().unwrap(), tips);
        for top in [".", "side"] {
            let head = sample.sh(&format!("git -C {top} rev-parse HEAD"));
            assert_eq!(sample.at(top).head().to_string(), head.trim(), "{format} {top}");
        }
    }
}

#[test]
fn the_index_tells_what_is_tracked_in_each_of_its_forms() {
    for form in ["--index-version 2", "--index-version 4", "--split-index"] {
        let script = format!(
            "mkdir -p a/b ab; echo 1 | tee a/b/c ab/c top loose; git add a ab top
             git update-index {form}; echo 2 >a/new; git add a/new"
        );
        let repository = Sample::new("", &script);
        let staged = repository.at("").staged(&["a", "top", "loose"].map(Path::new)).unwrap();
        assert_eq!(Vec::from_iter(staged.keys()), ["a/b/c", "a/new", "top"].map(Path::new));
        let top = staged[Path::new("top")];
        assert!(top.is_blob_of(b"1\n") && top.is_blob_of(b"1\r\n") && !top.is_blob_of(b"2\n"));
        repository.sh("truncate -s 70 .git/index");
        assert!(repository.at("").staged(&["top".as_ref()]).is_err());
    }
}

#[test]
fn a_pointer_is_not_followed_out_of_view() {
    let sample = Sample::new("", "mkdir inner; echo 'gitdir: ../.git' >inner/.git");
    let inner = sample.at("inner").top;
    assert_eq!(Repository::at(&inner, &|path| path.starts_with(&inner)), None);
}

const HISTORY: &str = r"
    mkdir dir; printf 'a\nb\n' >dir/file; ln -s target link; echo other >other; git add .
    git commit -qm one; echo new >dir/file; git commit -qam two";

#[test]
fn a_version_counts_only_at_its_path_in_its_kind_and_behind_the_tips() {
    use {Answer::*, FileKind::*};
    for format in formats() {
        let sample = Sample::new(format, HISTORY);
        let tips = sample.at("").tips();
        sample.sh("echo later >dir/file; git commit -qam three");
        for (path, text, kind, expected) in [
            ("dir/file", "new\n", File, Yes),
            ("dir/file", "a\nb\n", File, Yes),
            ("dir/file", "a\r\nb\r\n", File, Yes),
            ("dir/file", "a\r\nb\n", File, No),
            ("dir/file", "other\n", File, No),
            ("dir/file", "later\n", File, No),
            ("link", "target", Link, Yes),
            ("link", "target", File, No),
            ("dir/file", "", Absent, No),
            ("dir/none", "", Absent, Yes),
        ] {
            assert_eq!(sample.ask(&tips, path, text, kind), expected, "{path} {text:?}");
        }
    }
}

#[test]
fn a_forged_or_replaced_object_proves_nothing() {
    let path_of = "at() { git rev-parse $1 | sed 's|..|.git/objects/&/|'; }";
    for forgery in [
        "cp -f $(at HEAD) $(at HEAD~2)",
        "cp -f $(at HEAD:) $(at HEAD~2:)",
        "cp -f $(at HEAD:dir) $(at HEAD~1:dir)",
        "git replace HEAD~2 HEAD",
    ] {
        let sample = Sample::new("", HISTORY);
        let tips = sample.at("").tips();
        sample.sh(&format!("echo evil >dir/file; git commit -qam evil; {path_of}; {forgery}"));
        let answer = sample.ask(&tips, "dir/file", "evil\n", FileKind::File);
        assert!(matches!(answer, Answer::Unknown(_)), "{forgery}: {answer:?}");
    }
}

#[test]
fn what_new_commits_brought_is_listed_and_a_gap_is_an_error() {
    let sample = Sample::new("", HISTORY);
    let old = sample.at("").tips();
    sample.sh("git switch -qc side HEAD~1; echo 3 | tee other >dir/file; git commit -qam three
         git rm -q dir/file; mkdir new; echo 3 >new/file; git add new; git commit -qm four");
    let added = || {
        let git = sample.command("exec git cat-file --batch");
        let mut objects = Objects::start(git, TIME_LIMIT).unwrap();
        additions::list(&mut objects, &sample.at("").tips(), &old, &|path| path.ends_with("file"))
    };
    let blob = sample.at("").blob_id(b"3\n");
    assert_eq!(added().unwrap(), [("dir/file".into(), blob), ("new/file".into(), blob)]);
    sample.sh("rm -f $(git rev-parse HEAD~1 | sed 's|..|.git/objects/&/|')");
    assert!(added().is_err());
}
