"""The host's proxy is followed as curl follows it outside, whatever it speaks."""

import base64
import hashlib

import pytest
from isolation import INTERNET_ADDRESS
from mocks import Reply
from mocks.proxies import serve_socks, serve_tls_proxy
from mocks.services import serve_proxy

CURL = "curl -sS --max-time 60"
ALLOW = "--allow *.example"


@pytest.fixture(autouse=True)
def site(internet):
    internet.route("GET .*", lambda _: Reply(b"hello"))


def test_all_proxy_serves_alone_and_yields_to_https_proxy(world, internet):
    general, special = serve_proxy(internet, 3128), serve_proxy(internet, 3129)
    script = f"{CURL} https://good.example/ http://good.example/"
    world.environment["ALL_PROXY"] = "http://proxy.example:3128"
    assert world.output(ALLOW, script) == "helloproxied"
    assert len(general) == 2

    world.environment["https_proxy"] = "http://proxy.example:3129"
    assert world.output(ALLOW, script) == "helloproxied"
    assert [general[2].split()[0], special[0].split()[0]] == ["GET", "CONNECT"]


@pytest.mark.parametrize(
    ("scheme", "target"), [("socks5h", "good.example"), ("socks5", INTERNET_ADDRESS)]
)
def test_a_socks_proxy_hears_what_it_hears_from_curl(world, internet, scheme, target):
    heard = serve_socks(internet, 1080, [b"me", b"pass!word"])
    world.environment |= {
        "ALL_PROXY": f"{scheme}://me:pass%21word@proxy.example",
        "NO_PROXY": ".direct.example",
    }
    script = f"{CURL} https://good.example/ http://good.example/ https://a.direct.example/; env >env"

    assert world.output(ALLOW, script) == "hello" * 3
    assert ("good.example" in internet.lookups) == (scheme == "socks5")
    assert not world.leaks("pass%21word", "pass!word")
    assert world.host("bash", "-c", script).stdout == "hello" * 3
    assert heard == [f"{target}:443", f"{target}:80"] * 2


def test_an_address_that_we_look_up_for_a_socks_proxy_is_checked(world, internet):
    heard = serve_socks(internet, 1080, [])
    internet.addresses["loop.example"] = ["127.0.0.1"]
    world.environment["all_proxy"] = "socks5://proxy.example:1080"
    answer = world.output(ALLOW, f"{CURL} http://good.example/ http://loop.example/")
    assert answer.startswith("helloagent-sandbox refused loop.example")
    assert heard == [f"{INTERNET_ADDRESS}:80"]


def test_a_wrong_socks_password_is_named_as_the_proxys_failure(world, internet):
    serve_socks(internet, 1080, [b"me", b"right"])
    world.environment["ALL_PROXY"] = "socks5h://me:wrong@proxy.example"
    answer = world.output(ALLOW, f"{CURL} http://good.example/")
    assert "the upstream proxy failed: Password auth" in answer
    assert not internet.requests


def test_an_https_proxy_carries_every_kind_of_connection(world, internet):
    heard = serve_tls_proxy(internet, 3128, "proxy.example")
    large = bytes(range(256)) * 20_000
    internet.route("GET good.example/large", lambda _: Reply(large))
    internet.serve(7000, lambda client: client.sendall(b"I speak first"))
    world.environment |= {
        "HTTPS_PROXY": "https://me:secret@proxy.example:3128",
        "KEY": "real-value",
    }
    script = f"""
        {CURL} https://good.example/large | sha256sum | cut -c-64
        {CURL} http://good.example/; echo
        {CURL} -H "Authorization: Bearer $KEY" https://api.example/; echo
        cat </dev/tcp/good.example/7000
    """
    options = f"{ALLOW} --allow good.example:7000 --secret KEY=api.example"

    assert world.output(options, script).splitlines() == [
        hashlib.sha256(large).hexdigest(),
        "proxied",
        "hello",
        "I speak first",
    ]
    assert internet.requests[-1].headers["Authorization"] == "Bearer real-value"
    login = base64.b64encode(b"me:secret").decode()
    assert [login in request for request in heard] == [True] * 4


def test_an_https_proxy_must_prove_its_name(world, internet):
    heard = serve_tls_proxy(internet, 3128, "another.example")
    world.environment["HTTPS_PROXY"] = "https://me:secret@proxy.example:3128"
    answer = world.output(ALLOW, f"{CURL} http://good.example/")
    assert "the upstream proxy failed at TLS" in answer
    assert not heard


@pytest.mark.parametrize(
    "value", ["socks4://me:secret@proxy.example", '"http://proxy.example:3128"']
)
def test_an_unusable_proxy_fails_only_what_it_would_carry(world, internet, value):
    world.environment |= {"HTTPS_PROXY": value, "NO_PROXY": "direct.example"}
    assert world.jail("true").stderr == ""

    script = f"{CURL} https://direct.example/; ! {CURL} https://good.example/"
    result = world.sh(ALLOW, script)
    assert result.stdout == "hello"
    assert "$HTTPS_PROXY is not a proxy that can be used" in result.stderr
    assert "secret" not in result.stderr
    assert [request.host for request in internet.requests] == ["direct.example"]
