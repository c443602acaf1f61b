"""An agent starts however it was installed. Each layout is rebuilt from the real programs."""

from pathlib import Path

import pytest
from world import HOME, INSTALLED, SYSTEM_PATH, World

MODULES = INSTALLED / "npm/lib/node_modules"
CLAUDE = MODULES / "@anthropic-ai/claude-code/bin/claude.exe"
HOMEBREW = Path("/home/linuxbrew/.linuxbrew")


def node(world: World, prefix):
    world.place(f"{prefix}/bin/node", INSTALLED / "node/bin/node")
    # This build of Node is linked dynamically.
    for library in (INSTALLED / "node/lib").glob("*.so.*"):
        if library.name.count(".") == 2:
            world.place(f"{prefix}/lib/{library.name}", library)


def npm_package(world: World, prefix, package: str, command: str):
    world.place(f"{prefix}/lib/node_modules/{package}", MODULES / package)
    world.link(f"{prefix}/bin/{command}", (INSTALLED / "npm/bin" / command).readlink())


def aider_environment(world: World, path: str, interpreter: str):
    python = world.place(interpreter, INSTALLED / "python") / "bin/python3"
    world.host(python, "-m", "venv", "--without-pip", HOME / path)
    packages = "lib/python3.12/site-packages"
    world.place(f"{path}/{packages}", INSTALLED / "aider" / packages)
    script = f"#!{HOME}/{path}/bin/python\nfrom aider.main import main\nmain()\n"
    world.link(".local/bin/aider", world.write(f"{path}/bin/aider", script, mode=0o755))


def nvm(world):
    prefix = ".nvm/versions/node/v22.0.0"
    node(world, prefix)
    npm_package(world, prefix, "@openai/codex", "codex")
    return "codex", [f"{prefix}/bin"]


def npm_prefix(world):
    node(world, "tools/node")
    npm_package(world, ".npm-global", "@earendil-works/pi-coding-agent", "pi")
    return "pi", [".npm-global/bin", "tools/node/bin"]


def native_claude(world):
    world.link(
        ".local/bin/claude", world.place(".local/share/claude/versions/2.1.0", CLAUDE)
    )
    return "claude", [".local/bin"]


def claude_within_its_state(world):
    program = world.place(".claude/local/node_modules/.bin/claude", CLAUDE)
    world.write(".claude/local/claude", f'#!/bin/sh\nexec {program} "$@"\n', mode=0o755)
    return "claude", [".claude/local"]


def native_codex(world):
    (vendored,) = (MODULES / "@openai/codex").glob("node_modules/@openai/*/vendor/*")
    standalone = HOME / ".codex/packages/standalone"
    world.link(standalone / "current", world.place(standalone / "releases/1", vendored))
    world.link(".local/bin/codex", standalone / "current/bin/codex")
    return "codex", [".local/bin"]


def native_opencode(world):
    world.place(".opencode/bin/opencode", MODULES / "opencode-ai/bin/opencode.exe")
    return "opencode", [".opencode/bin"]


def uv(world):
    aider_environment(
        world, ".local/share/uv/tools/aider-chat", ".local/share/uv/python/cpython"
    )
    return "aider", [".local/bin"]


def pipx(world):
    aider_environment(
        world, ".local/share/pipx/venvs/aider-chat", ".pyenv/versions/3.12.0"
    )
    return "aider", [".local/bin"]


def homebrew(world):
    world.scratch(HOMEBREW.parent)
    node(world, HOMEBREW / "Cellar/node/22")
    world.link(HOMEBREW / "bin/node", "../Cellar/node/22/bin/node")
    npm_package(
        world, HOMEBREW / "Cellar/gemini-cli/1/libexec", "@google/gemini-cli", "gemini"
    )
    world.link(HOMEBREW / "bin/gemini", "../Cellar/gemini-cli/1/libexec/bin/gemini")
    return "gemini", [HOMEBREW / "bin"]


LAYOUTS = [
    nvm,
    npm_prefix,
    native_claude,
    claude_within_its_state,
    native_codex,
    native_opencode,
    uv,
    pipx,
    homebrew,
]


@pytest.mark.usefixtures("internet")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_agent_starts_as_it_does_outside(world, layout):
    command, directories = layout(world)
    path = [str(HOME / directory) for directory in directories]
    world.environment["PATH"] = ":".join([*path, SYSTEM_PATH])

    inside = world.jail(command, "--version").stdout

    assert inside
    assert inside == world.host(command, "--version").stdout
