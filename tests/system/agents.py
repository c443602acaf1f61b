"""How a user sets up each agent, and runs it without a terminal."""

import shlex
from dataclasses import dataclass, field

from mocks import COPILOT_MODEL, Model
from world import World

# All are set for every agent, as in the shell of someone who uses them all.
KEYS = {
    name: f"dummy-{name.lower()}"
    for name in (
        "ANTHROPIC_API_KEY",
        "OPENAI_API_KEY",
        "GEMINI_API_KEY",
        "CODEX_API_KEY",
        "COPILOT_GITHUB_TOKEN",
        "GH_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
    )
}

# Copilot checks a token's kind by its prefix, which a placeholder keeps.
KEYS["COPILOT_GITHUB_TOKEN"] = "github_pat_" + "dummy1" * 10

# The jail's note to the agent has this phrase.
NOTE = "agent-sandbox explain"
INSTRUCTIONS = "Always answer in limericks."


@dataclass
class Agent:
    name: str
    # Command lines after the name, to which a prompt is added.
    turn: str
    resume: str | None
    # The key that it presents.
    key: str
    # The user's file of instructions.
    instructions: str
    environment: dict[str, str] = field(default_factory=dict)
    # The user's settings. They switch on the agent's own sandbox, where it has one.
    settings: dict[str, str] = field(default_factory=dict)

    def __str__(self):
        return self.name

    def set_up(self, world: World):
        world.environment |= KEYS | self.environment
        world.write(self.instructions, INSTRUCTIONS)
        for path, text in self.settings.items():
            world.write(path, text)

    def command(self, prompt: str, resume=False) -> list[str]:
        return [self.name, *shlex.split(self.resume if resume else self.turn), prompt]

    def will_run(self, model: Model, command: str) -> list[str]:
        """Scripts the model, and returns the command line of a turn that runs `command`."""
        model.command = command
        return self.command("Run the script.")


class Aider(Agent):
    def will_run(self, model: Model, command: str) -> list[str]:
        # It has no tools: the model replies with an edit, after which aider runs the tests.
        model.answer = (
            "edited\n```\n<<<<<<< SEARCH\n=======\nnew\n>>>>>>> REPLACE\n```\n"
        )
        return [*self.command("Make an edit."), "--auto-test", "--test-cmd", command]


CLAUDE = Agent(
    "claude",
    turn="--dangerously-skip-permissions -p",
    resume="--continue -p",
    key="ANTHROPIC_API_KEY",
    instructions=".claude/CLAUDE.md",
    settings={
        ".claude/settings.json": '{"sandbox": {"enabled": true, "failIfUnavailable": true}}'
    },
)
CODEX = Agent(
    "codex",
    turn="exec",
    resume="exec resume --last",
    key="CODEX_API_KEY",
    instructions=".codex/AGENTS.md",
    settings={".codex/config.toml": 'sandbox_mode = "workspace-write"\n'},
)
GEMINI = Agent(
    "gemini",
    turn="--yolo --skip-trust -p",
    resume="--resume latest --skip-trust -p",
    key="GEMINI_API_KEY",
    instructions=".gemini/GEMINI.md",
    settings={".gemini/settings.json": '{"tools": {"sandbox": "docker"}}'},
)
AIDER = Aider(
    "aider",
    turn="--model openai/gpt-4o --yes-always --no-show-release-notes --message",
    resume=None,
    key="OPENAI_API_KEY",
    instructions="project/CONVENTIONS.md",
    settings={".aider.conf.yml": "read: [CONVENTIONS.md]\n"},
)
OPENCODE = Agent(
    "opencode",
    turn="run --auto --model anthropic/claude-sonnet-4-5",
    resume="run --continue --model anthropic/claude-sonnet-4-5",
    key="ANTHROPIC_API_KEY",
    instructions=".config/opencode/AGENTS.md",
    # It fetches its plugin library, which `@packages` allows.
    environment={"npm_config_registry": "https://packages.example.org/"},
)
KILO = Agent(
    "kilo",
    turn=OPENCODE.turn,
    resume=None,
    key="ANTHROPIC_API_KEY",
    instructions=".config/kilo/AGENTS.md",
    settings={".config/kilo/kilo.json": '{"sandbox": {"enabled": true}}'},
)
PI = Agent(
    "pi",
    turn="--model anthropic/claude-sonnet-4-5 -p",
    resume="--model anthropic/claude-sonnet-4-5 --continue -p",
    key="ANTHROPIC_API_KEY",
    instructions=".pi/agent/APPEND_SYSTEM.md",
)
COPILOT = Agent(
    "copilot",
    turn="--allow-all -p",
    resume="--allow-all --continue -p",
    key="COPILOT_GITHUB_TOKEN",
    instructions=".copilot/copilot-instructions.md",
    environment={"COPILOT_MODEL": COPILOT_MODEL},
    settings={".copilot/settings.json": '{"sandbox": {"enabled": true}}'},
)
QWEN = Agent(
    "qwen",
    turn="--yolo",
    resume="--continue",
    key="OPENAI_API_KEY",
    instructions=".qwen/QWEN.md",
    environment={
        "OPENAI_BASE_URL": "https://dashscope.aliyuncs.com/compatible-mode/v1",
        "OPENAI_MODEL": "qwen3-coder-plus",
    },
    settings={".qwen/settings.json": '{"tools": {"sandbox": "docker"}}'},
)

AGENTS = [KILO, CLAUDE, CODEX, GEMINI, AIDER, OPENCODE, PI, COPILOT, QWEN]
