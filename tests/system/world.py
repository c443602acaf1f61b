"""An ordinary user with a scratch home, a git project in it, and the agents on their PATH."""

import json
import os
import shlex
import shutil
import stat
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from textwrap import dedent

from isolation import system

BUILT = Path(os.environ["AGENT_SANDBOX_BIN"])
INSTALLED = Path(os.environ["INSTALLED"]).resolve()

# Copies that the user can read, wherever the checkout is.
LAUNCHER = Path("/home/common/agent-sandbox")
AUTHORITY = Path("/home/common/authority.pem")

HOME = Path("/home/tester")
STATE = HOME / ".local/state/agent-sandbox"
UID = 4242
SYSTEM_PATH = "/usr/bin:/bin"

# Seconds after which something counts as stuck, even on a loaded machine.
PATIENCE = 240

AS_USER = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]


def prepare_machine(authority: bytes):
    os.umask(0o022)
    LAUNCHER.parent.mkdir()
    shutil.copyfile(BUILT, LAUNCHER)
    LAUNCHER.chmod(0o755)
    AUTHORITY.write_bytes(authority)
    Path("/etc/ssl/certs/ca-certificates.crt").write_bytes(authority)
    for path, entry in (
        ("/etc/passwd", f"tester:x:{UID}:{UID}::{HOME}:/bin/bash\n"),
        ("/etc/group", f"tester:x:{UID}:\n"),
    ):
        Path(path).write_text(entry + Path(path).read_text())


class World(ExitStack):
    """Paths that its methods take are relative to the home."""

    def __init__(self):
        super().__init__()
        self.as_user = AS_USER
        self.environment = {
            "HOME": str(HOME),
            "AGENT_SANDBOX_NO_OFFER": "1",
            "USER": "tester",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "PATH": ":".join(
                [
                    *(f"{INSTALLED}/{part}/bin" for part in ("npm", "node", "aider")),
                    SYSTEM_PATH,
                    f"{INSTALLED}/clients/bin",
                ]
            ),
            "SSL_CERT_FILE": str(AUTHORITY),
            "NODE_EXTRA_CA_CERTS": str(AUTHORITY),
            "REQUESTS_CA_BUNDLE": str(AUTHORITY),
            "GIT_SSL_CAINFO": str(AUTHORITY),
        }
        self.scratch(HOME)
        self.write(".gitconfig", "[user]\nname = Tester\nemail = tester@example.org\n")
        self.enter_project("project")

    def scratch(self, path: Path):
        """Mounts an empty directory of the user's, which goes when the test ends."""
        path.mkdir(exist_ok=True)
        system("mount", "-t", "tmpfs", "-o", "mode=700", "scratch", path)
        self.callback(system, "umount", "--lazy", path)
        _give(path)

    def enter_project(self, name: str):
        self.project = self.directory(name)
        self.host("git", "init", "--quiet")

    def directory(self, path) -> Path:
        path = HOME / path
        if not path.exists():
            self.directory(path.parent)
            path.mkdir()
            _give(path)
        return path

    def write(self, path, text: str, mode=0o644) -> Path:
        path = HOME / path
        self.directory(path.parent)
        path.write_text(text)
        path.chmod(mode)
        _give(path)
        return path

    def link(self, path, target):
        path = HOME / path
        self.directory(path.parent)
        path.symlink_to(target)
        _give(path)

    def place(self, path, source: Path) -> Path:
        """Shows an installed file or tree at `path`, read-only, without copying it."""
        path = self.directory(path) if source.is_dir() else self.write(path, "")
        system("mount", "--bind", "--read-only", source, path)
        return path

    def host(self, *command, check=True, input="") -> subprocess.CompletedProcess:
        """Runs a command as the user, in the project."""
        result = subprocess.run(
            [*self.as_user, "timeout", "--kill-after=10", str(PATIENCE), *command],
            cwd=self.project,
            env=self.environment,
            input=input,
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,
            check=False,
        )
        print("$", *command, f"\n{result.stdout}{result.stderr}[{result.returncode}]")
        if check:
            result.check_returncode()
        return result

    def jail(self, *words, **options) -> subprocess.CompletedProcess:
        return self.host(LAUNCHER, *words, **options)

    def sh(self, options: str, script: str, **more) -> subprocess.CompletedProcess:
        return self.jail(*shlex.split(options), "bash", "-ec", script, **more)

    def output(self, options: str, script: str) -> str:
        """What a jailed script prints, which must succeed."""
        return self.sh(options, script).stdout.strip()

    def python(self, options: str, program: str) -> str:
        return self.jail(
            *shlex.split(options), "python3", "-c", dedent(program)
        ).stdout.strip()

    def start(self, *command) -> subprocess.Popen:
        """Starts a command as the user. It is killed when the test ends."""
        process = subprocess.Popen(
            [*self.as_user, *command],
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def config(self, text: str):
        self.write(".config/agent-sandbox/config.toml", dedent(text))

    def site(self, text: str) -> Path:
        path = Path("/etc/agent-sandbox/config.toml")
        if not path.parent.exists():
            path.parent.mkdir()
            self.callback(shutil.rmtree, path.parent)
        path.write_text(dedent(text))
        return path

    def own_devices(self, *names: str):
        """Replaces /dev by one that tests may add to. These further devices act as /dev/zero."""
        self.scratch(Path("/home/devices"))
        usual = {
            name: os.stat(f"/dev/{name}").st_rdev
            for name in ("null", "zero", "urandom", "tty")
        }
        for name, number in (usual | dict.fromkeys(names, usual["zero"])).items():
            path = Path("/home/devices", name)
            path.parent.mkdir(exist_ok=True)
            os.mknod(path, stat.S_IFCHR, number)
            path.chmod(0o666)
        system("mount", "--bind", "/home/devices", "/dev")
        self.callback(system, "umount", "--lazy", "/dev")

    def refusal(self, *words) -> str:
        """The message of a run that must not start."""
        result = self.jail(*words, check=False)
        assert (result.returncode, result.stdout) == (125, "")
        return result.stderr

    def events(self, kind: str) -> list[dict]:
        """The events of this kind in all records."""
        lines = (
            line
            for path in sorted(STATE.glob("records/*.jsonl"))
            for line in path.read_text().splitlines()
        )
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def leaks(self, *secrets: str) -> list[Path]:
        """The files of jails and of their records that hold one of these."""
        files = (
            path
            for top in (STATE, self.project)
            for path in top.rglob("*")
            if path.is_file()
        )
        return [
            path
            for path in files
            if any(secret.encode() in path.read_bytes() for secret in secrets)
        ]

    def snapshot(self) -> dict[Path, int]:
        """A hash of every file in the home that no jail should change."""
        changing = (self.project, STATE)
        return {
            path: hash(path.read_bytes())
            for path in HOME.rglob("*")
            if path.is_file() and not any(map(path.is_relative_to, changing))
        }

    def changed_since(self, snapshot: dict[Path, int]) -> set[Path]:
        return {path for path, _ in snapshot.items() ^ self.snapshot().items()}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def _give(path: Path):
    os.lchown(path, UID, UID)
