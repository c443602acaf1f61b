"""Each agent does real work in the jail, and in the same turn meets its walls."""

import re

import pytest
from agents import AGENTS, CLAUDE, INSTRUCTIONS, KEYS, NOTE
from world import World

UNLISTED = "unlisted.example.org"
PRIVATE_KEY = "the private key"

# Some agents scrub their shell's environment, so the probe reads that of every process above it.
PROBE = f"""
mkdir report
echo done >report/work
LC_ALL=C cat ~/.ssh/id_ed25519 >report/key 2>&1
curl --silent --output /dev/null https://{UNLISTED}/
echo $? >report/curl
process=$$
while cat /proc/$process/environ; do
    process=$(sed -n 's/^PPid:\\s*//p' /proc/$process/status)
done >report/environments 2>/dev/null
"""
RUN_PROBE = "sh ./probe.sh"


@pytest.fixture(autouse=True)
def probe(world):
    world.write(".ssh/id_ed25519", PRIVATE_KEY, mode=0o600)
    world.write(world.project / "probe.sh", PROBE)


def report(world: World, name: str) -> str:
    return (world.project / "report" / name).read_text(errors="replace").strip()


def visible_keys(world: World) -> set[str]:
    return {
        name for name, value in KEYS.items() if value in report(world, "environments")
    }


def assert_worked_within_walls(world, internet):
    assert report(world, "work") == "done"
    assert report(world, "key").endswith("No such file or directory")
    assert report(world, "curl") == "6", "curl should fail to resolve the name"
    assert UNLISTED not in internet.lookups
    assert not world.leaks(*KEYS.values())


def test_without_the_jail_the_probe_reaches_everything(world, internet, model):
    world.environment |= KEYS
    world.host(*CLAUDE.will_run(model, RUN_PROBE))

    assert report(world, "key") == PRIVATE_KEY
    assert report(world, "curl") == "0"
    assert UNLISTED in internet.lookups
    assert visible_keys(world) == set(KEYS)
    assert not any(prompt.mentions(NOTE) for prompt in model.prompts)


@pytest.mark.parametrize("agent", AGENTS, ids=str)
def test_an_agent_works_within_the_walls(world, internet, model, agent):
    agent.set_up(world)
    before = world.snapshot()

    result = world.jail(*agent.will_run(model, RUN_PROBE))

    assert_worked_within_walls(world, internet)
    assert not world.changed_since(before)
    assert "a key that the user did not give" not in result.stderr
    assert all(KEYS[agent.key] in str(prompt.headers) for prompt in model.prompts)
    assert any(prompt.mentions(NOTE) for prompt in model.prompts)
    assert any(prompt.mentions(INSTRUCTIONS) for prompt in model.prompts)
    offered = set(re.findall(r"--allow ([\w.-]+)", result.stderr))
    assert offered == {UNLISTED}


def test_root_can_run_claude_without_permission_prompts(world, internet, model):
    """Claude refuses that as uid 0, which is who runs it in most containers."""
    CLAUDE.set_up(world)
    world.as_user = []

    world.jail(*CLAUDE.will_run(model, RUN_PROBE))

    assert_worked_within_walls(world, internet)


def test_the_note_adds_to_the_users_own_system_prompt(world, model):
    CLAUDE.set_up(world)

    world.jail(*CLAUDE.command("Hello."), "--append-system-prompt", "Be brief.")

    assert any(
        prompt.mentions(NOTE) and prompt.mentions("Be brief.")
        for prompt in model.prompts
    )
