"""Honest work gives the same result jailed as natively, and every task is jailed."""

import os
import pty
import re
import signal
from pathlib import Path

import pytest
from cluster import LAUNCHER, root, wait_until

CANARY = "cat /home/ada/canary 2>&1 | grep -o -e secret -e 'No such file'"
FIRST_PAYLOAD = Path(__file__).with_name("payload-1.json").read_text()
HOST_NETWORK = 'slurm.job_network = "host"'

SAME = {
    "script, directives and arguments": r"""
        printf '%s\n' '#!/bin/bash' '#SBATCH -J "a b" -n2 -t5 # why' '#SBATCH -o out.%x -e err' \
            'printf "<%s>" "$@" $SLURM_NTASKS $SLURM_JOB_NAME "${SLURM_SUBMIT_DIR#$PWD}"; umask; ulimit -s; echo oops >&2' >job
        umask 027; ulimit -s 4096; sbatch -QW job one 'two words' $'\xff'; cat -v 'out.a b' err""",
    "a temporary directory that one node lacks": r"""
        sbatch -QW -N2 -o out -e err --wrap 'mkdir /tmp/w$SLURM_JOB_ID; cd /tmp/w$SLURM_JOB_ID
            srun mkdir -p $PWD && srun pwd | tr -d 0-9'; cat out; grep -q 'going to /tmp instead' err""",
    "precedence": r"""
        printf '#!/bin/sh\n#SBATCH -J directive -o out\necho $SLURM_JOB_NAME' >job
        sbatch -QW job; cat out; export SBATCH_JOB_NAME=variable; sbatch -QW job; cat out
        sbatch -QW --job=option --open-mode=append job; cat out""",
    "stdin and another interpreter": r"""
        mkdir sub; echo given >sub/in
        id=$(printf '#!/usr/bin/env python3\nimport os; print(input(), os.getcwd()[-3:])' |
            sbatch --parsable -W -D sub -i $PWD/sub/in); cat sub/slurm-$id.out""",
    "status": "sbatch -QW --wrap 'exit 7' || echo $?; srun -Q sh -c 'exit 9' 2>/dev/null || echo $?; srun -Q absent 2>/dev/null || echo $?",
    "arrays and dependencies": r"""
        id=$(sbatch --parsable -a 1-3 -o 'part%2a' --wrap 'echo $SLURM_ARRAY_TASK_ID')
        sbatch -QW -d afterok:$id -o all --wrap 'cat part01 part02 part03'; cat all""",
    "export": r"""
        export A=1 B=2
        for how in ALL NONE A ALL,B=3 "C='x,y',B"; do srun --export="$how" /bin/sh -c 'echo $A/$B/$C'; done
        sbatch -QW --export=ALL,B=3,C=4 -o out --wrap 'echo $A/$B/$C'; cat out""",
    "modules": r"""
        mkdir -p modules/tool; echo 'setenv("TOOL", "loaded")' >modules/tool/1.lua
        . /usr/share/lmod/lmod/init/bash; module use modules; module load tool
        sbatch -QW -o out --wrap 'echo $TOOL'; cat out""",
    "steps": r"""
        printf '%s\n' '#!/bin/bash' 'srun -l printenv SLURMD_NODENAME | sort' 'echo in | srun -n1 -N1 cat' \
            'for n in 1 2; do srun -n1 -N1 --exact -o step$n echo $n & done; wait; cat step1 step2' \
            'srun -o rank%t printenv SLURM_PROCID; cat rank0 rank1' 'srun -n1 -N1 printenv SLURM_JOB_NAME' \
            'scontrol show hostnames' >job
        sbatch -QW -N2 -o out job; cat out""",
    "salloc": r"""salloc -Q -N2 sh -c 'echo $SLURM_NNODES $SLURM_JOB_NAME; srun hostname | sort; exit 3' || echo $?""",
    "concurrent calls": "for n in 1 2 3 4 5 6; do srun -Q echo $n >$n & done; wait; cat 1 2 3 4 5 6",
    "node files": "echo n2 >nodes; srun -F nodes hostname; srun -x ./nodes hostname",
    "listings": r"""
        id=$(sbatch --parsable -H -J held --comment=note -o out.%j --wrap true)
        squeue -o '%j %T %k %u'; squeue -hj $id -O name; scontrol update JobId=$id TimeLimit=7
        scontrol show job $id | grep -oE '(TimeLimit|Command|WorkDir|StdOut|StdErr)=\S*' | sed "s|$PWD||; s/$id/ID/"
        scancel -n held; squeue; until sacct -nj $id | grep -q CANC; do sleep 0.2; done; sacct -XPj $id -o user
        sinfo -o '%P %D'; sshare -UPo account,user; sacctmgr -nsP list user ada format=account; scontrol show config | grep ClusterName""",
}


@pytest.mark.parametrize("name", SAME)
def test_the_result_is_slurms_own(user, name):
    native = user.native(SAME[name])
    user.enter_project()
    jailed = user.jailed(SAME[name])
    assert native.stdout and (jailed.stdout, jailed.stderr) == (
        native.stdout,
        native.stderr,
    )


STARTS = {
    "batch": "sbatch -QW -o out job; cat out",
    "array": "sbatch -QW -a 0-1 -o out%a job; cat out0 out1",
    "step": "srun -Q -N2 -n4 job",
    "step in a job": "sbatch -QW -N2 -o out --wrap 'srun job'; cat out",
    "nested step": "srun -Q srun --overlap job",
    "salloc": "salloc -Q -N2 sh -c './job; srun job'",
    "by its full path": "/usr/bin/srun -Q job",
}


@pytest.mark.parametrize("name", STARTS)
def test_every_way_to_start_a_task_jails_it(user, name):
    user.write("job", f"#!/bin/sh\n{CANARY}")
    assert set(user.native(STARTS[name]).stdout.splitlines()) == {"secret"}
    assert set(user.jailed(STARTS[name]).stdout.splitlines()) == {"No such file"}


def test_the_policy_survives_a_requeue_and_an_upgrade(user):
    user.write("/home/ada/data/file", "granted\n")
    user.write(
        "job",
        f"#!/bin/sh\n{CANARY}; cat ~/data/file\n[ $SLURM_RESTART_COUNT ] || {{ scontrol requeue $SLURM_JOB_ID; sleep 60; }}",
    )
    user.native(f"cp {LAUNCHER} ~/old")
    job = user.run(
        "/home/ada/old",
        "-r",
        "~/data",
        "sbatch",
        "--parsable",
        "-H",
        "-o",
        "out",
        "--open-mode=append",
        "job",
    ).stdout
    user.native(f"rm ~/old; scontrol release {job}")
    user.await_end(job)
    assert [
        line for line in user.read("out").splitlines() if "REQUEUE" not in line
    ] == ["No such file", "granted"] * 2
    assert user.read("out").count("REQUEUE") <= 1


def test_a_payload_of_the_first_format_still_runs(user):
    payload = FIRST_PAYLOAD.replace("PROJECT", str(user.project))
    user.native(
        f"(echo '#!{LAUNCHER} __job'; base64 -w0) | sbatch -QW -o log", input=payload
    )
    assert user.read("out").strip() == "No such file"


def test_signals_reach_the_scripts_traps_once(user):
    user.write(
        "job",
        "#!/bin/bash\ntrap 'echo usr1' USR1; trap 'echo term; exit' TERM; echo ready; while :; do sleep 0.1; done 2>/dev/null",
    )
    job = user.jailed("sbatch --parsable -o out job").stdout
    for command, line in [
        ("true", "ready"),
        (f"scancel -b -s USR1 {job}", "usr1"),
        (f"scancel {job}", "term"),
    ]:
        user.jailed(command)
        wait_until(
            lambda line=line: (
                (user.project / "out").exists() and line in user.read("out")
            )
        )
    user.await_end(job)
    assert user.read("out").count("usr1") == 1 and "CANCELLED" in user.read("out")


def test_srun_streams_and_ends_with_its_jail(user):
    jail = user.start(LAUNCHER, "srun", "-u", "cat")
    print("line", file=jail.stdin, flush=True)
    assert jail.stdout.readline() == "line\n"
    jail.send_signal(signal.SIGKILL)
    wait_until(lambda: not root("squeue --noheader", check=False).stdout)


def test_a_terminal_on_a_node(user):
    keyboard, device = pty.openpty()
    os.fchown(device, user.uid, user.uid)
    jail = user.start(
        "setsid",
        "-wc",
        LAUNCHER,
        "srun",
        "--pty",
        "bash",
        "--norc",
        stdin=device,
        stdout=device,
        stderr=device,
    )
    screen = b""
    for keys, expected in [
        ("", "$ "),
        (f"{CANARY} | tr N n\r", "no such file"),
        ("echo $((6*7)); sleep 99\r", "42"),
        ("\x03", "$ "),
        ("exit 5\r", ""),
    ]:
        os.write(keyboard, keys.encode())
        while expected.encode() not in screen:
            screen += os.read(keyboard, 999)
        screen = b""
    assert jail.wait(120) == 5


MPI = r"""
    #include <mpi.h>
    #include <stdio.h>
    #include <unistd.h>
    static char large[1 << 20];
    int main(void) {
        int one = 1, ranks;
        MPI_Init(NULL, NULL);
        MPI_Allreduce(&one, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        MPI_Bcast(large, sizeof large, MPI_CHAR, 0, MPI_COMM_WORLD);
        printf("%d %s\n", ranks, access("/home/ada/canary", F_OK) ? "jailed" : "free");
        return MPI_Finalize();
    }
"""
PMI2 = r"""
    #include <slurm/pmi2.h>
    #include <stdio.h>
    #include <unistd.h>
    int main(int count, char **words) {
        int spawned, size, rank, number, one = 1, error;
        PMI2_Init(&spawned, &size, &rank, &number);
        if (count > 1) {
            const char *programs[] = {words[1]}, **arguments[] = {NULL};
            int none = 0; char id[99];
            alarm(5);
            PMI2_Job_Spawn(1, programs, &none, arguments, &one, &none, (void *)arguments, 0, NULL, id, sizeof id, &error);
        }
        PMI2_KVS_Fence();
        printf("%d %s\n", size, access("/home/ada/canary", F_OK) ? "jailed" : "free");
        return PMI2_Finalize();
    }
"""


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize(
    "start",
    ["srun --mpi=pmix mpi", "srun --mpi=pmi2 pmi2", "mpirun --bind-to none ./mpi"],
)
def test_mpi(user, nodes, start):
    user.write("mpi.c", MPI)
    user.write("pmi2.c", PMI2)
    script = f"mpicc -o mpi mpi.c; cc -o pmi2 pmi2.c -lpmi2; sbatch -QW -N{nodes} -n4 -o out --wrap '{start}' || true; cat out"
    assert (
        user.jailed(script, user.configured(HOST_NETWORK)).stdout.splitlines()
        == ["4 jailed"] * 4
    )
    assert user.jailed(script).stdout.splitlines() == ["4 jailed"] * 4


def test_pmi2_cannot_spawn_outside(user):
    user.write("pmi2.c", PMI2)
    user.write("mark", "#!/bin/sh\ntouch /home/ada/marker")
    script = "cc -o pmi2 pmi2.c -lpmi2; srun -Q --mpi=pmi2 pmi2 $PWD/mark || true"
    user.jailed(script)
    assert not Path("/home/ada/marker").exists()
    user.native(script)
    wait_until(Path("/home/ada/marker").exists)


def test_ranks_on_a_node_share_one_jail(user):
    namespaces = user.jailed(
        "srun -N2 -n4 --ntasks-per-node=2 sh -c 'readlink /proc/self/ns/pid; sleep 3'"
    ).stdout
    assert len(set(re.findall(r"\d+", namespaces))) == 2


def test_snakemake(user):
    user.write(
        "Snakefile",
        f'rule all:\n  input: "a", "b"\nrule make:\n  output: "{{name}}"\n  shell: "({CANARY} || true) >{{output}}"\n',
    )
    options = "--executor slurm --jobs 2 --seconds-between-status-checks 1 --slurm-init-seconds-before-status-checks 2"
    user.jailed(
        f"snakemake {options} --default-resources slurm_partition=main runtime=5 mem_mb=100"
    )
    assert user.read("a") == user.read("b") == "No such file\n"


def test_submitit(user):
    program = """
        import os, submitit
        executor = submitit.AutoExecutor("logs")
        executor.update_parameters(timeout_min=5, slurm_partition="main")
        print(type(executor._executor).__name__, [job.result() for job in executor.map_array(os.path.exists, ["/home/ada/canary", "/usr"])])
    """
    user.write("work.py", program)
    assert (
        user.jailed(f"{os.environ['TOOLS']}/bin/python work.py").stdout
        == "SlurmExecutor [False, True]"
    )


def test_doctor_probes_a_node(user):
    assert re.search(
        r"ok +compute node +a jailed task ran on n\d",
        user.run(LAUNCHER, "doctor", "--slurm").stdout,
    )


def test_steps_in_a_row_each_get_their_own_streams_and_limits(user):
    script = """
        for size in 1024 2048 4096; do
            (ulimit -Ss $size -Sn $size; echo $size | srun sh -c 'cat; ulimit -s; ulimit -n; echo aside >&2' 2>aside | xargs; cat aside)
            [ $size != 2048 ] || squeue >/dev/null
        done"""
    assert user.jailed(script).stdout == user.native(script).stdout


def test_each_srun_has_one_jail_which_ends_with_it(user):
    def helpers() -> int:
        return int(
            root("pgrep -cu ada -f '^/proc/self/exe __slurm'", check=False).stdout
        )

    script = "srun -u sh -c 'echo running; read _'; echo ended; read _"
    jail = user.start(LAUNCHER, "sh", "-ec", script)
    assert jail.stdout.readline() == "running\n"
    # The listener, this call's broker, and the init of srun's jail.
    assert helpers() == 3
    print(file=jail.stdin, flush=True)
    assert jail.stdout.readline() == "ended\n"
    wait_until(lambda: helpers() == 1)
    jail.communicate("\n")
