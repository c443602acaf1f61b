"""Slurm's commands take the options and variables that they take natively, and print the same."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from cluster import LAUNCHER, VERSION, root, wait_until
from conftest import User

TABLE = tomllib.loads((Path(__file__).parents[2] / "data/slurm.toml").read_text())
SUBMITTERS = ["sbatch", "srun", "salloc"]
OTHERS = [
    "squeue",
    "sacct",
    "scancel",
    "sstat",
    "sprio",
    "sinfo",
    "sshare",
    "scontrol",
    "sacctmgr",
]


@pytest.mark.parametrize("command", SUBMITTERS + OTHERS)
def test_the_table_has_each_option_of_the_installed_slurm(command):
    """The real command tells its long options when it is given an ambiguous one."""
    entries = TABLE[command] + TABLE["job"] * (command in SUBMITTERS) + TABLE["shared"]
    letters, takes_value = {}, {}
    for entry in reversed(entries):
        head, *words = entry.split(" ! ")[0].split()
        for name in head.rstrip("=?").split("|"):
            letters[name] = [word for word in words if word.startswith("-")]
            takes_value[name] = head.endswith("=")

    def answer(*words):
        said = subprocess.run(
            [command, *words], check=False, capture_output=True, text=True
        )
        return said.stdout + said.stderr

    installed = re.findall(r"'--([\w-]+)'", answer("--="))
    assert len(installed) > 10 and set(installed) - set(letters) == set()
    for letter, name in re.findall(
        r"^ +(-\w),? +--([\w-]+)", answer("--help"), re.MULTILINE
    ):
        assert name not in installed or letter in letters[name], (letter, name)
    for name in installed:
        if takes_value[name]:
            assert "requires an argument" in answer(f"--{name}"), name


# Each gives the same on stdout and stderr, once ids and the project's path are taken out.
PRELUDE = r"""
    submit() { sbatch --parsable "$@"; }
    plain() { sed -E "s|${PWD#/home/ada/}|PROJECT|g; s/ +$//" | tr -d 0-9; }
"""
SAME = {
    "scancel's variables": r"""
        for name in a b c,d e; do submit -H -J $name --wrap true >/dev/null; done
        left() { squeue -ho %j -S j | xargs; }
        SCANCEL_NAME=a scancel --me; left; SCANCEL_STATE=RUNNING scancel --me; left
        SCANCEL_WCKEY=none SCANCEL_USER=ada scancel; left; SCANCEL_NAME=b scancel -n c,d; left
        SCANCEL_NAME=e scancel; left; scancel --me""",
    "srun's variables": r"""
        SRUN_OUTPUT=out SRUN_ERROR=err srun sh -c 'echo one; echo two >&2'; ls; echo
        SLURM_EXIT_ERROR=9 srun -p absent true 2>/dev/null || echo $?
        printf 'n2\nn1\nn2\n' >hosts; SLURM_HOSTFILE=hosts srun -ln3 printenv SLURMD_NODENAME | sort
        SLURM_TEST_EXEC=1 srun absent 2>/dev/null || echo $?; srun -o - echo dash
        (umask 027; srun sh -c 'echo $SLURM_UMASK; srun --overlap sh -c umask')
        SLURM_UMASK=0077 sbatch -QW -o out --wrap 'umask; echo $SLURM_UMASK; for _ in 1 2; do srun -o step echo once; done'; cat out step""",
    "the variables of MPI's launchers": r"""
        show='env | grep -E "HYDRA|_MCA_plm" | sort; echo'
        salloc -Q sh -c "$show"; export HYDRA_BOOTSTRAP=ssh
        salloc -Q sh -c "$show"; sbatch -QW -o out --wrap "$show"; cat out""",
    "patterns": r"""
        sbatch -QW -a 13 -o 'a.%b.%3b.%r.%S.%%b.%q' --wrap true; srun -o 'b\%j\\c' true
        sbatch -QW -o 'd\%j\\e' --wrap true
        sbatch -QW -J deep -o logs/%x/out --wrap 'echo text' 2>/dev/null || echo failed
        srun -o one/out true 2>/dev/null || echo failed; find . -type f ! -name 'slurm-*' | sort""",
    "this cluster, and abbreviations": r"""
        id=$(submit -H -M test --job=named --spread --tasks-per-node=1 --wrap true); echo ${id#*;}; id=${id%;*}
        squeue -M test --part main -U lab -o %j; SLURM_CLUSTERS=test squeue --noh --nodes n1; sinfo --cluster=test -o %P
        scontrol show res; scancel -M test $id; squeue -h""",
    "formats": r"""
        submit -H -J held --wrap true >/dev/null; submit -H -a 1-2 -J été-été --wrap true >/dev/null
        for options in "" -l -h -r --start "-o a%.5jb%%%t" "-O name:.6|,state" "-S j -o %j"; do
            squeue $options | grep -av : | cut -c 19- | plain; squeue $options | wc -c
        done
        SQUEUE_FORMAT=%j squeue; SQUEUE_FORMAT2=name squeue; SQUEUE_FORMAT=%j squeue -O state; scancel --me""",
    "priorities": r"""
        ids=$(for _ in 1 2 3; do submit -t 999 --wrap true; done)
        sprio | wc -lc; sprio -l | wc -lc; sprio -o %r; sprio -ho '%r|%u' -j $(echo "$ids" | head -1); scancel --me""",
}
NEWER = {
    "newer options": r"""
        id=$(submit -H -a 1-2 --extra=note --oom-kill-step=0 --wrap true)
        squeue --only-job-state -hro %T -j $id; squeue --only-job-state --json -j $id | grep -c PENDING
        squeue --json=v0.0.40 | grep -c '"extra": "note"'; squeue --json=list 2>&1; squeue --helpstate | wc
        squeue -M test --json | sed -n 1p; squeue -l --json | grep -c '"extra": "note"'
        SLURM_JSON=compact sinfo --yaml | head -2; scancel $id; sacct --array -nj $id >/dev/null
        sbatch -Q --stepmgr --test-only --wrap true 2>&1 | plain""",
}


def said(result) -> str:
    """Its stderr. Whether `srun` has to wait depends on how soon the last job's node is free."""
    waiting = r"srun: job \d+ (queued and waiting for|has been allocated) resources\n"
    return re.sub(waiting, "", result.stderr)


def await_accounting(job: str):
    """The accounting can hear of a job before it hears of its directory."""
    wait_until(lambda: "/" in root(f"sacct -aPo workdir -j {job}", check=False).stdout)


@pytest.mark.parametrize("name", SAME | (NEWER if VERSION >= (24, 11) else {}))
def test_the_result_is_slurms_own(user, name):
    script = PRELUDE + (SAME | NEWER)[name]
    native = user.native(script)
    wait_until(lambda: not root("squeue --noheader", check=False).stdout)
    user.enter_project()
    jailed = user.jailed(script)
    assert native.stdout
    assert (jailed.stdout, said(jailed)) == (native.stdout, said(native))


def test_a_job_with_a_strangers_address_runs_and_sends_no_mail(user):
    script = """
        id=$(sbatch --parsable -H --mail-type=END --mail-user=me@uni.example --wrap true)
        scontrol show job $id | grep -o 'Mail.*' || true"""
    unknown = user.jailed(script)
    assert unknown.stdout == "" and "slurm.mail" in unknown.stderr
    known = user.jailed(script, user.configured('slurm.mail = "me@uni.example"'))
    assert (known.stdout, known.stderr) == ("MailUser=me@uni.example MailType=END", "")


def test_a_variable_that_cannot_be_obeyed_is_named(user):
    assert "$SLURM_CONF is ignored" in user.jailed("SLURM_CONF=/x squeue").stderr
    for command, reason in {
        "SLURM_DEBUG_FLAGS=net_raw squeue": "credentials",
        "SLURM_CLUSTERS=other scancel --me": "only this cluster",
        "SQUEUE_USERS=bob squeue": "other users",
        "SCANCEL_USER=bob scancel": "other users",
        "sreport cluster utilization": "sacct",
        "sdiag": "sinfo",
        "timeout 20 squeue --json --iterate=1": "once",
    }.items():
        assert reason in user.refusal(command)


def test_a_name_cannot_forge_a_row_and_a_job_outside_is_named(user):
    own = user.jailed("sbatch --parsable -t 999 -J own --wrap true").stdout
    directory = user.native(f"squeue -hj {own} -o %Z").stdout
    forged = f"x\n{own}|{own}|PENDING|{directory}\nsecret"
    outside = user.native(f"sbatch --parsable -t 999 -J '{forged}' --wrap true").stdout
    strangers = User("bob").native("sbatch --parsable -t 999 --wrap true").stdout
    for job in (outside, strangers):
        await_accounting(job)
    listed = user.jailed(
        "squeue -ho %j; squeue -hO name:0; squeue --yaml | grep -w name:"
    )
    assert listed.stdout.split()[:2] == ["own", "own"] and "secret" not in listed.stdout
    for command, named in {
        f"sacct -nj {outside}": outside,
        f"sacct -nj {strangers},999999": strangers,
        f"squeue -hj {outside},999999": outside,
        f"sprio -hj {outside}": outside,
    }.items():
        result = user.jailed(command)
        assert result.stdout == "" and f"`slurm.scope`: {named}" in result.stderr


def test_a_name_cannot_make_the_broker_read_a_file_of_the_jails(user):
    job = user.jailed("sbatch --parsable -H --wrap true").stdout
    kept = Path(user.native(f"squeue -hj {job} -o %Z").stdout)
    planted = kept.parents[1] / "home/planted"
    script = f"""
        mkdir ~/planted; echo '{{"job": {job}, "directory": "/forged"}}' >~/planted/paths-1.jsonl
        scontrol update job={job} Name='x WorkDir={planted}'; scontrol show job {job}"""
    shown = user.jailed(script).stdout
    assert (kept / "paths-1.jsonl").exists() and (planted / "paths-1.jsonl").exists()
    assert f"JobId={job}" in shown and "/forged" not in shown


def test_yaml_holds_what_json_does(user):
    user.jailed("sbatch -QH -J 'a: b' --wrap true")
    listing = json.loads(user.jailed("squeue --json").stdout)["jobs"]
    program = "import json, sys, yaml; print(json.dumps(yaml.safe_load(sys.stdin)))"
    python = f"{os.environ['TOOLS']}/bin/python"
    read = user.jailed(f"squeue --yaml | {python} -c '{program}'")
    (job,) = json.loads(read.stdout)["jobs"]
    assert list(job) == list(listing[0]) and job["name"] == "a: b"


def test_seff_answers_for_a_job_in_the_scope(user):
    """Debian has no seff. This one needs the accounting database, as the real one does."""
    root("""
        mkdir -p /srv/site/bin; cd /srv/site/bin; ln -sf /usr/bin/sbatch /usr/bin/sacct .
        printf '#!/bin/sh\\nexec /usr/bin/sacct -nXPo jobname -j "$1"' >seff; chmod +x seff""")
    user.environment["PATH"] = "/srv/site/bin:/usr/bin"
    submit = "sbatch --parsable -t 999 --wrap true -J"
    outside, own = user.native(f"{submit} a").stdout, user.jailed(f"{submit} b").stdout
    for job in (outside, own):
        await_accounting(job)
    assert user.jailed(f"seff {own}").stdout == "b"
    assert user.native(f"seff {outside}").stdout == "a"
    assert "slurm.scope" in user.refusal(f"seff {outside}")


PATHS = r"""
    set -o pipefail; mkdir sub; touch in; echo '#!/bin/sh' >job
    a=$(sbatch --parsable -t 999 -D sub -o o.%j -e e.%x -i $PWD/in $PWD/job)
    b=$(sbatch --parsable -t 999 -J 'two words' -o %x.%A -a 1 job); c=$(sbatch --parsable -t 999 --wrap true)
    d=$(salloc --no-shell 2>&1 | grep -oP 'Granted.* \K.*'); e=$(srun printenv SLURM_JOB_ID)
    until [ "$(sacct -nPj $a,$b,$c,$d,$e -o jobid,workdir | grep -cE '/|\.0')" = 6 ]; do sleep 0.1; done
    keys='"(command|[a-z_]*working_directory|standard_[a-z]*|std[a-z_]*)": "[^"]'
    {
        squeue -S i -t all -j $a,$b,$c,$d,$e -o '%Z|%.40Z|%5o|%o.'
        squeue -S i -j $a,$b,$c,$d -O 'stdout:0|,StdErr:0|,stdin:0|,command:.50,workdir,name'
        scontrol show job $a | grep -E 'Std|Command|WorkDir'; scontrol show job $b | grep Std
        squeue --json | python3 -c "$CHOOSE" $a $b $d | grep -E "$keys"
        sacct -Xj $a,$d,$e -o user,work,jobname%-6,workdir | sort; sacct -j $e -no workdir%-30; sacct -Xpj $a -o workdir,user
        if [[ $(sacct --helpformat) == *StdOut* ]]; then
            squeue -S i -t PD --expand-patterns -hO 'stdout:0|,stderr:0'; squeue --json | python3 -c "$CHOOSE" $c | grep -E "$keys"
            sacct -XPj $a,$b,$c -o stdout,stderr,stdin | sort; sacct -XPj $a,$c --expand-patterns -o stdout | sort
        fi
        sacct --json -j $a | python3 -c "$CHOOSE" $a | grep -E "$keys"
    } | sed -E "s/\.($a|$b)\b/.ID/g; s/-($c|$d)\./-ID./g"
    scancel -Q --me"""
CHOOSE = """
import json, sys
jobs = [job for job in json.load(sys.stdin)["jobs"] if str(job["job_id"]) in sys.argv]
print(json.dumps(sorted(jobs, key=lambda job: job["job_id"]), indent=0))"""


def test_listings_show_the_users_paths(user):
    user.environment["CHOOSE"] = CHOOSE
    native = user.native(PATHS)
    wait_until(lambda: not root("squeue --noheader", check=False).stdout)
    user.native("rm -r *")
    jailed = user.jailed(PATHS)
    assert f"{user.project}/sub/o.%j" in native.stdout
    for ours, theirs in zip(
        jailed.stdout.splitlines(), native.stdout.splitlines(), strict=True
    ):
        assert ours == theirs
    assert said(jailed) == said(native)
    assert "agent-sandbox's own" in user.jailed("squeue -o %all").stderr


def test_the_users_other_jobs_are_read_on_request_and_never_changed(user):
    submit = "sbatch --parsable -t 999 --wrap true -J"
    other = user.native(f"{submit} other").stdout
    strangers = User("bob").native(f"{submit} strangers").stdout
    for job in (other, strangers):
        await_accounting(job)
    option = user.configured("slurm.read_other_jobs = true")
    script = f"squeue -ho %j; sacct -nPo jobname -j {other},{strangers}; scontrol show job {other} | grep -o other"
    assert user.jailed(script, option).stdout.split() == ["other"] * 3
    for command in ("scancel ", "scontrol hold ", "scontrol update Name=x JobId="):
        assert "slurm.scope" in user.refusal(command + other, option)
    assert "slurm.scope" in user.refusal(f"srun --jobid={other} true", option)
    user.jailed("scancel --me", option)

    ask = "agent-sandbox jails ask --other-jobs --why test || true"
    script = f"squeue -ho %j; {ask}; read _; squeue -ho %j; {ask}"
    jail = user.start(LAUNCHER, "sh", "-c", script)
    assert "nobody can answer" in jail.stdout.readline()
    user.run(LAUNCHER, "jails", "allow", "--other-jobs")
    assert jail.communicate("\n")[0] == "other\ngranted: other-jobs\n"

    root(
        """mkdir /etc/agent-sandbox; echo 'enforce.slurm_scope = "project"' >/etc/agent-sandbox/config.toml"""
    )
    assert "not allowed at this site" in user.jailed("true", option, check=False).stderr
    assert "this site does not allow it" in user.jailed(ask).stdout
