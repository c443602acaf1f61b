"""What an administrator can learn of submissions, jobs and payloads."""

import json
import os
import re
import socket
import threading
from pathlib import Path

import pytest
from cluster import LAUNCHER, VAR, root, wait_until

RELEASED = Path(__file__).parent.parent / "release/0.1.0/job"


def runs(user) -> list[dict]:
    listed = json.loads(user.run(LAUNCHER, "jails", "list", "--all", "--json").stdout)
    return [run for run in listed if run["project"] == str(user.project)]


def log(user, run: str) -> list[dict]:
    lines = user.run(LAUNCHER, "jails", "log", "--json", run).stdout.splitlines()
    return [json.loads(line) for line in lines]


def on_every_machine(script: str):
    root(script)
    for node in ("n1", "n2"):
        root(f"nsenter --target $(cat {VAR}/{node}.pid) --mount {script}")


@pytest.fixture
def syslog(user):
    """Gives each machine a /dev with a logger, and returns the list of what that has got."""
    root("""
        mkdir -p /etc/agent-sandbox /srv/dev/pts; install -d -m 1777 /srv/dev/shm
        cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/fd /srv/dev
        echo 'enforce.syslog = true' >/etc/agent-sandbox/config.toml
    """)
    entries = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as logger:
        logger.bind("/srv/dev/log")
        os.chmod("/srv/dev/log", 0o666)

        def listen():
            while entry := logger.recv(1 << 16):
                entries.append(entry.decode())

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        on_every_machine("mount --bind /srv/dev /dev")
        yield entries
        on_every_machine("umount --lazy /dev")
        logger.shutdown(socket.SHUT_RD)
        listener.join()
    root("rm -r /srv/dev")


def test_submissions_and_jobs_name_the_run_the_job_and_the_user(user, syslog):
    user.environment["MY_TOKEN"] = "dummy-0123456789"
    user.write("job.sh", "#!/bin/sh\nsrun echo step")
    script = """
        sbatch --parsable job.sh one 'two words' $MY_TOKEN
        sbatch --quiet --job-name=quiet --hold --wrap 'echo wrapped'
        squeue -ho %A --name=quiet
        srun printenv SLURM_JOB_ID
        salloc --quiet printenv SLURM_JOB_ID
    """
    result = user.jailed(script, "--env MY_TOKEN")
    batch, quiet, direct, held = jobs = result.stdout.split()
    assert "salloc" not in result.stderr
    user.native(f"scontrol release {quiet}")
    user.await_end(f"{batch},{quiet}")

    (first,) = [run for run in runs(user) if "job" not in run]
    events = [line for line in log(user, first["id"]) if line["event"] == "submitted"]
    assert [(it["job"], it["run"], it["user"]) for it in events] == [
        (job, first["id"], "ada") for job in jobs
    ]
    records = {run["job"]["id"]: run for run in runs(user) if "job" in run}
    assert {job: run["command"] for job, run in records.items()} == {
        batch: ["job.sh", "one", "two words", "REDACTED-BY-AGENT-SANDBOX"],
        quiet: ["/bin/sh", "-c", "echo wrapped"],
        direct: ["printenv", "SLURM_JOB_ID"],
    }
    for job, run in records.items():
        assert run["job"] == {"id": job, "user": "ada", "run": first["id"]}
    (step,) = [
        it for it in log(user, records[batch]["id"]) if it["event"] == "submitted"
    ]
    assert (step["job"], step["runs"]) == (batch, ["echo", "step"])

    for job, run in [(job, first["id"]) for job in jobs] + [
        (batch, records[batch]["id"])
    ]:
        wanted = [f"]: {run} ", '"event":"submitted"', f'"job":"{job}"', '"user":"ada"']
        wait_until(
            lambda wanted=wanted: any(
                all(part in entry for part in wanted) for entry in syslog
            )
        )
    assert not any("]:  " in entry for entry in syslog) and held not in records


def test_a_job_gets_no_placeholder_that_it_could_not_have_replaced(user):
    user.environment["IN_SHELL"] = "dummy-of-the-shell"
    key = user.write("/home/ada/key", "dummy-of-the-file")
    filed = f'secrets.IN_FILE = {{ hosts = "api.example", file = "{key}" }}'
    script = "COPY=$IN_SHELL srun sh -c 'echo ${IN_SHELL:-none} ${COPY:-none} ${IN_FILE:-none}'"
    for network, lost in [("inherit", ["IN_SHELL"]), ("host", ["IN_FILE", "IN_SHELL"])]:
        options = user.configured(f'{filed}\nslurm.job_network = "{network}"')
        result = user.jailed(script, f"{options} --secret IN_SHELL=api.example")
        assert (
            sorted(re.findall(r"does not get the secret (\w+)", result.stderr)) == lost
        )
        assert result.stdout.split().count("none") == len(lost) + 1


def test_an_administrator_sees_what_a_payload_will_run(user):
    user.write("job.sh", "#!/bin/sh\necho \x1b[2Jhidden\n")
    job = user.jailed(
        "NOTE=$'a\\nb' sbatch --parsable --hold job.sh one", "--read /srv"
    ).stdout
    text = root(f"{LAUNCHER} jails payload {job}", check=False).stdout
    for line in [
        "Command    job.sh one",
        "  read     /srv",
        "  NOTE=a\\nb",
        "  | echo \\u{1b}[2Jhidden",
    ]:
        assert line in text.splitlines()
    piped = f"scontrol write batch_script {job} - | {LAUNCHER} jails payload --json"
    shown = json.loads(root(piped, check=False).stdout)
    assert (
        shown["script"] == user.read("job.sh") and shown["run"] == runs(user)[0]["id"]
    )
    assert (shown["payload_version"], shown["project"]) == (2, str(user.project))

    released = root(f"{LAUNCHER} jails payload --json {RELEASED}", check=False).stdout
    assert (
        json.loads(released)["payload_version"] == 1 and json.loads(released)["script"]
    )
    disguised = f"(echo '#!/bin/sh'; sed 1d {RELEASED}) | {LAUNCHER} jails payload"
    native = user.native("sbatch --parsable --hold --wrap true").stdout
    for command, words in [
        (disguised, "neither"),
        (f"{LAUNCHER} jails payload {native}", "neither"),
        (f"{LAUNCHER} jails payload 999999", "no script"),
    ]:
        refused = root(command, check=False)
        assert refused.returncode == 125 and words in refused.stderr

    step = user.start(LAUNCHER, "srun", "sh", "-c", "echo; read x")
    step.stdout.readline()
    shim = root(
        "pgrep -of '^[^ ]*agent-sandbox[^ ]* __task'", check=False
    ).stdout.strip()
    text = root(f"{LAUNCHER} jails payload /proc/{shim}/environ", check=False).stdout
    step.communicate("\n", timeout=240)
    assert "Command    sh -c 'echo; read x'" in text.splitlines()


@pytest.fixture
def small_state(user):
    """A state directory on /srv, whose inodes a test may limit."""
    root(f"install -d -o {user.uid} /srv/state")
    user.environment["XDG_STATE_HOME"] = "/srv/state"
    before = os.statvfs("/srv").f_files
    yield
    root(f"mount -o remount,nr_inodes={before} /srv; rm -r /srv/state")


def test_an_array_leaves_no_file_for_each_task(user, small_state):
    def inodes() -> int:
        found = os.statvfs("/srv")
        return found.f_files - found.f_ffree

    user.jailed("srun true")
    before, tasks = inodes(), 22
    root(f"mount -o remount,nr_inodes={before + tasks - 2} /srv")
    work = "echo ran; [ $SLURM_ARRAY_TASK_ID != 1 ] || { touch waits; sleep 999; }"
    array = user.jailed(f"sbatch --parsable --array=1-{tasks}%4 --wrap '{work}'").stdout
    wait_until((user.project / "waits").exists)
    wait_until(lambda: user.native(f"squeue -rho %K -j {array}").stdout == "1")

    of_tasks = {
        run["job"]["task"]: run for run in runs(user) if "task" in run.get("job", {})
    }
    states = [of_tasks[f"{array}_{task}"]["state"] for task in range(1, tasks + 1)]
    assert states == ["running"] + ["ended"] * (tasks - 1)
    user.native(f"scancel {array}")
    user.await_end(array)
    for task in range(2, tasks + 1):
        assert user.read(f"slurm-{array}_{task}.out") == "ran\n"
    assert "CANCELLED" in user.read(f"slurm-{array}_1.out")
    # The submitting run's record and directory, and the array's record and log.
    assert inodes() - before <= 6
    lines = log(user, of_tasks[f"{array}_7"]["id"][-8:])
    assert [line["event"] for line in lines] == ["start", "end"]
    assert lines[0]["job"]["task"] == f"{array}_7"
