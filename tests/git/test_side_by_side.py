"""Work trees, and work that goes on beside a run: other agents, the user, a colleague."""

import hashlib
import os
import struct

import forge
import pytest
from developer import twice
from snapshot import SOURCES
from world import LAUNCHER, PATIENCE, UID, wait_until

FILES = {
    ".gitignore": ".claude/worktrees\n",
    ".vscode/settings.json": "one\n",
    ".claude/settings.json": "{}\n",
    ".env.example": "CACHE_PASSWORD=null\n",
}
TREE = ".claude/worktrees/a"


@twice
def test_a_work_tree_is_added_used_and_removed(me):
    me.begin(FILES)
    me.inside(f"git worktree add {TREE}")
    me.publish({".vscode/settings.json": "two\n"})
    me.inside(f"cd {TREE}; git pull origin main; git push -u origin a")
    me.outside(f"cd {TREE}; git commit --allow-empty -m Outside; git push")
    me.inside(f"git worktree remove {TREE}; git merge a; git branch -d a")


@twice
def test_a_run_starts_in_a_work_tree_beside_the_repository(me):
    me.begin(FILES)
    me.outside("git worktree add ../side")
    me.publish({".vscode/settings.json": "two\n"})
    me.project = SOURCES / "side"
    me.inside("git pull origin main; git push -u origin side; git branch -m renamed")


@twice
def test_a_work_tree_beside_the_project_is_real_once_granted(me):
    me.begin(FILES)
    me.inside("git worktree add ../side", f"--write {SOURCES}")
    me.outside("git -C ../side commit --allow-empty -m Outside")


def test_a_work_tree_that_lands_in_the_private_home_is_named(me):
    me.begin(FILES)
    said = me.sh("", "git worktree add -q ../side").stderr
    assert "src/side" in said and "--write" in said
    assert not (SOURCES / "side").exists()


@pytest.mark.parametrize("git", ["new-git"])
@pytest.mark.parametrize("cloned", ["outside", "inside"])
@twice
def test_work_trees_with_relative_paths(me, cloned):
    me.publish(FILES)
    clone, add = (
        f"git clone {forge.address('repo')} .",
        f"git worktree add --relative-paths {TREE}",
    )
    if cloned == "outside":
        me.outside(clone)
    me.inside(add if cloned == "outside" else f"{clone}; {add}")
    me.inside(f"git -C {TREE} commit --allow-empty -m Inside")
    me.outside(f"git worktree remove {TREE}")


@twice
def test_quitting_one_agent_leaves_the_work_tree_of_another_alone(me):
    me.begin(FILES | {".env.example": None})
    quit_first = me.on_terminal(
        f"git worktree add -q {TREE}; touch .git/added; read -r"
    )
    wait_until((me.project / ".git/added").exists)
    me.project /= TREE
    with me.running(then="echo two >README; git commit -am Two"):
        quit_first()


@twice
def test_a_run_leaves_alone_what_others_do_meanwhile(me):
    me.begin(FILES)
    me.publish({".vscode/settings.json": "two\n", ".envrc": "true\n"}, branch="feature")
    shared = me.directory(SOURCES / "shared")
    shared.chmod(0o777)
    with me.running(options=f"--write {shared}"):
        me.outside("git fetch; git merge origin/feature")
        os.chown(me.write(shared / ".envrc", "true\n"), UID + 1, UID + 1)
    me.inside("git status --short")


@pytest.mark.parametrize("git", ["system-git"])
@twice
def test_a_huge_index_stays_when_memory_is_short(me):
    me.begin(FILES)
    # git skips an extension whose name starts with a capital.
    index, size = me.project / ".git/index", 192 << 20
    padded = index.read_bytes()[:-20] + b"XPAD" + struct.pack(">I", size) + bytes(size)
    me.write(me.project / ".git/huge", "").write_bytes(
        padded + hashlib.sha1(padded).digest()
    )
    limited = ["prlimit", f"--as={size}", *me.command("mv .git/huge .git/index")]
    me.compare(me.host(*limited, check=False).returncode)


@pytest.mark.parametrize("git", ["system-git"])
def test_thirty_runs_at_once_each_make_a_guarded_file(me):
    me.begin()
    runs = [me.start(LAUNCHER, "sh", "-c", "echo {} >.mcp.json") for _ in range(30)]
    assert [run.wait(PATIENCE) for run in runs] == [0] * 30
    me.jail("true")
    assert not (me.project / ".mcp.json").exists()
