"""What only Slurm's cgroup plugins show, with stand-ins for GPUs. `tests/guest/run slurm` runs it."""

import pytest
from cluster import HAS_CGROUPS

pytestmark = [
    pytest.mark.cgroups,
    pytest.mark.skipif(not HAS_CGROUPS, reason="needs the guest with cgroup plugins"),
]


def test_tasks_share_their_files_and_each_keeps_its_own_gpu(user):
    user.write(
        "task",
        """
        #!/bin/sh
        echo $SLURM_PROCID $(cat /dev/shm/$SLURM_JOB_ID) $(cat /dev/nvidia0 /dev/nvidia1 2>&1 | cut -d: -f3)
        """,
    )
    script = """
        sbatch -QW -N1 -n2 --mem=500 --gpus-per-task=1 -o out --wrap '
            echo shared >/dev/shm/$SLURM_JOB_ID; srun --gpus-per-task=1 ./task | sort'
        cat out"""
    allowed, denied = "No such device or address", "Operation not permitted"
    expected = f"0 shared {allowed} {denied}\n1 shared {denied} {allowed}"
    assert user.native(script).stdout == expected
    assert user.jailed(script).stdout == expected
