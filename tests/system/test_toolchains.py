"""Toolchains in the home work as outside, read-only, and with no configuration."""

import shutil
import subprocess
from pathlib import Path

import pytest
from mocks.services import serve_registries
from package_managers import on_path
from world import HOME, INSTALLED

CLIENTS = INSTALLED / "clients"


def assert_same_on_both_sides(world, script: str, expected: str, options=""):
    def outside():
        return world.host("bash", "-ec", script).stdout.strip()

    results = [outside(), world.output(options, script), outside()]
    assert results == [expected] * 3


def test_cargo_under_rustup(world):
    compiler = Path(
        subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    )
    world.place(".rustup/toolchains/own", compiler)
    world.write(".rustup/settings.toml", 'version = "12"\ndefault_toolchain = "own"\n')
    for name in ("cargo", "rustc", "rustdoc"):
        world.place(f".cargo/bin/{name}", Path(shutil.which("rustup")))
    world.write(".cargo/credentials.toml", "[registry]\ntoken = 'x'\n")
    on_path(world, HOME / ".cargo/bin")
    world.host("cargo", "init", "--lib")
    world.host("cargo", "test")

    # Nothing is compiled again.
    assert_same_on_both_sides(
        world, "cargo test 2>&1 | grep -o -e Compiling -e '1 passed'", "1 passed"
    )
    world.sh(
        "",
        "cargo clean; cargo test; test ! -e ~/.cargo/credentials.toml; ! touch ~/.rustup/new",
    )


def test_a_cache_that_a_variable_moved_is_private_at_the_same_path(world):
    shared = Path("/home/shared")
    world.scratch(shared)
    world.write(shared / "cargo/credentials.toml", "")
    world.write(shared / "cargo/bin/tool", "#!/bin/sh\necho tool", mode=0o755)
    world.environment["CARGO_HOME"] = str(shared / "cargo")
    on_path(world, shared / "cargo/bin")

    world.sh("", "mkdir $CARGO_HOME/registry")

    assert world.output("", "tool; ls $CARGO_HOME").split() == [
        "tool",
        "bin",
        "registry",
    ]
    assert not (shared / "cargo/registry").exists()


def test_npm_under_nvm(world, internet):
    serve_registries(internet, "mirror.example")
    world.write(".nvm/nvm.sh", "")
    on_path(world, world.place(".nvm/versions/node/v22", INSTALLED / "node") / "bin")
    world.write(".npmrc", "registry=https://mirror.example/\naudit=false\n")
    world.write(
        "project/package.json",
        '{"scripts": {"test": "node -r walrus -e 0"}, "dependencies": {"walrus": "1"}}',
    )
    world.host("npm", "install")

    assert_same_on_both_sides(
        world,
        "npm install | grep -o 'up to date'; npm test --silent",
        "up to date\ntusks",
        "-p node",
    )


def test_pnpm_never_reinstalls(world, internet):
    serve_registries(internet, "mirror.example")
    world.write(".npmrc", "registry=https://mirror.example/\nupdate-notifier=false\n")
    world.write("project/package.json", '{"dependencies": {"walrus": "1"}}')
    world.host("pnpm", "install")

    assert_same_on_both_sides(
        world,
        "pnpm install | grep -o 'Already up to date'",
        "Already up to date",
        "-p node",
    )
    assert not (world.project / ".pnpm-store").exists()


def test_a_venv_with_pytest(world):
    world.write("project/test_one.py", "def test_one(): pass\n")
    world.environment["VIRTUAL_ENV"] = str(
        world.place("venvs/one", INSTALLED / "pytest")
    )
    assert_same_on_both_sides(
        world, "$VIRTUAL_ENV/bin/python -m pytest -q | grep -o '1 passed'", "1 passed"
    )


def test_micromamba_activates_the_hosts_environment_and_creates_its_own(world):
    world.environment["MAMBA_EXE"] = str(
        world.place("bin/micromamba", Path(shutil.which("micromamba")).resolve())
    )
    world.environment["MAMBA_ROOT_PREFIX"] = str(HOME / "micromamba")
    world.place("micromamba/envs/science", INSTALLED / "python")
    script = """
        micromamba activate science; python -c 'import sys; print(sys.prefix)'
        micromamba create -qy --offline -n own; micromamba activate own; touch $CONDA_PREFIX/file && echo made
    """

    assert world.jail("bash", "-ic", script).stdout.split() == [
        f"{HOME}/micromamba/envs/science",
        "made",
    ]
    assert world.jail(
        "bash", "-ic", "micromamba activate own; ls $CONDA_PREFIX/file"
    ).stdout
    assert not list(HOME.glob("[.m][ci]*/envs/own"))


def test_module_load(world):
    site = Path("/home/site")
    world.scratch(site)
    world.write(
        site / "stack/software/walrus/bin/walrus", "#!/bin/sh\necho tusks", mode=0o755
    )
    world.write(
        site / "stack/modules/all/walrus/1.lua",
        f'prepend_path("PATH", "{site}/stack/software/walrus/bin")',
    )
    world.write(site / "stack/private", "")
    script = f"""
        export MODULEPATH={site}/stack/modules/all; . {CLIENTS}/lmod/lmod/init/bash
        "$@" bash -c 'module load walrus; walrus; ls {site}/stack'
    """
    jailed = world.host(
        "bash", "-c", script, "bash", "/home/common/agent-sandbox"
    ).stdout
    assert jailed.split() == ["tusks", "modules", "software"]


def test_gcc_with_gdb(world):
    world.write("project/a.c", "int main(void) { int answer = 42;\nreturn answer; }")
    script = "gcc -g a.c; gdb -q -batch -ex 'break 2' -ex run -ex 'print answer' a.out | tail -1"
    assert_same_on_both_sides(world, script, "$1 = 42")


def test_java(world):
    world.environment["JAVA_HOME"] = str(world.place("jdk", CLIENTS) / "lib/jvm")
    on_path(world, HOME / "jdk/bin")
    world.write(
        "project/A.java",
        'class A { public static void main(String[] a) { System.out.println(System.getProperty("user.home")); } }',
    )
    assert_same_on_both_sides(world, "javac A.java; java A", str(HOME))


@pytest.mark.parametrize(
    "variable",
    [
        "PATH",
        "MODULEPATH",
        "CONDA_PREFIX",
        "VIRTUAL_ENV",
        "LD_LIBRARY_PATH",
        "JAVA_HOME",
    ],
)
def test_a_variable_exposes_neither_the_home_nor_a_share(world, variable):
    world.scratch(Path("/home/share"))
    files = [
        world.write(path, "")
        for path in ("notes", "/home/share/data", "/home/share/tester/data")
    ]
    for directory in (HOME, "/home", "/home/share", "/home/share/tester"):
        world.environment[variable] = (
            f"{directory}:/usr/bin" if variable == "PATH" else str(directory)
        )
        assert (
            world.output("", f"ls {' '.join(map(str, files))} 2>/dev/null || true")
            == ""
        )


def test_models_and_browsers_are_readable_and_more_can_be_fetched(world):
    world.write(".cache/huggingface/hub/models--one/weights", "model")
    world.write(".cache/huggingface/token", "x")
    world.write(".cache/ms-playwright/chromium-1/chrome", "browser")
    script = """
        cd ~/.cache; cat huggingface/hub/models--one/weights ms-playwright/chromium-1/chrome
        mkdir huggingface/hub/models--two; test ! -e huggingface/token; ! touch ms-playwright/chromium-1/new
    """
    assert world.output("", script) == "modelbrowser"


def test_a_settings_copy_follows_the_host_and_keeps_edits_made_inside(world):
    for text in ("fund=false", "fund=true"):
        world.write(".npmrc", text)
        assert world.output("", "cat ~/.npmrc") == text
    world.sh("", "echo own=1 >~/.npmrc")
    world.write(".npmrc", "fund=false")
    result = world.sh("", "cat ~/.npmrc ~/.npmrc.from-host")
    assert (
        result.stdout.split() == ["own=1", "fund=false"]
        and ".npmrc.from-host" in result.stderr
    )


@pytest.mark.parametrize("options", ["", "--nested"])
def test_headless_chromium(world, options):
    own_sandbox = "" if options else "--no-sandbox"
    page = "data:text/html,<script>document.write(6*7)</script>"
    assert "42" in world.output(
        options, f"chromium --headless {own_sandbox} --dump-dom '{page}'"
    )


def test_bubblewrap_needs_nested(world):
    script = "bwrap --unshare-all --ro-bind / / --dev /dev echo inner"
    assert world.sh("", script, check=False).returncode != 0
    assert world.output("--nested", script) == "inner"
    assert "gives up Landlock" in world.jail("explain", "--nested").stdout
