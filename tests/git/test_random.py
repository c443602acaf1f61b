"""Random git commands, over random histories that touch guarded and masked files.

GIT_SEEDS=100-199 tries those seeds in place of the usual ones.
"""

import os
import shlex
from random import Random

import pytest
from developer import GITS, twice

FIRST, _, LAST = os.environ.get("GIT_SEEDS", "1-8").partition("-")
SEEDS = range(int(FIRST), int(LAST or FIRST) + 1)
RUNS, COMMANDS_IN_A_RUN = 6, 10

PLAIN = ["README", "src/main.c", "apps/web/index.js"]
GUARDED = [
    ".vscode/settings.json",
    ".pre-commit-config.yaml",
    ".devcontainer/devcontainer.json",
    ".husky/pre-commit",
    "apps/web/.mcp.json",
]
MASKED = [".env.example", ".env", "apps/web/.env.test"]
FILES = PLAIN + GUARDED + MASKED
LINES = 8

PUBLISHED = ["main", "one", "two"]
TREE = ".trees/side"

# Each command, and its weight. `Script.command` fills in the fields.
COMMANDS = {
    "git checkout {published}": 4,
    "git checkout --detach {commit}": 1,
    "git checkout {commit} -- {file}": 2,
    "git switch -": 1,
    "git switch --force {published}": 2,
    "git switch -c {new} {commit}": 2,
    "git fetch": 1,
    "git pull": 3,
    "git pull --rebase --autostash": 3,
    "git pull -X theirs origin {published}": 2,
    "git merge {commit}": 2,
    "git rebase {commit}": 2,
    "git cherry-pick {commit}": 2,
    "git revert --no-edit HEAD": 1,
    "git reset --hard {commit}": 2,
    "git reset --{mode} {commit}": 1,
    "{edit}; git stash": 2,
    "git stash --include-untracked": 1,
    "git stash pop": 2,
    "{edit}": 2,
    "{edit}; git add -A": 2,
    "{edit}; git commit -am {new}": 4,
    "git add -A; git commit -m {new}": 2,
    "git commit -a --amend --no-edit": 1,
    "git rm --force {file}": 1,
    "git clean -fd": 1,
    "git branch -m {new}": 1,
    "git branch --set-upstream-to origin/{published}": 1,
    "git push -u origin HEAD": 3,
    f"git worktree add -b {{new}} {TREE} {{commit}}": 2,
    f"git worktree remove --force {TREE}": 1,
}

# Shell functions for every run.
FUNCTIONS = f"""
guarded=({shlex.join(GUARDED)}) masked=({shlex.join(MASKED)})
declare -A at_start

# Runs a command, and prints what it led to.
try() {{
    echo "$ $1"; echo "$ $1" >&2
    (set +e; eval "$1") >&2 && echo "status 0" || echo "status $?"
    for tree in . {TREE}; do
        if [[ -e $tree/.git ]]; then git -C $tree status --porcelain=v2 --branch; fi
    done
}}

# Usage: edit FILE LINE TEXT
edit() {{ [[ -e $1 ]] && sed -i "$2s/=.*/=$3/" "$1"; }}

# Ends a merge, rebase, cherry-pick or revert with --abort or --continue.
conclude() {{
    git add -A
    for operation in rebase merge cherry-pick revert; do git $operation $1 2>/dev/null && break; done
}}

checksum() {{ cksum 2>/dev/null <"$1" || true; }}
for file in "${{guarded[@]}}"; do at_start[$file]=$(checksum $file); done

# By design, a guarded file's uncommitted change is held at exit, and a secret that is not committed
# is masked in the next run. So a run takes back such changes before it ends.
take_back() {{
    for tree in . {TREE}; do
        [[ -e $tree/.git ]] || continue
        for file in $(git -C $tree status -s --no-renames -uall -- "${{guarded[@]}}" "${{masked[@]}}" | cut -c4-); do
            [[ $tree == . && ${{at_start[$file]-none}} == "$(checksum $file)" ]] && continue
            git -C $tree reset -q -- $file
            git -C $tree checkout -q -- $file 2>/dev/null || rm -f $tree/$file
        done
    done
}}
"""


class Script:
    """The random choices of one seed."""

    def __init__(self, seed: int):
        self.random = Random(seed)
        self.count = 0

    def word(self) -> str:
        self.count += 1
        return f"word{self.count}"

    def content(self) -> str:
        """Two such texts differ in few lines, so that most merges succeed."""
        changed = self.random.randrange(LINES)
        values = (self.word() if line == changed else "dummy" for line in range(LINES))
        return "".join(f"API_KEY_{line}={value}\n" for line, value in enumerate(values))

    def changes(self) -> dict:
        files = self.random.sample(FILES, 3)
        return {
            file: self.content() if self.random.random() < 0.8 else None
            for file in files
        }

    def edit(self, files: list[str]) -> str:
        return f"edit {self.random.choice(files)} {self.random.randint(1, LINES)} {self.word()}"

    def command(self) -> str:
        pick = self.random.choice
        (template,) = self.random.choices(list(COMMANDS), list(COMMANDS.values()))
        command = template.format(
            published=pick(PUBLISHED),
            commit=pick(
                [f"origin/{pick(PUBLISHED)}", f"origin/{pick(PUBLISHED)}~", "HEAD~"]
            ),
            file=pick(FILES),
            mode=pick(["soft", "mixed", "keep"]),
            new=self.word(),
            edit=self.edit(FILES),
        )
        if any(
            word in command for word in ("pull", "merge", "rebase", "pick", "revert")
        ):
            command += pick(["", " || conclude --abort", " || conclude --continue"])
        if "worktree" not in command and self.random.random() < 0.25:
            command = f"[[ -e {TREE}/.git ]] && cd {TREE}; {command}"
        return command

    def run(self, length: int) -> str:
        commands = (f"try {shlex.quote(self.command())}" for _ in range(length))
        return "\n".join(["source .git/functions.sh", *commands, "take_back"])


@pytest.mark.parametrize(
    ("seed", "git"), [(seed, list(GITS)[seed % 2]) for seed in SEEDS]
)
@twice
def test_random_commands(me, seed):
    print(f"To repeat: GIT_SEEDS={seed} tests/git/run test_random.py")
    script = Script(seed)
    pick = script.random.choice
    files = {file: script.content() for file in script.random.sample(FILES, 8)}
    me.begin(files | {".gitignore": ".trees\n.env.local\n"})
    me.write(me.project / ".git/functions.sh", FUNCTIONS)
    me.write(me.project / ".git/hooks/pre-commit", "#!/bin/sh\n", 0o755)
    me.write(me.project / "apps/web/.env.local", "API_KEY=dummy-real-key\n")
    for branch in PUBLISHED * 2:
        me.publish(script.changes(), branch)
    me.prepare("git fetch -q")

    output = ""
    for _ in range(RUNS):
        me.publish(script.changes(), pick(PUBLISHED))
        if script.random.random() < 0.4:
            me.outside(f"{script.run(2)}\n{script.edit(PLAIN + GUARDED)} || true")
        output += me.inside(script.run(COMMANDS_IN_A_RUN)).stdout
    # A sequence in which git refuses nearly everything would show little.
    assert output.count("status 0") >= RUNS * COMMANDS_IN_A_RUN / 4
