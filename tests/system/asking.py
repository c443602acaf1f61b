"""A user who answers a jail's requests, in tmux."""

import itertools
import os
import re
import time

from terminal import Terminal
from world import HOME, LAUNCHER, UID, wait_until

TITLE = "agent-sandbox: request"
PROMPT = "then Enter:"
KEY = "\x1d"
# Seconds of silence after which a key counts as pressed by a person.
PAUSE = 0.1
# Keeps its input in a file, and runs the lines that come through a pipe.
OBEY = """
stty raw -echo
cat </dev/tty >typed &
touch ready
while read -r line <&9; do eval "$line"; done 9<orders
"""


def _rows(captured: str) -> list[list]:
    """Each character with its look. tmux spells the same look in several ways."""
    rows, look = [[]], {}
    for codes, character in re.findall(r"\x1b\[([\d;:]*)m|(.)", captured, re.DOTALL):
        if character == "\n":
            while rows[-1][-1:] == [(" ", {})]:
                rows[-1].pop()
            rows.append([])
        elif character:
            rows[-1].append((character, look))
        elif colour := re.fullmatch(r"([3459]|10)\d(;.*)?", codes):
            layer = {"9": "3", "10": "4"}.get(colour[1], colour[1]) + "x"
            look = {key: value for key, value in look.items() if key != layer}
            look |= {} if codes in ("39", "49", "59") else {layer: codes}
        else:
            for code in codes.split(";"):
                look = {} if code == "0" else look | {code: code}
    return rows


class User(Terminal):
    def press(self, *keys: str):
        """Keys by their names in tmux."""
        self._tmux("send-keys", *keys)

    def send(self, raw: str):
        """Bytes, as one piece of the terminal's input."""
        self.press("-H", *(f"{byte:02x}" for byte in raw.encode()))

    def ask_tmux(self, fields: str) -> str:
        return self._tmux("display-message", "-p", fields).strip()

    def resize(self, columns: int, rows: int):
        self._tmux("resize-window", "-x", str(columns), "-y", str(rows))

    def paste(self, text: str):
        """As a terminal does it: between marks if those are switched on."""
        self._tmux("load-buffer", self._world.write(HOME / "clipboard", text))
        self._tmux("paste-buffer", "-p")

    def record_output(self):
        """Returns a file that gets all that is written to the terminal from now on."""
        path = self._world.write("output", "")
        self._tmux("pipe-pane", f"cat >{path}")
        return path

    def with_colours(self) -> str:
        return self._tmux("capture-pane", "-p", "-e")

    def state(self) -> list:
        """Every cell with its colours, the history, the cursor and the modes."""
        modes = (
            "alternate_on cursor_x cursor_y cursor_flag insert_flag origin_flag wrap_flag "
            "keypad_flag keypad_cursor_flag mouse_standard_flag mouse_button_flag "
            "mouse_all_flag mouse_sgr_flag scroll_region_upper scroll_region_lower"
        )
        fields = " ".join(f"{mode}=#{{{mode}}}" for mode in modes.split())
        captured = self._tmux("capture-pane", "-p", "-e", "-N", "-S", "-")
        return [*_rows(captured), self.ask_tmux(fields)]

    def until(self, text: str) -> str:
        """The screen, once it shows `text`."""
        screen = None

        def shows():
            nonlocal screen
            screen = self.screen()
            assert text in screen or "ended with" not in screen, "the command ended"
            return text in screen

        wait_until(shows)
        return screen

    def wait_for_request(self, rule: str):
        wait_until(
            lambda: any(e["rule"] == rule for e in self._world.events("requested"))
        )

    def open_requests(self, key: str = KEY) -> str:
        """Presses the key as a person does: after a pause, and again if nothing comes of it."""
        due = time.monotonic() + PAUSE

        def is_open():
            nonlocal due
            if time.monotonic() >= due:
                self.send(key)
                due = time.monotonic() + 3
            return PROMPT in self.screen()

        wait_until(is_open)
        return self.screen()

    def number_of(self, choice: str) -> str:
        (number,) = re.findall(rf"^  (\d+)  {choice}", self.screen(), re.MULTILINE)
        return number

    def answer(self, subject: str, choice: str):
        """On our open screen, turns to the request that names `subject`, and answers it."""
        while f"| {subject}" not in (screen := self.until(PROMPT)):
            self._leave(screen, "Tab")
        self.type_number(self.number_of(choice))

    def type_number(self, number: str):
        self.press(*number)
        self._leave(self.until(f"{PROMPT} {number}"), "Enter")

    def _leave(self, screen: str, key: str):
        self.press(key)
        wait_until(lambda: self.screen() != screen)

    def close_requests(self):
        self.press("Escape")
        wait_until(lambda: TITLE not in self.screen())


class Attended(User):
    """A user at a jail that does as the test says. `outer` is a shell's line around its launch."""

    def __init__(self, world, options: str = "", outer: str = "{}"):
        self._numbers = itertools.count()
        name = f"jail-{id(self)}"
        self._files = world.directory(world.project / name)
        world.write(self._files / "obey", f"cd {name}{OBEY}")
        os.mkfifo(self._files / "orders")
        os.chown(self._files / "orders", UID, UID)
        self._orders = os.open(self._files / "orders", os.O_RDWR)
        world.callback(os.close, self._orders)
        super().__init__(world, outer.format(f"{LAUNCHER} {options} bash {name}/obey"))
        wait_until(lambda: self._has("ready") and self._has("typed"))

    def _has(self, name: str) -> bool:
        is_there = (self._files / name).exists()
        assert is_there or "ended with" not in self.screen(), "the command ended"
        return is_there

    def start(self, script: str) -> int:
        """Returns a number for `result`."""
        number = next(self._numbers)
        self._world.write(self._files / f"{number}.sh", script)
        line = f"(bash {number}.sh &>{number}.out; echo $? >{number}.new; mv {number}.new {number}.end) &\n"
        os.write(self._orders, line.encode())
        return number

    def result(self, number: int) -> tuple[int, str]:
        wait_until(lambda: self._has(f"{number}.end"))
        status, output = (self._files / f"{number}.{end}" for end in ("end", "out"))
        return int(status.read_text()), output.read_text().strip()

    def run(self, script: str) -> tuple[int, str]:
        return self.result(self.start(script))

    def ask(self, words: str, why: str = "'It is needed.'") -> int:
        """Starts a `jails ask`, and returns once it waits or has ended."""
        number = self.start(f"agent-sandbox jails ask {words} --why {why}")
        output = self._files / f"{number}.out"
        wait_until(lambda: output.exists() and output.read_text())
        return number

    def show(self, text: str):
        """Has the jail print `text`, and waits until the terminal has had it."""
        mark = f"mark-{next(self._numbers)}"
        self._world.write(self._files / mark, f"{text}\x1b]2;{mark}\x07")
        self.run(f"cat {mark} >/dev/tty")
        wait_until(lambda: self.ask_tmux("#{pane_title}") == mark)

    def typed(self) -> str:
        """All the input that the command has got."""
        return (self._files / "typed").read_bytes().decode()

    def gets(self, text: str, act=lambda: None) -> bool:
        """After a pause, calls `act`. Returns whether `text` then reaches the command, and
        our screen stays shut."""
        known = len(self.typed())
        time.sleep(PAUSE)
        act()
        wait_until(lambda: text in self.typed()[known:] or TITLE in self.screen())
        return TITLE not in self.screen()

    def leave(self) -> str:
        """Ends the jail. Returns the screen, with our last words."""
        os.write(self._orders, b"exit 0\n")
        return self.until("ended with 0.")
