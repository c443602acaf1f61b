"""A jail uses a secret without ever holding it."""

import base64
import re
import threading
from pathlib import Path

import pytest
from mocks import Reply
from mocks.services import serve_git, serve_proxy
from world import HOME, LAUNCHER, PATIENCE

REAL = "ghp_" + "R3al" * 9
OPTIONS = "--secret KEY=api.example --allow other.example"
URL = "https://api.example/"
BEARER = 'curl -sS -H "Authorization: Bearer $KEY"'
GO = """
package main
import ("net/http"; "os")
func main() {
    request, _ := http.NewRequest("GET", "https://api.example/", nil)
    request.Header.Set("Authorization", "Bearer " + os.Getenv("KEY"))
    if _, failure := http.DefaultClient.Do(request); failure != nil { panic(failure) }
}
"""
STRICT_PYTHON = """
import os, ssl, urllib.request as web
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
headers = {"Authorization": "Bearer " + os.environ["KEY"]}
web.urlopen(web.Request("https://api.example/", headers=headers), context=context)
"""


@pytest.fixture(autouse=True)
def secret(world, internet):
    world.environment["KEY"] = REAL
    internet.route(r"\w+ .*", lambda _: Reply(b"hello"))


def sent(internet, header="Authorization"):
    return [request.headers[header] for request in internet.requests]


def basic(pair: str) -> str:
    return "Basic " + base64.b64encode(pair.encode()).decode()


@pytest.mark.parametrize(
    "script",
    [
        f"{BEARER} {URL}",
        f'env -i /usr/bin/curl -sS -H "Authorization: Bearer $KEY" {URL}',
        f"node -e 'fetch(\"{URL}\", {{headers: {{authorization: `Bearer ${{process.env.KEY}}`}}}})'",
        f"python3 -c '{STRICT_PYTHON}'",
        f"echo '{GO}' >get.go; go run get.go",
    ],
    ids=["curl", "bare curl", "node", "strict python", "go"],
)
def test_clients_accept_the_runs_authority(world, internet, script):
    world.sh(OPTIONS, script)
    assert sent(internet) == [f"Bearer {REAL}"]
    assert [event["name"] for event in world.events("secret")] == ["KEY"]


def test_the_jail_holds_only_a_placeholder_of_the_same_shape(world):
    world.environment |= {
        "KEY": "plain-looking-value-of-some-length",
        "COPY": "a plain-looking-value-of-some-length",
    }
    world.sh(
        OPTIONS,
        "cat /proc/*/environ /proc/*/cmdline >found || true; cp -rL /run/agent-sandbox/auth* .",
    )
    assert not world.leaks("plain-looking", "PRIVATE KEY")
    assert world.leaks("agentsandbox")
    world.environment["KEY"] = REAL
    assert re.fullmatch(r"ghp_agentsandbox\w{24}", world.output(OPTIONS, "echo $KEY"))


def test_only_authentication_headers_to_the_secrets_hosts_are_swapped(world, internet):
    script = f"""
        curl -sS -H "x-api-key: $KEY" -H "X-Note: $KEY" -d $KEY {URL}$KEY
        curl -sS -u me:$KEY {URL}
        curl -sS -u $KEY: {URL}
        {BEARER} https://other.example/
    """
    world.sh(OPTIONS, script)
    first = internet.requests[0]
    assert first.headers["x-api-key"] == REAL
    assert REAL not in first.headers["X-Note"] + first.path + first.body.decode()
    assert sent(internet)[1:3] == [basic(f"me:{REAL}"), basic(f"{REAL}:")]
    assert "agentsandbox" in sent(internet)[3]


def test_tls_is_ended_only_for_the_secrets_hosts(world):
    issuer = "curl -sv {} 2>&1 | grep issuer:"
    assert "agent-sandbox" in world.output(OPTIONS, issuer.format(URL))
    assert "trustme" in world.output(OPTIONS, issuer.format("https://other.example/"))
    authority = world.output(
        OPTIONS,
        "tac $SSL_CERT_FILE | sed /BEGIN/q | tac | openssl x509 -noout -ext nameConstraints",
    )
    assert (
        re.findall(r"DNS:(\S+)", authority) == ["invalid", "api.example"]
        and "critical" in authority
    )


@pytest.mark.parametrize(
    "arguments",
    [
        f"-H 'Authorization: Bearer stranger' {URL}",
        f"-H \"Authorization: Bearer $KEY\" -H 'x-api-key: stranger' {URL}",
        f"-u me:stranger {URL}",
        f"-u ghp_strangerstranger:$KEY {URL}",
        f"'{URL}?%6bey=stranger'",
        f"-H 'Sec-WebSocket-Protocol: chat, insecure-api-key.stranger' {URL}",
        f"-H 'x-api-key: stranger' --connect-to ::other.example: {URL}",
        "-H 'x-api-key: stranger' -H 'Host: api.example' http://other.example/",
        f"-H \"x-api-key: $KEY\" -H 'Host: other.example' {URL}",
        f'-H "x-api-key: $KEY" -X TRACE {URL}',
        '-H "x-api-key: $KEY" http://api.example/',
    ],
)
def test_a_strangers_key_or_an_unsafe_way_is_refused(world, internet, arguments):
    answer = world.output(OPTIONS, f"curl -sSi {arguments}")
    assert "403 Forbidden" in answer and "Retrying will not help" in answer
    assert not internet.requests and world.events("refused")


def test_cookies_and_echoes_carry_no_key(world, internet):
    internet.route(
        "GET .*",
        lambda request: Reply(headers={"X-Echo": request.headers["Authorization"]}),
    )
    answer = world.output(
        OPTIONS, f"{BEARER} -i -b 'session=stranger; __cf_bm=1' {URL}"
    )
    assert "X-Echo" in answer and REAL not in answer
    assert sent(internet, "Cookie") == ["__cf_bm=1"]


def test_a_server_that_cannot_prove_its_name_gets_nothing(world, internet):
    internet.impostors.add("impostor.example")
    assert "certificate" in world.output(
        "--secret KEY=impostor.example", f"{BEARER} https://impostor.example/"
    )
    assert not internet.requests


def test_a_value_comes_from_a_file_or_a_command(world, internet):
    world.write("tokens/one", "from-a-file\n")
    world.write("project/bin/print", "#!/bin/sh\necho planted", mode=0o755)
    world.write("tools/bin/print", "#!/bin/sh\necho from-a-command", mode=0o755)
    world.environment["PATH"] = f"{world.project}/bin:{HOME}/tools/bin:/usr/bin"
    world.config("""
        [secrets.ONE]
        hosts = "api.example"
        file = "~/tokens/one"
        [secrets.TWO]
        hosts = "api.example"
        command = ["print"]
        headers = "X-Two"
    """)
    world.sh(
        "-r ~/tokens",
        f'curl -sS -H "x-api-key: $ONE" -H "X-Two: $TWO" {URL}; test ! -e ~/tokens/one',
    )
    assert sent(internet, "x-api-key") + sent(internet, "X-Two") == [
        "from-a-file",
        "from-a-command",
    ]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--secret", "UNSET=api.example", "true"], "set $UNSET"),
        (["--secret", "KEY=*", "true"], "every host"),
        (["--secret", "KEY", "true"], "its hosts"),
        (["--secret", "KEY=api.example", "--network", "host", "true"], "--env KEY"),
        (["--secret", "KEY=api.example", "echo", REAL], "command line"),
    ],
)
def test_a_secret_that_cannot_be_kept_stops_the_run(world, words, problem):
    result = world.jail(*words, check=False)
    assert result.returncode == 125 and problem in result.stderr
    assert REAL not in result.stdout + result.stderr


def test_passing_the_variable_opts_out(world):
    world.environment["ANTHROPIC_API_KEY"] = REAL
    assert (
        world.output("-p claude -e ANTHROPIC_API_KEY", "echo $ANTHROPIC_API_KEY")
        == REAL
    )
    assert world.output("-p claude", "echo $ANTHROPIC_API_KEY") != REAL


@pytest.mark.parametrize("url", ["http://localhost:4000", "https://gateway.example"])
def test_a_profile_follows_the_base_url(world, internet, url):
    internet.serve(4000)
    world.environment |= {"ANTHROPIC_API_KEY": REAL, "ANTHROPIC_BASE_URL": url}
    world.sh(
        "-p claude",
        'curl -sS -H "x-api-key: $ANTHROPIC_API_KEY" $ANTHROPIC_BASE_URL/v1',
    )
    assert sent(internet, "x-api-key") == [REAL]


def test_a_secret_passes_an_upstream_proxy_unread(world, internet):
    heard = serve_proxy(internet, 3128)
    world.environment["https_proxy"] = "proxy.example:3128"
    world.sh(OPTIONS, f"{BEARER} {URL}")
    assert sent(internet) == [f"Bearer {REAL}"]
    assert heard[0].startswith("CONNECT api.example:443") and REAL not in heard[0]


def test_pushing_to_a_private_repository_needs_no_key_inside(world, internet):
    world.write(
        ".config/gh/hosts.yml", f"github.com:\n  oauth_token: {REAL}\n  user: me\n"
    )
    world.write(".config/gh/config.yml", 'version: "1"\n')
    world.host("git", "init", "--bare", HOME / "served/me/one.git")
    world.host("git", "commit", "--allow-empty", "-m", "Start")
    world.host("git", "remote", "add", "origin", "git@github.com:me/one.git")
    serve_git(internet, "github.com", HOME / "served", basic(f"x-access-token:{REAL}"))

    world.sh(
        "-p github", "git push origin HEAD:refs/heads/pushed; gh api user; env >env"
    )

    assert (HOME / "served/me/one.git/refs/heads/pushed").exists()
    assert f"token {REAL}" in sent(internet)
    assert not world.leaks(REAL)


def test_events_arrive_before_the_stream_ends(world, internet):
    seen = threading.Event()

    def stream():
        yield b"first\n"
        yield b"second\n" if seen.wait(PATIENCE) else b""

    internet.route(
        "GET .*", lambda _: Reply(stream(), content_type="text/event-stream")
    )
    jail = world.start(LAUNCHER, *OPTIONS.split(), "curl", "-sSN", URL)
    assert jail.stdout.readline() == "first\n"
    seen.set()
    assert jail.stdout.read() == "second\n"


def test_a_websocket_follows_a_request_on_the_same_connection(world, internet):
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
    shout = Reply(
        status=101,
        headers=upgrade,
        then=lambda source, sink: sink.write(source.readline().upper()),
    )
    internet.route("GET .*/socket", lambda _: shout)
    program = rf"""
        import http.client, os
        server = http.client.HTTPSConnection("api.example")
        for path, headers in ("/", {{}}), ("/socket", {upgrade}):
            server.request("GET", path, headers=headers | {{"x-api-key": os.environ["KEY"]}})
            server.getresponse().read()
        server.sock.sendall(b"frame\n")
        print(server.sock.recv(6).decode())
    """
    assert world.python(OPTIONS, program) == "FRAME"
    assert sent(internet, "x-api-key") == [REAL, REAL]
    assert len(world.events("connected")) == 1


def test_a_gigabyte_goes_up_in_constant_memory(world, internet):
    script = f"head -c 1G /dev/zero | {BEARER} -T - {URL}; echo; read"
    jail = world.start(LAUNCHER, *OPTIONS.split(), "bash", "-c", script)
    assert jail.stdout.readline() == "hello\n"
    assert internet.requests[0].size == 1 << 30
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{jail.pid}/status").read_text())
    assert int(peak[1]) < 64 << 10
