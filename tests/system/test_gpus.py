"""What CUDA needs beside the GPUs' own devices. No GPU is real."""

import os
import socket
from pathlib import Path

from package_managers import on_path
from world import HOME

# A stand-in for the setuid program. It moves a device into place, which its caller can do here.
MODPROBE = f'#!/bin/sh\necho "$@" >>{HOME}/calls; /bin/mv /dev/spare /dev/nvidia-uvm'


def test_unified_memory_is_made_before_the_jail_by_a_trusted_program(world):
    world.own_devices("nvidiactl", "spare")
    on_path(world, world.write("project/bin/nvidia-modprobe", MODPROBE, 0o755).parent)
    result = world.sh("", "test ! -e /dev/nvidia-uvm")
    assert "CUDA needs /dev/nvidia-uvm" in result.stderr

    on_path(world, world.write("sbin/nvidia-modprobe", MODPROBE, 0o755).parent)
    world.sh("-p strict", "true")
    world.jail("explain")
    assert not (HOME / "calls").exists()
    for _ in range(2):
        assert world.sh("", "test -c /dev/nvidia-uvm").stderr == ""
    assert (HOME / "calls").read_text() == "-u -c=0\n"


def test_nvlink_and_mig_devices_appear(world):
    names = "nvidiactl nvidia-uvm nvidia-nvswitch0 nvidia-nvlink nvidia-caps/nvidia-cap30 nvidia-caps-imex-channels/channel0"
    world.own_devices(*names.split())
    world.sh("", f"cd /dev; head -c1 {names}")


def test_the_hosts_mps_daemon_takes_the_users_word(world):
    world.own_devices("nvidiactl", "nvidia-uvm")
    world.scratch(Path("/dev/shm"))
    world.write("/dev/shm/cuda.shm.1", "shared")
    pipes = world.directory("mps")
    world.environment["CUDA_MPS_PIPE_DIRECTORY"] = str(pipes)
    client = f"""cat /dev/shm/cuda.shm.1; python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect("{pipes}/control")'"""
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(str(pipes / "control"))
        daemon.listen()
        os.chmod(pipes / "control", 0o777)
        warning = world.sh("", f"test ! -e {pipes}/control -a ! -e /dev/shm/cuda.shm.1")
        result = world.sh(warning.stderr.split("to use it, add ")[1], client)
    assert (result.stdout, result.stderr) == ("shared", "")
