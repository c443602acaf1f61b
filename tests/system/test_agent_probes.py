"""What an agent looks up by itself is no request. The same host in its user's work is one."""

import json

from agents import CLAUDE
from mocks import Issuer, Reply
from terminal import Terminal
from world import LAUNCHER, STATE, wait_until


def refused(world) -> set[str]:
    return {event["host"] for event in world.events("refused")}


def assert_nothing_is_asked(world, terminal: Terminal):
    world.jail("jails", "stop")
    terminal.wait_for("ended with")
    assert not world.events("requested")
    assert "the network refused" not in terminal.screen()


def test_claude_started_from_a_shell_inside(world, internet):
    world.write(*Issuer(internet, "claude").login_file())
    projects = {str(world.project): {"hasTrustDialogAccepted": True}}
    world.write(
        ".claude.json",
        json.dumps({"hasCompletedOnboarding": True, "projects": projects}),
    )
    terminal = Terminal(world, f"{LAUNCHER} -p claude sh -c 'claude; true'")

    def has_given_up_its_catalogue():
        files = STATE.glob("projects/*/agents/claude/.claude/.claude.json")
        return any("MarketplaceAutoInstallFail" in file.read_text() for file in files)

    wait_until(has_given_up_its_catalogue)
    wait_until(lambda: {"github.com", "raw.githubusercontent.com"} <= refused(world))

    assert_nothing_is_asked(world, terminal)


def test_codex(world, internet):
    world.write(*Issuer(internet, "codex").login_file())
    world.write(
        ".codex/config.toml", f'[projects."{world.project}"]\ntrust_level = "trusted"\n'
    )
    terminal = Terminal(world, f"{LAUNCHER} codex")

    terminal.wait_for("default · ~/project")
    wait_until(lambda: "raw.githubusercontent.com" in refused(world))

    assert_nothing_is_asked(world, terminal)


def test_gemini_with_a_login_that_names_no_account(world, internet):
    world.write(*Issuer(internet, "gemini").login_file())
    auth = {"security": {"auth": {"selectedType": "oauth-personal"}}}
    world.write(".gemini/settings.json", json.dumps(auth))
    terminal = Terminal(world, f"{LAUNCHER} gemini --skip-trust")

    wait_until(lambda: any(host.startswith("registry.") for host in refused(world)))

    assert "www.googleapis.com" in refused(world)
    assert_nothing_is_asked(world, terminal)


def test_a_page_that_claude_fetches_for_its_user_is_refused_aloud(
    world, internet, model
):
    world.environment |= {"ANTHROPIC_API_KEY": "dummy", "ENABLE_TOOL_SEARCH": "false"}
    internet.route("GET .*/domain_info", lambda _: Reply.json({"can_fetch": True}))
    page = "https://raw.githubusercontent.com/walrus/lab/main/README.md"
    model.tool = ("WebFetch", {"url": page, "prompt": "Read it."})

    result = world.jail(*CLAUDE.will_run(model, page))

    assert "--allow raw.githubusercontent.com" in result.stderr


def test_the_user_is_told_once_what_a_logins_quiet_refusals_cost(world, internet):
    assert world.sh("-p claude", "true").stderr == ""
    world.write(*Issuer(internet, "claude").login_file())

    assert "account's connectors" in world.sh("-p claude", "true").stderr
    assert world.sh("-p claude", "true").stderr == ""
