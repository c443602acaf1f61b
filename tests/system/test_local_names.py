"""Names from the host's /etc/hosts, and ports that a file publishes."""

import re
from pathlib import Path

import pytest
from isolation import INTERNET_ADDRESS, OWN_ADDRESS
from mocks import Reply
from world import INSTALLED, LAUNCHER

CURL = "curl -sS --max-time 60"
HOSTS = Path("/etc/hosts")
SERVE = """
    echo inside >page; python3 -um http.server -b shop.test 9000 >log 2>&1 &
    until [ -s log ]; do sleep 0.05; done
"""


@pytest.fixture(autouse=True)
def hosts(world, internet):
    internet.route("GET .*", lambda _: Reply(b"hello"))
    internet.serve(8080)
    world.callback(HOSTS.write_text, HOSTS.read_text())
    HOSTS.write_bytes(
        b"127.0.0.1 localhost\r\n127.0.0.1\tShop.test  www.shop.test # caf\xe9.test\r\n"
        b"# 127.0.0.1 old.test\n::1 six.test\n"
        + f"{INTERNET_ADDRESS} far.test\n{OWN_ADDRESS} own.test".encode()
    )


@pytest.mark.parametrize("options", ["", "--network none", "--allow shop.test"])
def test_a_loopback_name_leads_to_the_jails_own_server(world, options):
    result = world.sh(options, f"{SERVE} {CURL} http://www.shop.test:9000/page")
    assert (result.stdout, result.stderr) == ("inside\n", "")


def test_a_loopback_name_leads_to_the_host_on_a_host_port(world):
    script = f"{CURL} http://shop.test:8080/ http://six.test:8080/"
    assert world.output("--host-port 8080", script) == "hellohello"
    assert world.sh("--allow shop.test:8080", script, check=False).returncode == 7
    verdict = world.jail("explain", "--host", "shop.test:8080", check=False)
    assert "--host-port 8080" in verdict.stdout


def test_rules_on_a_listed_name_still_hold(world):
    script = f"{CURL} http://shop.test/"
    assert world.output("--allow shop.test,127.0.0.1:80", script) == "hello"
    assert world.sh("--deny shop.test", script, check=False).returncode == 6


def test_the_hint_for_any_other_address_is_true(world):
    script = "for name in far own old; do getent hosts $name.test || true; done"
    result = world.sh("", script)
    assert result.stdout == ""
    assert re.findall(r"--allow (\S+)", result.stderr) == ["far.test", "old.test"]
    assert f"{OWN_ADDRESS} is this host's own" in result.stderr
    assert world.output("--allow far.test", f"{CURL} http://far.test/") == "hello"


def test_a_name_that_is_added_during_the_run_is_found(world):
    look = "getent hosts new.test || echo none"
    jail = world.start(LAUNCHER, "bash", "-c", f"{look}; read; {look}")
    assert jail.stdout.readline() == "none\n"
    HOSTS.write_text("127.0.0.7 new.test\n")
    assert jail.communicate("\n")[0].split() == ["127.0.0.7", "new.test"]


def test_each_jail_of_a_project_gets_a_port_and_says_which(world):
    world.write("project/.agent-sandbox.toml", "[network]\npublish = [5173, 5174]")
    world.jail("config", "trust")
    world.environment["PATH"] += f":{INSTALLED}/vite/bin"
    serve = 'mkdir /tmp/site; cd /tmp/site; echo "$0" >page.txt; exec vite'
    said = []
    for name in ("first", "second"):
        merged = ["sh", "-c", 'exec "$@" 2>&1', "-"]
        jail = world.start(*merged, LAUNCHER, "sh", "-c", serve, name)
        said.append("")
        while "Local" not in (line := jail.stdout.readline()):
            assert line
            said[-1] += line

    assert "agent-sandbox" not in said[0]
    assert "this jail's port 5173 is at localhost:5175" in said[1]
    assert "this jail's port 5174 is at localhost:5176" in said[1]
    pages = [f"http://localhost:{port}/page.txt" for port in (5173, 5175)]
    assert world.host("curl", "-sS", *pages).stdout == "first\nsecond\n"
    assert "port 5173" in world.refusal("--publish", "5173", "true")


def test_a_jail_starts_without_a_port_that_cannot_be_had(world):
    world.config('[network]\npublish = ["81:3000"]')
    assert "port 3000 is not published" in world.jail("true").stderr
