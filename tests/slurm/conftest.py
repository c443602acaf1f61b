"""One cluster for the run, and for each test a fresh project of the user `ada`."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from textwrap import dedent

import cluster
import pytest
from cluster import LAUNCHER, USERS, root, wait_until

HOME = Path("/home/ada")


class User:
    def __init__(self, name: str):
        self.name, self.uid = name, USERS[name]
        self.environment = {
            "HOME": f"/home/{name}",
            "USER": name,
            "SHELL": "/bin/bash",
            "TERM": "xterm",
            "PATH": f"/usr/bin:/bin:{os.environ['TOOLS']}/bin",
            "OMPI_MCA_mpi_yield_when_idle": "1",
        }
        self.enter_project()

    def enter_project(self):
        self.project = Path(tempfile.mkdtemp(dir=f"/home/{self.name}"))
        os.chown(self.project, self.uid, self.uid)

    def write(self, path, text: str) -> Path:
        self.native(
            f'mkdir -p "$(dirname {path})"; cat >{path}; chmod +x {path}',
            input=dedent(text).lstrip(),
        )
        return self.project / path

    def read(self, path) -> str:
        return (self.project / path).read_text()

    def start(self, *command, **streams) -> subprocess.Popen:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        identity = {"user": self.uid, "group": self.uid, "extra_groups": []}
        return subprocess.Popen(
            command,
            cwd=self.project,
            env=self.environment,
            text=True,
            start_new_session=True,
            **identity,
            **pipes | streams,
        )

    def run(self, *command, input="", check=True) -> subprocess.CompletedProcess:
        process = self.start(*command)
        try:
            stdout, stderr = process.communicate(input, timeout=240)
        finally:
            process.kill()
        print("$", *command, f"\n{stdout}{stderr}[{process.returncode}]")
        assert process.returncode == 0 or not check
        return subprocess.CompletedProcess(
            command, process.returncode, stdout.strip(), stderr
        )

    def native(self, script: str, **more) -> subprocess.CompletedProcess:
        return self.run("bash", "-ec", script, **more)

    def jailed(self, script: str, options="", **more) -> subprocess.CompletedProcess:
        return self.run(LAUNCHER, *shlex.split(options), "bash", "-ec", script, **more)

    def configured(self, text: str) -> str:
        """The option that adds this configuration."""
        return f"-c {self.write(HOME / 'extra.toml', text)}"

    def refusal(self, script: str, options="") -> str:
        result = self.jailed(script, options, check=False)
        assert result.returncode == 1 and result.stderr.startswith("agent-sandbox: ")
        return result.stderr

    def await_end(self, job: str):
        wait_until(
            lambda: not root(f"squeue --noheader --jobs={job}", check=False).stdout
        )


def pytest_configure(config):
    config.addinivalue_line("markers", "cgroups: also runs with Slurm's cgroup plugins")


@pytest.fixture(scope="session", autouse=True)
def machine():
    cluster.start()
    User("ada").write(HOME / "canary", "secret")


@pytest.fixture
def user():
    yield User("ada")
    root(
        "scancel --quiet --signal=KILL --full --partition=main; scancel --quiet --partition=main",
        check=False,
    )
    wait_until(lambda: not root("squeue --noheader", check=False).stdout)
    root("rm -rf /etc/agent-sandbox /home/ada/marker /home/ada/.bashrc")
    root(f"rm -f {cluster.TASK_PROLOGS}/*")
