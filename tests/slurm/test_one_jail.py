"""A job is one jail on each node, and each task in it is still what Slurm made it."""

import ctypes
import math
import os
import pty
import re
from pathlib import Path

import pytest
from cluster import HAS_CGROUPS, LAUNCHER, TASK_PROLOGS, root, wait_until

STATE = Path("/home/ada/.local/state/agent-sandbox")
LANDLOCK_ABI = ctypes.CDLL(None).syscall(444, 0, 0, 1)
UNTIL = 'await() { until eval "$1"; do sleep 0.1; done; }'


def same(user, script: str, options="") -> str:
    """Runs a script natively and jailed, each in a new project, and returns the common output."""
    native = user.native(script)
    user.enter_project()
    jailed = user.jailed(script, options)
    assert native.stdout and jailed.stdout == native.stdout
    assert "agent-sandbox" not in jailed.stderr
    return jailed.stdout


def batch(script: str, options="") -> str:
    """Runs a job, and prints its output. `sbatch -W` would look for its end ever more rarely."""
    return f"""{UNTIL}
cat >job <<'END'
#!/bin/bash -e
{UNTIL}
{script}
END
job=$(sbatch --parsable -o out {options} job)
await '[ -z "$(squeue -hj $job -t PD,R)" ]'; cat out"""


def await_no_job():
    wait_until(lambda: not root("squeue --noheader", check=False).stdout)


def on_nodes(script: str) -> str:
    """As root, outside any job."""
    each = (
        f"for pid in $(pgrep -x slurmd); do nsenter -t $pid -m sh -c '{script}'; done"
    )
    return root(each, check=False).stdout


@pytest.mark.cgroups
def test_a_script_and_its_steps_share_files_processes_and_sockets(user):
    script = r"""
        mine=$SLURM_JOB_ID; here="srun -N1 -n1 -w $SLURMD_NODENAME --overlap"
        for dir in $TMPDIR /var/tmp /dev/shm; do echo $dir >$dir/$mine; done
        $here cat {$TMPDIR,/var/tmp,/dev/shm}/$mine
        # Each step has ended before the next begins.
        srun -N2 -n2 sh -c "hostname | tee /tmp/$mine >/dev/shm/$mine"
        srun -N2 -n2 sh -c "cat /tmp/$mine /dev/shm/$mine; rm -f /tmp/$mine /var/tmp/$mine /dev/shm/$mine" | sort
        # A step that began earlier, and ends first, takes no other with it.
        there="srun -N1 -n1 -r1 --overlap"
        $there sh -c 'touch first; until [ -e second ]; do sleep 0.1; done' & first=$!
        await '[ -e first ]'
        $there sh -c 'trap "echo signalled; exit" USR1; echo $$ >pid; touch second; while :; do sleep 0.1; done' &
        wait $first
        $there sh -c 'ps -o comm= -p $(cat pid); kill -USR1 $(cat pid)' >seen; wait; cat seen
        $here -o $TMPDIR/$mine.%t echo output; cat $TMPDIR/$mine.0; rm $TMPDIR/$mine.0
        export TMPDIR=$PWD/made; $here sh -c 'cd $TMPDIR; basename $PWD'; export TMPDIR=/tmp
    """
    if not HAS_CGROUPS:
        script += r"""
        python3 -c 'if 1:
            import socket, subprocess, sys
            for name in "/tmp/socket." + sys.argv[1], "\0socket":
                with socket.create_server(name, family=socket.AF_UNIX) as server:
                    client = f"import socket; socket.socket(socket.AF_UNIX).connect({name!r}); print(1)"
                    subprocess.run([*sys.argv[2:], "python3", "-c", client])
        ' $mine $here; rm /tmp/socket.$mine
        """
    assert "n2\nn2\nsignalled\nsh\noutput\nmade" in same(user, batch(script, "-N2"))
    await_no_job()
    assert not on_nodes("find /tmp/agent-sandbox-ranks-* -mindepth 1")
    assert not list(STATE.glob("projects/*/slurm/*.holder"))


def test_an_allocation_and_a_plain_step_have_one_jail_too(user):
    script = r"""
        salloc -Q -N1 sh -c 'srun sh -c "echo kept >/tmp/\$SLURM_JOB_ID"; srun sh -c "cat /tmp/\$SLURM_JOB_ID; rm /tmp/\$SLURM_JOB_ID"'
        srun -Q -n2 sh -c 'file=/tmp/$SLURM_JOB_ID
            if [ $SLURM_PROCID = 0 ]; then echo early >$file; else until [ -s $file ]; do sleep 0.1; done; srun -n1 --overlap cat $file; rm $file; fi'
    """
    assert same(user, script) == "kept\nearly"
    # The jail that began to use the user's own allocation may end before another's step.
    step = f"{LAUNCHER} srun sh -c"
    own = f"{step} 'echo own >/tmp/file'; {step} 'cat /tmp/file'; srun ls /tmp/file || echo private"
    other = f"{LAUNCHER} --read /srv srun ls /tmp/file || echo apart"
    user.write("own", f"#!/bin/sh\n{own}; {other}")
    result = user.native("salloc -Q ./own")
    assert result.stdout == "own\nprivate\napart"
    assert result.stderr.count("another policy") == 1


def test_a_step_in_an_allocation_is_told_what_its_jail_refused(user):
    step = "srun sh -c 'getent hosts unlisted.example; true'"
    result = user.jailed(f'salloc -Q sh -c "{step} 2>first; srun true 2>second"')
    assert "--allow unlisted.example" in user.read("first")
    assert not user.read("second") and not result.stderr


def test_a_job_that_is_warned_or_cancelled_can_save_its_work(user):
    script = f"""
        #!/bin/bash
        {UNTIL}
        srun -N2 -n2 sh -c 'echo kept >/tmp/file; touch up$SLURM_PROCID; sleep 600' &
        await '[ -e up0 -a -e up1 ]'; scancel -s TERM $SLURM_JOB_ID; wait
        trap 'squeue -hj $SLURM_JOB_ID -o %T >state; exit' TERM
        srun -N2 -n2 ./save &
        while :; do sleep 0.1; done
    """
    save = f"""
        #!/bin/bash
        {UNTIL}
        # The script may be gone by the time that this has finished.
        trap 'await "[ -s state ]"; sleep 0.5; touch saved$SLURM_PROCID; exit' TERM
        cat /tmp/file >began$SLURM_PROCID; while :; do sleep 0.1; done
    """
    user.write("job", script)
    user.write("save", save)
    job = user.jailed("sbatch --parsable -N2 job").stdout
    wait_until(lambda: len(list(user.project.glob("began?"))) == 2)
    wait_until(lambda: user.read("began1") == "kept\n")
    root(f"scancel {job}")
    await_no_job()
    assert user.read("state") == "COMPLETING\n"
    assert len(list(user.project.glob("saved?"))) == 2


def test_only_a_step_of_the_same_policy_joins_a_running_job(user):
    data = user.write("/home/ada/joined/file", "granted\n").parent
    work = "echo shared >/tmp/file; touch began; exec sleep 600"
    job = user.jailed(f"sbatch --parsable --wrap '{work}'", f"-r {data}").stdout
    wait_until((user.project / "began").exists)
    look = f"srun --jobid {job} --overlap sh -c 'cat /tmp/file {data}/file; pgrep -cx sleep; true'"

    same_policy = user.jailed(look, f"--read {data}")
    assert (same_policy.stdout, same_policy.stderr) == ("shared\ngranted\n1", "")
    tighter = user.jailed(look)
    assert tighter.stdout == "0" and "another policy" in tighter.stderr
    keyboard, device = pty.openpty()
    os.fchown(device, user.uid, user.uid)
    shell = f"srun --jobid {job} --overlap --pty sh -c 'tty && cat /tmp/file >seen'"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    jail = user.start(
        "setsid", "-wc", LAUNCHER, "-r", data, "sh", "-c", shell, **streams
    )
    assert jail.wait(240) == 0 and user.read("seen") == "shared\n"
    os.close(keyboard)
    # The script is the only step that keeps a jail on one node.
    assert "agent-sandbox" not in user.native(f"sacct -nj {job} -o jobname%20").stdout


@pytest.mark.cgroups
def test_each_task_has_the_cgroup_cpus_and_limits_that_it_has_natively(user):
    gpus = "--gpus-per-task=1" if HAS_CGROUPS else ""
    # Without Slurm's task plugins, the prolog binds each task.
    if not HAS_CGROUPS:
        (TASK_PROLOGS / "bind").write_text(
            'cpu=$(python3 -c "import os; print(sorted(os.sched_getaffinity(0))[-${SLURM_LOCALID:-0}])")\n'
            "taskset -pc $cpu $PPID >/dev/null; prlimit --pid $PPID --nofile=50$SLURM_LOCALID\n"
        )
    task = r"""#!/bin/sh
        for gpu in /dev/nvidia[01]; do head -c0 $gpu 2>&1; done >devices.$SLURM_PROCID
        exec sleep 60$SLURM_PROCID
    """

    def seen_from_outside(run) -> list[str]:
        user.enter_project()
        user.write("task", task)
        job = run(f"sbatch --parsable -N1 -n2 {gpus} --wrap 'srun task'").stdout
        tasks = []
        for rank in (0, 1):
            find = f"pgrep -fx 'sleep 60{rank}'"
            pid = wait_until(lambda find=find: root(find, check=False).stdout.strip())
            facts = f"cd /proc/{pid}; cat cgroup; grep _allowed_list status; grep 'open files' limits"
            facts = root(facts, check=False).stdout + user.read(f"devices.{rank}")
            tasks.append(facts.replace(f"job_{job}/", "job/"))
        root(f"scancel {job}")
        await_no_job()
        wait_until(lambda: not root("pgrep -f '^sleep 60'", check=False).stdout)
        return tasks

    native = seen_from_outside(user.native)
    assert native[0] != native[1]
    assert seen_from_outside(user.jailed) == native


def test_slurm_accounts_the_time_that_the_work_took(user):
    # Each works for $1 seconds of CPU time, and then writes what it and its children used.
    user.write(
        "long",
        "#!/bin/bash\n(ulimit -St $(($1 ? $1 : 9)); trap exit XCPU; while (($1)); do :; done); times >0",
    )
    user.write(
        "short",
        """
        #!/bin/bash
        while read -a stat </proc/$$/stat; ((stat[15] + stat[16] < $1 * 100)); do
            seq 30000 | sort -r | tail -1 >/dev/null
        done
        times >batch
        """,
    )

    def seconds(text: str) -> float:
        times = re.findall(r"(\d+)[m:]([\d.]+)", text)
        return sum(60 * int(minutes) + float(rest) for minutes, rest in times)

    def accounted(long: int, short: int) -> dict[str, float]:
        work = f"srun ./long {long} & ./short {short}; wait; echo $SLURM_JOB_ID"
        job = user.jailed(batch(work)).stdout

        def ended_steps():
            listing = user.native(f"sacct -nPj {job} -o jobid,state,totalcpu").stdout
            steps = re.findall(r"\.(0|batch)\|COMPLETED\|(.*)", listing)
            return len(steps) == 2 and steps

        return {step: seconds(total) for step, total in wait_until(ended_steps)}

    # Starting a jail takes time too, and much more in a debug build or on a slow machine.
    idle = accounted(0, 0)
    totals = accounted(*(max(2, math.ceil(25 * idle[step])) for step in ("0", "batch")))
    for step, total in totals.items():
        print(step, idle[step], total, seconds(user.read(step)))
        assert 0.95 < total / seconds(user.read(step)) < 1.1


def test_the_sites_scratch_is_there_and_tmp_is_on_the_nodes_disk(user):
    root(
        "install -d -m 1777 /srv/local; install -d -o ada /srv/local/ada /srv/local/other"
    )
    (TASK_PROLOGS / "scratch").write_text(r"""
        dir=/srv/local/ada.$SLURM_JOB_ID; mkdir -p $dir/spool /srv/local/$SLURM_JOB_ID; echo staged >$dir/input
        echo "export SLURM_TMPDIR=$dir"; echo "export TMPDIR=$dir"; echo "export LOCAL_SCRATCH=/srv/local/other"
        mkdir -p /tmp/spool; printf "step $SLURM_STEP_ID\0\377" >/tmp/spool/apinfo; echo "export PALS_APINFO=/tmp/spool/apinfo"
    """)
    script = r"""
        cat $SLURM_TMPDIR/input; echo written >$TMPDIR/file; srun sh -c 'cat $SLURM_TMPDIR/file; cat -v $PALS_APINFO'; echo
        echo a >/srv/local/$SLURM_JOB_ID/a; echo b >/srv/local/ada/b; echo c >$LOCAL_SCRATCH/c; srun cat $LOCAL_SCRATCH/c
        [ $(stat -c %d /tmp) = $(stat -c %d /dev/shm) ] || echo apart; echo $SLURM_JOB_ID >id
    """
    paths = '["/srv/local/$SLURM_JOB_ID", "/srv/local/$USER", "/absent/$UNSET"]'
    try:
        same(user, batch(script), user.configured(f"slurm.node_paths = {paths}"))
        job = user.read("id").strip()
        for path in (f"ada.{job}/file", f"{job}/a", "ada/b"):
            assert Path("/srv/local", path).exists()

        # A job's name is the jail's to choose, and a directory that others use stays closed.
        by_name = user.configured('slurm.node_paths = "/srv/local/$SLURM_JOB_NAME"')
        look = user.jailed(
            "srun -J ada sh -c 'ls /srv/local/ada $LOCAL_SCRATCH/c || :'", by_name
        )
        assert not look.stdout and "a jail can choose $SLURM_JOB_NAME" in look.stderr
        # So does the scratch of the user's own job, whose unjailed work may rely on it.
        own = f"salloc -Q {LAUNCHER} srun sh -c 'ls -A $SLURM_TMPDIR; touch $SLURM_TMPDIR/x'"
        assert not user.native(own).stdout and not list(Path("/srv/local").glob("*/x"))
    finally:
        root("rm -r /srv/local")
        on_nodes("rm -rf /tmp/spool")


@pytest.fixture
def scratch():
    """Each job gets a directory in this one, which all nodes share."""
    root("install -d -m 1777 /srv/local; install -d /srv/local/closed")
    (TASK_PROLOGS / "scratch").write_text("""
        dir=/srv/local/$SLURM_JOB_ID; mkdir -p $dir/kept; echo staged | tee $dir/staged.pem >$dir/kept/file
        echo "export SLURM_TMPDIR=$dir"; echo "export LOCAL_SCRATCH=/srv/local/closed"
    """)
    yield
    root("rm -r /srv/local")


def test_restrictions_hold_in_the_sites_scratch(user, scratch):
    look = "srun sh -c 'cd /srv/local/$SLURM_JOB_ID; cat staged.pem; for file in new kept/file; do touch $file && echo $file; done; echo end'"
    inside = "--hide '/srv/local/*/*.pem' --protect '/srv/local/*/kept'"
    assert user.jailed(look, inside).stdout == "new\nend"
    assert user.jailed(look, "--protect /srv/local").stdout == "staged\nend"


def test_no_link_that_a_job_left_in_the_sites_scratch_is_followed(user, scratch):
    outside = user.write("/home/ada/unseen/file", "private").parent
    paths = '["$SLURM_TMPDIR", "$SLURM_TMPDIR/link"]'
    script = f"ln -s {outside} $SLURM_TMPDIR/link; srun -N1 -n1 -r1 sh -c 'cat {outside}/file 2>/dev/null; echo ran'"
    option = user.configured(f"slurm.node_paths = {paths}")
    assert user.jailed(batch(script, "-N2"), option).stdout == "ran"

    # A step with another policy gets a directory of its own in there, and removes abandoned ones.
    work = f"own=$SLURM_TMPDIR/agent-sandbox-{user.uid}-n1; mkdir $own; ln -s {outside} $own; chmod 500 $own"
    job = user.jailed(
        f"sbatch --parsable -w n1 --wrap '{work}; touch began; sleep 600'"
    ).stdout
    wait_until((user.project / "began").exists)
    step = user.jailed(f"srun --jobid {job} --overlap true", "-r /usr", check=False)
    assert "cannot build the jail" in step.stderr
    assert outside.stat().st_mode & 0o777 == 0o755


def test_what_a_killed_job_leaves_in_tmp_is_removed_by_the_next(user):
    user.write("kept/file", "")
    work = "ln -s $PWD/kept /tmp/link; mkdir -m 500 /tmp/left; touch began; sleep 600"
    user.jailed(f"sbatch -w n1 --wrap '{work}'")
    wait_until((user.project / "began").exists)
    # All are stopped first, so that none can clean up after another.
    root(
        "all=$(pgrep -u ada -f ' __job '); kill -STOP $all; kill -KILL $all",
        check=False,
    )
    await_no_job()
    assert on_nodes("find /tmp -name left")
    user.jailed("srun -w n1 true")
    assert not on_nodes("find /tmp/agent-sandbox-ranks-* -mindepth 1")
    assert (user.project / "kept/file").exists()


def test_signals_reach_whom_they_reach_natively(user):
    user.write(
        "/home/ada/tools/listen",
        """
        #!/usr/bin/env python3
        import signal, subprocess, sys
        wanted = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGRTMIN}
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        child = sys.argv[2:] and subprocess.Popen(sys.argv[2:])
        with open(sys.argv[1], "w", buffering=1) as log:
            while (number := signal.sigwait(wanted)) != signal.SIGRTMIN:
                print(signal.Signals(number).name, file=log)
        child and child.wait()
        """,
    )
    script = f"""
        {UNTIL}; export listen=~/tools/listen
        printf '#!/bin/sh\\nsetsid srun $listen task & exec $listen script $listen child' >job
        job=$(sbatch --parsable job); await '[ -e script -a -e child -a -e task ]'
        scancel -b -s USR1 $job; await 'grep -q USR1 script'
        scancel -s USR2 $job.0; await 'grep -q USR2 task'
        scancel -f -s HUP $job; await 'grep -q HUP script && grep -q HUP child'
        grep USR script child task; scancel $job
    """
    assert "child:SIGUSR1" not in same(user, script, "-r ~/tools")


def test_a_job_that_cannot_start_says_why_in_the_project(user):
    job = user.jailed(
        "mkdir gone; job=$(sbatch --parsable -H -D gone -o log.txt --wrap true); rmdir gone; scontrol release $job; echo $job"
    ).stdout
    user.await_end(job)
    assert "cannot change to" in user.read(f"slurm-{job}.out")


def test_user_namespaces_for_jobs_alone(user):
    script = "unshare -Ur true 2>/dev/null || echo refused"
    both = f"{script}; srun sh -c '{script}; echo ran'"
    assert user.jailed(both).stdout == "refused\nrefused\nran"
    option = user.configured("slurm.job_nested = true")
    assert user.jailed(both, option).stdout == "refused\nran"

    site = Path("/etc/agent-sandbox/config.toml")
    site.parent.mkdir()
    site.write_text("[enforce]\nnested = false")
    assert "slurm.job_nested" in user.jailed("true", option, check=False).stderr
    site.write_text("[enforce]\nnested = false\njob_nested = true")
    inner = f"srun srun --overlap sh -c '{script}; echo ran'"
    assert user.jailed(inner, option).stdout == "ran"


def test_the_sites_limits_and_backend_hold_for_tasks(user):
    look = "nproc; grep ^Seccomp: /proc/self/status | cut -f2; cat ~ada/canary 2>&1 | grep -c secret"
    user.write("look", f"#!/bin/bash\n{look}; echo $(($(ulimit -u) < 100))")
    user.write("job", "#!/bin/sh\n./look; exec srun ./look")
    job = user.jailed("sbatch --parsable -H -o out job").stdout
    site = Path("/etc/agent-sandbox/config.toml")
    site.parent.mkdir()
    site.write_text("[enforce]\nlimits = { cpus = 1, processes = 90 }")
    root(f"scontrol release {job}")
    user.await_end(job)
    assert user.read("out").split() == ["1", "2", "0", "1"] * 2

    if LANDLOCK_ABI >= 2:
        jail = user.start(LAUNCHER, "sh", "-c", "echo up; read _; srun ./look")
        assert jail.stdout.readline() == "up\n"
        site.write_text('[enforce]\nbackend = "landlock"')
        output, errors = jail.communicate("\n")
        assert output.split()[1:3] == ["2", "0"] and "Landlock" in errors


HYBRID = r"""
    #include <mpi.h>
    #include <omp.h>
    #include <stdio.h>
    #include <unistd.h>
    static int large[1 << 20], sums[1 << 20];
    int main(void) {
        int provided, rank;
        MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
        MPI_Comm_rank(MPI_COMM_WORLD, &rank);
        #pragma omp parallel for num_threads(2)
        for (int index = 0; index < 1 << 20; index++) large[index] = index + rank;
        MPI_Allreduce(large, sums, 1 << 20, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        printf("%d %s\n", sums[999999], access("/home/ada/canary", F_OK) ? "jailed" : "free");
        return MPI_Finalize();
    }
"""


def test_hybrid_mpi_runs_and_a_stranger_cannot_join_it(user):
    user.write("hybrid.c", HYBRID)
    user.native("mpicc -fopenmp -o hybrid hybrid.c")
    script = batch("srun -c2 --mpi=pmix ./hybrid", "-N1 -n2 -c2")
    assert user.native(script).stdout == "1999999 free\n1999999 free"
    assert user.jailed(script).stdout == "1999999 jailed\n1999999 jailed"

    # A job's port for PMIx and its shared memory are its own, and no other port of the node is.
    port = "${PMIX_SERVER_URI2##*:}"
    reach = "reach() { (exec 3<>/dev/tcp/127.0.0.1/$1 && ss -Htn state established dport = $1 | grep -q .) 2>/dev/null && echo open || echo closed; }"
    user.write(
        "rank",
        f"#!/bin/bash\n{reach}; touch /dev/shm/segment; reach {port}; reach 6818; echo {port} >port; exec sleep 600",
    )
    user.jailed("sbatch -w n1 -o ranks --wrap 'srun -u --mpi=pmix rank'")
    wait_until(lambda: (user.project / "port").exists() and user.read("port"))
    wait_until(lambda: user.read("ranks").split() == ["open", "closed"])
    look = f"{reach}; reach {user.read('port').strip()}; ls /dev/shm; ls /tmp/agent-sandbox-ranks-4100 || :"
    stranger = type(user)("bob")
    stranger.write("look", f"#!/bin/bash\n{look}")
    assert stranger.native("srun -w n1 ./look").stdout == "closed"


CLEANUP = r"""
    #include <pmix.h>
    int main(int count, char **words) {
        pmix_proc_t own; pmix_info_t file; pmix_info_t *results; size_t number;
        if (PMIx_Init(&own, NULL, 0)) return 1;
        PMIX_INFO_LOAD(&file, PMIX_REGISTER_CLEANUP, words[1], PMIX_STRING);
        PMIx_Job_control(&own, 1, &file, 1, &results, &number);
        return PMIx_Finalize(NULL, 0);
    }
"""


def test_pmix_removes_no_file_outside(user):
    user.write("cleanup.c", CLEANUP)
    pmix = "/usr/lib/$(cc -dumpmachine)/pmix2"
    user.native(f"cc -o cleanup cleanup.c -I{pmix}/include -L{pmix}/lib -lpmix")
    outside = user.write("/home/ada/outside", "")
    user.jailed(f"srun --mpi=pmix ./cleanup {outside}")
    await_no_job()
    assert outside.exists()
    user.native(f"srun --mpi=pmix ./cleanup {outside}")
    wait_until(lambda: not outside.exists())


@pytest.mark.skipif(LANDLOCK_ABI < 2, reason="this kernel has no Landlock")
def test_tasks_read_each_others_memory_only_without_landlock(user):
    user.write(
        "peer",
        r"""
        #!/bin/sh
        echo $$ >/tmp/$SLURM_PROCID; other=/tmp/$((1 - SLURM_PROCID))
        until [ -s $other ]; do sleep 0.1; done
        readlink /proc/$(cat $other)/fd/1 >/dev/null && echo open $OMPI_MCA_smsc $UCX_TLS || echo closed $OMPI_MCA_smsc $UCX_TLS
        touch $other.done; until [ -e /tmp/$SLURM_PROCID.done ]; do sleep 0.1; done
        """,
    )
    script, option = "UCX_TLS=own srun -N1 -n2 peer", "slurm.job_landlock = false"
    assert user.jailed(script).stdout == "closed ^cma own\nclosed ^cma own"
    assert user.jailed(script, user.configured(option)).stdout == "open own\nopen own"

    site = Path("/etc/agent-sandbox/config.toml")
    site.parent.mkdir()
    site.write_text('[enforce]\nrequire = ["landlock-files"]')
    refused = user.jailed("true", user.configured(option), check=False)
    assert "job_landlock = false is not allowed" in refused.stderr


def test_a_task_gets_nothing_of_its_shim(user):
    (TASK_PROLOGS / "secret").write_text("echo export SITE_TOKEN=dummy")
    look = r"""
        ls /proc/self/fd | xargs; printenv | grep -c -e SITE_TOKEN -e _PAYLOAD_
        grep -E '^(Cap...|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2 | xargs
        ls /proc/$PPID/fd /proc/$PPID/root/ 2>&1 | grep -c denied; grep CapPrm /proc/$PPID/status | cut -f2
    """
    user.write("look", f"#!/bin/bash\n{look}")
    none = "0" * 16
    expected = ["0 1 2 3", "0", f"{' '.join([none] * 5)} 1 2", "2", none]
    # Landlock would shield the parent too.
    option = user.configured("slurm.job_landlock = false")
    lines = user.jailed(batch("srun ./look; exec ./look"), option).stdout.splitlines()
    assert [line for line in lines if "job_landlock" not in line] == expected * 2
