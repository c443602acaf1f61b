"""`api http --postgres`, with Debian's server."""

from pathlib import Path

import pytest
from served import Server
from world import HOME, STATE, wait_until

BIN = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
URL = "postgres://tester@localhost/postgres"
PASSWORD = "dummy-password"


class Database:
    def __init__(self, world, authority):
        self.world, self.data = world, HOME / "database"
        password = world.write("password", PASSWORD)
        world.host(
            BIN / "initdb",
            "--no-sync",
            "--auth=scram-sha-256",
            f"--pwfile={password}",
            self.data,
        )
        pair = authority.issue_cert("localhost").private_key_and_cert_chain_pem
        pair = world.write("pair.pem", pair.bytes().decode(), 0o600)
        world.write(
            "database/postgresql.auto.conf",
            f"unix_socket_directories = ''\ndynamic_shared_memory_type = mmap\nfsync = off\n"
            f"ssl = on\nssl_cert_file = '{pair}'\nssl_key_file = '{pair}'\n",
        )

    def control(self, action, **more):
        self.world.host(
            BIN / "pg_ctl", "-D", self.data, "-l", HOME / "database.log", action, **more
        )

    def query(self, text: str) -> list[str]:
        return self.world.host(
            BIN / "psql", "-Atc", text, URL, check=False
        ).stdout.split()

    def rows(self) -> list[str]:
        return self.query(
            "SELECT id, status, execution->>'exit_code' FROM agent_sandbox_executions ORDER BY id"
        )


def row(run: dict) -> str:
    return f"{run['id']}|{run['status']}|{run['exit_code']}"


@pytest.fixture
def database(world, machine):
    if BIN is None:
        pytest.skip("Debian's postgresql is not installed")
    if "--postgres" not in world.jail("api", "http", "--help").stdout:
        pytest.skip("this build lacks the feature `postgres`")
    world.environment["PGPASSWORD"] = PASSWORD
    database = Database(world, machine.authority)
    world.callback(database.control, "stop", check=False)
    database.control("start")
    return database


def test_an_outage_stops_no_run_and_loses_no_record(world, database):
    url = f"{URL}?sslmode=require"
    server = Server(world, "--postgres", url)
    runs = [server.run("true")]
    wait_until(lambda: database.rows() == [row(runs[0])])

    database.control("stop")
    runs.append(server.run("exit 3"))
    server.hear("cannot write to PostgreSQL")
    database.control("start")
    server.hear("writing to PostgreSQL again")
    assert database.rows() == list(map(row, runs))

    # Nor does one that outlasts the server and the records.
    database.control("stop")
    runs.append(server.run("exit 4"))
    server.hear("cannot write to PostgreSQL")
    server.process.kill()
    world.jail("jails", "prune", "--older-than", "0s")
    assert not world.events("start")
    database.control("start")
    Server(world, "--postgres", url)
    wait_until(lambda: database.rows() == list(map(row, runs)))
    wait_until(lambda: not list(STATE.glob("outbox/*/records/*")))
    assert database.query("SELECT version FROM agent_sandbox_migrations") == ["1"]


def test_a_newer_schema_is_left_alone(world, database):
    database.query("CREATE TABLE agent_sandbox_migrations AS SELECT 99 AS version")
    server = Server(world, "--postgres", URL)
    server.hear("a newer agent-sandbox")
    assert server.run("true")["success"]
