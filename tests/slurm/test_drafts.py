"""Jobs work in the draft that they came from, and no job's project is undone under it."""

import base64
import json
from pathlib import Path

from cluster import LAUNCHER, root, wait_until

STATE = Path("/home/ada/.local/state/agent-sandbox")


def changes(user, *words, **more):
    return user.run(LAUNCHER, "changes", *words, **more)


def release_and_await_all(user, job: str):
    root(f"scontrol release {job}")
    wait_until(lambda: not user.native("squeue --noheader").stdout)


def test_a_job_works_in_its_draft_until_that_is_applied(user):
    user.native("echo real >input; mkdir logs")
    user.write(
        "job",
        """
        #!/bin/bash
        #SBATCH -N2 -o logs/out
        srun sh -c 'cat input >result.$SLURM_PROCID'
        sbatch -Q -o logs/inner --wrap 'cat input'
        pwd
        """,
    )
    before = user.native("find . -printf '%p %T@\\n'").stdout
    job = user.jailed("echo draft >input; sbatch --parsable -H job", "--draft=a").stdout
    assert f"job {job} " in changes(user, "apply", "a", "--yes", check=False).stderr

    assert user.jailed("srun -Q cat input", "--draft=a").stdout == "draft"
    release_and_await_all(user, job)
    assert user.native("find . -printf '%p %T@\\n'").stdout == before

    changes(user, "apply", "a", "--yes")
    results = user.native("cat input result.0 result.1 logs/inner logs/out").stdout
    assert results.split() == ["draft"] * 4 + [str(user.project)]


def test_a_job_that_cannot_start_says_so_in_its_draft(user):
    granted = f"{user.project}-granted"
    user.native(f"mkdir {granted}")
    submit = "sbatch --parsable -H -o job.out --wrap true"
    job = user.jailed(submit, f"--draft=a --read {granted}").stdout
    user.native(f"rmdir {granted}")
    release_and_await_all(user, job)
    assert not list(user.project.iterdir())
    assert "does not exist" in user.jailed("cat job.out", "--draft=a").stdout


def test_a_job_whose_draft_was_discarded_fails_aloud(user):
    job = user.jailed("sbatch --parsable -H --wrap 'touch ran'", "--draft=a").stdout
    # A node that knows no drafts refuses a field that it does not know.
    script = user.native(f"scontrol write batch_script {job} -").stdout
    payload = json.loads(base64.b64decode(script.splitlines()[1]))
    assert payload["version"] > 1 and payload["pin"]["draft"]["name"] == "a"

    assert f"job {job} " in changes(user, "discard", "a", "--yes").stderr
    # A later draft of that name is not the job's.
    user.jailed("true", "--draft=a")
    release_and_await_all(user, job)
    assert "JobState=FAILED" in user.native(f"scontrol show job {job}").stdout
    (log,) = STATE.glob(f"projects/*/slurm/*/{job}.log")
    assert "the draft `a` was applied or discarded" in log.read_text()
    assert not list(user.project.iterdir())
    assert user.jailed("ls -A", "--draft=a").stdout == ""


def test_undo_waits_for_the_projects_jobs(user):
    user.native("echo kept >file")
    work = "touch started; until test -e go; do sleep 0.1; done; rm started go"
    submit = f"rm file; sbatch --parsable -H -o /dev/null --wrap '{work}'"
    job = user.jailed(submit, "--checkpoint").stdout

    def refusal():
        result = changes(user, "undo", "--yes", check=False)
        assert result.returncode != 0 and not (user.project / "file").exists()
        return result.stderr

    assert f"Slurm job {job} (pending)" in refusal()
    root(f"scontrol release {job}")
    wait_until((user.project / "started").exists)
    assert f"job {job}" in refusal()
    user.native("touch go")
    wait_until(lambda: not user.native("squeue --noheader").stdout)

    # A draft's job cannot write the project, so it is no obstacle.
    user.jailed("sbatch -QH --wrap true", "--draft=a")
    changes(user, "undo", "--yes")
    assert user.read("file") == "kept\n"
