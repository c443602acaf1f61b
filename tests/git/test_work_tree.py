"""git can replace any file that it tracks, and a commit holds only what was meant."""

import re

import pytest
from developer import twice

GUARDED = [
    ".pre-commit-config.yaml",
    ".vscode/launch.json",
    ".devcontainer/devcontainer.json",
    ".husky/pre-commit",
    ".envrc",
    "packages/web/.claude/settings.json",
]
# Files whose committed content looks secret.
ENV_FILES = {
    ".env.example": "CACHE_PASSWORD=null\n",
    ".env": "API_KEY=dummy-for-development\n",
    "apps/web/.env.test": "DB_PASSWORD=dummy-for-tests\n",
}


def begin_with_hook(me, files):
    """Some files are guarded only where a hook may read them."""
    me.begin(files)
    me.write(me.project / ".git/hooks/pre-commit", "#!/bin/sh\n", 0o755)


@pytest.mark.parametrize("pull", ["pull", "pull --rebase"])
@twice
def test_a_pull_changes_adds_and_removes_guarded_files(me, pull):
    begin_with_hook(me, dict.fromkeys(GUARDED, "# one\n"))
    me.publish(dict.fromkeys([*GUARDED, "README"], "# two\n"))
    me.inside(f"git {pull}; git status --short")
    me.inside("echo mine >mine; git add -A; git commit -m Mine")
    me.publish({".vscode/settings.json": "{}\n", ".mcp.json": "{}\n"})
    me.inside(f"git {pull}")
    me.publish(dict.fromkeys(GUARDED))
    me.inside(f"git {pull}; git push")


@twice
def test_a_pull_brings_the_first_guarded_file(me):
    me.begin()
    me.publish({".vscode/settings.json": "{}\n"})
    me.inside("git pull")
    me.inside("git status --short; cat .vscode/settings.json")


@twice
def test_a_commit_after_a_checkout_reverts_nothing(me):
    begin_with_hook(me, dict.fromkeys(GUARDED, "# one\n"))
    me.publish(dict.fromkeys(GUARDED, "# two\n"), branch="feature")
    me.outside("git fetch")
    me.inside("git checkout feature; echo more >>README; git commit -am More")
    me.inside("git checkout main")
    me.inside("git checkout feature")
    me.outside("echo again >>README; git commit -am Again")


@twice
def test_a_conflict_in_a_guarded_file_is_resolved_over_two_runs(me):
    me.begin({".vscode/launch.json": "one\n"})
    me.publish({".vscode/launch.json": "theirs\n"})
    me.outside("echo mine >.vscode/launch.json; git commit -am Mine; git fetch")
    me.inside("git rebase origin/main || git checkout --theirs .vscode/launch.json")
    me.inside("git add -A; git rebase --continue")


@twice
def test_a_rebase_stops_and_goes_on_with_a_guarded_file_updated(me):
    me.begin({".vscode/launch.json": "one\n"})
    me.publish({".vscode/launch.json": "two\n", "README": "theirs\n"})
    me.inside("echo mine >README; git commit -am Mine; git pull --rebase", status=1)
    me.inside("echo both >README; git add README; git rebase --continue")


@twice
def test_my_uncommitted_edit_of_a_guarded_file_survives_a_stash(me):
    me.begin({".vscode/settings.json": "one\n"})
    me.publish({"README": "two\n"})
    me.outside("echo mine >.vscode/settings.json")
    me.inside("git pull --rebase --autostash >&2")
    me.inside("git stash")
    me.inside("git stash pop")


@twice
def test_a_bisection_goes_on_over_several_runs(me):
    me.begin({".vscode/tasks.json": "0\n"})
    for number in range(1, 5):
        me.publish(
            {".vscode/tasks.json": f"{number}\n", ".env": f"API_KEY=dummy-{number}\n"}
        )
    me.outside("git pull")
    me.inside("git bisect start HEAD HEAD~4; git gc -q")
    me.inside("git bisect run grep -q '[012]' .vscode/tasks.json")
    me.inside("git bisect reset")


@twice
def test_guarded_directories_are_moved_and_become_links(me):
    me.begin({".devcontainer/devcontainer.json": "{}\n", ".vscode/tasks.json": "{}\n"})
    me.inside(
        "git switch -c mine; git mv .vscode editor; ln -s editor .vscode; git add -A; git commit -m Link"
    )
    me.inside("git switch main")
    me.inside("git rm -r .devcontainer; git commit -m Gone; git merge mine")


@twice
def test_guarded_and_env_files_are_checked_out_with_other_line_ends(me):
    me.begin(
        {".gitattributes": "* text eol=crlf\n", ".vscode/tasks.json": "one\n"}
        | ENV_FILES
    )
    me.publish({".vscode/tasks.json": "two\n", ".env": "API_KEY=dummy-two\n"})
    me.inside("git pull; git status --short")
    me.inside("git checkout HEAD~ -- .vscode; git status --short")


@twice
def test_a_guarded_file_that_is_edited_and_committed_stays(me):
    me.begin({".vscode/tasks.json": "one\n"})
    run = me.inside("echo two >.vscode/tasks.json; git commit -am Tasks; git push")
    if me.is_jailed:
        assert ".vscode/tasks.json" in run.stderr


@pytest.mark.parametrize(
    "rule",
    ["--hide secrets/", "--hide secrets/a", "--hide '*.pem'", "--protect secrets"],
)
@twice
def test_a_commit_keeps_hidden_and_protected_files(me, rule):
    me.begin({"secrets/a": "private\n", "secrets/deep/b.pem": "private too\n"})
    me.inside("echo two >README; git add -A; git commit -m Add", rule)
    me.inside("echo three >README; git commit -am All; git push", rule)
    me.inside("echo four >README; git stash; git stash pop >&2; git reset --hard", rule)
    me.outside("echo changed >secrets/a; git commit -am Outside")


def run_into_my_own_rule(me, rule: str, script: str, changed="secrets/a") -> str:
    """Returns what is said by a run in which git must write a file that the rule covers."""
    me.begin({"secrets/a": "one\n"})
    me.publish({changed: "two\n", "README": "two\n"})
    return me.sh(f"{me.options} {rule} secrets/", f"git fetch -q; {script}").stderr


BLOCKED = [
    ("system-git", "--hide", "git pull"),
    ("new-git", "--protect", "git pull"),
    ("new-git", "--hide", "git checkout origin/main"),
    ("system-git", "--protect", "git checkout origin/main"),
]


@pytest.mark.parametrize(("git", "rule", "move"), BLOCKED)
@pytest.mark.parametrize("changed", ["secrets/a", "secrets/new"])
def test_a_commit_after_my_own_rule_blocked_git_reverts_nothing(
    me, rule, move, changed
):
    script = f"{move} || true; echo mine >mine; git add -A; git commit -m Mine"
    run_into_my_own_rule(me, rule, script, changed)
    assert "secrets" not in me.prepare("git show --name-only")
    assert (me.project / "secrets/a").read_text() == "one\n"


@pytest.mark.parametrize(("git", "rule", "move"), BLOCKED)
def test_the_exit_says_how_to_mend_what_my_own_rule_blocked(me, rule, move):
    said = run_into_my_own_rule(me, rule, f"{move} || true")
    commands = re.findall("`(git .*?)`", said)
    me.prepare(f"{commands[0]}; {move}" if "halfway" in said else commands[-1])
    assert me.prepare("git status --short; git diff origin/main") == ""


@twice
def test_stash_rebase_and_reset_pass_over_committed_env_files(me):
    me.begin(ENV_FILES)
    me.inside("git status --short; echo two >README; git stash; git stash pop")
    me.inside("git reset --hard")
    me.publish({name: f"{text}OTHER_TOKEN=dummy\n" for name, text in ENV_FILES.items()})
    me.inside("echo mine >mine; git add -A; git commit -m Mine; git pull --rebase")
    me.inside("""
        for turn in 1 2 3 4 5; do
            git checkout -q HEAD~2; git status --short
            git checkout -q main; git status --short
        done
        cat .env .env.example
    """)


@twice
def test_a_variable_is_added_to_the_example_file(me):
    me.begin(ENV_FILES)
    me.inside("echo MAIL_PASSWORD=change-me >>.env.example; git commit -am Mail")
    me.inside("git revert --no-edit HEAD; git push")


@twice
def test_a_commit_holds_neither_a_secret_nor_its_mask(me):
    me.begin({".env": "API_KEY=\n"})
    me.outside("echo API_KEY=dummy-real-key >.env")
    # Inside, `add -A` must act as if the masked file were left out.
    paths = "" if me.is_jailed else "README"
    me.inside(f"echo two >README; git add -A {paths}; git commit -m Two; git push")
    me.outside("git diff")


@twice
def test_an_ignored_secret_is_masked_and_left_alone(me):
    me.begin({".gitignore": ".env.local\n", "apps/web/index.js": "\n"})
    secret = me.write(me.project / "apps/web/.env.local", "API_KEY=dummy-real-key\n")
    me.publish({"apps/web/index.js": None})
    run = me.inside(f"git pull; git clean -fd; git stash -u; cat {secret} >&2")
    assert ("dummy-real-key" in run.stderr) != me.is_jailed
