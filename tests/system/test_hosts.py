"""Limits without a cgroup, devices, failing set-up steps, and the Landlock backend."""

import ctypes
import json
import os
import socket
from itertools import count
from pathlib import Path

import pytest
from agents import CLAUDE
from isolation import system
from mocks import Reply
from world import HOME, LAUNCHER, STATE, UID, wait_until

LANDLOCK = "--backend landlock"


@pytest.fixture(params=["user", "root"])
def anyone(request, world):
    if request.param == "root":
        world.as_user = []
        for path in (HOME, world.project):
            os.chown(path, 0, 0)
    return world


def test_the_time_limit_asks_first_and_then_kills(world):
    result = world.sh(
        "--timeout 2s",
        "trap 'echo asked' TERM; set +e; while :; do sleep 1; done",
        check=False,
    )
    assert (result.returncode, result.stdout) == (124, "asked\n")
    assert "timeout = 2s was hit" in result.stderr
    assert world.sh("--timeout 1h", "true").stderr == ""


def test_a_fork_storm_is_held(anyone):
    program = "import os, time\ntry:\n for n in range(300): os.fork() or time.sleep(60)\nexcept OSError: print(n)\ntime.sleep(2); print(n == 299)"
    result = anyone.jail("--processes", "20", "python3", "-c", program, check=False)
    assert result.stdout == ("19\nFalse\n" if anyone.as_user else "")
    assert "processes = 20 was hit" in result.stderr


@pytest.mark.parametrize(
    "hog",
    [
        "data = b'x' * (300 << 20)",
        "[os.fork() for _ in range(3)]; data = b'x' * (40 << 20)",
        "open('/tmp/file', 'wb').writelines(b'x' * (1 << 20) for _ in range(300))",
        "import ctypes; file = ctypes.CDLL(None).memfd_create(b'x', 0); [os.write(file, b'x' * (1 << 20)) for _ in range(300)]",
    ],
)
def test_a_memory_hog_is_held(world, hog):
    result = world.jail(
        "--memory",
        "128M",
        "python3",
        "-c",
        f"import os, time; {hog}; time.sleep(60)",
        check=False,
    )
    assert result.returncode == -9 and "memory = 128M was hit" in result.stderr


def test_address_space_and_shared_pages_do_not_count(world):
    program = "import os, time; data = b'x' * (60 << 20); [os.fork() for _ in range(2)]; time.sleep(1)"
    world.jail("--memory", "128M", "python3", "-c", program)
    assert world.output("-p strict", "node -p 42; nproc") == "42\n1"


def test_the_cpu_set_cannot_be_widened(world):
    assert world.output("--cpus 1", "! taskset -pc 0-63 $$ >/dev/null; nproc") == "1"
    assert "fixed CPU set" in world.jail("explain", "--cpus", "1").stdout
    assert "needs a cgroup" in world.refusal("--cpus", "0.5", "true")


@pytest.mark.parametrize("place", ["/tmp", "/var/tmp", "/dev/shm", "/run", "~"])
def test_every_temporary_directory_is_bounded(world, place):
    result = world.sh(
        "-p strict --tmp 4M",
        f"! head -c 8M /dev/zero >{place}/file; du -m {place}/file",
    )
    assert (
        result.stdout.split()[0] in ("4", "5") and "tmp = 4M was hit" in result.stderr
    )


def test_gpus_appear_and_fabrics_only_with_the_hosts_network(world):
    gpus = [
        "dri/renderD128",
        "dxg",
        "kfd",
        "nvidia-caps/nvidia-cap1",
        "nvidia-uvm",
        "nvidia0",
        "nvidiactl",
    ]
    world.own_devices(*gpus, "dri/card0", "infiniband/uverbs0", "mem")

    def present(options):
        found = world.output(
            options,
            "cd /dev; for node in * */*; do if [ -c $node ]; then echo $node; fi; done",
        ).split()
        return set(found) - {"null", "zero", "urandom", "tty", "ptmx", "pts/ptmx"}

    assert present("") == set(gpus)
    assert present("--network host") == {*gpus, "infiniband/uverbs0"}
    assert present("-p strict") == set()
    assert (
        world.output("", "head -c 3 /dev/nvidia0 | wc -c; echo name >/proc/self/comm")
        == "3"
    )
    world.site('enforce.deny_devices = "/dev/nvidia*"')
    assert present("") == {"dri/renderD128", "dxg", "kfd"}


def test_a_setgid_project_keeps_its_group(world):
    os.chown(world.project, 0, 5000)
    world.project.chmod(0o2775)
    world.as_user = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--groups=5000"]
    world.sh(
        "", "mkdir dir; echo 1 >dir/file; mv dir/file dir/moved; chmod +x dir/moved"
    )
    assert (world.project / "dir/moved").stat().st_gid == 5000


SET_UP_CALLS = """
    clone socketpair setsid mount umount2 pivot_root mount_setattr fchdir chdir capset setpgid seccomp
    landlock_add_rule landlock_restrict_self signalfd4 symlinkat fchmodat
"""


@pytest.mark.parametrize("call", SET_UP_CALLS.split())
def test_a_failing_step_is_named_and_nothing_runs(world, call):
    world.jail("true")
    before = sorted(world.project.rglob("*"))
    for turn in count(1):
        trace = [
            "strace",
            "-fqq",
            "-o",
            HOME / "trace",
            "-b",
            "execve",
            "-e",
            f"trace={call}",
            "-e",
            f"inject={call}:error=EIO:when={turn}",
        ]
        result = world.host(*trace, LAUNCHER, "echo", "ran", check=False)
        if "INJECTED" not in (HOME / "trace").read_text():
            break
        assert (result.returncode, result.stdout) == (125, "")
        assert (
            result.stderr.startswith("agent-sandbox: cannot ")
            and "Input/output error" in result.stderr
        )
    assert turn > 1 and result.stdout == "ran\n"
    assert sorted(world.project.rglob("*")) == before and not list(
        STATE.glob("projects/*/duties/*")
    )


def test_a_stalled_mount_outside_the_grants_is_never_touched(world):
    # Nobody serves this file system, so whoever touches it waits for ever.
    place = Path("/home/stalled")
    place.mkdir(exist_ok=True)
    world.link("project/data", place / "data")
    world.config(f'[projects."{place}/other"]\nnetwork.allow = "a.example"')
    with open("/dev/fuse", "r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id={UID},group_id={UID},allow_other"
        assert (
            ctypes.CDLL(None).mount(
                b"stalled", bytes(place), b"fuse", 0, options.encode()
            )
            == 0
        )
        world.callback(system, "umount", "--lazy", "--no-canonicalize", place)
        assert world.output("-p claude", "echo ran") == "ran"


def test_doctor_does_the_real_steps(world):
    report = json.loads(world.jail("doctor", "--json").stdout)
    states = {check["name"]: check["status"] for check in report["checks"]}
    assert (states["jail"], states["allowlist"], states["cgroup"]) == (
        "ok",
        "ok",
        "lacks",
    )
    assert not list(STATE.glob("projects/*"))


def in_container(world, set_up: str, *words, check=False):
    """Runs the launcher in a user namespace, whose root has first run `set_up`."""
    script = f'{set_up}; exec unshare --map-user={UID} --map-group={UID} "$@"'
    return world.host("unshare", "-Urm", "sh", "-ec", script, "sh", *words, check=check)


def test_a_masked_proc_is_told_apart(world):
    result = in_container(
        world, "mount --bind /dev/null /proc/cpuinfo", LAUNCHER, "true"
    )
    assert result.returncode == 125 and "systempaths=unconfined" in result.stderr


def test_a_containers_seccomp_profile_is_told_apart_and_ours_lets_jails_run(world):
    # An outer jail with --nested stands in for the container.
    world.write("ours.json", world.jail("doctor", "--docker-seccomp").stdout)
    refusing = {
        "names": ["clone"],
        "action": "SCMP_ACT_ERRNO",
        "args": [
            {
                "index": 0,
                "op": "SCMP_CMP_MASKED_EQ",
                "value": 1 << 28,
                "valueTwo": 1 << 28,
            }
        ],
    }
    world.write(
        "theirs.json",
        json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [refusing]}),
    )
    inner = "env -u SANDBOX_PROJECT_DIR agent-sandbox -q echo ran"
    assert (
        "--docker-seccomp"
        in world.sh("--nested --seccomp ~/theirs.json", inner, check=False).stderr
    )
    assert world.output("--nested --seccomp ~/ours.json", inner) == "ran"
    assert "--nested" in world.sh("", "agent-sandbox true", check=False).stderr


def test_the_landlock_backend_closes_what_it_can(world, internet):
    world.write(".ssh/id_ed25519", "key")
    world.write("data/open", "open")
    world.write("data/closed/file", "closed")
    outsider = world.start("sleep", "600")
    internet.route("GET .*", lambda _: Reply(b"hello"))
    with (
        socket.socket(socket.AF_UNIX) as named,
        socket.socket(socket.AF_UNIX) as abstract,
    ):
        for listener, address in (
            (named, f"{HOME}/data/socket"),
            (abstract, "\0outside"),
        ):
            listener.bind(address)
            listener.listen()
        os.chmod(HOME / "data/socket", 0o777)
        program = f"""
            import errno, os, socket
            def attempt(action):
                try: action(); print("ok")
                except OSError as error: print(errno.errorcode[error.errno])
            for path in ".ssh/id_ed25519", "data/closed/file", "/proc/{outsider.pid}/environ", "data/open":
                attempt(lambda: open(os.path.join("{HOME}", path)))
            for path in "{HOME}/new", "/tmp/new", "new", os.environ["TMPDIR"] + "/new", os.environ["HOME"] + "/.new":
                attempt(lambda: open(path, "w"))
            attempt(lambda: os.kill({outsider.pid}, 0))
            for address in "{HOME}/data/socket", "\\0outside":
                attempt(lambda: socket.socket(socket.AF_UNIX).connect(address))
            attempt(lambda: socket.create_connection(("127.0.0.1", 80)))
        """
        answers = world.python(
            f"{LANDLOCK} -r ~/data --hide ~/data/closed", program
        ).split()
    denied = [
        "ok" if answer == "ok" else {"EACCES": "no", "EPERM": "no"}[answer]
        for answer in answers
    ]
    assert (
        " ".join(denied) == "no no no ok no no ok ok ok no no no no"
        and answers[0] == "EACCES"
    )
    result = world.sh(
        f"{LANDLOCK} --network host -q", "curl -s localhost; test -e ~/.new"
    )
    assert result.stdout == "hello" and "cannot guard" in result.stderr


def test_nothing_survives_the_landlock_backend(world):
    jail = world.start(
        LAUNCHER, *LANDLOCK.split(), "sh", "-c", "setsid sleep 600 & echo $!; wait"
    )
    survivor = Path(f"/proc/{jail.stdout.readline().strip()}")
    assert survivor.exists()
    jail.kill()
    wait_until(lambda: not survivor.exists())


@pytest.mark.parametrize(
    "options",
    [
        "--hide .git",
        "--protect .git",
        "--allow a.example",
        "--publish 80",
        "--nested",
        "--memory 1G",
        "-p claude",
    ],
)
def test_a_rule_that_the_landlock_backend_cannot_keep_stops_the_run(world, options):
    assert "Landlock backend" in world.refusal(
        *LANDLOCK.split(), *options.split(), "true"
    )


def test_an_agent_works_on_the_landlock_backend(world, model):
    CLAUDE.set_up(world)
    world.jail(
        *LANDLOCK.split(),
        "--network",
        "host",
        "-e",
        CLAUDE.key,
        *CLAUDE.will_run(model, "touch worked"),
    )
    assert (world.project / "worked").exists()
    assert any(prompt.mentions("agent-sandbox, a jail") for prompt in model.prompts)
