"""The account of a run names the jobs that it submitted."""

import json

from cluster import LAUNCHER


def test_the_account_names_submissions_and_no_other_call(user):
    script = "sbatch --help; squeue; scancel $(sbatch --parsable --hold --wrap true)"
    user.jailed(script, "--checkpoint --report ../report.json")

    shown = json.loads(user.run(LAUNCHER, "changes", "--json").stdout)
    reported = json.loads(user.read("../report.json"))["changes"]
    assert shown["jobs"] == reported["jobs"] == ["sbatch --parsable --hold --job-name"]
    assert reported["summary"] == "no files changed, 1 job"
