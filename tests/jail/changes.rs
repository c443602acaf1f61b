//! The account of a run and its diff are true, whatever the run did.

use serde_json::{Value, json};

use crate::common::{Caller, Need, Run, Terminal, World};
use crate::git::{as_owner, clone};
use crate::site::{STATE, Site, assert_mentions, ready};

const USER: Need = Need::Callers(&[Caller::Ordinary]);

crate::cases![
    git_applies_the_diff_forwards_and_in_reverse: [USER],
    a_diff_takes_paths_from_a_subdirectory_and_counts_as_git_does: [USER],
    a_terminal_gets_one_line_and_an_escaped_paged_diff: [USER],
    no_diff_or_report_shows_a_hidden_file_or_a_secret: [USER],
    what_would_run_outside_comes_first: [USER],
    commits_pushes_and_stashes_are_told_and_pulled_commits_are_not: [USER],
    commits_that_were_pushed_and_pulled_back_are_told: [USER],
    a_new_pack_or_a_directorys_name_hides_no_change: [USER],
    a_new_environment_crowds_out_no_edit: [USER],
    without_a_terminal_only_losses_are_said: [USER],
    the_account_is_true_when_the_repository_is_gone,
    a_project_that_was_closed_has_an_account: [USER],
    a_linked_work_tree_and_an_inner_repository_are_told: [USER],
    a_live_and_a_killed_run_have_an_account: [USER],
    a_draft_has_an_account_and_a_diff: [USER],
    without_a_checkpoint_or_in_a_jail_it_says_what_to_do: [USER],
];

/// Runs a script with checkpoints, and returns what was said about it.
#[track_caller]
fn run(world: &World, options: &str, script: &str) -> String {
    let outcome = world.inside(&format!("--checkpoint {options}"), script).run();
    outcome.success();
    outcome.stderr
}

#[track_caller]
fn changes(world: &World, arguments: &str) -> String {
    world.launch(&format!("changes {arguments}")).run().success()
}

#[track_caller]
fn parsed(world: &World, arguments: &str) -> Value {
    serde_json::from_str(&changes(world, &format!("{arguments} --json"))).unwrap()
}

/// Some fields of each item of a list, as one line.
fn lines(list: &Value, fields: &[&str]) -> Vec<String> {
    let line = |item: &Value| {
        Vec::from_iter(fields.iter().map(|name| item[name].as_str().unwrap())).join(" ")
    };
    list.as_array().unwrap().iter().map(line).collect()
}

/// Fails unless two directories have the same files, links and executable bits.
const SAME: &str = r#"
    state() { (cd "$1"; find . ! -type d -printf '%p %y %m %l\0' | sort -z; find . -type f -print0 | sort -z | xargs -0 sha1sum); }
    same() { state "$1" >/mnt/one; state "$2" >/mnt/two; diff -a /mnt/one /mnt/two >&2; }
"#;

/// A script that writes 200 files of few and short lines, which make for hunks of every shape.
fn random_files(seed: u32) -> String {
    format!(
        r#"awk 'BEGIN {{ srand({seed}); for (n = 0; n < 200; n++) {{ name = "random" n; printf "" >name
            for (i = 0; i < n / 4; i++) printf("%s", (rand() < 0.9 ? i % 3 "\n" : rand() < 0.5 ? "x" : "")) >name
            close(name) }} }}'"#
    )
}

fn git_applies_the_diff_forwards_and_in_reverse(world: &mut World) {
    world.chmod("", 0o1777);
    as_owner(world, &random_files(1));
    as_owner(
        world,
        r#"seq 100 >long; seq 5 >gone; : >empty-gone; : >filled; echo x >emptied; echo x >mode; echo x >both
           printf 'a\r\nb\r\n' >crlf; printf 'a\nb' >open; printf 'a\nb' >closed; printf 'caf\351\n' >latin
           head -c 3000 /dev/urandom >binary; printf '\0' >binary-gone; printf 'a\rb\r' >mac
           ln -s long link; ln -s long was-link; echo x >was-file; mkdir was-dir; echo x >was-dir/x; echo x >to-dir
           ln -s was-dir link-to-dir; echo x >'with space'; echo x >'mode only '; seq 30000 >shuffled
           yes | head -30000 >repeated; printf -- '-- a\n++ b\n' >signs
           cp -a . ../before; cp -a . ../copy"#,
    );
    let script = r#"
        sed -i '3d; 50s/$/x/; 57a new' long; echo end >>long; rm gone empty-gone binary-gone; : >empty-new
        echo x >filled; : >emptied; chmod +x mode both 'mode only '; echo y >both
        printf 'a\r\nc\r\n' >crlf; printf 'a\nc' >open; echo >>closed; printf 'th\351\n' >>latin; printf 'a\rc\r' >mac
        head -c 5000 /dev/urandom >binary; printf 'a\0b' >binary-new; printf -- '--- a\n+++ b\n' >signs
        ln -sf 'else where' link; rm was-link was-file to-dir link-to-dir; echo x >was-link; ln -s long was-file
        rm -r was-dir; echo x >was-dir; mkdir to-dir link-to-dir; echo x >to-dir/x; echo y >link-to-dir/x
        echo y >'with space'; shuf -o shuffled shuffled; yes 'y
n' | head -30001 >repeated
        for name in 'q"uote' 'back\\slash' 'tab\there' 'new\nline' 'caf\303\251' '\377' '\033[2J' '\055dash' 'a b/c'; do
            name=$(printf "$name"); mkdir -p "./$(dirname "./$name")"; echo x >"./$name"; : >"./$name empty"
        done"#;
    run(world, "", &format!("{script}; {}", random_files(2)));
    as_owner(
        world,
        &format!(
            "{SAME} $JAIL changes diff >../patch; cd ../copy
             git apply --whitespace=nowarn ../patch; same . ../project
             git apply --whitespace=nowarn -R ../patch
             # With its own diffs too, git brings back as a file a link whose name was taken.
             for name in was-link link-to-dir; do [ -L $name ] || ln -sf $(cat $name) $name; done
             same . ../before"
        ),
    );
}

fn a_diff_takes_paths_from_a_subdirectory_and_counts_as_git_does(world: &mut World) {
    clone(world);
    as_owner(world, "seq 20 >top; seq 3 >sub/gone; git add .; git commit -qm two");
    run(world, "", "sed -i 's/^1[05]$/x/' top; echo 2 >>sub/file; rm sub/gone");
    let in_sub = |script: &str| as_owner(world, &format!("cd sub; {script}"));
    let id = parsed(world, "show")["id"].as_str().unwrap().to_owned();
    for paths in ["", "file", "gone ../top", ".", "/mnt/project/top"] {
        let expected = in_sub(&format!("git diff --full-index -- {paths}"));
        assert_eq!(in_sub(&format!("$JAIL changes diff {paths}")), expected);
        assert_eq!(in_sub(&format!("$JAIL changes diff {id} -- {paths}")), expected);
    }
    assert_eq!(in_sub("$JAIL changes diff --stat"), in_sub("git diff --stat"));
    assert_mentions(&world.launch("changes diff typo").run().refusal(125), &["`typo` is neither"]);
    assert_mentions(
        &world.launch("changes diff ../remote").run().refusal(125),
        &["outside the project"],
    );
}

fn a_terminal_gets_one_line_and_an_escaped_paged_diff(world: &mut World) {
    world.write(
        "project/work",
        "printf '\\033[2Jtext\\rmore\\n' >\"$(printf 'odd\\033[2J')\"; echo >other",
    );
    world.script("tools/bin/pager", "sed s/^/$1:/");
    world.script("project/bin/planted", "echo PLANTED");
    let mut terminal = Terminal::open(world);
    let said = terminal.run("agent-sandbox --checkpoint sh work");
    assert!(said.ends_with(" 2 files changed; agent-sandbox changes"), "{said}");

    let account = terminal.run("agent-sandbox changes");
    let paged = terminal.run("PAGER='pager paged' agent-sandbox changes diff");
    assert_mentions(&paged, &["paged:\x1b[32m+\\u{1b}[2Jtext\\rmore\x1b[0m"]);
    let plain =
        terminal.run("NO_COLOR=1 PATH=$PWD/bin:$PATH PAGER=planted agent-sandbox changes diff");
    let stat = terminal.run("NO_COLOR=1 agent-sandbox changes diff --stat --no-pager");
    for text in [account, plain, stat] {
        assert!(
            text.contains("odd") && !text.contains('\x1b') && !text.contains("PLANTED"),
            "{text}"
        );
    }
}

fn no_diff_or_report_shows_a_hidden_file_or_a_secret(world: &mut World) {
    world.chmod("", 0o1777);
    world.write("project/.agent-sandbox.toml", "files.hide = ['notes', '*.pem']");
    let files = ["notes/one", "key.pem", "by-option", ".env", "settings"];
    let save = |value: &str| {
        for name in files {
            world.write(&format!("project/{name}"), format!("API_KEY=hunter2{value}\n"));
        }
    };
    save("a");
    world.link("project/app/.env", "../settings");
    let options = "--checkpoint --hide by-option --report /mnt/report";
    let jail = ready(&mut world.inside(options, "echo MODE=dry >plain.env; probe hold"));
    save("b");
    world.write("project/notes/hunter2", "");
    jail.finish().success();

    let diff = world.launch("changes diff").run();
    assert_mentions(&diff.success(), &["+MODE=dry"]);
    assert_mentions(&diff.stderr, &[".env: it holds secrets", "key.pem: a rule hides it"]);
    let record = world.launch("jails log --json").run().success();
    for text in [diff.success(), world.read("report"), record, changes(world, "--json")] {
        assert!(text.contains("plain.env") && !text.contains("hunter2"), "{text}");
    }
    assert_mentions(&changes(world, "diff .env"), &["+API_KEY=hunter2b"]);
}

fn what_would_run_outside_comes_first(world: &mut World) {
    clone(world);
    world.write("project/package.json", r#"{"scripts": {"test": "a"}}"#);
    world.write("project/.gitignore", "node_modules\n");
    world.write("project/node_modules/left/index.js", "");
    let script = r#"
        echo '{"scripts": {"test": "b"}}' >package.json; echo trap >.envrc; echo text >a-note
        mkdir -p .github/workflows; touch .github/workflows/ci.yml sub/Makefile tool; chmod +x tool
        echo trap >.git/hooks/pre-push; git config core.pager hunter2; git remote add other https://example.org/x"#;
    run(world, "--report /mnt/report", script);

    let account = parsed(world, "show");
    let outside = lines(&account["runs_outside"], &["path", "why"]);
    let expected = [
        ".envrc it was held",
        ".git/config changed in this project's jails only: core.pager",
        ".git/hooks changed in this project's jails only: pre-push",
        ".git/config git obeys the new remote.other.url",
        "package.json its scripts changed",
        ".github/workflows/ci.yml CI runs it",
        "sub/Makefile a build or a test runs it",
        "tool it is a new executable",
    ];
    assert_eq!(outside, expected);
    assert_eq!(account["held"], json!([".envrc"]));
    assert_eq!(lines(&account["not_covered"], &["path"]), ["node_modules/"]);
    let text = changes(world, "");
    assert!(text.find("tool: it is").unwrap() < text.find("added     a-note").unwrap(), "{text}");

    let report: Value = serde_json::from_str(&world.read("report")).unwrap();
    for (name, value) in report["changes"].as_object().unwrap() {
        assert_eq!(*value, account[name], "{name}");
    }
    assert_eq!(report["changes"]["counts"]["added"], 4);
    let listed = world.launch("jails list --json").run().success();
    assert_eq!(serde_json::from_str::<Value>(&listed).unwrap()[0]["changes"], report["changes"]);
    changes(world, "discard --yes");
    assert_eq!(parsed(world, &format!("show {}", report["id"]))["held"], json!([]));
}

fn commits_pushes_and_stashes_are_told_and_pulled_commits_are_not(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "git clone -q ../remote ../other; git -C ../other commit -q --allow-empty -m theirs; git -C ../other push -q
         git switch -qc old; git commit -q --allow-empty -m unpushed; git switch -q main
         echo 2 >sub/file; git stash push -qm earlier; git pack-refs --all",
    );
    let script = "
        git pull -q origin main; git commit -q --allow-empty -m first; git push -q origin main
        git switch -qc side; git commit -q --allow-empty -m second; git tag v1
        git stash drop -q; echo 3 >sub/file; git stash push -qm later; git branch -qD old";
    run(world, "-w /mnt/remote", script);
    let account = parsed(world, "show");
    let git = &account["repositories"][0];
    let mut commits = lines(&git["commits"], &["subject"]);
    commits.sort();
    assert_eq!(commits, ["first", "second"]);
    assert_eq!(lines(&git["dropped_commits"], &["subject"]), ["unpushed"]);
    let refs = [
        "pushed refs/remotes/origin/main",
        "deleted refs/heads/old",
        "created refs/heads/side",
        "created refs/tags/v1",
        "advanced refs/heads/main",
    ];
    assert_eq!(lines(&git["refs"], &["change", "name"]), refs);
    assert_eq!(git["switched"], json!(["main", "side"]));
    assert_eq!(lines(&git["stashed"], &["subject"]), ["On side: later"]);
    assert_eq!(lines(&git["dropped_stashes"], &["subject"]), ["On main: earlier"]);

    let said = run(world, "-w /mnt/remote", "git push -qf origin main~:main");
    assert_mentions(&said, &["history rewritten, 1 push"]);
    assert_mentions(&changes(world, ""), &["force-pushed origin/main"]);
}

fn a_new_environment_crowds_out_no_edit(world: &mut World) {
    clone(world);
    let script = "
        mkdir -p .venv/lib; echo '*' >.venv/.gitignore; touch .venv/pyvenv.cfg
        (cd .venv/lib; touch $(seq 50)); echo 2 >sub/file; touch sub/new";
    run(world, "", script);
    assert_mentions(&changes(world, ""), &["modified  sub/file", "added     sub/new", "14 more"]);
}

fn without_a_terminal_only_losses_are_said(world: &mut World) {
    clone(world);
    let harmless = "
        echo 2 >sub/file; git commit -qam two; git branch merged; git gc -q; mkdir empty
        GIT_COMMITTER_DATE='2001-01-01 00:00' git commit -q --allow-empty -m backdated";
    assert_eq!(run(world, "", harmless), "");
    assert_eq!(parsed(world, "show")["summary"], "1 file changed, 2 commits");
    assert_eq!(run(world, "", "git branch -qd merged; rmdir empty"), "");
    for (script, line) in [
        (
            "git commit -q --amend --allow-empty -m other",
            "no files changed, 1 commit, history rewritten",
        ),
        // The dropped commits are then only in the store.
        (
            "git reset -q --hard HEAD~2; git reflog expire --expire=now --all; git gc -q --prune=now",
            "1 file changed, history rewritten",
        ),
        ("rm sub/file", "1 file changed, 1 file deleted"),
        ("rm -f .git/objects/pack/*", "no files changed, git objects deleted"),
    ] {
        assert_eq!(
            run(world, "", script),
            format!("agent-sandbox: {line}; agent-sandbox changes\n")
        );
    }
    assert_eq!(run(world, "-q", "rmdir sub; rm -r .git/refs/heads"), "");
}

fn the_account_is_true_when_the_repository_is_gone(world: &mut World) {
    clone(world);
    as_owner(world, "git gc -q; git commit -q --allow-empty -m unpushed");
    let said = run(world, "", "rm -rf .git * 2>/dev/null || true");
    assert_mentions(&said, &["1 file changed, 1 file deleted, git repository deleted"]);
    as_owner(world, "rm -rf .git");
    let git = &parsed(world, "show")["repositories"][0];
    assert_eq!(lines(&git["dropped_commits"], &["subject"]), ["unpushed", "one"]);
    assert_mentions(&changes(world, ""), &["deleted branch main", "deleted   sub/file"]);
    assert_mentions(&changes(world, "diff"), &["--- a/sub/file"]);
}

fn a_project_that_was_closed_has_an_account(world: &mut World) {
    clone(world);
    let script = "git commit -q --allow-empty -m two; chmod 000 sub/file sub .git/objects .git .";
    let mut both = world.outside("$JAIL --checkpoint sh -ec \"$1\" && $JAIL changes");
    let account = both.args(["sh", script]).run().success();
    assert_mentions(&account, &["1 file changed, 1 commit\n", "mode      sub/file"]);
}

fn a_linked_work_tree_and_an_inner_repository_are_told(world: &mut World) {
    clone(world);
    as_owner(world, "git worktree add -q ../linked; git init -q ../linked/inner");
    let script = "git commit -q --allow-empty -m outer; git -C inner commit -q --allow-empty -m inner; git switch -qc next";
    let mut jail = world.outside("cd ../linked; exec $JAIL --checkpoint sh -ec \"$1\"");
    jail.args(["sh", script]).run().success();
    let account = parsed(world, "show --project-dir ../linked");
    assert_eq!(account["summary"], "no files changed, 2 commits");
    assert_eq!(lines(&account["repositories"], &["path"]), ["/mnt/project/.git", "inner/.git"]);
    assert_eq!(account["repositories"][0]["switched"], json!(["linked", "next"]));
}

fn a_live_and_a_killed_run_have_an_account(world: &mut World) {
    world.mkdir("project/sub");
    let jail = ready(&mut world.inside("--checkpoint", "echo text >sub/file; probe hold"));
    let live = parsed(world, "show");
    assert_eq!(live["state"], "live");
    assert_eq!(lines(&live["files"], &["change", "path"]), ["added sub/file"]);
    jail.signal(libc::SIGKILL);
    jail.wait();
    crate::common::wait_until("the run is over", || {
        parsed(world, "list")["runs"][0]["state"] == "killed"
    });
    assert_mentions(&changes(world, ""), &["was killed", "added     sub/file"]);
    // There is no `.git` to tell where the project starts.
    assert_mentions(&as_owner(world, "cd sub; $JAIL changes diff file"), &["+text"]);

    world.write("project/later", "");
    let since = parsed(world, &format!("show {}", live["before"].as_str().unwrap()));
    assert_eq!(lines(&since["files"], &["path"]), ["later", "sub/file"]);
    assert_eq!(lines(&parsed(world, "show")["files"], &["path"]), ["sub/file"]);
}

fn a_draft_has_an_account_and_a_diff(world: &mut World) {
    clone(world);
    world.output("--draft=idea", "echo 2 >sub/file; git commit -qam two");
    world.output("--draft=idea --report /mnt/report", "touch Makefile; echo API_KEY=own >.env");
    let summary = "3 files changed, 1 commit, 1 would run outside";
    assert_mentions(&world.read("report"), &[summary]);
    world.write("project/mine", "");
    for id in ["", "idea"] {
        let account = parsed(world, &format!("show {id}"));
        assert_eq!(account["summary"], summary);
        assert_eq!((&account["kind"], &account["id"]), (&json!("draft"), &json!("idea")));
    }
    assert_eq!(lines(&parsed(world, "list")["drafts"], &["name"]), ["idea"]);
    let status = as_owner(world, "$JAIL changes diff idea | git apply; git status -s");
    assert_eq!(status.trim(), "M sub/file\n?? .env\n?? Makefile\n?? mine");
}

fn without_a_checkpoint_or_in_a_jail_it_says_what_to_do(world: &mut World) {
    let refusal = |arguments: &str| world.launch(arguments).run().refusal(125);
    assert_mentions(&refusal("changes"), &["no checkpoint", "--checkpoint"]);
    assert_eq!(parsed(world, "list")["runs"], json!([]));
    assert!(!world.exists(STATE));
    world.output("", "true");
    for verb in ["show", "diff"] {
        assert_mentions(&refusal(&format!("changes {verb}")), &["no checkpoint", "--checkpoint"]);
    }
    world.output("", "echo trap >.envrc");
    assert_eq!(parsed(world, "show")["held"], json!([".envrc"]));

    run(world, "", "touch file");
    world.output("", "true");
    assert_mentions(
        &changes(world, ""),
        &["took no checkpoint", "is still held", "added     file"],
    );
    assert_mentions(&refusal("changes show nothing"), &["`nothing`", "changes list"]);
    assert_mentions(&refusal("agent-sandbox changes"), &["inside a jail", "another terminal"]);
    world.script("project/bin/changes", "echo mine");
    assert_eq!(as_owner(world, "PATH=$PWD/bin:$PATH $JAIL -- changes"), "mine");
}

fn commits_that_were_pushed_and_pulled_back_are_told(world: &mut World) {
    clone(world);
    as_owner(world, "git push -q origin main");
    let script = "git switch -qc mine; git commit -q --allow-empty -m one; git commit -q --allow-empty -m two
        git push -q origin mine; git switch -q main
        merged=$(git -C ../remote commit-tree -p mine -m merged 'mine^{tree}')
        git -C ../remote update-ref refs/heads/main $merged; git pull -q origin main";
    run(world, "--write /mnt/remote", script);
    let commits = &parsed(world, "show")["repositories"][0]["commits"];
    assert_eq!(lines(commits, &["subject"]), ["two", "one"]);
}

fn a_new_pack_or_a_directorys_name_hides_no_change(world: &mut World) {
    clone(world);
    assert_eq!(run(world, "", "git gc -q; mkdir sub/.git; echo x >sub/.git/x.py"), "");
    assert_eq!(
        lines(&parsed(world, "show")["files"], &["change", "path"]),
        ["added sub/.git/x.py"]
    );
    let said = run(world, "", "rm -f .git/objects/pack/*; touch .git/objects/pack/x.pack");
    assert_mentions(&said, &["git objects deleted"]);
}
