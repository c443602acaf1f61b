"""Each test has a user with a new home."""

from contextlib import ExitStack
from pathlib import Path

import pytest
from machine import UID, User, root


@pytest.fixture(scope="session", autouse=True)
def account():
    if not Path("/opt/suite/start").exists():
        pytest.exit("these tests run only in a guest; use tests/guest/run")
    root(f"useradd --uid {UID} --shell /bin/sh tester")


@pytest.fixture
def user():
    root(
        "rm -rf /home/tester; install -d -o tester -g tester /home/tester /home/tester/project"
    )
    return User(Path("/home/tester"), Path("/home/tester/project"))


@pytest.fixture
def change():
    """Has root run one script now, and another when the test ends."""
    with ExitStack() as stack:

        def change(script: str, undo: str):
            stack.callback(root, undo)
            root(script)

        yield change
