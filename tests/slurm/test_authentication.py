"""The real commands find a cluster without a file of settings, and authenticate in each newer way.

A second cluster of one node runs in a mount namespace, with a /run and an /etc/slurm of its own.
"""

import shlex
import socket
import struct
import subprocess
import threading

import pytest
from cluster import CGROUP_CONF, LAUNCHER, VERSION, root

HAS_SACK = VERSION >= (23, 11)
SETTINGS = f"""
ClusterName=second
SlurmctldHost=login
SlurmctldPort=7817
SlurmdPort=7818
SlurmUser=slurm
{"AuthType=auth/slurm" * HAS_SACK}
{"CredType=cred/slurm" * HAS_SACK}
AuthAltTypes=auth/jwt
AuthAltParameters=jwt_key=/run/second/jwt.key
SlurmctldParameters=enable_configless
SchedulerParameters=batch_sched_delay=0,sched_interval=1
StateSaveLocation=/run/second/state
SlurmdSpoolDir=/run/second/spool
SlurmctldPidFile=/run/second/controller.pid
SlurmdPidFile=/run/second/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
ReturnToService=2
NodeName=login
PartitionName=other Nodes=ALL Default=YES
"""
START = f"""
    mkdir -p /tmp/munge; mount --bind /run/munge /tmp/munge
    mount -t tmpfs -o mode=755 run /run; mount -t tmpfs -o mode=755 settings /etc/slurm
    mkdir /run/munge; {"" if HAS_SACK else "mount --bind /tmp/munge /run/munge"}
    install -d -o slurm /run/second /run/second/state /run/second/etc /run/slurmctld; cd /run/second
    echo '{SETTINGS}' >etc/slurm.conf; echo '{CGROUP_CONF}' >etc/cgroup.conf
    head -c 64 /dev/urandom | install -o slurm -m 600 /dev/stdin jwt.key
    for dir in etc /etc/slurm; do install -o slurm -m 600 jwt.key $dir/slurm.key; done
    export SLURM_CONF=$PWD/etc/slurm.conf
    runuser -u slurm slurmctld; until sinfo; do sleep 0.1; done >&2
    env -u SLURM_CONF slurmd --conf-server login:7817
    until [ "$(sinfo --noheader --format=%T)" = idle ]; do sleep 0.1; done
    scontrol token username=ada lifespan=9999
    read _ || kill $(cat *.pid)
"""
NO_COPY = "mount -t tmpfs none /run/slurm"
WORK = """
    srun sh -c 'echo $SLURM_JOB_PARTITION; test ! -e /home/ada/canary'
    sbatch -QH -J held --wrap true; squeue -ho %j -t PD; scancel -n held"""


@pytest.fixture(scope="module")
def second(machine):
    """The process that holds the namespace, and a token of ada's."""
    holder = subprocess.Popen(
        ["unshare", "--mount", "timeout", "900", "sh", "-ec", START],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    token = holder.stdout.readline().strip()
    assert token.startswith("SLURM_JWT=")
    yield holder.pid, token
    holder.stdin.close()
    holder.wait()
    root("rmdir /tmp/munge", check=False)


def jailed(second, user, script, setup="", variables=(), options=()):
    """As `user.jailed`, on a login node of the second cluster that `setup` has changed."""
    given = [f"{name}={value}" for name, value in user.environment.items()]
    identity = [f"--reuid={user.uid}", f"--regid={user.uid}", "--clear-groups"]
    words = ["setpriv", *identity, "env", "-i", *given, *variables, str(LAUNCHER)]
    command = shlex.join([*words, *options, "bash", "-ec", script])
    inner = f"{setup}\ncd {user.project}; exec {command}"
    enter = ["nsenter", f"--target={second[0]}", "--mount", "unshare", "--mount"]
    result = subprocess.run(
        [*enter, "sh", "-ec", inner],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def answer_with_the_controller(server: socket.socket):
    """A name server, whose answer to any question is a service record."""
    while True:
        question, caller = server.recvfrom(512)
        if not question:
            return
        end = question.index(b"\0", 12) + 5
        target = struct.pack("!3H", 0, 0, 7817) + b"\5login\0"
        record = b"\xc0\x0c" + struct.pack("!2HIH", 33, 1, 60, len(target)) + target
        head = question[:2] + struct.pack("!5H", 0x8180, 1, 1, 0, 0)
        server.sendto(head + question[12:end] + record, caller)


def test_each_way_to_find_the_cluster(second, user):
    expected = ["other", "held"]
    # slurmd has made /run/slurm/conf a link into its spool.
    assert jailed(second, user, WORK, "test -L /run/slurm/conf") == expected
    # With auth/slurm, these two are left with the controller's socket alone.
    assert (
        jailed(second, user, WORK, NO_COPY, ["SLURM_CONF_SERVER=login:7817"])
        == expected
    )
    resolver = "echo nameserver 10.77.0.1 >/run/slurm/dns; mount --bind /run/slurm/dns /etc/resolv.conf"
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("10.77.0.1", 53))
        thread = threading.Thread(
            target=answer_with_the_controller, args=[server], daemon=True
        )
        thread.start()
        assert jailed(second, user, WORK, f"{NO_COPY}; {resolver}") == expected
        server.sendto(b"", server.getsockname())
        thread.join()


def test_a_token_serves_where_no_socket_does_and_stays_outside(second, user):
    setup = "for dir in /run/munge /run/slurm*; do mount -t tmpfs none $dir; done"
    variables = ["SLURM_CONF=/run/second/etc/slurm.conf", second[1]]
    script = """
        sbatch -QW -o out --wrap 'echo job; env; cat /proc/*/environ; true'; squeue -ht all -n wrap -o %j; head -1 out
        env | cat - out | grep -ac "$(cat piece)" || true"""
    user.write("piece", second[1][-30:].lstrip("-"))
    assert jailed(second, user, script, setup, variables) == ["wrap", "job", "0"]


def test_no_grant_of_files_shows_a_socket_or_a_key(second, user):
    bind = "import socket, sys; [socket.socket(socket.AF_UNIX).bind(p) for p in sys.argv[1:]]"
    sockets = "/run/slurm-second/sack.socket /run/named.socket /run/plain/socket"
    setup = f"mkdir -p /run/slurm-second /run/plain; rm -f {sockets}; python3 -c '{bind}' {sockets}"
    script = """
        for path in /run/*.socket /run/{munge,slurm*,plain}/* /run/second/*.key /etc/slurm/*.key; do
            if [[ -S $path || $path == *.key && -r $path ]]; then echo $path; fi
        done"""
    variables = ["SLURM_SACK_SOCKET=/run/named.socket"]
    found = jailed(second, user, script, setup, variables, ["--read=/run"])
    assert found == ["/run/plain/socket"]


def test_the_real_srun_has_the_sockets_of_later_releases(user):
    """No release here looks for them, so a script stands in for it."""
    paths = ["/run/slurm-test/sack.socket", "/run/named.socket"]
    root(f"""
        mkdir -p /run/slurm-test /srv/later/bin; cd /srv/later/bin; ln -sf /usr/bin/sbatch .
        printf '#!/bin/sh\\nls {" ".join(paths)} $SLURM_SACK_SOCKET' >srun; chmod +x srun""")
    user.environment["PATH"] = "/srv/later/bin:/usr/bin"
    user.environment["SLURM_SACK_SOCKET"] = paths[1]
    try:
        for path in paths:
            with socket.socket(socket.AF_UNIX) as server:
                server.bind(path)
        assert user.jailed("srun true").stdout.split() == sorted([*paths, paths[1]])
    finally:
        root("rm -rf /run/slurm-test /run/named.socket /srv/later")
