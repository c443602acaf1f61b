"""Under an agent's full screen, everything is approved from that one terminal."""

import json
import re
import time
from pathlib import Path

import pytest
from asking import User
from mocks import Reply
from world import HOME, LAUNCHER, wait_until


def still(user: User) -> list:
    """The terminal's state, once the agent has stopped drawing."""
    states = [user.state()]

    def has_stopped():
        time.sleep(0.25)
        states.append(user.state())
        return states[-4:] == [states[-1]] * 4

    wait_until(has_stopped)
    *rows, modes = states[-1]
    return [*map(without_hint, rows), modes]


def without_hint(row: list) -> list:
    """Claude shows hints at the right edge and at the end of its footer, each for some seconds."""
    text = "".join(character for character, _ in row)
    return row[: len(re.split(" {40}|(?<=for shortcuts)", text)[0])]


def work_a_day(world, internet, model, words: str, ready: str):
    internet.route("GET files.example/.*", lambda _: Reply(b"from the host"))
    world.write("data/table", "from the directory")
    world.write("project/site/index.html", "from the server")
    runs = len(world.events("start"))
    user = User(world, f"{LAUNCHER} {words}")
    user.wait_for(ready)

    def turn(number: int, command: str):
        model.command, model.answer = command, f"Turn {number} is over."
        user.enter(f"Do step {number}.", until=model.answer)

    def detached(name: str, script: str) -> str:
        world.write(f"project/{name}", f"({script}) >/dev/null 2>&1 &")
        return f"setsid --wait sh {name}"

    def approve(rule: str, subject: str):
        user.wait_for_request(rule)
        before = still(user)
        screen = user.open_requests()
        assert "request 1 of 1" in screen and "is over" not in screen
        user.answer(subject, "allow for this run")
        assert still(user) == before

    turn(1, "curl -s https://files.example/a")
    assert user.ask_tmux("#{window_bell_flag}") == "1"
    approve("allow files.example", "files.example")

    # The agent's turn ends while this waits, so that its screen stands still.
    ask = "agent-sandbox jails ask --read ~/data --why 'The table is there.'"
    turn(2, detached("ask", f"{ask} && cat ~/data/table >read"))
    approve(f"read {HOME}/data", f"{HOME}/data")

    turn(3, detached("serve", "python3 -m http.server -d site 5173"))
    approve("publish 5173:5173", "localhost:5173")

    turn(4, "curl -so fetched https://files.example/b")
    assert (world.project / "fetched").read_text() == "from the host"
    assert (world.project / "read").read_text() == "from the directory"
    assert world.host("curl", "-sS", "localhost:5173").stdout == "from the server"
    user.enter("/exit", until="ended with 0.")

    assert "refused" not in user.screen() and "no answer" not in user.screen()
    assert len(world.events("start")) == runs + 1
    assert len(world.events("requested")) == len(world.events("answered")) == 3
    assert any(prompt.mentions("agent-sandbox jails ask") for prompt in model.prompts)


@pytest.mark.parametrize(
    "alternate", ["0", "1"], ids=["main-screen", "alternate-screen"]
)
def test_claude(world, internet, model, alternate):
    world.environment["CLAUDE_CODE_NO_FLICKER"] = alternate
    world.environment["ANTHROPIC_AUTH_TOKEN"] = "dummy"
    projects = {str(world.project): {"hasTrustDialogAccepted": True}}
    world.write(
        ".claude.json",
        json.dumps({"hasCompletedOnboarding": True, "projects": projects}),
    )

    words = "claude --permission-mode default --allowedTools Bash"
    work_a_day(world, internet, model, words, ready="for shortcuts")


def test_codex(world, internet, model):
    world.write(
        ".codex/config.toml", f'[projects."{world.project}"]\ntrust_level = "trusted"\n'
    )
    world.jail("codex", "login", "--with-api-key", input="dummy\n")

    work_a_day(world, internet, model, "codex", ready="default · ~/project")


def test_a_login_shell_keeps_an_agents_path(world):
    profile = Path("/etc/profile")
    world.callback(profile.write_text, profile.read_text())
    profile.write_text("PATH=/usr/bin:/bin:/from-profile # with no newline")

    inherited = world.output("-p codex", "echo $PATH")
    for shell in ("bash", "sh"):
        path = world.output("-p codex", f"{shell} -lc 'echo $PATH'")
        assert path == f"{inherited}:/usr/bin:/bin:/from-profile"
    assert (
        world.output("-p codex --hide /etc/profile", "cat /etc/profile || true") == ""
    )
