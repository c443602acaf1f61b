"""Plays a workflow without the jail and then with it, and compares the two after every step."""

import difflib
import functools
import os
import re
import select
import shlex
import subprocess
from contextlib import contextmanager
from textwrap import dedent

import forge
import pytest
import snapshot
from mocks import Internet
from world import HOME, INSTALLED, LAUNCHER, PATIENCE, SYSTEM_PATH, World, wait_until

# What each version of git puts first in PATH.
GITS = {"system-git": [], "new-git": [INSTALLED / "git/bin"]}
TOOLS = ("lfs", "hooks", "husky", "node")

DATE = "2024-01-01T12:00:00Z"
SETTINGS = """
    [user]
    name = Tester
    email = tester@example.org
    [init]
    defaultBranch = main
    [pull]
    rebase = false
    [core]
    editor = true
    # Background work would race with the comparison.
    [maintenance]
    auto = false
"""


def twice(test):
    """Runs a test unjailed, and then jailed in a new home at the same path."""

    @functools.wraps(test)
    def both(me, **arguments):
        test(me, **arguments)
        me.close()
        assert me.steps, "the test compares nothing"
        print("======== The same, jailed ========")
        with Developer(me.internet, me.git, expected=me.steps) as jailed:
            test(jailed, **arguments)
            assert len(jailed.steps) == len(me.steps)

    return both


class Developer(World):
    """Works in ~/src/repo, a clone of a repository on the forge."""

    def __init__(self, internet: Internet, git: str, expected=None):
        super().__init__()
        self.internet, self.git = internet, git
        self.is_jailed = expected is not None
        self.steps: list[list[str]] = []
        self._expected = expected
        self._private: list[str] = []
        # Options of every jailed run.
        self.options = f"--allow {forge.HOST}"

        tools = [INSTALLED / part / "bin" for part in TOOLS]
        path = [*GITS[git], *tools, SYSTEM_PATH, INSTALLED / "clients/bin"]
        self.environment |= {
            "PATH": ":".join(map(str, path)),
            "GIT_AUTHOR_DATE": DATE,
            "GIT_COMMITTER_DATE": DATE,
        }
        self.write(".gitconfig", dedent(SETTINGS))
        self.project = self.directory(snapshot.SOURCES / "repo")
        self.directory(forge.LFS_STORE)
        forge.serve(internet)

    def publish(self, files: dict, branch="main", repository="repo"):
        """A teammate pushes a commit. `None` deletes a file, and a script is made executable."""
        bare, clone = forge.directory(repository), HOME / "teammate" / repository
        if not bare.exists():
            self.prepare(f"""
                git init -q --bare {bare}
                git -C {bare} config uploadpack.allowFilter true
                git -C {bare} config receive.autoGc false
                git clone -q {bare} {clone} 2>/dev/null
            """)
        else:
            self.prepare(f"""
                cd {clone}
                git fetch -q --prune
                git checkout -q --detach origin/{branch} 2>/dev/null || git checkout -q --detach origin/main
            """)
        for name, content in files.items():
            if content is None:
                (clone / name).unlink(missing_ok=True)
            elif isinstance(content, bytes):
                self.write(clone / name, "").write_bytes(content)
            else:
                self.write(
                    clone / name, content, 0o755 if content[:2] == "#!" else 0o644
                )
        self.prepare(f"""
            cd {clone}
            git add -A
            git commit -q --allow-empty -m 'Work on {branch}'
            git push -q origin HEAD:refs/heads/{branch}
        """)

    def begin(self, files: dict | None = None):
        """Makes the project, with a README and these files in its first commit."""
        self.publish({"README": "one\n", **(files or {})})
        self.prepare(f"git clone -q {forge.address('repo')} .")

    def prepare(self, script: str) -> str:
        """Runs a script outside, and compares nothing."""
        return self.host("bash", "-ec", dedent(script)).stdout

    def configure(self, settings: str):
        """Adds to the user's own git settings."""
        self.write(".gitconfig", (HOME / ".gitconfig").read_text() + dedent(settings))

    def differs_on_purpose(self, *patterns: str):
        """Leaves out the lines of `snapshot.describe` that start so. The test must check them itself."""
        self._private += patterns

    def outside(self, script: str, status=0) -> subprocess.CompletedProcess:
        """A step that is never jailed."""
        return self._step(["bash", "-ec", dedent(script)], status)

    def inside(self, script: str, options="", status=0) -> subprocess.CompletedProcess:
        """A step that is one run of the jail, on the jailed side."""
        return self._step(self.command(script, options), status)

    def command(self, script: str, options="") -> list:
        jail = [LAUNCHER, *shlex.split(f"{self.options} {options}")]
        return [*(jail if self.is_jailed else []), "bash", "-ec", dedent(script)]

    @contextmanager
    def running(self, first="", then="", options=""):
        """Like `inside`, but the run waits between its two scripts until the block ends."""
        script = f"{dedent(first)}\necho waiting\nread -r\n{dedent(then)}"
        print("$", script)
        process = self.start(*self.command(script, options))
        output = "".join(_lines_before("waiting\n", process.stdout))
        yield
        output += process.communicate("\n", timeout=PATIENCE)[0]
        assert self.is_jailed or process.returncode == 0
        self.compare(process.returncode, output)

    def on_terminal(self, script: str):
        """Starts a run. Returns a function that presses Enter until it has ended with status 0."""
        keyboard, terminal = os.openpty()
        self.callback(os.close, keyboard)
        self.callback(os.close, terminal)
        process = subprocess.Popen(
            ["setsid", "--ctty", *self.as_user, *self.command(script)],
            cwd=self.project,
            env=self.environment | {"TERM": "xterm"},
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
        )
        self.enter_context(process)
        self.callback(process.kill)

        def has_ended() -> bool:
            if select.select([keyboard], [], [], 0.1)[0]:
                print(os.read(keyboard, 65536).decode(errors="replace"), end="")
            else:
                os.write(keyboard, b"\n")
            return process.poll() is not None

        def finish():
            wait_until(has_ended)
            assert process.returncode == 0

        return finish

    def _step(self, command: list, status: int) -> subprocess.CompletedProcess:
        result = self.host(*command, check=False)
        if not self.is_jailed:
            assert result.returncode == status, (
                "the workflow is wrong even without a jail"
            )
        self.compare(result.returncode, result.stdout)
        return result

    def compare(self, status=0, output=""):
        """Ends a step. On the jailed side, all must be as it was after that step without the jail."""
        lines = [
            f"exit {status}",
            *(f"output {line}" for line in output.splitlines()),
            *snapshot.describe(self),
        ]
        for pattern in self._private:
            lines = [line for line in lines if not re.match(pattern, line)]
        self.steps.append(lines)
        if self.is_jailed and lines != (
            expected := self._expected[len(self.steps) - 1]
        ):
            difference = difflib.unified_diff(
                expected, lines, "unjailed", "jailed", n=1, lineterm=""
            )
            message = "\n".join([f"step {len(self.steps)} differs", *difference])
            pytest.fail(message, pytrace=False)


def _lines_before(last: str, stream):
    for line in stream:
        if line == last:
            return
        yield line
    pytest.fail("the run ended early")
