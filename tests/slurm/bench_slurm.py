"""Slurm from a jail beside native Slurm: `tests/slurm/run bench_slurm.py -s`, with a release build."""

from statistics import median

from cluster import LAUNCHER

COMMANDS = {"squeue": 200, "sbatch -H --wrap true": 100, "srun true": 150}
# Times each line that it is given, in nanoseconds.
TIMER = """
import subprocess, sys, time
for line in sys.stdin:
    start = time.perf_counter_ns()
    subprocess.run(line.split(), stdin=subprocess.DEVNULL, capture_output=True, check=True)
    print(time.perf_counter_ns() - start, flush=True)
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


def test_commands(user):
    timers = [
        user.start(*prefix, "python3", "-c", TIMER) for prefix in ([], [LAUNCHER])
    ]

    def milliseconds(timer, command):
        print(command, file=timer.stdin, flush=True)
        return int(timer.stdout.readline()) / 1e6

    for timer in timers:
        milliseconds(timer, "sbatch -H --wrap true")
    for command, rounds in COMMANDS.items():
        show(
            command,
            [[milliseconds(timer, command) for timer in timers] for _ in range(rounds)],
            "ms",
        )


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
