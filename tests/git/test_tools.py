"""Tools that install hooks and filters."""

import json
import shutil

import forge
import pytest
from developer import twice
from world import INSTALLED

FIXERS = """\
repos:
  - repo: local
    hooks:
      - {id: ends, name: ends, entry: end-of-file-fixer, language: system}
      - {id: spaces, name: spaces, entry: trailing-whitespace-fixer, language: system}
"""
FIRST_LFS_FILE = (
    "git lfs track '*.bin'; seq 1000 >data.bin; git add -A; git commit -m Data"
)


@pytest.fixture
def git():
    """These tools are slow to start, and do the same with each git."""
    return "new-git"


@twice
def test_pre_commit_installs_a_hook_that_later_runs_use(me):
    me.begin({".pre-commit-config.yaml": FIXERS})
    me.inside("pre-commit install")
    me.inside("echo 'spaces  ' >README; git commit -am Spaces", status=1)
    me.inside("git commit -am Fixed")
    assert (me.project / ".git/hooks/pre-commit").exists() != me.is_jailed


@twice
def test_pre_commit_opens_every_file_for_writing(me):
    me.begin(
        {
            ".pre-commit-config.yaml": FIXERS,
            ".vscode/settings.json": "{}\n",
            ".devcontainer/devcontainer.json": "{}\n",
            ".env.example": "CACHE_PASSWORD=null\n",
        }
    )
    me.outside("pre-commit install")
    me.inside("pre-commit run --all-files")
    me.publish({".pre-commit-config.yaml": f"# Newer\n{FIXERS}", ".envrc": "true  "})
    me.inside("git pull; pre-commit run --all-files || git commit -am Tidy")


def begin_with_husky(me, version: int, hook: str):
    if version == 8:
        hook = f'#!/bin/sh\n. "$(dirname -- "$0")/_/husky.sh"\n{hook}'
    package = {
        "name": "repo",
        "scripts": {"prepare": {8: "husky install", 9: "husky"}[version]},
        "devDependencies": {"husky": "file:husky.tgz"},
        "lint-staged": {"*.txt": "sed -i s/untidy/tidy/"},
    }
    (tarball,) = INSTALLED.glob(f"husky/husky-{version}.*.tgz")
    me.write(".npmrc", "offline=true\naudit=false\nfund=false\nupdate-notifier=false\n")
    me.begin(
        {
            "package.json": json.dumps(package),
            "husky.tgz": tarball.read_bytes(),
            ".gitignore": "node_modules\n",
            ".husky/pre-commit": hook,
            ".env.example": "CACHE_PASSWORD=null\n",
        }
    )
    me.prepare("""
        npm install --package-lock-only --ignore-scripts
        git add -A; git commit -qm Lock; git push -q
    """)


@pytest.mark.parametrize("version", [8, 9])
@twice
def test_husky_installed_inside_runs_only_inside(me, version):
    begin_with_husky(me, version, "! git grep --cached -q FORBIDDEN README\n")
    me.differs_on_purpose(
        r"file src/repo/\.husky/_/", r"setting src/repo core\.hookspath"
    )
    me.inside("npm ci >&2; echo FORBIDDEN >README; git commit -am Bad", status=1)
    me.inside("git commit -am Bad", status=1)
    me.inside("echo fine >README; git add -A; git commit -m Good")
    assert ("hooksPath" in (me.project / ".git/config").read_text()) != me.is_jailed


@pytest.mark.parametrize("version", [8, 9])
@twice
def test_husky_installed_outside_runs_lint_staged_inside(me, version):
    begin_with_husky(me, version, "lint-staged\n")
    me.outside("npm ci >&2")
    me.inside("npm ci >&2")
    # With a file partly staged, lint-staged uses the stash.
    run = me.inside("""
        (echo untidy; seq 9) >notes.txt; git add notes.txt; echo later >>notes.txt
        git commit -m Notes; git show HEAD:notes.txt
    """)
    assert "\ntidy\n" in run.stdout


def begin_with_lfs(me):
    me.begin()
    me.prepare("git lfs install --skip-repo")


@pytest.mark.parametrize("runs", [1, 2])
@twice
def test_the_first_lfs_file_is_uploaded(me, runs):
    begin_with_lfs(me)
    steps = [FIRST_LFS_FILE, "git push >&2"]
    for script in steps if runs == 2 else ["; ".join(steps)]:
        me.inside(script)
    assert len(list(forge.LFS_STORE.iterdir())) == 1


@twice
def test_the_exit_says_how_to_push_a_first_lfs_file_from_outside(me):
    begin_with_lfs(me)
    # The hook that uploads stays in the jail, like any other.
    said = me.inside(FIRST_LFS_FILE).stderr
    assert ("git lfs install" in said) == me.is_jailed
    me.outside("git lfs install; git push >&2")
    assert len(list(forge.LFS_STORE.iterdir())) == 1


@twice
def test_a_pull_downloads_lfs_files(me):
    begin_with_lfs(me)
    me.outside(f"{FIRST_LFS_FILE}; git push >&2; git reset --hard HEAD~")
    shutil.rmtree(me.project / ".git/lfs/objects")
    assert me.inside("git pull >&2; tail -1 data.bin").stdout == "1000\n"
