"""Hosts that refuse a jail are told apart, and each remedy works."""

import socket
from pathlib import Path

import pytest
from machine import LINUX, root

CAUSES = {
    "user.max_user_namespaces": "user namespaces switched off",
    "kernel.unprivileged_userns_clone": "user namespaces switched off",
    "user.max_net_namespaces": "Network namespaces are switched off",
    "apparmor_parser": "AppArmor restricts user namespaces",
}

# Ubuntu 24.04 puts whoever makes a user namespace under such a profile: all but capabilities.
RESTRICTION = """
profile restricted flags=(attach_disconnected) {
  /{,**} rwlkm,
  /** pix,
  network, unix, signal, ptrace, mount, umount, pivot_root,
}
"""


@pytest.fixture
def switch_off(change):
    def switch_off(name: str):
        before = root(f"sysctl -n {name}").strip()
        change(f"sysctl -qw {name}=0", undo=f"sysctl -qw {name}={before}")

    return switch_off


@pytest.fixture
def port():
    """A listener on the host's loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def diagnosis(user, check: str, remedy: str) -> str:
    """The command that the launcher and `doctor` both prescribe, for this cause and no other."""
    message = user.refusal("")
    found = user.doctor(status=1)[check]
    assert found["status"] == "fails"
    for text in message, found["detail"]:
        assert [name for name in CAUSES if name in text] == [remedy]
        assert CAUSES[remedy] in text and "Docker" not in text
    line = next(line for line in message.splitlines() if remedy in line)
    return line.split("can run: ")[-1].strip().removeprefix("sudo ")


@pytest.mark.parametrize("name", list(CAUSES)[:2])
def test_user_namespaces_switched_off(user, switch_off, name):
    switch_off(name)
    assert "--backend landlock" in user.refusal("--network none")
    root(diagnosis(user, "jail", name))
    user.jail("", "true")


def test_network_namespaces_switched_off(user, switch_off, port):
    switch_off("user.max_net_namespaces")
    with socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind("\0outside")
        abstract.listen()
        assert user.run("probe connect @outside").stdout == "ok"
        closed = "EPERM" if LINUX >= (6, 12) else "EACCES"
        user.probes(
            "--network none", {f"connect {port}": "EACCES", "connect @outside": closed}
        )
    user.probes("--network host", {f"connect {port}": "ok"})
    root(diagnosis(user, "allowlist", "user.max_net_namespaces"))
    user.jail("", "true")


def test_apparmor_restricts_user_namespaces(user, change):
    Path("/tmp/restriction").write_text(RESTRICTION)
    change(
        "apparmor_parser -r /tmp/restriction",
        undo="apparmor_parser -R /tmp/restriction /etc/apparmor.d/agent-sandbox",
    )
    confine = 'echo exec restricted >/proc/self/attr/exec && exec "$@"'
    *switch, shell, flag = user.entry
    user.entry = [*switch, "sh", "-c", confine, "sh", shell, flag]
    root(diagnosis(user, "jail", "apparmor_parser"))
    user.jail("", "! unshare -Ur true")
    # Other programs stay restricted.
    user.run("unshare -Ur true", 1)


def test_debian_13s_parser_accepts_the_packaged_profile():
    assert "version 4." in root("apparmor_parser --version")
    root("apparmor_parser --skip-kernel-load --skip-cache /opt/suite/apparmor")


def test_doctor_names_the_layers_that_this_kernel_lacks(user):
    states = {name: check["status"] for name, check in user.doctor().items()}
    assert states["jail"] == states["allowlist"] == "ok"
    assert states["landlock-files"] == ("ok" if LINUX >= (5, 19) else "lacks")
    assert states["landlock-scopes"] == ("ok" if LINUX >= (6, 12) else "lacks")
    summary = user.jail("--verbose", "true").stderr
    assert ("no Landlock" in summary) == (LINUX < (5, 13))


@pytest.mark.skipif(LINUX >= (5, 19), reason="needs a kernel before Landlock ABI 2")
def test_the_landlock_backend_refuses_an_older_kernel(user):
    assert "needs ABI 2" in user.refusal("--backend landlock")


@pytest.mark.skipif(LINUX < (5, 19), reason="needs Landlock ABI 2")
def test_the_landlock_backend_works_without_user_namespaces(user, switch_off, port):
    switch_off("user.max_user_namespaces")
    check = user.doctor(status=1)["landlock backend"]
    assert check["status"] == "ok"
    assert ("before Landlock ABI 6" in check["detail"]) == (LINUX < (6, 12))
    home = user.home
    user.run("mkdir ~/.ssh ~/data; touch ~/.ssh/id_rsa ~/data/file")
    with user.start(f"echo $$; exec probe listen {home}/data/socket") as outsider:
        try:
            pid = outsider.stdout.readline().strip()
            assert outsider.stdout.readline() == "ready\n"
            table = {
                f"read {home}/.ssh/id_rsa": "EACCES",
                f"read {home}/data/file": "ok",
                f"open-for-writing {home}/data/file": "EACCES",
                f"truncate {home}/data/file": "EACCES",
                # That is open, with O_RDONLY and O_TRUNC.
                f"syscall 2 {home}/data/file 512": "EACCES",
                f"connect {home}/data/socket": "EACCES",
                f"read /proc/{pid}/environ": "EACCES",
                # That is kill.
                f"syscall 62 {pid} 0": "EPERM",
                "syscall 62 $$ 0": "ok",
                f"connect {port}": "EACCES",
                "mkdir /tmp/new": "EACCES",
                "mkdir new": "ok",
            }
            user.probes("--backend landlock --read ~/data", table)
            twins = "rmdir new; " + "; ".join(f"probe {line}" for line in table)
            assert set(user.run(twins).stdout.split()) == {"ok"}
        finally:
            outsider.kill()
    user.probes("--backend landlock --network host", {f"connect {port}": "ok"})
