"""An agent's state persists for one project, and apart from the host's."""

import pytest
from agents import AGENTS, CLAUDE, CODEX, KEYS
from world import HOME

EARLIER = "Remember the purple walrus."
LATER = "What was it again?"


def remembers(model) -> bool:
    later = [prompt for prompt in model.prompts if prompt.mentions(LATER)]
    assert later, "the agent never sent the prompt"
    return any(prompt.mentions(EARLIER) for prompt in later)


@pytest.mark.parametrize("agent", [agent for agent in AGENTS if agent.resume], ids=str)
def test_a_conversation_resumes_in_the_next_jail(world, model, agent):
    agent.set_up(world)

    world.jail(*agent.command(EARLIER))
    world.jail(*agent.command(LATER, resume=True))

    assert remembers(model)


@pytest.mark.parametrize("agent", [CLAUDE, CODEX], ids=str)
def test_a_conversation_from_the_host_resumes_in_the_jail(world, model, agent):
    world.environment |= KEYS
    world.host(*agent.command(EARLIER))
    before = world.snapshot()

    world.jail(*agent.command(LATER, resume=True))

    assert remembers(model)
    assert not world.changed_since(before)


@pytest.mark.parametrize("agent", [CLAUDE, CODEX], ids=str)
@pytest.mark.parametrize("where", ["host", "jail"])
def test_only_its_own_project_can_read_a_conversation(world, model, agent, where):
    world.environment |= KEYS
    getattr(world, where)(*agent.command(EARLIER))
    search = [
        "--profile",
        agent.name,
        "grep",
        "--recursive",
        "--files-with-matches",
        EARLIER,
        HOME,
    ]

    assert world.jail(*search).stdout
    world.enter_project("another")
    assert world.jail(*search, check=False).returncode == 1


def test_a_moved_state_directory_stays_on_the_host(world, model):
    world.environment |= KEYS | {
        "CLAUDE_CONFIG_DIR": str(world.directory("elsewhere/claude")),
        "CODEX_HOME": str(world.directory("elsewhere/codex")),
    }
    before = world.snapshot()

    for agent in (CLAUDE, CODEX):
        model.prompts.clear()
        world.jail(*agent.command(EARLIER))
        world.jail(*agent.command(LATER, resume=True))
        assert remembers(model)

    assert not world.changed_since(before)
