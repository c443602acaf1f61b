"""A server inside, and one of the host's that the jail tries, are offered to the user."""

import signal
import socket

import pytest
from mocks import Reply
from terminal import Terminal
from world import HOME, INSTALLED, LAUNCHER, wait_until

PSQL = "psql -h localhost -d postgres -Atc 'SELECT 6 * 7'"
# Listens at each ADDRESS/PORT until its input ends.
LISTEN = """
import socket, sys
def listen(address, port):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, int(port)), family=family)
held = [listen(*word.split("/")) for word in sys.argv[1:]]
print("listening", flush=True)
sys.stdin.read()
"""


def offered(world) -> list[str]:
    return [event["rule"] for event in world.events("requested")]


@pytest.fixture
def database(world):
    data = HOME / "database"
    world.host("initdb", "--no-sync", "--auth=trust", data)
    world.write(
        "database/postgresql.auto.conf",
        "unix_socket_directories = ''\ndynamic_shared_memory_type = mmap\nlog_connections = on\n",
    )
    world.host("pg_ctl", "-D", data, "-l", HOME / "database.log", "start")
    yield HOME / "database.log"
    world.host("pg_ctl", "-D", data, "-m", "immediate", "stop")


def test_psql_is_refused_and_the_hosts_database_is_named(world, database):
    result = world.sh("", PSQL, check=False)
    assert "Connection refused" in result.stderr
    assert "put --host-port 5432 before the command" in result.stderr
    assert offered(world) == ["host-port 5432"]
    assert "connection received" not in database.read_text()

    result = world.sh("--host-port 5432", PSQL)
    assert (result.stdout, result.stderr) == ("42\n", "")

    script = f"{PSQL} 2>/dev/null || echo refused; read; {PSQL}"
    terminal = Terminal(world, f'{LAUNCHER} bash -c "{script}"')
    wait_until(lambda: len(offered(world)) == 2)
    world.jail("jails", "allow", "--host-port", "5432")
    terminal.enter("go", until="ended with 0.")
    assert "42" in terminal.screen() and "--host-port" not in terminal.screen()


@pytest.mark.parametrize(
    ("options", "target", "port"),
    [
        ("", "127.0.0.1:8080", 8080),
        ("", "[::1]:8080", 8080),
        ("", "app.localhost:8080", 8080),
        # Here the jail has a listener of ours.
        ("--allow good.example", "localhost", 80),
        ("", "localhost:8081", None),
        ("--deny localhost:8080", "localhost:8080", None),
        ("--deny 127.0.0.1", "localhost:8080", None),
        ("--publish 8081:3000", "localhost:8081", None),
    ],
)
def test_a_port_is_offered_if_the_host_serves_it_and_no_rule_forbids(
    world, internet, options, target, port
):
    internet.serve(8080)
    result = world.sh(options, f"curl -sS http://{target}/", check=False)
    assert result.returncode != 0 and not internet.requests
    assert offered(world) == ([f"host-port {port}"] if port else [])
    assert ("--host-port" in result.stderr) == bool(port)


def test_a_port_that_the_site_denies_is_not_offered(world, internet):
    internet.serve(8080)
    internet.serve(8081)
    world.site('[enforce]\ndeny = ["localhost:8080"]')
    world.sh("", "curl localhost:8080 localhost:8081", check=False)
    assert offered(world) == ["host-port 8081"]


def test_the_jail_sees_no_difference_and_can_still_take_the_port(world, internet):
    internet.route("GET .*", lambda _: Reply(b"the host's"))
    internet.serve(8080)
    script = f"""
        agent-sandbox explain --json >before
        for port in 8080 8081; do curl -s localhost:$port || echo $?; done; read
        agent-sandbox explain --json | cmp - before && echo same
        python3 -c '{LISTEN}' 0.0.0.0/8080 ::/8080
    """
    jail = world.start(LAUNCHER, "bash", "-c", script)
    wait_until(lambda: offered(world))
    assert jail.communicate("\n")[0].split() == ["7", "7", "same", "listening"]


def test_a_scan_of_ports_makes_few_offers(world):
    for port in range(7000, 7030):
        world.enter_context(socket.create_server(("127.0.0.1", port)))
    world.sh("", "curl -s 'localhost:[7000-7029]'", check=False)
    wait_until(lambda: offered(world))
    assert len(offered(world)) <= 10


def test_vite_is_offered_and_reached_with_no_restart(world):
    world.write("project/index.html", "<p>walrus</p>")
    world.environment["PATH"] += f":{INSTALLED}/vite/bin"
    terminal = Terminal(world, f"{LAUNCHER} vite")
    wait_until(lambda: offered(world))
    assert offered(world) == ["publish 5173:5173"]

    world.jail("jails", "allow", "--publish", "5173")
    assert "walrus" in world.host("curl", "-sS", "http://localhost:5173/").stdout
    terminal.enter("q", until="ended with 0.")
    assert "--publish" not in terminal.screen()


def test_only_servers_that_stay_on_a_chosen_port_are_offered(world):
    listen = world.write("project/listen.py", LISTEN)
    staying = "127.0.0.1/3001 ::1/3002 0.0.0.0/3003 ::/3004"
    world.write(
        "project/serve",
        f"python3 {listen} 127.0.0.1/3000 </dev/null\n"
        f"python3 {listen} 127.0.0.1/0 127.0.0.1/2999 {staying}",
    )
    options = "--publish 2999 --host-port 2998 --allow '*:2997'"
    terminal = Terminal(world, f"{LAUNCHER} {options} sh serve")
    wait_until(lambda: len(offered(world)) >= 4)
    world.jail("jails", "stop")
    terminal.wait_for("ended with")

    ports = range(3001, 3005)
    assert offered(world) == [f"publish {port}:{port}" for port in ports]
    assert all(f"put --publish {port} before" in terminal.screen() for port in ports)


def test_a_server_is_named_when_a_run_with_no_terminal_is_ended(world):
    merged = ["sh", "-c", 'exec "$@" 2>&1', "-"]
    jail = world.start(*merged, LAUNCHER, "python3", "-c", LISTEN, "127.0.0.1/3000")
    assert jail.stdout.readline() == "listening\n"
    jail.send_signal(signal.SIGTERM)
    assert "put --publish 3000 before the command" in jail.stdout.read()
