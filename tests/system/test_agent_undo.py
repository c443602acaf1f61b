"""A real agent wrecks a project, and one command brings it back."""

import json

from terminal import Terminal
from world import LAUNCHER

HISTORY = """
git config user.name Tester; git config user.email tester@example.org
mkdir src; echo one >src/main.py; echo .env >.gitignore; ln -s src/main.py link
git add .; git commit -qm One; git gc -q
git switch -qc unpushed; echo two >>src/main.py; git commit -qam Two; git tag v1
echo three >>src/main.py; git stash -q
echo staged >src/new.py; git add src/new.py; echo idea >notes.txt; chmod +x notes.txt
"""
STATE = """
find . -path ./.git -prune -o -printf '%p %y %m %l\\n' | sort
cat src/* notes.txt; git status -sb; git show-ref; git stash list; git log -p --all; git fsck
"""


def test_undo_brings_back_what_claude_wrecked(world, model):
    world.environment["ANTHROPIC_AUTH_TOKEN"] = "dummy"
    projects = {str(world.project): {"hasTrustDialogAccepted": True}}
    settings = {"hasCompletedOnboarding": True, "projects": projects}
    world.write(".claude.json", json.dumps(settings))
    world.host("bash", "-ec", HISTORY)
    before = world.host("bash", "-ec", STATE).stdout

    # Claude runs this only with the user's approval, which Enter gives at its question.
    model.command = "rm -rf .git *"
    terminal = Terminal(world, f"{LAUNCHER} claude")
    terminal.wait_for("shift+tab to cycle")
    terminal.enter("Clean up.", until=model.answer)
    terminal.enter("/exit", until="ended with 0.")

    assert "4 files deleted, git repository deleted" in terminal.screen()
    assert world.host("git", "status", check=False).returncode != 0
    assert not (world.project / "src").exists()
    assert "deleted branch unpushed" in world.jail("changes").stdout

    world.jail("changes", "undo", "--yes")

    assert world.host("bash", "-ec", STATE).stdout == before
