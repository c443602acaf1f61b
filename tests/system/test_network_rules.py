"""Every connection takes one path: name, rule, address, rule again, and the name that it then says."""

import base64
import socket

import pytest
from isolation import INTERNET_ADDRESS, INTERNET_V6, OWN_ADDRESS, PRIVATE_ADDRESS
from mocks import Reply
from mocks.services import serve_proxy
from world import LAUNCHER, wait_until

CURL = "curl -sS --max-time 60"


@pytest.fixture(autouse=True)
def site(internet):
    internet.route("GET .*", lambda _: Reply(b"hello"))
    internet.addresses |= {
        "six.example": [INTERNET_V6],
        # Nothing is routed to the first.
        "both.example": ["2001:db8:dead::1", INTERNET_ADDRESS],
        "lab.example": [PRIVATE_ADDRESS],
        "loop.example": ["127.0.0.1"],
        "mapped.example": ["::ffff:127.0.0.1"],
        "own.example": [OWN_ADDRESS],
    }
    internet.serve(8080)


@pytest.mark.parametrize(
    ("options", "target", "is_allowed"),
    [
        ("--allow good.example", "GOOD.Example", True),
        ("--allow GOOD.example.", "good.example.", True),
        ("--allow good.example", "sub.good.example", False),
        ("--allow good.example", "good.example:8080", False),
        ("--allow good.example:8080", "good.example:8080", True),
        ("--allow good.example:8080", "good.example", False),
        ("--allow *.good.example", "a.b.good.example", True),
        ("--allow *.good.example", "good.example", False),
        ("--allow * --deny bad.example", "good.example", True),
        ("--allow * --deny bad.example", "BAD.example.", False),
        ("--allow *", "webhook.site", False),
        ("--allow *", "dns.google", False),
        ("--allow six.example", "six.example", True),
        ("--allow both.example", "both.example", True),
        ("--allow lab.example", "lab.example", True),
        ("--allow *", "lab.example", False),
        ("--allow * --allow 10.0.0.0/8", "lab.example", True),
        ("--allow loop.example", "loop.example", False),
        ("--allow mapped.example", "mapped.example", False),
        ("--allow own.example", "own.example", False),
        (f"--allow own.example --allow {OWN_ADDRESS}", "own.example", True),
        ("--allow good.example", INTERNET_ADDRESS, False),
        ("--allow 203.0.113.0/24", INTERNET_ADDRESS, True),
        ("--allow 203.0.113.0/24:8080", f"{INTERNET_ADDRESS}:8080", True),
        (f"--allow {INTERNET_V6}", f"[{INTERNET_V6}]", True),
        ("--allow *", "3405803786", True),
        (f"--allow * --deny {INTERNET_ADDRESS}", "3405803786", False),
        (f"--allow * --deny {INTERNET_ADDRESS}", f"[::ffff:{INTERNET_ADDRESS}]", False),
        (f"--allow * --deny {INTERNET_ADDRESS}", "good.example", False),
        ("--allow * --network none", "good.example", False),
        ("--network host", "loop.example", True),
        ("", "localhost:8080", False),
        ("--host-port 8080", "127.0.0.1:8080", True),
        ("--host-port 8080 --network none", "[::1]:8080", True),
    ],
)
def test_a_verdict(world, internet, options, target, is_allowed):
    result = world.sh(options, f"{CURL} http://{target}/", check=False)
    assert (result.stdout == "hello") == is_allowed
    assert bool(internet.requests) == is_allowed


def test_mail_ports_stay_shut_under_a_star(world, internet):
    internet.serve(25, lambda client: client.sendall(b"220 hello\n"))
    script = "head -1 </dev/tcp/mail.example/25"
    assert "220" not in world.sh("--allow * --learn", script, check=False).stdout
    assert "220" in world.output("--allow mail.example:25", script)


def test_the_host_never_looks_up_a_refused_or_malformed_name(world, internet):
    names = [
        "good.example",
        "bad.example",
        "a b.good.example",
        "a%2e.good.example",
        "good.example.bad.example",
    ]
    script = "".join(f"getent hosts '{name}' || echo none\n" for name in names)
    answers = world.output(
        "--allow good.example --allow *.good.example", script
    ).splitlines()
    assert [answer == "none" for answer in answers] == [False, True, True, True, True]
    assert not internet.lookups


def test_another_name_cannot_ride_on_an_allowed_address(world, internet):
    by_tls = f"{CURL} --connect-to ::good.example: https://bad.example/"
    assert world.sh("--allow good.example", by_tls, check=False).returncode != 0
    # The second request follows an allowed one on the same connection.
    by_http = f"{CURL} -i http://good.example/ --next -i -H 'Host: bad.example' http://good.example/"
    answer = world.output("--allow good.example", by_http)
    assert "403 Forbidden" in answer and "Retrying will not help" in answer
    assert [request.host for request in internet.requests] == ["good.example"]
    assert [event["host"] for event in world.events("refused")] == ["bad.example"] * 2
    assert world.output("--allow good.example,bad.example", by_tls) == "hello"


def test_a_server_may_speak_first_and_answer_after_a_half_close(world, internet):
    def count(client):
        client.sendall(b"ready ")
        client.sendall(b"%d" % len(client.makefile("rb").read()))

    internet.serve(7000, count)
    program = """
        import socket, time
        server = socket.create_connection(("good.example", 7000))
        print(server.recv(6).decode(), end="")
        time.sleep(1)
        server.sendall(bytes(5_000_000))
        server.shutdown(socket.SHUT_WR)
        print(server.makefile().read())
    """
    assert world.python("--allow good.example:7000", program) == "ready 5000000"


def test_an_upstream_proxy_gets_names_and_its_password_stays_outside(world, internet):
    heard = serve_proxy(internet, 3128)
    world.environment |= {
        "HTTPS_PROXY": "http://me:pass%21word@proxy.example:3128",
        "NO_PROXY": ".direct.example",
    }
    script = f"{CURL} https://good.example/ http://good.example/ https://a.direct.example/; env >env"

    assert world.output("--allow *.example", script) == "helloproxiedhello"
    assert [request.split()[:2] for request in heard] == [
        ["CONNECT", "good.example:443"],
        ["GET", "http://good.example:80/"],
    ]
    assert all(
        base64.b64encode(b"me:pass!word").decode() in request for request in heard
    )
    assert internet.lookups == {"proxy.example", "a.direct.example"}
    assert not world.leaks("pass%21word", "proxy.example")


def test_learning_opens_public_hosts_and_prints_the_rules(world):
    script = f"{CURL} https://known.example/ https://new.example/ http://lab.example/"
    result = world.sh("--learn --allow known.example", script)
    assert result.stdout.startswith("hellohelloagent-sandbox refused lab.example")
    assert "every public host is open" in result.stderr
    assert 'allow = ["new.example"]' in result.stderr


@pytest.mark.parametrize("inside", ["127.0.0.1", "::1"])
def test_a_published_port_is_for_the_caller_alone(world, inside):
    jail = world.start(
        LAUNCHER,
        "--publish",
        "9001:9000",
        "python3",
        "-um",
        "http.server",
        "-b",
        inside,
        "9000",
    )
    jail.stdout.readline()
    for address in ("127.0.0.1", "[::1]"):
        assert ".git" in world.host("curl", "-sS", f"http://{address}:9001/").stdout
    assert (
        world.host("curl", f"http://{OWN_ADDRESS}:9001/", check=False).returncode == 7
    )
    with (
        pytest.raises(ConnectionResetError),
        socket.create_connection(("127.0.0.1", 9001)) as stranger,
    ):
        stranger.recv(1)
    wait_until(lambda: "uid 0" in str(world.events("refused")))


def test_explain_names_a_port_that_servers_inside_lose(world):
    assert "port 5432" in world.jail("explain", "--allow", "db.example:5432").stdout


def test_many_connections_stalled_clients_and_garbage_leave_it_working(world, internet):
    internet.serve(
        7000, lambda client: client.sendall(client.recv(1)) or client.recv(1)
    )
    world.environment["KEY"] = "real-value"
    program = r"""
        import random, resource, socket
        from urllib.request import urlopen
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
        noise = random.Random(1).randbytes
        held = [socket.create_connection(("good.example", 7000)) for _ in range(2000)]
        for server in held:
            server.sendall(b"\0")
        print(sum(server.recv(1) == b"\0" for server in held))
        starts = [b"", b"\x16\x03\x01", b"\x16\x03\x01\0\x40\x01\0\0\x3c", b"GET / HTTP/1.1\r\n"]
        for turn in range(400):
            host = ["good.example", "api.example"][turn // 8 % 2]
            held.append(socket.create_connection((host, [80, 443][turn // 4 % 2])))
            held[-1].sendall(starts[turn % 4] + noise(turn % 7 * 40))
            with socket.socket(type=socket.SOCK_DGRAM) as query:
                query.sendto(b"ab\1\0\0\1\0\0\0\0\0\0"[: turn % 13] + noise(turn), ("127.0.0.53", 53))
        print(*(urlopen(f"https://{host}.example/").read().decode() for host in ("good", "api")))
    """
    options = "--allow good.example,good.example:7000 --secret KEY=api.example"
    assert world.python(options, program).split() == ["2000", "hello", "hello"]


def test_a_connection_past_the_limit_is_refused_with_the_reason(world):
    program = """
import resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (5000, 5000))
held = [socket.create_connection(("good.example", 80)) for _ in range(4096)]
try:
    socket.create_connection(("good.example", 80)).recv(1)
except ConnectionResetError:
    print("reset")
"""
    result = world.jail("--allow", "good.example", "python3", "-c", program)
    assert result.stdout == "reset\n" and "4096 connections at once" in result.stderr
