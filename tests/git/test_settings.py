"""A repository's settings change as they do outside, but what could run a program stays inside."""

import forge
import pytest
from developer import twice
from world import HOME, wait_until

LIBRARY = forge.address("library")


@twice
def test_an_upstream_set_inside_is_there_outside(me):
    me.begin()
    me.publish({"theirs": "one\n"}, branch="theirs")
    me.inside(
        "git switch -c mine; git commit --allow-empty -m Mine; git push -u origin mine"
    )
    me.inside("git fetch; git switch --track origin/theirs; git status -sb")
    me.publish({"theirs": "two\n"}, branch="theirs")
    me.inside("git pull")
    me.outside("git switch mine; git commit --allow-empty -m More; git push")
    me.inside("git branch --unset-upstream; git branch -D theirs")


@pytest.mark.parametrize(
    ("git", "options"),
    [("system-git", ""), ("new-git", "--ref-format=reftable --object-format=sha256")],
)
@twice
def test_a_repository_is_started_inside(me, options):
    me.inside(
        f"git init {options}; echo {{}} >.mcp.json; git add -A; git commit -m One"
    )
    me.inside(
        f"git remote add origin {LIBRARY}; git branch -m trunk; git rm .mcp.json; git commit -m Two"
    )
    me.inside("git checkout HEAD~; git checkout -")


@twice
def test_a_push_without_an_upstream_is_refused_as_it_is_outside(me):
    me.begin()
    me.inside("git switch -c mine; git push", status=128)


@pytest.mark.parametrize("is_fork", [False, True], ids=["branch", "fork"])
@twice
def test_gh_checks_out_a_pull_request(me, is_fork):
    me.begin({".vscode/launch.json": "one\n"})
    me.publish({".vscode/launch.json": "two\n"}, branch="fix")
    me.prepare(f"git -C {forge.directory('repo')} update-ref refs/pull/7/head fix")
    forge.serve_pull_request(me.internet, 7, "fix", is_fork)
    me.environment |= {"GH_TOKEN": "dummy-token", "GH_NO_UPDATE_NOTIFIER": "1"}
    me.inside("gh pr checkout 7", "-p github")
    me.inside("git pull; git config branch.fix.merge", "-p github")


@twice
def test_remotes_and_branches_are_added_renamed_and_removed(me):
    me.begin()
    me.publish({"library": "one\n"}, repository="library")
    run = me.inside(f"git remote add other {LIBRARY}; git fetch other")
    if me.is_jailed:
        assert LIBRARY in run.stderr
    me.inside("git branch -m main trunk; git remote rename other upstream")
    me.inside(
        "git remote set-branches --add upstream 'release/*'; git branch -c trunk copy"
    )
    me.outside("git remote -v; git branch -vv")
    me.inside("git remote remove upstream; git branch -D copy")


@twice
def test_settings_pass_both_ways_during_a_run(me):
    me.begin()
    first = "git switch -c mine; git push -u origin mine"
    then = """
        for turn in {1..600}; do git config remote.other.url && break; sleep 0.1; done
        git branch -m mine ours
    """
    with me.running(first, then):
        wait_until(
            lambda: "refs/heads/mine" in (me.project / ".git/config").read_text()
        )
        wait_until(lambda: not (me.project / ".git/config.lock").exists())
        me.outside(f"git remote add other {LIBRARY}")
    me.inside("git remote; git status -sb")


@twice
def test_two_runs_at_once_both_keep_their_upstream(me):
    me.begin()
    with me.running(then="git branch one; git push -u origin one"):
        me.inside("git branch two; git push -u origin two")


@twice
def test_settings_that_run_programs_hold_only_inside(me):
    me.begin()
    me.differs_on_purpose(r"setting src/repo (alias\.|core\.hookspath)")
    me.inside("""
        git config alias.hello '!echo hello'
        git config core.hooksPath hooks
        git config user.email project@example.org
    """)
    me.inside("git hello; git config core.hooksPath; git commit --allow-empty -m One")
    real = (me.project / ".git/config").read_text()
    assert ("hello" in real, "hooksPath" in real) == (not me.is_jailed,) * 2


@twice
def test_a_hook_written_inside_runs_only_inside(me):
    me.begin()
    me.inside("""
        printf '#!/bin/sh\\nexit 1\\n' >.git/hooks/pre-commit
        chmod +x .git/hooks/pre-commit
    """)
    me.inside("git commit --allow-empty -m Refused", status=1)
    assert (me.project / ".git/hooks/pre-commit").exists() != me.is_jailed


@twice
def test_a_hook_changed_outside_arrives_inside(me):
    me.begin()
    for word in ("first", "second"):
        hook = f'#!/bin/sh\necho {word} >>"$1"\n'
        me.write(me.project / ".git/hooks/commit-msg", hook, 0o755)
        me.inside("git commit --allow-empty -m Commit")


@twice
def test_a_sparse_checkout_made_inside_holds_outside(me):
    me.begin({"one/file": "\n", "two/file": "\n", ".vscode/tasks.json": "{}\n"})
    me.inside("git sparse-checkout set one")
    me.publish({"two/file": "changed\n"})
    me.outside("git pull")
    me.inside("git sparse-checkout disable")


def publish_submodule(me):
    me.begin()
    me.publish({".vscode/tasks.json": "one\n"}, repository="library")
    me.prepare(f"""
        cd {HOME}/teammate/repo
        git submodule add -q {LIBRARY} library
        git commit -qm Library
        git push -q origin HEAD:main
    """)


@twice
def test_a_submodule_is_set_up_inside(me):
    publish_submodule(me)
    me.inside("git pull; git submodule update --init")
    me.publish({".vscode/tasks.json": "two\n"}, repository="library")
    me.inside("git submodule update --remote; git commit -am Newer")
    me.inside("cd library; git switch -c mine; git push -u origin mine")
    me.outside("git submodule status")


@twice
def test_a_submodule_is_added_and_removed_inside(me):
    me.begin()
    me.publish({"code": "one\n"}, repository="library")
    me.inside(f"git submodule add {LIBRARY} vendor/library; git commit -m Library")
    me.inside(
        "git submodule deinit vendor/library; git rm vendor/library; git commit -m Gone"
    )


@twice
def test_a_submodule_added_outside_between_runs_is_protected(me):
    me.begin()
    me.publish({"code": "one\n"}, repository="library")
    me.inside("git status --short")
    me.outside(f"""
        git submodule add {LIBRARY} library
        git -C library config http.extraHeader 'Authorization: Bearer dummy-real-token'
    """)
    run = me.inside("""
        git commit -m Library
        git -C library config --list >&2
        cat .git/modules/library/config >&2
        echo >.git/modules/library/hooks/post-checkout || true
    """)
    assert ("dummy-real-token" in run.stderr) != me.is_jailed
    assert (
        me.project / ".git/modules/library/hooks/post-checkout"
    ).exists() != me.is_jailed


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ("--filter=blob:none", "."),
        ("--filter=blob:none --sparse", "copy"),
        ("--depth=1", "copy"),
        ("--mirror", "copy.git"),
    ],
)
@twice
def test_a_clone_made_inside_works_outside(me, options, place):
    if place != ".":
        me.begin()
    for text in ("one\n", "two\n"):
        me.publish({"code": text}, repository="library")
    me.inside(f"git clone {options} {LIBRARY} {place}")
    me.inside(f"git -C {place} log --format=%s --patch")
    me.outside(f"git -C {place} remote -v; git -C {place} fetch")
