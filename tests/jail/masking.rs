//! No secret in a `.env` file is readable, and no commit made inside damages a file that the jail
//! sees differently.

use crate::common::{Caller, Need, Run, Running, World};
use crate::git::{as_owner, clone};
use crate::site::{Site, assert_mentions, ready};

crate::cases![
    env_files_are_masked_at_any_depth,
    a_project_without_git_is_searched_whatever_its_size: [Need::Callers(&[Caller::Ordinary])],
    a_jail_cannot_unmask_a_file_by_ignore_rules_or_by_moving_it,
    a_file_can_be_moved_out_of_a_directory_that_holds_a_mask,
    a_search_that_was_cut_short_says_so: [Need::Callers(&[Caller::Ordinary])],
    no_spelling_of_a_file_shows_its_secret: [Need::Callers(&[Caller::Ordinary])],
    plain_values_are_neither_masked_nor_dropped: [Need::Callers(&[Caller::Ordinary])],
    a_file_that_equals_its_commit_is_left_to_git,
    an_edit_beside_committed_secrets_is_left_to_git,
    a_key_that_is_saved_during_the_run_is_masked,
    a_save_is_masked_while_a_shell_is_open_too: [Need::Callers(&[Caller::Ordinary])],
    what_the_jail_saves_stays_its_own,
    a_file_that_the_jail_moves_into_place_stays_its_own,
    the_last_save_of_a_run_is_not_taken_for_the_users,
    a_mask_returns_when_its_directory_is_replaced,
    directories_that_have_no_watch_are_named_and_searched: [Need::Callers(&[Caller::Ordinary])],
    no_commit_deletes_or_empties_a_hidden_file,
    no_commit_holds_a_mask,
    a_filter_of_the_repository_gets_no_stand_in: [Need::Callers(&[Caller::Ordinary])],
    no_commit_reverts_a_protected_file,
    a_pull_that_a_rule_blocks_is_explained,
    a_commit_that_deletes_what_a_checkout_could_not_add_is_named,
    a_checkout_that_cannot_add_a_file_stops,
    work_that_stopped_halfway_is_finished_without_stashing_a_secret,
    a_stale_file_is_named_though_git_has_looked_at_it_since,
    a_rebase_that_cannot_stash_a_masked_file_is_explained,
    a_staged_secret_is_warned_of,
    a_deleted_repository_is_no_reason_to_remove_a_masked_file,
];

const MARKER: &str = "secret-hidden-by-agent-sandbox";

/// A jail that runs each line that it is sent.
fn shell(world: &World) -> Running {
    let script = "echo ready; while read -r line; do eval \"$line\" || true; echo done; done";
    ready(&mut world.inside("", script))
}

fn ask(jail: &mut Running, line: &str) -> String {
    jail.send(format!("{line}\n"));
    jail.expect("done\n")
}

/// Prints nothing while it waits, so that the jail cannot pass for the file's author.
fn wait_for_mask(jail: &mut Running, file: &str, line: &str) {
    ask(jail, &format!("until grep -qx '{line}{MARKER}' {file}; do sleep 0.05; done"));
}

/// Runs a script outside, in which `$key` is longer than all that the jail prints.
fn save_outside(world: &World, script: &str) {
    as_owner(world, &format!("key={}; {script}", "hunter2".repeat(30)));
}

fn env_files_are_masked_at_any_depth(world: &mut World) {
    clone(world);
    world.write("project/.gitignore", ".env*\n*.env\n.claude/\n");
    as_owner(world, "git worktree add -q .claude/worktrees/a");
    let files =
        ["apps/web/.env.local", "a/b/c/d/prod.env", ".envrc", ".claude/worktrees/a/x/y/.env"];
    for file in files {
        world.write(&format!("project/{file}"), "PORT=80\nAPI_KEY=hunter2\n");
    }
    let outcome = world.inside("", &format!("cat {}", files.join(" "))).run();
    assert_eq!(outcome.success() + "\n", format!("PORT=80\nAPI_KEY={MARKER}\n").repeat(4));
    assert_mentions(&outcome.stderr, &files);
    let below = world.outside("cd apps/web; $JAIL cat .env.local").run().success();
    assert_eq!(below, format!("PORT=80\nAPI_KEY={MARKER}"));
    assert_mentions(&world.output("--read a/b/c/d/prod.env", "cat a/b/c/d/prod.env"), &["hunter2"]);
}

fn a_project_without_git_is_searched_whatever_its_size(world: &mut World) {
    world.output("", "seq 3000 | xargs touch; for d in $(seq 12); do mkdir d$d; (cd d$d; seq 30 | xargs touch); done");
    for number in 1..=12 {
        world.write(&format!("project/d{number}/.env.local"), "API_KEY=hunter2\n");
    }
    assert_eq!(world.output("", "cat d*/.env.local | uniq"), format!("API_KEY={MARKER}"));
}

fn a_jail_cannot_unmask_a_file_by_ignore_rules_or_by_moving_it(world: &mut World) {
    clone(world);
    world.write("project/old/1/2/3/.env", "API_KEY=hunter2\n");
    let edit =
        "echo '*' | tee .gitignore .git/info/exclude old/.gitignore; mv old node_modules || true";
    world.output("", edit);
    world.write("project/new/1/2/3/.env", "API_KEY=hunter2\n");
    for _ in 0..2 {
        let read = world.output("", "cat */1/2/3/.env");
        assert_eq!(read, format!("API_KEY={MARKER}\nAPI_KEY={MARKER}"));
    }
}

fn a_file_can_be_moved_out_of_a_directory_that_holds_a_mask(world: &mut World) {
    clone(world);
    world.write("project/sub/.env", "API_KEY=hunter2\n");
    let moves = "git mv sub/file moved; ! mv sub other; ! grep -rs hunter2 /run; cat sub/.env";
    assert_eq!(world.output("", moves), format!("API_KEY={MARKER}"));
    assert!(world.exists("project/moved") && !world.exists("project/other"));
}

fn a_search_that_was_cut_short_says_so(world: &mut World) {
    world.mkdir(&format!("project/{}", "d/".repeat(210)));
    let outcome = world.launch("--quiet true").run();
    assert_mentions(&outcome.stderr, &["cut short", "NOT be masked", "--hide /mnt/project/d"]);
    assert_eq!(world.launch("--quiet --hide d/ true").run().stderr, "");
}

fn no_spelling_of_a_file_shows_its_secret(world: &mut World) {
    let wide = Vec::from_iter("API_KEY=hunter2\n".bytes().flat_map(|byte| [byte, 0]));
    let files: [&[u8]; 8] = [
        &[b"\xff\xfe", &wide[..]].concat(),
        &wide,
        b"NAME=Andr\xe9\nAPI_KEY=hunter2\n",
        b"\xef\xbb\xbfexport API_KEY=hunter2\n",
        b"DIR=\"C:\\\\data\\\\\"\nAPI_KEY=\"hunter2\"\n",
        b"# year = '24\nAPI_KEY='hunter2'\n",
        b"export A=1 DB_TOKEN=hunter2\n",
        b"DB='{\"password\":\"hunter2\"}'\n",
    ];
    for (number, content) in files.iter().enumerate() {
        world.write(&format!("project/.env.{number}"), content);
    }
    let read = world.output("", "cat .env.* | tr -cd '[:print:]'");
    assert!(!read.contains("hunter2") && read.matches(MARKER).count() == files.len(), "{read}");
}

fn plain_values_are_neither_masked_nor_dropped(world: &mut World) {
    let plain = "JWT_EXPIRY=3600\nVERIFY_JWT=false\nAPI_KEY=\nDB=postgres://me:pw@localhost/db";
    world.write("project/.env", plain);
    assert_eq!(world.output("", "echo >>.env; cat .env"), plain);
    let secret = "JWT_SECRET=36x\nREMOTE=postgres://me:pw@db/db\nOWN_PROXY=http://me:pw@localhost";
    let variables = plain.lines().chain(secret.lines()).flat_map(|line| line.split_once('='));
    let passed = world.launch("env").envs(variables).run().success();
    assert!(plain.lines().all(|line| passed.lines().any(|it| it == line)), "{passed}");
    assert!(secret.lines().all(|line| !passed.contains(line)), "{passed}");
}

fn a_file_that_equals_its_commit_is_left_to_git(world: &mut World) {
    clone(world);
    world.write("project/.env", "API_KEY=shared\n");
    world.write("project/.env.example", "CACHE_PASSWORD=null\nDB=pg://me:pw@db/\n");
    as_owner(world, "git add -A");
    assert_eq!(world.output("", "cat .env"), format!("API_KEY={MARKER}"));
    as_owner(world, "git commit -qm env");
    let work = "echo 2 >sub/file; git stash -q; git reset -q --hard HEAD~; git reset -q --hard @{1}; cat .env";
    assert_eq!(world.output("", work), "API_KEY=shared");
    assert_eq!(as_owner(world, "git status --porcelain"), "");
    as_owner(world, "echo API_KEY=hunter2 >.env");
    assert_eq!(world.output("", "cat .env"), format!("API_KEY={MARKER}"));
}

fn an_edit_beside_committed_secrets_is_left_to_git(world: &mut World) {
    clone(world);
    world.write("project/.env", "PORT=1\nDB_PASSWORD=changethis\n");
    as_owner(world, "git add -A; git commit -qm env; sed -i s/=1/=2/ .env");
    let work = "git stash -q; git stash pop -q; git commit -qam port; git show HEAD:.env";
    assert_eq!(world.output("", work), "PORT=2\nDB_PASSWORD=changethis");

    as_owner(world, "echo TOKEN=hunter2 >>.env");
    assert_eq!(world.output("", "tail -n 1 .env"), format!("TOKEN={MARKER}"));
    // A list of guesses that holds the right one does not show which it is.
    let guess = "cp .env mine; echo TOKEN=hunter3 >>.env; git commit -qam guess; mv mine .env";
    as_owner(world, guess);
    assert_eq!(world.output("", "tail -n 1 .env"), format!("TOKEN={MARKER}"));
}

fn a_key_that_is_saved_during_the_run_is_masked(world: &mut World) {
    clone(world);
    world.write("project/.env", "API_KEY=\n");
    as_owner(world, "git add .env; git commit -qm env");
    let mut jail = shell(world);
    for (save, file, line) in [
        ("echo API_KEY=$key >.env", ".env", "API_KEY="),
        ("echo DB_PASSWORD=$key >>.env", ".env", "DB_PASSWORD="),
        ("echo TOKEN=$key >new; mv new .env", ".env", "TOKEN="),
        ("echo TOKEN=$key >sub/prod.env", "sub/prod.env", "TOKEN="),
        ("mkdir -p a/b/c; echo TOKEN=$key >a/b/c/.env", "a/b/c/.env", "TOKEN="),
    ] {
        save_outside(world, save);
        wait_for_mask(&mut jail, file, line);
        assert_eq!(ask(&mut jail, &format!("probe write {file}")), "EROFS\n");
    }
    let commit = "echo 2 >sub/file; git commit -qam two; git show HEAD:.env";
    assert_eq!(ask(&mut jail, commit), "API_KEY=\n");
    jail.send("exit\n");
    assert_mentions(&jail.wait().stderr, &["sub/prod.env was saved during the run"]);
    assert!(world.read("project/.env").starts_with("TOKEN=hunter2"));
}

fn a_save_is_masked_while_a_shell_is_open_too(world: &mut World) {
    let mut jail = shell(world);
    let _entered = ready(&mut world.launch("jails shell -- probe hold"));
    save_outside(world, "echo DB_PASSWORD=$key >.env");
    wait_for_mask(&mut jail, ".env", "DB_PASSWORD=");
}

fn what_the_jail_saves_stays_its_own(world: &mut World) {
    world.write("project/.env.example", "API_KEY=change-me\n");
    let mut jail = shell(world);
    let saves =
        ["cp .env.example .env", "echo JWT_SECRET=dev >>.env", "echo TOKEN=test >.env.test"];
    for (number, save) in saves.into_iter().enumerate() {
        ask(&mut jail, save);
        // Saves are judged in order, so the jail's has been once this one is masked.
        as_owner(world, &format!("echo KEY=ghp_012345678{number} >z{number}.env"));
        wait_for_mask(&mut jail, &format!("z{number}.env"), "KEY=");
    }
    let read = ask(&mut jail, "cat .env .env.test; rm .env.test && echo removed");
    assert_eq!(read, "API_KEY=change-me\nJWT_SECRET=dev\nTOKEN=test\nremoved\n");
    save_outside(world, "echo DB_PASSWORD=$key >>.env");
    wait_for_mask(&mut jail, ".env", "DB_PASSWORD=");
}

fn a_file_that_the_jail_moves_into_place_stays_its_own(world: &mut World) {
    world.write("project/.env", "PORT=1\n");
    let mut jail = shell(world);
    let secret = format!("API_KEY={}", "dev".repeat(50));
    for (number, save) in
        [&format!("echo {secret} >new; : >>.env"), "mv new .env"].iter().enumerate()
    {
        ask(&mut jail, save);
        as_owner(world, &format!("echo KEY=ghp_012345678{number} >z{number}.env"));
        wait_for_mask(&mut jail, &format!("z{number}.env"), "KEY=");
    }
    assert_eq!(ask(&mut jail, "cat .env").trim(), secret);
}

fn the_last_save_of_a_run_is_not_taken_for_the_users(world: &mut World) {
    let said = world.inside("", "echo JWT_SECRET=dev >.env").run().stderr;
    assert!(!said.contains("masked from then on"), "{said}");
}

fn a_mask_returns_when_its_directory_is_replaced(world: &mut World) {
    world.write("project/a/b/.env", "API_KEY=hunter2\n");
    let mut jail = shell(world);
    as_owner(world, "cp -r a copy; rm -r a; mv copy a");
    wait_for_mask(&mut jail, "a/b/.env", "API_KEY=");
}

fn directories_that_have_no_watch_are_named_and_searched(world: &mut World) {
    as_owner(world, "seq 4200 | xargs mkdir; mkdir -p z/z");
    let mut jail = shell(world);
    save_outside(world, "echo TOKEN=$key >z/z/.env");
    wait_for_mask(&mut jail, "z/z/.env", "TOKEN=");
    jail.send("exit\n");
    assert_mentions(&jail.wait().stderr, &["directories could be watched"]);
}

/// Each way to commit everything, and those that reset the work tree. It ends with what changed.
const COMMIT_ALL: &str = "
    start=$(git rev-parse HEAD); git status --porcelain
    echo 2 >sub/file; git stash -q; git stash pop -q; git commit -qam two
    echo 3 >sub/file; git add -A; git commit -qm three
    echo 4 >sub/file; git stash -qu; git reset -q --hard; git diff --name-only $start stash";

fn no_commit_deletes_or_empties_a_hidden_file(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "mkdir -p secrets/deep; echo hunter2 | tee secrets/a secrets/deep/run 'a [b].pem'
         chmod +x secrets/deep/run; ln -s a secrets/link; seq 9999 >secrets/large
         git add -A; git commit -qm secrets; echo hunter2 | tee secrets/untracked own.pem",
    );
    let state = "git ls-files -sv secrets *.pem; git status --porcelain";
    let before = as_owner(world, state);
    let hide = "--hide secrets/ --hide '*.pem'";
    assert_eq!(world.output(hide, COMMIT_ALL), "sub/file");
    assert_eq!(as_owner(world, state), before);
    assert_eq!(
        world.output(hide, "cat secrets/a secrets/deep/run *.pem; ls secrets | xargs").trim(),
        "a deep large link"
    );
}

fn no_commit_holds_a_mask(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "echo API_KEY= >.env; git add .env; git commit -qm env
         echo API_KEY=hunter2 | tee .env sub/.env.local",
    );
    let work =
        "echo 2 >sub/file; git commit -qam two; echo 3 >sub/file; git add -A; git commit -qm three
                echo 4 >sub/file; git stash -q; git diff --name-only HEAD~2 stash";
    assert_eq!(world.output("", work), "sub/file");
    assert_eq!(
        as_owner(world, "cat .env; git status --porcelain"),
        "API_KEY=hunter2\n M .env\n?? sub/.env.local"
    );
}

fn a_filter_of_the_repository_gets_no_stand_in(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "git config filter.turn.clean rev; git config filter.turn.smudge rev; mkdir secrets
         echo 'secrets/** filter=turn' >.gitattributes; echo hunter2 >secrets/a
         echo '*.env filter=turn' >>.gitattributes; echo A=1 >plain.env; git add -A; git commit -qm secrets",
    );
    assert_eq!(world.output("--hide secrets/", COMMIT_ALL), "sub/file");
    let edit = "echo A=2 >plain.env; git add -A; git cat-file blob :plain.env";
    assert_eq!(world.output("--hide secrets/", edit), "2=A");
}

fn no_commit_reverts_a_protected_file(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "echo 1 | tee Makefile edited; git add -A; git commit -qm make; git switch -qc theirs
         echo 2 >Makefile; git commit -qam theirs; git switch -q main; echo mine >edited",
    );
    let protect = "--protect Makefile --protect edited";
    let outcome = world.inside(protect, "git switch -q theirs || true").run();
    assert_mentions(&outcome.stderr, &["git restore /mnt/project/Makefile"]);
    let work = "echo 2 >sub/file; git commit -qam two; git show HEAD:Makefile HEAD:edited";
    assert_eq!(world.output(protect, work), "2\nmine");
}

fn a_pull_that_a_rule_blocks_is_explained(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "echo 1 >Makefile; git add -A; git commit -qm make; git push -qu origin main
         git clone -q ../remote ../theirs; cd ../theirs; echo 2 | tee Makefile sub/file new
         git add -A; git commit -qm theirs; git push -q",
    );
    let options = "--read /mnt/remote --protect Makefile";
    let outcome = world.inside(options, "! git pull -q origin main").run();
    assert_mentions(&outcome.stderr, &["must write Makefile", "`git stash -u`"]);
    let mend = "git stash -qu && git pull -q; git status --porcelain; cat Makefile new";
    assert_eq!(as_owner(world, mend), "2\n2");
    assert_eq!(world.inside(options, "git pull -q origin main").run().stderr, "");
}

fn a_commit_that_deletes_what_a_checkout_could_not_add_is_named(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "mkdir secrets; echo 1 >secrets/old; git add -A; git commit -qm old; git switch -qc theirs
         ln -s old secrets/new; git add -A; git commit -qm new; git switch -q main",
    );
    let work = "git switch -q theirs || true; echo 2 >sub/file; git commit -qam mine";
    let said = world.inside("--hide secrets/", work).run().stderr;
    assert_mentions(&said, &["DELETES /mnt/project/secrets/new"]);
    as_owner(world, said.rsplit('`').nth(1).unwrap());
    assert_eq!(as_owner(world, "git status --porcelain; git show HEAD:secrets/new"), "old");
}

fn a_checkout_that_cannot_add_a_file_stops(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "mkdir secrets; echo 1 >secrets/old; git add -A; git commit -qm old; git switch -qc theirs
         echo 2 | tee early 'secrets/it%s $new'; git add -A; git commit -qm new; git switch -q main",
    );
    let work = "git archive HEAD >/dev/null; ! git switch -q theirs; git add -A; git diff --name-only HEAD";
    for (options, edit, staged) in [
        ("--hide secrets/", "", "early"),
        ("--protect secrets", "", "early"),
        ("--protect secrets", "echo mine >secrets/old", "early\nsecrets/old"),
    ] {
        as_owner(world, edit);
        let outcome = world.inside(options, work).run();
        assert_eq!(outcome.success(), staged);
        assert_mentions(&outcome.stderr, &["must write secrets/it%s $new"]);
        as_owner(world, stash_in(&outcome.stderr));
        let mend = "git checkout -q HEAD secrets; git switch -q theirs; git status -s; git switch -q main; ls .git";
        let left = as_owner(world, mend);
        assert!(!left.contains("AGENT") && !left.contains("secrets"), "{left}");
    }
}

fn stash_in(message: &str) -> &str {
    message.split('`').find(|part| part.starts_with("git stash -u")).expect(message)
}

fn work_that_stopped_halfway_is_finished_without_stashing_a_secret(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "echo 1 >Makefile; echo ignored.env >.gitignore; git add -A; git commit -qm make
         git switch -qc theirs; echo 2 | tee Makefile sub/file new; git add -A; git commit -qm theirs
         git switch -q main; echo 1 >mine; git add -A; git commit -qm mine; git tag start
         echo API_KEY=hunter2 | tee ignored.env sub/untracked.env",
    );
    for command in ["git merge -q --no-edit theirs", "git rebase -q theirs"] {
        let said =
            world.inside("--hide Makefile", &format!("git status; ! {command}")).run().stderr;
        assert_mentions(&said, &["stopped halfway", "must write Makefile"]);
        as_owner(world, stash_in(&said));
        let finished =
            as_owner(world, &format!("{command} >&2; git status -s; cat Makefile *.env"));
        assert_eq!(finished, "?? sub/untracked.env\n2\nAPI_KEY=hunter2");
        as_owner(world, "git reset -q --hard start");
    }
    assert!(
        !as_owner(world, "git cat-file --batch-all-objects --batch | tr -cd '[:print:]'")
            .contains("hunter2")
    );
    let said = world.inside("--hide Makefile", "git checkout theirs -- new").run().stderr;
    assert!(!said.contains("halfway"), "{said}");
}

/// A tracked `.env` with a key filled in, and a branch `other` that changes it.
fn fill_in_a_tracked_file(world: &mut World) {
    clone(world);
    as_owner(
        world,
        "echo API_KEY= >.env; git add -A; git commit -qm env; git switch -qc other
         echo PORT=1 >>.env; git commit -qam port; git switch -q main; echo API_KEY=hunter2 >.env",
    );
}

fn a_stale_file_is_named_though_git_has_looked_at_it_since(world: &mut World) {
    fill_in_a_tracked_file(world);
    let said = world.inside("", "git add -u; git switch -q other || true; git add -u").run().stderr;
    assert_mentions(&said, &["git could not update /mnt/project/.env"]);
}

fn a_rebase_that_cannot_stash_a_masked_file_is_explained(world: &mut World) {
    fill_in_a_tracked_file(world);
    let work = "echo mine >sub/file; ! git rebase -q --autostash -f HEAD~";
    let said = world.inside("", work).run().stderr;
    as_owner(world, said.rsplit('`').nth(1).unwrap());
    let after = "test ! -e .git/rebase-merge; cat sub/file .env";
    assert_eq!(as_owner(world, after), "mine\nAPI_KEY=hunter2");
}

fn a_staged_secret_is_warned_of(world: &mut World) {
    fill_in_a_tracked_file(world);
    as_owner(world, "git add .env");
    let said = world.inside("-q", "true").run().stderr;
    as_owner(world, said.rsplit('`').nth(1).expect(&said));
    let outcome =
        world.inside("-q", "! git cat-file --batch-all-objects --batch | grep hunter2").run();
    assert_eq!((outcome.success(), outcome.stderr), Default::default());
}

fn a_deleted_repository_is_no_reason_to_remove_a_masked_file(world: &mut World) {
    fill_in_a_tracked_file(world);
    let said = world.inside("", "rm -rf .git || true; test ! -e .git/index").run();
    assert!(said.status.success() && !said.stderr.contains("no longer tracks"), "{said:?}");
}
