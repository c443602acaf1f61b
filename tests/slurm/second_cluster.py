"""Another Slurm on the same machines, whose nodes have cores, threads and GPUs. It has no accounting."""

import contextlib
import os
import signal
from pathlib import Path

from cluster import CGROUP_CONF, root, wait_until
from cluster import VAR as FIRST

VAR = Path("/run/second")
CONF = Path("/etc/slurm/second/slurm.conf")
SETTINGS = f"""
ClusterName=second
SlurmctldHost=login
SlurmctldPort=7817
SlurmdPort=7818
SlurmUser=slurm
StateSaveLocation={VAR}
SlurmdSpoolDir={VAR}/spool-%n
SlurmctldPidFile={VAR}/controller.pid
SlurmdPidFile={VAR}/%n.pid
SlurmctldLogFile={VAR}/controller.log
SlurmdLogFile={VAR}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
ReturnToService=2
MailProg=/bin/true
GresTypes=gpu
NodeName=n[1-2] Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 RealMemory=8000 Gres=gpu:big:4
PartitionName=DEFAULT Nodes=ALL DefaultTime=60
PartitionName=plain Default=YES
PartitionName=lean MaxMemPerCPU=1000 DefCpuPerGPU=4
PartitionName=whole OverSubscribe=EXCLUSIVE
PartitionName=late OverTimeLimit=30
PartitionName=endless DefaultTime=UNLIMITED
"""
# Any devices will do, since no job opens them.
GPUS = "Name=gpu Type=big File=/dev/null,/dev/zero,/dev/full,/dev/random\n"


@contextlib.contextmanager
def running():
    CONF.parent.mkdir()
    CONF.write_text(SETTINGS)
    (CONF.parent / "gres.conf").write_text(GPUS)
    (CONF.parent / "cgroup.conf").write_text(CGROUP_CONF)
    root(
        f"install -d -o slurm {VAR}; runuser -u slurm -- env SLURM_CONF={CONF} slurmctld"
    )
    for node in ("n1", "n2"):
        enter = f"nsenter --target $(cat {FIRST}/{node}.pid) --mount --net --uts --ipc"
        root(f"SLURM_CONF={CONF} {enter} slurmd")
    idle = f"SLURM_CONF={CONF} sinfo --noheader --states=idle --format=%D"
    try:
        wait_until(lambda: root(idle, check=False).stdout == "2\n")
        yield
    finally:
        root(f"tail {VAR}/*.log")
        for file in VAR.glob("*.pid"):
            os.kill(int(file.read_text()), signal.SIGKILL)
