"""Slurm from a jail beside native Slurm: `tests/slurm/run bench_slurm.py -s`, with a release build.

Each figure is of a jail's first call, which also starts its broker. The clock runs inside the jail,
so the launch of the jail is left out. The rows marked "with the launch" count that too.
"""

import os
import time
from statistics import median

from cluster import LAUNCHER, root

ROUNDS = int(os.environ.get("SLURM_BENCH_ROUNDS", "60"))
# Times its arguments once, in milliseconds.
TIMER = """
    #!/usr/bin/python3
    import subprocess, sys, time
    start = time.perf_counter_ns()
    subprocess.run(sys.argv[1:], stdin=subprocess.DEVNULL, capture_output=True, check=True)
    print((time.perf_counter_ns() - start) / 1e6)
"""
PING_PONG = r"""
    #include <mpi.h>
    #include <stdio.h>
    int main(void) {
        int rank, rounds = 200000; char byte = 0;
        MPI_Init(NULL, NULL); MPI_Comm_rank(MPI_COMM_WORLD, &rank); MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (int turn = 0; turn < 2 * rounds; turn++)
            if (turn % 2 == rank) MPI_Send(&byte, 1, MPI_CHAR, !rank, 0, MPI_COMM_WORLD);
            else MPI_Recv(&byte, 1, MPI_CHAR, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (!rank) printf("%f\n", (MPI_Wtime() - start) / rounds / 2 * 1e6);
        return MPI_Finalize();
    }
"""


def show(title: str, pairs: list[list[float]], unit: str):
    native, jailed = map(median, zip(*pairs))
    print(
        f"\nRESULT {title}: native {native:.2f} {unit}, jailed {jailed:.2f} {unit}, ratio {jailed / native:.2f}"
    )


def test_first_calls(user):
    user.write("timer", TIMER)

    def inside(*words):
        return float(user.run(*words).stdout)

    def outside(*words):
        start = time.perf_counter_ns()
        user.run(*words)
        return (time.perf_counter_ns() - start) / 1e6

    # The first submission ever also copies the binary. This job is what `squeue` lists.
    user.jailed("sbatch -H --wrap true")
    for command in ("squeue", "sbatch -H -J timed --wrap true", "srun true"):
        words, calls, launches = command.split(), [], []
        for _ in range(ROUNDS):
            calls.append(
                [inside(*start, "./timer", *words) for start in ([], [LAUNCHER])]
            )
            launches.append([outside(*start, *words) for start in ([], [LAUNCHER])])
        root("scancel --name=timed")
        show(f"first {words[0]}", calls, "ms")
        show(f"{words[0]}, with the launch", launches, "ms")


def test_first_step_in_a_job(user):
    user.write("timer", TIMER)
    script = "sbatch -QW -o out --wrap './timer srun true'; cat out"
    rounds = range(1 + ROUNDS // 3)
    pairs = [
        [float(run(script).stdout) for run in (user.native, user.jailed)]
        for _ in rounds
    ]
    show("first step in a job", pairs, "ms")


def test_mpi_latency(user):
    user.write("ping.c", PING_PONG)
    user.native("mpicc -O2 -o ping ping.c")
    command, option = (
        "srun -N1 -n2 --mpi=pmix ./ping",
        user.configured('slurm.job_network = "host"'),
    )
    show(
        "MPI latency",
        [
            [
                float(run.stdout)
                for run in (user.native(command), user.jailed(command, option))
            ]
            for _ in range(9)
        ],
        "µs",
    )
