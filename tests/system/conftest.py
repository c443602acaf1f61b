"""Each worker has an internet of its own, and each test a new user's home."""

from pathlib import Path

import pytest
from isolation import INTERNET_ADDRESS, isolate
from mocks import Internet, Model, serve_copilot_account
from world import BUILT, INSTALLED, World, prepare_machine


@pytest.fixture(scope="session", autouse=True)
def machine() -> Internet:
    isolate(needed=[Path(__file__).parents[2], BUILT.parent, INSTALLED])
    internet = Internet(INTERNET_ADDRESS)
    prepare_machine(internet.authority.cert_pem.bytes())
    return internet


@pytest.fixture
def internet(machine):
    machine.reset()
    yield machine
    # Like all output, shown only for a test that failed.
    print("looked up:", *sorted(machine.lookups))
    for request in machine.requests:
        print(request.method, request.host, request.path)


@pytest.fixture
def model(internet) -> Model:
    serve_copilot_account(internet)
    return Model(internet)


@pytest.fixture
def world():
    with World() as world:
        yield world
