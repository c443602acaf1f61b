"""Software, storage and groups as clusters lay them out."""

import json
import os
import shutil
from pathlib import Path

import pytest
from world import HOME, INSTALLED, LAUNCHER, STATE, UID

SHARE = Path("/home/share")
SCRATCH = SHARE / "scratch/tester"
LAB = 5000


@pytest.fixture(autouse=True)
def share(world):
    world.scratch(SHARE)
    world.directory(SCRATCH)


def outside(world, script: str) -> str:
    return world.host("bash", "-ec", script).stdout.strip()


def readable(world, options: str, paths) -> list[Path]:
    script = 'for path; do if [ -e "$path" ]; then echo "$path"; fi; done'
    found = world.jail(*options.split(), "sh", "-c", script, "sh", *paths).stdout
    return list(map(Path, found.split()))


def test_a_link_from_the_home_leads_to_granted_storage_or_nowhere(world):
    world.link(SHARE / "alias", "scratch")
    world.link("scratch", SHARE / "alias/tester")
    world.link(".work", world.directory(SCRATCH / "work"))
    world.link(".cache", world.directory(SHARE / "cache"))
    world.write(SHARE / "cache/ms-playwright/one/browser", "")

    result = world.sh("", "mkdir ~/.cache/pip; mkdir -p ~/scratch/out", check=False)
    assert result.returncode == 1 and f"--write {SHARE}/" in result.stderr
    assert not list(STATE.rglob("out")) and list(STATE.rglob("pip"))

    world.sh(f"-w {SCRATCH}", "mkdir -p ~/scratch/out ~/.work/out")
    assert (SCRATCH / "out").is_dir() and (SCRATCH / "work/out").is_dir()
    assert not (SHARE / "cache/pip").exists()


def test_a_tools_link_does_not_outlast_its_grant(world):
    world.link(".cache", world.directory(SCRATCH / "cache"))
    settings = world.write("dotfiles/vimrc", "")
    world.link(".vimrc", settings)
    script = "mkdir ~/.cache/{}; echo jailed >>~/.vimrc"
    world.sh(f"-w {SCRATCH} -w {settings.parent}", script.format("granted"))
    world.sh("", script.format("unseen"))
    world.sh(f"-r {SCRATCH}", script.format("read-only"))
    assert os.listdir(SCRATCH / "cache") == ["granted"] and not settings.read_text()


def test_conda_keeps_its_environments_where_the_settings_say(world):
    mamba = world.place("bin/micromamba", Path(shutil.which("micromamba")).resolve())
    world.environment |= {"MAMBA_EXE": str(mamba), "STORE": str(SCRATCH)}
    world.write(
        ".condarc",
        f"envs_dirs:\n  - $STORE/envs\npkgs_dirs: [{SCRATCH}/pkgs]\nanaconda_token: SECRET\n",
    )
    create = "$MAMBA_EXE create -qy --offline -n"
    activate = ". ~/.bashrc; micromamba activate bio; echo $CONDA_PREFIX"
    outside(world, f"{create} bio")
    private = world.write(SCRATCH / "other/conda-meta/history", "")

    script = f"{activate}; ! touch $CONDA_PREFIX/new; {create} own"
    assert world.output("", script) == f"{SCRATCH}/envs/bio"
    script = f"{activate}; {create} new; ln -s ../other $STORE/envs/planted"
    assert world.output(f"-w {SCRATCH}", script) == f"{SCRATCH}/envs/bio"
    assert sorted(path.name for path in SCRATCH.glob("envs/[!.]*")) == [
        "bio",
        "new",
        "planted",
    ]
    assert not readable(world, "", [private]) and not world.leaks("SECRET")


def test_r_gets_its_mirror_and_libraries_and_no_key(world):
    world.write(
        ".Rprofile",
        f"""
        Sys.setenv(DATABASE = "SECRET")
        local({{ r <- getOption("repos"); r["CRAN"] <- "https://me:SECRET@mirror.example/cran"; options(repos = r) }})
        .libPaths(c("{SCRATCH}/library", .libPaths()))
        """,
    )
    world.write(".Renviron", f"DATABASE=SECRET\nRENV_PATHS_CACHE={SCRATCH}/renv\n")
    shown = [
        world.write(SCRATCH / "library/one/DESCRIPTION", ""),
        world.write(SCRATCH / "renv/v5/two/DESCRIPTION", ""),
        world.write(".cache/R/renv/cache/v5/three/DESCRIPTION", ""),
    ]
    world.directory("project/renv")

    assert readable(world, "", [*shown, world.write(SCRATCH / "data", "")]) == shown
    text = world.output(
        "", "cat ~/.Rprofile ~/.Renviron; env; ! touch " + str(shown[1])
    )
    assert 'options(repos = c("CRAN" = "https://mirror.example/cran"))' in text
    assert "RENV_PATHS_CACHE" in text and "RENV_CONFIG_CACHE_SYMLINKS=FALSE" in text
    assert not world.leaks("SECRET")
    assert "CACHE_SYMLINKS" not in world.output(f"-w {SCRATCH}", "env")


def test_a_library_with_rs_placeholders_shows_nothing_beside_it(world):
    world.write(".Renviron", f"R_LIBS_USER=~/R/%p-own/%v:{SCRATCH}/lab/%V\n")
    shown = [
        world.write("R/x86_64-pc-linux-gnu-own/4.4/one/DESCRIPTION", ""),
        world.write(SCRATCH / "lab/4.4.1/two/DESCRIPTION", ""),
    ]
    absent = [world.write("R/study/data", ""), world.write(SCRATCH / "lab/a.csv", "")]
    assert readable(world, "", shown + absent) == shown


def test_julia_finds_developed_packages_and_a_depot_on_scratch(world):
    world.environment["JULIA_DEPOT_PATH"] = f"{SCRATCH}/depot:"
    shown = [
        world.write(".julia/dev/One/Project.toml", ""),
        world.write(SCRATCH / "depot/packages/Two/abc/Project.toml", ""),
    ]
    absent = [
        world.write(f".julia/{path}", "")
        for path in ("dev/One/.git/config", "dev/One/.env", "dev/notes/file")
    ]
    assert readable(world, "", shown + absent) == shown
    world.sh("", f"mkdir {SCRATCH}/depot/compiled; ! touch ~/.julia/dev/One/new")
    assert not (SCRATCH / "depot/compiled").exists()


def program(world, path: Path):
    return world.write(path, f"#!/bin/sh\necho {path.name}", mode=0o755)


def test_a_modules_software_is_found_in_any_prefix(world):
    tree = SHARE / "site/mods"
    for name, (place, file, text) in {
        "a": ("site/a/1.0/bin", "1.0.lua", f'prepend_path("PATH", "{SHARE}/site/a/1.0/bin")'),
        "b": ("far/b-2.1", "2.1", f"#%Module\nset top {SHARE}/far/b-2.1\nprepend-path PATH $top"),
        "c": ("site/built/c/3/bin", "3.lua", 'prepend_path("PATH", myFileName():gsub("mods/c/3.lua", "built/c/3") .. "/bin")'),
        "d": ("far/tools/bin", "1.lua", f'append_path("PATH", pathJoin("{SHARE}/far", "tools", "bin"))'),
    }.items():  # fmt: skip
        program(world, SHARE / place / name)
        world.write(tree / name / file, text)
    inner = SHARE / "far/by-compiler"
    world.write(tree / "compiler/1.lua", f'prepend_path("MODULEPATH", "{inner}")')
    world.write(inner / "e/5.lua", f'prepend_path("PATH", "{SHARE}/far/e/5/bin")')
    program(world, SHARE / "far/e/5/bin/e")
    world.write(inner / "e/6.lua", "")
    world.link(inner / "e/default", "5.lua")
    data = world.write(SHARE / "site/a/1.0/etc/data", "data")

    start = f"export MODULEPATH={tree}; . {INSTALLED}/clients/lmod/lmod/init/bash"
    # One is loaded before the jail starts.
    start += "; module load a"
    script = f"module load b c d compiler e; a; b; c; d; e; cat {data}"
    native = outside(world, f"{start}; {script}")
    jailed = outside(world, f"{start}; {LAUNCHER} bash -ec '{script}; ! touch {data}'")
    assert native.split() == jailed.split() == [*"abcde", "data"]


def test_a_modulefile_shows_no_home_project_or_file_system(world):
    tree, planted = SHARE / "site/mods", SHARE / "earlier/mods"
    world.environment["MODULEPATH"] = f"{tree}:{planted}"
    colleague = Path("/home/colleague")
    world.scratch(colleague)
    world.scratch(world.directory(SHARE / "lab") / "1")
    world.directory(SHARE / "checkout/.git")
    named = [HOME, colleague, SHARE, SHARE / "lab", SHARE / "lab/1", SHARE / "checkout"]
    absent = [
        world.write(top / "notes", "", mode=0o755) for top in named[:3] + named[4:]
    ]
    absent += [world.write(SHARE / "lab/notes", "")]
    absent += [world.write(top / "share/notes", "") for top in (colleague, named[-1])]
    for top in (colleague, named[-1]):
        program(world, top / "bin/tool")
    lines = (
        f'setenv("DATA", "{top}")\nprepend_path("PATH", "{top}:{top}/bin")\nprepend_path("PYTHONPATH", "{top}")\n'
        for top in named
    )
    world.write(tree / "lab/1.lua", "".join(lines))
    world.write(planted / "own/1.lua", f'setenv("TOP", "{SHARE}/own/1")')
    own = world.write(SHARE / "own/1/own.jar", "")
    world.write(tree / "cohort/2.lua", f'setenv("COHORT", "{SHARE}/cohort/2")')
    absent += [world.write(SHARE / "cohort/2/patients.csv", "")]

    assert readable(world, "", [own, *absent]) == [own]
    world.sh(f"-w {planted.parent}", "true")
    assert readable(world, "", [own]) == []


@pytest.mark.parametrize("variable", ["PATH", "LD_LIBRARY_PATH", "MODULEPATH"])
def test_a_variable_shows_no_whole_file_system(world, variable):
    world.scratch(SHARE / "mounted")
    files = [world.write(SHARE / name / "file", "") for name in ("plain", "mounted")]
    world.environment[variable] = f"{SHARE}/plain:{SHARE}/mounted:/usr/bin"
    assert readable(world, "", files) == files[:1]


@pytest.fixture
def in_lab(world):
    groups = Path("/etc/group")
    before = groups.read_text()
    world.callback(groups.write_text, before)
    groups.write_text(f"{before}lab:x:{LAB}:tester,colleague\nother:x:5001:colleague\n")
    world.as_user = ["setpriv", f"--reuid={UID}", f"--regid={UID}", f"--groups={LAB}"]


def test_the_users_groups_have_names_and_a_failure_over_one_has_a_hint(world, in_lab):
    assert world.output("", "id -Gn tester") == outside(world, "id -Gn tester")
    assert world.output("", "getent group lab other || true") == f"lab:x:{LAB}:tester"
    outside(world, "touch file; setfacl -m g:lab:r file")
    steps = ["cp -p file copy", "chgrp lab file", "setfacl -m g:lab:rw file"]
    for step in steps:
        result = world.sh("", step, check=False)
        assert result.returncode == 1 and "`newgrp " in result.stderr
    assert (
        world.sh("", "cp file plain; cp -p plain again; chgrp tester plain").stderr
        == ""
    )

    # That is what the hint says to do.
    world.as_user = ["setpriv", f"--reuid={UID}", f"--regid={LAB}", f"--groups={UID}"]
    outside(world, "chgrp lab copy")
    world.sh("", "; ".join(reversed(steps)))
    assert (world.project / "file").stat().st_gid == LAB


@pytest.mark.parametrize(
    ("mode", "git_owner", "is_found"),
    [(0o2775, 4300, True), (0o1777, 4300, False), (0o2775, 4301, False)],
)
def test_a_colleagues_repository_is_the_project(
    world, in_lab, mode, git_owner, is_found
):
    top = SHARE / "theirs"
    world.project = world.directory(top / "sub")
    os.chown(world.directory(top / ".git"), git_owner, LAB)
    os.chown(top, 4300, LAB)
    top.chmod(mode)
    summary = json.loads(world.jail("explain", "--json").stdout)
    assert summary["project"] == str(top if is_found else top / "sub")


def test_a_site_default_does_not_stop_a_user_who_lacks_the_path(world):
    world.site(f"""
        files.write = ["{SHARE}/scratch/$USER", "$NO_SUCH_STORE"]
        files.hide = "{SHARE}/scratch/$USER/private"
    """)
    world.sh("", f"touch {SCRATCH}/file")
    assert (SCRATCH / "file").exists()
    shutil.rmtree(SCRATCH)
    assert not readable(world, "", [SCRATCH])
    world.site(f'files.write = {{ path = "{SCRATCH}", optional = false }}')
    assert "does not exist" in world.refusal("true")
