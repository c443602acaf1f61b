"""Many launches at once, in one project and one home. `STRESS_LAUNCHES=10000` gives the full size."""

import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from world import HOME, LAUNCHER, PATIENCE, STATE, wait_until

LAUNCHES = int(os.environ.get("STRESS_LAUNCHES", "192"))
AT_ONCE = 64


def launch_all(world, script: str, signals: list[int | None]) -> list[tuple[int, str]]:
    """Each launch gets its signal, if it has one, at a seeded moment."""
    world.environment |= {
        "TMPDIR": str(world.directory("data/tmp")),
        "ANTHROPIC_API_KEY": "dummy-value",
    }
    world.write(".claude/settings.json", "{}")

    def launch(number: int):
        command = [
            *world.as_user,
            LAUNCHER,
            "-p",
            "claude",
            "-r",
            HOME / "data",
            "sh",
            "-c",
            script,
        ]
        with subprocess.Popen(
            command,
            cwd=world.project,
            env=world.environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as jail:
            if signals[number]:
                time.sleep(random.Random(number).expovariate(2))
                jail.send_signal(signals[number])
            messages = jail.communicate(timeout=PATIENCE)[1]
        return jail.returncode, messages

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(launch, range(len(signals))))


def survivors() -> list[Path]:
    """The processes that still have this worker's launcher, or a command of its jails."""

    def is_ours(process: Path) -> bool:
        try:
            return (
                f"WORKER={os.getpid()}\0".encode() in (process / "environ").read_bytes()
            )
        except OSError:
            return False

    return list(filter(is_ours, Path("/proc").glob("[0-9]*")))


def assert_nothing_is_left(world, listing):
    wait_until(lambda: not survivors())
    assert sorted(world.project.rglob("*")) == listing
    assert not list(STATE.glob("projects/*/duties/*")) and not list(
        (HOME / "data/tmp").iterdir()
    )


def test_no_launch_fails_and_nothing_is_left(world):
    world.environment["WORKER"] = str(os.getpid())
    listing = sorted(world.project.rglob("*"))
    assert set(
        launch_all(world, "touch $TMPDIR/file; sleep 600 &", [None] * LAUNCHES)
    ) == {(0, "")}
    assert_nothing_is_left(world, listing)


def test_the_same_with_signals_at_random_moments(world):
    world.environment["WORKER"] = str(os.getpid())
    listing = sorted(world.project.rglob("*"))
    signals = random.Random(1).choices([signal.SIGTERM, signal.SIGKILL], k=LAUNCHES)
    outcomes = launch_all(world, "touch $TMPDIR/file; exec sleep 600", signals)
    assert [status for status, _ in outcomes] == [-number for number in signals]
    # It clears up after those that were killed.
    assert launch_all(world, "true", [None]) == [(0, "")]
    assert_nothing_is_left(world, listing)
