"""Describes what a step left behind, as lines that can be compared."""

import hashlib
import os
import subprocess
from pathlib import Path

import forge
from world import HOME, World

# Holds the project, and whatever else a workflow makes.
SOURCES = HOME / "src"

# Takes the repositories as arguments. It must change nothing: git-lfs would install its hooks, and
# `status` would refresh the index.
DESCRIBE = r"""
export GIT_OPTIONAL_LOCKS=0 GIT_NO_LAZY_FETCH=1
show() { echo "@$1"; git -c core.hooksPath=/dev/null "${@:2}" 2>&1 || echo failed; }
for repository; do
    cd "$repository"
    echo "@@$repository"
    show ref for-each-ref --format='%(refname) %(objectname) %(upstream) %(symref)'
    [[ -e .git ]] || continue
    show status status --porcelain=v2 --branch --show-stash --untracked-files=all
    show index ls-files --stage -v
    show setting config --list --show-scope
    show worktree worktree list --porcelain
    own=$(git rev-parse --git-dir)
    echo @unfinished
    for name in {MERGE,CHERRY_PICK,REVERT}_HEAD rebase-{merge,apply} {index,config}.lock; do
        if [[ -e $own/$name ]]; then echo "$name"; fi
    done
done
"""


def describe(world: World) -> list[str]:
    lines, repositories = [], sorted(forge.ROOT.glob("team/*.git"))
    for parent, directories, files in SOURCES.walk():
        if ".git" in directories + files:
            repositories.append(parent)
        directories[:] = sorted(set(directories) - {".git"})
        lines += [_file(parent / name) for name in sorted(files) if name != ".git"]
    lines += map(_file, sorted(forge.LFS_STORE.iterdir()))
    return lines + _repositories(world, repositories)


def _file(path: Path) -> str:
    content = os.fsencode(path.readlink()) if path.is_symlink() else path.read_bytes()
    is_short = len(content) < 200
    shown = repr(content) if is_short else hashlib.sha256(content).hexdigest()
    return f"file {path.relative_to(HOME)} {path.lstat().st_mode:o} {shown}"


def _repositories(world: World, paths: list[Path]) -> list[str]:
    output = subprocess.check_output(
        [*world.as_user, "bash", "-c", DESCRIBE, "describe", *paths],
        cwd="/",
        env=world.environment,
        text=True,
    )
    lines, settings = [], []
    for line in output.splitlines():
        if line.startswith("@@"):
            repository = Path(line[2:]).relative_to(HOME)
        elif line.startswith("@"):
            kind = line[1:]
        elif kind != "setting":
            lines.append(f"{kind} {repository} {line}")
        elif line.startswith(("local", "worktree")):
            scope, setting = line.split("\t", 1)
            settings.append(f"setting {repository} {setting} ({scope})")
    # The order of keys means nothing, but the order of one key's values does.
    return lines + sorted(settings, key=lambda line: line.partition("=")[0])
