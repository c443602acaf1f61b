"""An ordinary user with a scratch home, a git project in it, and the agents on their PATH."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

from isolation import replace_file, system

BUILT = Path(os.environ["AGENT_SANDBOX_BIN"])
INSTALLED = Path(os.environ["INSTALLED"]).resolve()

# Copies that the user can read, wherever the checkout is.
LAUNCHER = Path("/home/common/agent-sandbox")
AUTHORITY = Path("/home/common/authority.pem")

HOME = Path("/home/tester")
UID = 4242
SYSTEM_PATH = "/usr/bin:/bin"

# Seconds after which something counts as stuck, even on a loaded machine.
PATIENCE = 240

# Otherwise the suite is root only in a user namespace, which has no second user to become.
REALLY_ROOT = Path("/proc/self/uid_map").read_text().split()[2] != "1"
AS_USER = (
    ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
    if REALLY_ROOT
    else ["unshare", f"--map-user={UID}", f"--map-group={UID}"]
)


def prepare_machine(authority: bytes):
    os.umask(0o022)
    LAUNCHER.parent.mkdir()
    shutil.copyfile(BUILT, LAUNCHER)
    LAUNCHER.chmod(0o755)
    AUTHORITY.write_bytes(authority)
    for path, entry in (
        ("/etc/passwd", f"tester:x:{UID}:{UID}::{HOME}:/bin/bash\n"),
        ("/etc/group", f"tester:x:{UID}:\n"),
    ):
        replace_file(path, entry + Path(path).read_text())


class World(ExitStack):
    """Paths that its methods take are relative to the home."""

    def __init__(self):
        super().__init__()
        self.as_user = AS_USER
        self.environment = {
            "HOME": str(HOME),
            "USER": "tester",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "PATH": ":".join(
                [
                    *(f"{INSTALLED}/{part}/bin" for part in ("npm", "node", "aider")),
                    SYSTEM_PATH,
                ]
            ),
            "SSL_CERT_FILE": str(AUTHORITY),
            "NODE_EXTRA_CA_CERTS": str(AUTHORITY),
            "REQUESTS_CA_BUNDLE": str(AUTHORITY),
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

    def snapshot(self) -> dict[Path, int]:
        """A hash of every file in the home that no jail should change."""
        changing = (self.project, HOME / ".local/state/agent-sandbox")
        return {
            path: hash(path.read_bytes())
            for path in HOME.rglob("*")
            if path.is_file() and not any(map(path.is_relative_to, changing))
        }

    def changed_since(self, snapshot: dict[Path, int]) -> set[Path]:
        return {path for path, _ in snapshot.items() ^ self.snapshot().items()}


def _give(path: Path):
    if REALLY_ROOT:
        os.lchown(path, UID, UID)
