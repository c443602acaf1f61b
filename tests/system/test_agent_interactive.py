"""The full-screen interfaces work, and a project trusted on the host is not asked about again."""

import json

from agents import NOTE
from terminal import Terminal
from world import LAUNCHER


def converse(world, model, name: str, ready: str):
    model.command = "touch made-inside"
    terminal = Terminal(world, f"{LAUNCHER} {name}")

    terminal.wait_for(ready)
    terminal.enter("Make the file.", until=model.answer)
    terminal.enter("/exit", until="ended with 0.")

    assert (world.project / "made-inside").exists()
    assert any(prompt.mentions(NOTE) for prompt in model.prompts)
    assert "the network refused" not in terminal.screen()


def test_claude(world, model):
    world.environment["ANTHROPIC_AUTH_TOKEN"] = "dummy"
    projects = {str(world.project): {"hasTrustDialogAccepted": True}}
    world.write(
        ".claude.json",
        json.dumps({"hasCompletedOnboarding": True, "projects": projects}),
    )

    converse(world, model, "claude", ready="shift+tab to cycle")


def test_codex(world, model):
    world.write(
        ".codex/config.toml", f'[projects."{world.project}"]\ntrust_level = "trusted"\n'
    )
    world.jail("codex", "login", "--with-api-key", input="dummy\n")

    converse(world, model, "codex", ready="default · ~/project")
