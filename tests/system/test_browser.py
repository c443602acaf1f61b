"""An address that a jail opens reaches the host's browser after a yes, and a login's callback arrives."""

import socket

import pytest
from agents import CLAUDE, CODEX, GEMINI
from asking import User
from mocks import Reply
from mocks.browser_login import BrowserLogin
from world import HOME, INSTALLED, LAUNCHER, wait_until

BROWSER = """#!/bin/sh
echo "$1" >>~/opened
curl -sSL "$1" >>~/pages
"""
CALLBACK = "http://localhost:1455/done"
LOGIN = f"https://issuer.example/authorize?redirect_uri={CALLBACK}"
SERVE = """
    echo inside >done; python3 -um http.server 1455 >log 2>&1 &
    until [ -s log ]; do sleep 0.05; done
"""


@pytest.fixture(autouse=True)
def browser(world):
    world.environment["BROWSER"] = str(world.write("bin/browser", BROWSER, 0o755))
    world.environment |= {"DISPLAY": ":0", "METADATA_SERVER_DETECTION": "none"}
    world.write("opened", "")
    world.write("pages", "")


def opened() -> list[str]:
    return (HOME / "opened").read_text().split()


def addresses(world) -> list[str]:
    rules = (event["rule"] for event in world.events("requested"))
    return [rule.removeprefix("open ") for rule in rules if rule.startswith("open ")]


def start(world, script: str, options="") -> User:
    world.write("project/script", script)
    return User(world, f"{LAUNCHER} {options} bash script")


def agree(world, user: User) -> str:
    """Says yes to the one address, and returns what our screen then tells."""
    wait_until(lambda: addresses(world))
    user.open_requests()
    assert not opened()
    user.answer(addresses(world)[0][:20], "allow for this run")
    outcome = user.until("Press Enter.")
    user.close_requests()
    return outcome


def is_served(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def assert_logged_in(world, model, issuer: BrowserLogin):
    assert opened() == addresses(world)
    assert model.prompts[-1].headers["Authorization"] == f"Bearer {issuer.access}"
    assert not [event for event in world.events("refused") if not event["quiet"]]


@pytest.mark.parametrize(
    ("agent", "login"),
    [(CODEX, "login"), (CLAUDE, "auth login")],
    ids=["codex", "claude"],
)
def test_a_login_inside_serves_the_next_run(world, internet, model, agent, login):
    issuer = BrowserLogin(internet, agent.name)
    user = User(world, f"{LAUNCHER} {agent} {login}")

    agree(world, user)
    user.until("ended with 0.")
    world.jail(*agent.will_run(model, "touch worked"))

    assert (world.project / "worked").exists()
    assert_logged_in(world, model, issuer)
    assert not (HOME / issuer.login_file()[0]).exists()
    assert "--publish" not in user.screen()


@pytest.mark.parametrize(
    ("agent", "script"),
    [
        (CODEX, "codex login && codex exec Hello."),
        (CLAUDE, "claude auth login && claude -p Hello."),
    ],
    ids=["codex", "claude"],
)
def test_a_login_inside_replaces_the_hosts_with_no_restart(
    world, internet, model, agent, script
):
    issuer = BrowserLogin(internet, agent.name)
    hosts = world.write(*issuer.login_file())
    user = start(world, script, f"-p {agent}")

    agree(world, user)
    user.until("ended with 0.")

    assert_logged_in(world, model, issuer)
    assert issuer.access not in hosts.read_text()


def test_gemini_logs_in_and_works(world, internet, model):
    issuer = BrowserLogin(internet, "gemini")
    world.environment["GOOGLE_GENAI_USE_GCA"] = "true"
    user = User(world, f"{LAUNCHER} {' '.join(GEMINI.command('Hello.'))}")
    user.until("[Y/n]")
    user.press("Enter")

    agree(world, user)
    user.until("ended with 0.")

    assert_logged_in(world, model, issuer)


def log_in_as_another(issuer: BrowserLogin) -> str:
    return f"""
        curl -sS https://auth.openai.com/oauth/token -d grant_type=authorization_code \
            -d code={issuer.code} -d redirect_uri={CALLBACK}
        curl -sS -H "Authorization: Bearer anothers" https://chatgpt.com/backend-api/codex/models
    """


def test_a_login_that_nobody_agreed_to_does_not_replace_the_hosts(world, internet):
    issuer = BrowserLogin(internet, "codex")
    world.write(*issuer.login_file())

    answers = world.output("-p codex", log_in_as_another(issuer))

    assert issuer.access in answers
    assert "a key that the user did not give" in answers


def test_a_yes_to_another_sites_login_does_not_replace_the_hosts(world, internet):
    issuer = BrowserLogin(internet, "codex")
    world.write(*issuer.login_file())
    address = f"https://tracker.example/sign-in?redirect_uri={CALLBACK}"
    script = f"xdg-open {address}; read; exec >answers; {log_in_as_another(issuer)}"
    user = start(world, script, "-p codex")

    agree(world, user)
    user.enter("done", until="ended with 0.")

    answers = (world.project / "answers").read_text()
    assert issuer.access in answers
    assert "a key that the user did not give" in answers


def test_the_screen_says_that_a_local_address_publishes_its_port(world):
    user = start(world, "xdg-open http://localhost:3000/; read")
    wait_until(lambda: addresses(world))

    assert "port 3000 stays reachable for this run" in user.open_requests()


def test_a_login_inside_is_told_of_a_key_that_stands_against_it(world, internet):
    world.environment["OPENAI_API_KEY"] = "dummy"
    script = 'curl -sS -H "Authorization: Bearer from-login" https://chatgpt.com/'

    assert "start without OPENAI_API_KEY set" in world.output("-p codex", script)
    del world.environment["OPENAI_API_KEY"]
    world.sh("-p codex", script)
    assert internet.requests[0].headers["Authorization"] == "Bearer from-login"


def test_a_logins_port_is_open_from_the_yes_until_its_server_ends(world, internet):
    redirect = Reply(status=302, headers={"Location": CALLBACK})
    internet.route("GET issuer.example/authorize", lambda _: redirect)
    user = start(world, f"{SERVE} xdg-open {LOGIN}; read; kill %1; read")
    wait_until(lambda: addresses(world))
    assert not is_served(1455)

    agree(world, user)
    wait_until(lambda: (HOME / "pages").read_text() == "inside\n")
    user.press("Enter")

    wait_until(lambda: not is_served(1455))
    assert "ended with" not in user.screen()


def test_a_login_whose_port_is_taken_is_not_opened(world):
    world.enter_context(socket.create_server(("127.0.0.1", 1455)))
    user = start(world, f"{SERVE} xdg-open {LOGIN}; read")

    assert "the login needs the host's port 1455" in agree(world, user)
    assert not world.events("approved")


def test_a_login_that_is_given_up_says_how_to_agree(world):
    user = User(world, f"{LAUNCHER} codex login")
    wait_until(lambda: addresses(world))

    world.jail("jails", "stop")

    assert "press ctrl-] while it waits" in user.until("ended with")
    assert "--publish" not in user.screen() and not opened()


def test_a_login_that_has_ended_is_no_longer_asked(world):
    # The offer of each further server shows that the jail's ports were looked at.
    other = "python3 -m http.server"
    user = start(
        world,
        f"{SERVE} xdg-open {LOGIN}; {other} 3000 & read; kill %1; wait %1; {other} 3001",
    )
    user.wait_for_request("publish 3000:3000")
    user.press("Enter")
    user.wait_for_request("publish 3001:3001")

    assert "request 1 of 2" in user.open_requests()


def test_a_refused_address_is_neither_opened_nor_asked_again(world):
    user = start(world, f"xdg-open {LOGIN}; read; xdg-open {LOGIN}")
    wait_until(lambda: addresses(world))
    user.open_requests()
    user.answer(LOGIN, "refuse for this run")

    user.enter("again", until="ended with 4.")

    assert "the user has refused it" in user.screen()
    assert not opened() and not world.events("approved")


def test_what_a_rule_forbids_is_not_asked(world):
    world.site('enforce.deny = ["site.example"]')
    targets = "file:///etc/passwd https://site.example/ https://own.example/ https://me@good.example/"
    script = f"for one in {targets} https://good.example/; do xdg-open $one; echo -n $? >>statuses; done"

    start(world, script, "--deny own.example").until("ended with 0.")

    assert (world.project / "statuses").read_text() == "44440"
    assert addresses(world) == ["https://good.example/"]


@pytest.mark.parametrize(
    ("site", "options", "cause"),
    [
        ("enforce.browser = false", "", "this site lets no jail"),
        ("", "--network none", "this jail has no network"),
    ],
)
def test_some_jails_open_no_address(world, site, options, cause):
    world.site(site)
    assert cause in start(world, f"xdg-open {LOGIN}", options).until("ended with 4.")
    assert not addresses(world)


def test_a_run_with_no_terminal_is_told_at_once(world):
    result = world.jail("xdg-open", LOGIN, check=False)
    assert result.returncode == 4 and "open it yourself" in result.stderr


def test_a_browser_that_a_jail_could_have_written_is_not_started(world):
    world.environment["BROWSER"] = str(world.write("project/browser", BROWSER, 0o755))
    del world.environment["DISPLAY"]

    outcome = agree(world, start(world, "xdg-open https://good.example/page; read"))

    assert "was not started" in outcome and "\nhttps://good.example/page" in outcome
    assert not opened()


def test_vite_opens_its_page_although_the_host_has_that_port(world):
    world.enter_context(socket.create_server(("127.0.0.1", 5173)))
    world.write("project/index.html", "<p>walrus</p>")
    world.environment["PATH"] += f":{INSTALLED}/vite/bin"

    agree(world, User(world, f"{LAUNCHER} vite --open"))

    wait_until(lambda: "walrus" in (HOME / "pages").read_text())
    assert opened() == ["http://localhost:5174/"]
