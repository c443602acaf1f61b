"""A user's terminal: one command in a tmux server of its own."""

import shutil
import subprocess
import time

from world import HOME, PATIENCE, World


class Terminal:
    def __init__(self, world: World, command: str):
        """When the command ends, the screen shows "ended with STATUS." and stays."""
        self._world = world
        script = f"{command}; echo ended with $?.; cat"
        self._tmux("new-session", "-d", "-x", "120", "-y", "50", "bash", "-c", script)
        world.callback(self._close)

    def _tmux(self, *command: str) -> str:
        socket = HOME / f"tmux-{id(self)}.socket"
        tmux = [shutil.which("tmux"), "-f", "/dev/null", "-S", socket]
        return subprocess.check_output(
            [*self._world.as_user, *tmux, *command],
            cwd=self._world.project,
            env=self._world.environment,
            text=True,
        )

    def _close(self):
        print(self.screen())
        self._tmux("kill-server")

    def screen(self) -> str:
        return self._tmux("capture-pane", "-p", "-J")

    def enter(self, line: str, until: str):
        """Types a line, and waits for `until` to show."""
        self._tmux("send-keys", "-l", line)
        self.wait_for(line)
        # Agents take an Enter that follows other keys too closely for part of a paste.
        self.wait_for(until, nudge=lambda: self._tmux("send-keys", "Enter"))

    def wait_for(self, text: str, nudge=lambda: None):
        deadline = time.monotonic() + PATIENCE
        while text not in (screen := self.screen()):
            assert "ended with" not in screen, (
                f"the command ended without showing {text!r}"
            )
            assert time.monotonic() < deadline, f"the screen never showed {text!r}"
            nudge()
            time.sleep(0.5)
