"""Each worker has an internet of its own, and each test runs with both versions of git."""

from pathlib import Path

import pytest
from developer import GITS, Developer
from isolation import INTERNET_ADDRESS, isolate
from mocks import Internet
from world import BUILT, INSTALLED, prepare_machine


@pytest.fixture(scope="session")
def internet() -> Internet:
    isolate(needed=[Path(__file__).parents[2], BUILT.parent, INSTALLED])
    Path("/etc/gitconfig").unlink(missing_ok=True)
    internet = Internet(INTERNET_ADDRESS)
    prepare_machine(internet.authority.cert_pem.bytes())
    return internet


@pytest.fixture(params=GITS)
def git(request) -> str:
    return request.param


@pytest.fixture
def me(internet, git):
    with Developer(internet, git) as developer:
        yield developer
