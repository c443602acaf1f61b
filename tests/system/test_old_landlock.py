"""The Landlock backend before ABI 6, where seccomp and a helper close what Landlock cannot."""

import json
from pathlib import Path

import pytest
from isolation import system
from world import HOME, LAUNCHER, wait_until

LANDLOCK = "--backend landlock -r ~/data -r /home/common"

# The launcher asks the kernel for its ABI, and then uses only what that one has.
OLDER_ABI = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/syscall.h>
static long abi;
__attribute__((constructor)) static void start(void) { abi = atol(getenv("LANDLOCK_ABI")); }
long syscall(long call, long a, long b, long c, long d, long e, long f) {
    if (call == SYS_landlock_create_ruleset && !a && c == 1) return abi;
    return ((long (*)(long, ...))dlsym(RTLD_NEXT, "syscall"))(call, a, b, c, d, e, f);
}
"""

ATTEMPTS = """
import ctypes, errno, fcntl, os, signal, socket, struct, sys
libc, (other, file) = ctypes.CDLL(None, use_errno=True), (int(sys.argv[1]), sys.argv[2])
def checked(result):
    if result < 0: raise OSError(ctypes.get_errno(), "")
pair, packed = socket.socketpair(), struct.pack("i", other)
for attempt in (
    lambda: os.truncate(file, 4),
    lambda: os.open(file + ".empty", os.O_RDONLY | os.O_TRUNC),
    lambda: os.open(file + ".empty", 3 | os.O_TRUNC),
    lambda: os.open("/dev/ptmx", 3),
    lambda: checked(libc.syscall(437, -100, file.encode() + b".empty", struct.pack("3Q", os.O_TRUNC, 0, 0), 24)),
    lambda: os.kill(other, signal.SIGCONT),
    lambda: os.killpg(other, signal.SIGCONT),
    lambda: os.kill(os.getppid(), 0),
    lambda: checked(libc.tgkill(other, other, signal.SIGCONT)),
    lambda: checked(libc.sigqueue(other, signal.SIGCONT, 0)),
    lambda: signal.pidfd_send_signal(os.pidfd_open(other), signal.SIGCONT),
    lambda: fcntl.fcntl(pair[0], fcntl.F_SETOWN, other),
    lambda: fcntl.fcntl(pair[0], 15, struct.pack("2i", 1, other)),
    lambda: fcntl.ioctl(pair[0], 0x8901, packed),
    lambda: socket.socket(socket.AF_UNIX),
    lambda: socket.socket(),
):
    try: attempt(); print("ok")
    except OSError as error: print(errno.errorcode[error.errno])
"""


@pytest.fixture(scope="module")
def library():
    source = Path("/home/common/older-abi.c")
    source.write_text(OLDER_ABI)
    system("gcc", "-shared", "-fPIC", "-o", source.with_suffix(".so"), source)
    return source.with_suffix(".so")


@pytest.fixture(autouse=True)
def abi_2(world, library):
    world.write("data/file", "kept")
    world.write("data/file.empty", "")
    world.environment |= {"LANDLOCK_ABI": "2", "LD_PRELOAD": str(library)}


def test_an_old_abi_reaches_no_file_process_or_socket_outside(world):
    other = world.start("sleep", "600")
    words = ["/usr/bin/python3", "-c", ATTEMPTS, str(other.pid), HOME / "data/file"]
    assert set(world.host(*words).stdout.split()) == {"ok"}
    assert world.jail(*LANDLOCK.split(), *words).stdout.split() == [
        *["EACCES"] * 4,
        "ENOSYS",
        *["EPERM"] * 5,
        "ENOSYS",
        *["EPERM"] * 3,
        *["EACCES"] * 2,
    ]


def test_ordinary_work_goes_on_with_an_old_abi(world):
    script = """
        echo long >file; echo 1 >file; truncate -s 1 file; git add file; git commit -qm one; git log --format=%s
        sleep 600 & sleep 600 & kill $(jobs -p); wait $! || echo $?
        kill -0 $! 2>&1 | grep -o 'No such process'
        timeout 0.01 sleep 600 || echo $?
        orphan=$(setsid sleep 600 >/dev/null & echo $!); kill $orphan
        python3 -c 'if 1:
            import multiprocessing, os, signal, subprocess
            child = multiprocessing.Process(target=signal.pause); child.start(); child.kill(); child.join(); print(child.exitcode)
            leader = subprocess.Popen("sleep 600 &", shell=True, start_new_session=True); leader.wait()
            os.killpg(leader.pid, signal.SIGKILL)
            signal.signal(signal.SIGUSR1, lambda *_: print("raised")); signal.raise_signal(signal.SIGUSR1)'
    """
    expected = "one\n143\nNo such process\n124\n-9\nraised"
    assert world.output(LANDLOCK, script) == expected
    assert (
        world.host("bash", "-ec", "rm -rf .git; git init -q;" + script).stdout.strip()
        == expected
    )


def test_with_an_old_abi_a_jails_processes_end_with_it_and_no_others(world):
    other = world.start("sleep", "600")
    script = "setsid sleep 600 & echo $!; wait"
    jail = world.start(LAUNCHER, *LANDLOCK.split(), "sh", "-c", script)
    survivor = Path(f"/proc/{jail.stdout.readline().strip()}")
    assert survivor.exists()
    jail.kill()
    wait_until(lambda: not survivor.exists())
    assert other.poll() is None


@pytest.mark.parametrize(("abi", "count"), [(2, 3), (4, 2), (5, 1), (6, 0)])
def test_what_an_old_abi_leaves_is_listed(world, abi, count):
    world.environment["LANDLOCK_ABI"] = str(abi)
    assert world.sh(f"{LANDLOCK} -q", "true").stderr.count("before Landlock") == count
    notes = json.loads(world.jail("explain", "--json", *LANDLOCK.split()).stdout)[
        "notes"
    ]
    assert sum("before Landlock" in note for note in notes) == count


def test_abi_1_is_refused(world):
    world.environment["LANDLOCK_ABI"] = "1"
    assert "needs ABI 2" in world.refusal(*LANDLOCK.split(), "true")
