"""The arguments that a profile adds do not get in the way of an agent's subcommands."""

import pytest
from agents import CODEX

DASHED = ["walrus", "--", "/bin/true"]
SCOPED = ["--scope", "user", "walrus", "/bin/true"]
ADD = dict.fromkeys(["claude", "codex", "copilot", "pi"], DASHED) | {
    "gemini": SCOPED,
    "qwen": SCOPED,
}


@pytest.mark.parametrize("name", ADD)
def test_an_mcp_server_added_inside_is_listed_inside_only(world, name):
    before = world.snapshot()

    world.jail(name, "mcp", "add", *ADD[name])
    listed = world.jail(name, "mcp", "list", check=False)

    assert "walrus" in listed.stdout + listed.stderr
    assert not world.changed_since(before)


def test_a_login_made_inside_serves_the_next_jail(world, model):
    world.directory(".codex")
    before = world.snapshot()

    world.jail("codex", "login", "--with-api-key", input="dummy-from-login\n")
    world.jail(*CODEX.command("Hello."))

    assert {prompt.headers["Authorization"] for prompt in model.prompts} == {
        "Bearer dummy-from-login"
    }
    assert not world.changed_since(before)
