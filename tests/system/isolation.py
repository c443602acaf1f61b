"""Moves this process into network and mount namespaces in which nothing real can be reached."""

import os
import subprocess
import tempfile
from pathlib import Path

# Routed to `lo` without being one of its addresses: a jail may not reach the host's own.
INTERNET_ADDRESS = "203.0.113.10"
INTERNET_V6 = "2001:db8::10"
PRIVATE_ADDRESS = "10.1.2.3"
# One of the mock host's own.
OWN_ADDRESS = "192.0.2.1"


def system(*command):
    subprocess.run(command, check=True)


def isolate(needed: list[Path]):
    """Leaves no route out, and of /home only the `needed` directories."""
    os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS)
    system("mount", "--make-rprivate", "/")

    # Tests may write in /etc, and find no cgroup to change.
    system("mount", "-t", "tmpfs", "-o", "mode=755", "layers", "/mnt")
    for layer in ("upper", "work"):
        Path("/mnt", layer).mkdir()
    layers = "lowerdir=/etc,upperdir=/mnt/upper,workdir=/mnt/work"
    system("mount", "-t", "overlay", "-o", layers, "etc", "/etc")
    system("mount", "-t", "tmpfs", "-o", "ro", "nothing", "/sys/fs/cgroup")

    system("ip", "link", "set", "lo", "up")
    # Resolvers return no IPv4 address to a machine that has only loopback ones.
    for own in (OWN_ADDRESS, "2001:db8::1"):
        system("ip", "address", "add", own, "dev", "lo")
    for address in (INTERNET_ADDRESS, INTERNET_V6, PRIVATE_ADDRESS):
        system("ip", "route", "add", "local", address, "dev", "lo")
    Path("/etc/hosts").write_text("127.0.0.1 localhost\n")
    Path("/etc/resolv.conf").unlink(missing_ok=True)
    Path("/etc/resolv.conf").write_text(f"nameserver {INTERNET_ADDRESS}\n")
    Path("/etc/nsswitch.conf").write_text(
        "passwd: files\ngroup: files\nhosts: files dns\n"
    )

    with tempfile.TemporaryDirectory() as stage:
        system("mount", "-t", "tmpfs", "-o", "mode=755", "home", stage)
        for path in needed:
            if path.is_relative_to("/home"):
                kept = stage / path.relative_to("/home")
                kept.mkdir(parents=True, exist_ok=True)
                system("mount", "--rbind", path, kept)
        system("mount", "--no-mtab", "--move", stage, "/home")
