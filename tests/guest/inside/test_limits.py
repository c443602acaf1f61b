"""Limits hold with a delegated cgroup, with a systemd scope, and with neither."""

import json
import shlex
from pathlib import Path

import pytest
from machine import LINUX, UID, jailed, root, wait_until

CGROUPS = Path("/sys/fs/cgroup")
UNIFIED = (CGROUPS / "cgroup.controllers").exists()
LOGIN = ["runuser", "--login", "tester", "--command"]

needs_v2 = pytest.mark.skipif(not UNIFIED, reason="needs cgroup v2")
with_cgroup = [pytest.param(name, marks=needs_v2) for name in ("delegated", "scope")]
by_cgroup = pytest.mark.parametrize("holder", with_cgroup, indirect=True)
by_scope = pytest.mark.parametrize("holder", with_cgroup[1:], indirect=True)


@pytest.fixture(scope="module", autouse=True)
def services():
    """Swap, into which a hog must not spill, and the user's own systemd."""
    root("fallocate -l 512M /swap; chmod 600 /swap; mkswap -q /swap; swapon /swap")
    root(f"systemctl start systemd-logind user@{UID}")


@pytest.fixture(params=[*with_cgroup, "neither"])
def holder(request, user, change):
    if request.param == "delegated":
        top = CGROUPS / "delegated"
        change(
            f"""echo +memory +pids +cpu >{CGROUPS}/cgroup.subtree_control
            mkdir -p {top}/shell; chown -R tester {top}""",
            undo=f"find {top} -depth -type d -delete",
        )
        join = f'echo 0 >{top}/shell/cgroup.procs && exec "$@"'
        user.entry = ["sh", "-c", join, "sh", *user.entry]
    elif request.param == "scope" or not UNIFIED:
        # With cgroup v1 systemd gives a scope too, and ignores its limits.
        user.entry = LOGIN
    return request.param


def python(options: str, program: str) -> str:
    return f"agent-sandbox {options} python3 -ISc {shlex.quote(program)}; exit"


def leftovers() -> list[str]:
    return root(f"find {CGROUPS} -name 'agent-sandbox-*' 2>/dev/null || true").split()


def test_explain_and_doctor_say_what_holds_the_limits(user, holder):
    text = user.run("agent-sandbox explain --memory 1G --cpus 1 --processes 9").stdout
    if holder == "neither":
        assert "a watchdog" in text and "a fixed CPU set" in text
        assert "a cgroup" not in text
    else:
        assert text.count("a cgroup") == 3
    expected = "lacks" if holder == "neither" else "ok"
    assert user.doctor()["cgroup"]["status"] == expected


STORM = """
import os, time
try:
    for count in range(200):
        os.fork() or time.sleep(600)
except BlockingIOError:
    print(count, flush=True)
time.sleep(2 if count < 199 else 100)
"""


def test_a_fork_storm_is_held(user, holder):
    # Before Linux 5.14 RLIMIT_NPROC counts all the user's processes, so the watchdog kills instead.
    is_killed = holder == "neither" and LINUX < (5, 14)
    result = user.run(python("--processes 20", STORM), 137 if is_killed else 0)
    assert result.stdout == ("" if is_killed else "19")
    assert "processes = 20 was hit" in result.stderr


def test_the_users_other_processes_do_not_count(user, holder):
    ten = 'for n in 0 1 2 3 4 5 6 7 8 9; do sleep 600 >&- 2>&- & all="$all $!"; done'
    result = user.run(f"{ten}; trap 'kill $all' EXIT; {jailed('--processes 15', ten)}")
    assert "was hit" not in result.stderr


def test_a_memory_hog_is_held_and_gets_no_swap(user, holder):
    program = """
import time
modest = b'x' * (32 << 20); time.sleep(0.2); print('modest', flush=True)
greedy = b'x' * (300 << 20); time.sleep(100)
"""
    result = user.run(python("--memory 96M --report ../report", program), 137)
    assert result.stdout == "modest" and "memory = 96M was hit" in result.stderr
    assert json.loads((user.home / "report").read_text())["limits_hit"] == ["memory"]
    wait_until(lambda: not leftovers())


SPINNERS = """
import contextlib, os, time
with contextlib.suppress(PermissionError):
    os.sched_setaffinity(0, {0, 1})
start = time.monotonic()
for _ in range(3):
    if not os.fork():
        while time.monotonic() < start + 3: pass
        os._exit(0)
print(sum(sum(os.wait3(0)[2][:2]) for _ in range(3)) / (time.monotonic() - start))
"""


def test_spinners_are_held(user, holder):
    # The guest has two processors.
    cpus = 1 if holder == "neither" else 0.5
    assert 0 < float(user.run(python(f"--cpus {cpus}", SPINNERS)).stdout) < cpus * 1.4


def test_a_full_tmp_is_held(user, holder):
    script = "! head -c 16M /dev/zero >/tmp/file; stat -c %s /tmp/file"
    result = user.jail("-p strict --tmp 4M --timeout 3m", script)
    assert 3 << 20 < int(result.stdout) < 5 << 20
    assert "No space left" in result.stderr and "tmp = 4M was hit" in result.stderr


@by_cgroup
def test_the_jail_cannot_lift_its_limits(user, holder, change):
    # This option, which systemd sets and other systems do not, would hide a fault.
    change(
        f"mount --options-mode ignore -o remount {CGROUPS}",
        undo=f"mount -o remount,nsdelegate {CGROUPS}",
    )
    assert "nsdelegate" not in Path("/proc/mounts").read_text()
    lift = 'for file in $(find "$0" -name pids.max); do echo max >$file; done'
    mounted = (
        f"mkdir /tmp/c; mount -t cgroup2 none /tmp/c && mkdir /tmp/c/below; {lift}"
    )
    script = f"""
        sh -c {shlex.quote(lift)} {CGROUPS}/delegated || true
        unshare -UrmC sh -c {shlex.quote(mounted)} /tmp/c || true
        python3 -ISc {shlex.quote(STORM.replace("100", "0"))}
    """
    assert user.jail("--processes 20 --nested --network host", script).stdout == "18"
    wait_until(lambda: not leftovers())


@by_cgroup
def test_a_killed_launcher_leaves_no_cgroup_for_long(user, holder):
    launch = jailed("--memory 1G", "touch started; sleep 600")
    user.run(
        f"{launch} & until [ -e started ]; do sleep 0.1; done; kill -9 $!; wait $! || true"
    )
    wait_until(lambda: "sleep" not in root("ps -eo comm").split())
    user.jail("--memory 1G", "true")
    wait_until(lambda: not leftovers())


@by_scope
def test_a_limit_that_holds_the_caller_is_not_left_behind(user, holder):
    outer = "systemd-run --user --scope -q -p MemoryMax=128M -p MemorySwapMax=0"
    hog = python("--processes 50", "b'x' * (300 << 20); print('escaped')")
    assert user.run(f"{outer} sh -c {shlex.quote(hog)} || true").stdout == ""
    modest = python("--processes 50", "print('ran')")
    assert user.run(f"{outer} sh -c {shlex.quote(modest)}").stdout == "ran"
    storm = shlex.quote(python("--processes 100", STORM))
    few = user.run(f"systemd-run --user --scope -q -p TasksMax=20 sh -c {storm}")
    assert 10 < int(few.stdout) < 20


@by_cgroup
@pytest.mark.skipif(LINUX < (6, 12), reason="needs Landlock ABI 6")
def test_a_cgroup_holds_the_landlock_backend_too(user, holder):
    result = user.run(python("--backend landlock --processes 20", STORM))
    assert result.stdout == "19" and "processes = 20 was hit" in result.stderr


def test_a_jail_sees_an_ancestors_limits_and_no_other_group(user, change):
    if UNIFIED:
        tops = [CGROUPS / "job"]
        limits = f"""echo +memory +cpu >{CGROUPS}/cgroup.subtree_control
            echo 200M >{tops[0]}/memory.max; echo 50000 100000 >{tops[0]}/cpu.max"""
        files, expected = "memory.max cpu.max", ["209715200", "50000", "100000"]
    else:
        tops = [CGROUPS / "memory/job", CGROUPS / "cpu/job"]
        limits = f"echo 200M >{tops[0]}/memory.limit_in_bytes; echo 50000 >{tops[1]}/cpu.cfs_quota_us"
        files = "memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us"
        expected = ["209715200", "50000"]
    listed = " ".join(map(str, tops))
    change(
        f"for top in {listed}; do mkdir -p $top/own $top/stranger; done; {limits}",
        undo=f"find {listed} -depth -type d -delete",
    )
    join = f'for top in {listed}; do echo 0 >$top/own/cgroup.procs; done; exec "$@"'
    user.entry = ["sh", "-ec", join, "sh", *user.entry]
    # Under v1, the jail's own group of `pids` is still this service's.
    script = f"""cd {CGROUPS}; cat {files}; find . -name stranger -o -name '*.slice' ! -path ./pids/system.slice
        find . -name '*.service' ! -path ./pids/system.slice/job.service
        grep -q ' - cgroup' /proc/self/mountinfo; for file in {files}; do test ! -w $file; done"""
    for options in ("", "--network host"):
        assert user.jail(options, script).stdout.split() == expected
