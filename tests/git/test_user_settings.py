"""The user's own git settings, hooks and filters hold inside."""

import json
from pathlib import Path

import forge
import pytest
from developer import twice

COMMIT = "git commit --allow-empty -m Work; git log -1 --format=%ae"
WORK = "[user]\nemail = tester@work.example\n"


@pytest.mark.parametrize(
    "condition",
    [
        f"hasconfig:remote.*.url:https://{forge.HOST}/team/**",
        "gitdir:~/src/",
        "onbranch:main",
    ],
    ids=["hasconfig", "gitdir", "onbranch"],
)
@twice
def test_a_conditional_include_sets_the_address(me, condition):
    me.begin()
    me.write(".config/git/work", WORK)
    me.configure(f'[includeIf "{condition}"]\npath = .config/git/work\n')
    assert "work.example" in me.inside(COMMIT).stdout


@twice
def test_a_condition_comes_true_during_a_run(me):
    me.begin()
    me.write("work.inc", WORK)
    me.configure("""
        [includeIf "onbranch:work/"]
        path = ~/work.inc
        [includeIf "hasconfig:remote.*.url:https://work.example/**"]
        path = ~/work.inc
    """)
    run = me.inside(f"""
        git switch -c work/one; {COMMIT}
        git switch main; {COMMIT}
        git remote add work https://work.example/repo.git; {COMMIT}
    """)
    assert run.stdout.count("tester@work.example") == 2


@twice
def test_system_and_included_files_and_attributes_hold(me):
    me.begin()
    Path("/etc/gitconfig").write_text("[push]\nautoSetupRemote = true\n")
    me.callback(Path("/etc/gitconfig").unlink)
    me.write(".config/git/config", "[include]\npath = more\n")
    me.write(
        ".config/git/more",
        "[diff]\nnoprefix = true\n[branch]\nautoSetupRebase = always\n",
    )
    me.write(".config/git/ignore", "*.log\n")
    me.write(".config/git/attributes", "*.txt text\n")
    me.inside(r"""
        git switch -c mine --track origin/main
        printf 'line\r\n' | tee notes.txt >debug.log
        git add -A; git commit -m Notes; git show
        git switch -c other; git push || true
    """)


@twice
def test_a_global_hook_refuses_a_commit(me):
    me.begin()
    me.write(
        ".githooks/pre-commit", "#!/bin/sh\n! git grep --cached -q FORBIDDEN\n", 0o755
    )
    me.configure("[core]\nhooksPath = ~/.githooks\n")
    me.inside("echo FORBIDDEN >README; git commit -am Bad", status=1)
    me.inside("echo fine >README; git commit -am Good")


@pytest.mark.parametrize("scope", ["--global", ""], ids=["global", "local"])
@twice
def test_nbstripout_keeps_outputs_out_of_a_commit(me, scope):
    me.begin()
    me.prepare(f"nbstripout --install {scope}")
    cell = {
        "cell_type": "code",
        "execution_count": 1,
        "metadata": {},
        "outputs": [
            {"name": "stdout", "output_type": "stream", "text": ["patient data"]}
        ],
        "source": ["print(data)"],
    }
    notebook = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    me.write(me.project / "study.ipynb", json.dumps(notebook))
    run = me.inside("git add -A; git commit -m Study; git show HEAD:study.ipynb")
    assert "print(data)" in run.stdout and "patient data" not in run.stdout
