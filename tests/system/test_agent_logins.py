"""A subscription login on the host serves a jail, which never holds its tokens."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from agents import CLAUDE, CODEX, GEMINI
from mocks import Issuer, Reply
from world import HOME, LAUNCHER, STATE, wait_until

REFRESH = r"""
token=$(sed -n 's/.*"refreshToken": "\(.*\)".*/\1/p' ~/.claude/.credentials.json)
curl -sS https://platform.claude.com/v1/oauth/token \
    --json '{"grant_type":"refresh_token","refresh_token":"'$token'","scope":"none"}'
"""
ASK = r"""
token=$(sed -n 's/.*"accessToken": "\(.*\)".*/\1/p' ~/.claude/.credentials.json)
ask() { curl -sS --path-as-is -X POST -H "Authorization: Bearer $token" "https://api.anthropic.com$1"; }
"""


def log_in(world, internet, name="claude") -> Issuer:
    issuer = Issuer(internet, name)
    world.write(*issuer.login_file(), mode=0o600)
    return issuer


def host_file(issuer: Issuer) -> str:
    return (HOME / issuer.login_file()[0]).read_text()


@pytest.mark.parametrize("agent", [CLAUDE, CODEX, GEMINI], ids=str)
def test_two_jails_refresh_at_once_and_the_host_stays_logged_in(
    world, internet, model, agent
):
    issuer = log_in(world, internet, agent.name)
    issuer.delay = 1
    world.write(
        ".gemini/settings.json",
        '{"security":{"auth":{"selectedType":"oauth-personal"}}}',
    )
    command = agent.will_run(model, "cat /proc/*/environ >environments; touch worked")
    projects = [world.project / name for name in ("one", "two")]
    for project in projects:
        world.host("git", "init", project)

    def turn(project):
        return world.host("env", "-C", project, LAUNCHER, *command).stderr

    with ThreadPoolExecutor() as pool:
        messages = list(pool.map(turn, projects))

    assert all((project / "worked").exists() for project in projects)
    assert issuer.refreshes == 1
    assert issuer.access in host_file(issuer) and issuer.refresh in host_file(issuer)
    assert model.prompts[-1].headers["Authorization"] == f"Bearer {issuer.access}"
    assert not world.leaks(*issuer.issued)
    assert "a jail may not use your" not in "".join(messages)

    world.host(*agent.command("Hello."))
    assert model.prompts[-1].mentions("Hello.")
    assert model.prompts[-1].headers["Authorization"] == f"Bearer {issuer.access}"


def test_a_token_goes_only_to_the_listed_paths(world, internet):
    issuer = log_in(world, internet)
    internet.route(r"POST .*", lambda _: Reply(b"served\n"))
    minting = "/api/oauth/claude_cli/create_api_key"

    paths = ["/v1/messages", minting, f"/v1/messages/../..{minting}"]
    answers = world.output(
        "-p claude", ASK + "".join(f"ask {path}\n" for path in paths)
    ).splitlines()

    assert answers[0] == "served"
    assert all("login for POST" in answer for answer in answers[1:])
    assert [request.headers["Authorization"] for request in internet.requests] == [
        f"Bearer {issuer.access}"
    ]


def test_logging_out_inside_leaves_the_host_logged_in(world, internet):
    issuer = log_in(world, internet)

    world.jail("claude", "auth", "logout", check=False)

    revoking = [request for request in internet.requests if "revoke" in request.path]
    assert revoking and not any(
        issuer.refresh.encode() in request.body for request in revoking
    )
    assert issuer.refresh in host_file(issuer)


def test_nothing_is_spent_that_could_not_be_saved(world, internet):
    issuer = log_in(world, internet, "gemini")
    (HOME / ".gemini").chmod(0o500)
    script = r"""
        token=$(sed -n 's/.*"refresh_token": "\(.*\)".*/\1/p' ~/.gemini/oauth_creds.json)
        curl -sS https://oauth2.googleapis.com/token -d grant_type=refresh_token -d refresh_token=$token
    """

    assert "could not be saved" in world.output("-p gemini", script)
    assert issuer.refreshes == 0
    (HOME / ".gemini").chmod(0o700)
    assert "agentsandbox" in world.output("-p gemini", script)
    assert issuer.refreshes == 1


def test_a_refresh_is_saved_although_the_jail_ends_first(world, internet):
    issuer = log_in(world, internet)
    issuer.delay = 5
    jail = world.start(LAUNCHER, "-p", "claude", "bash", "-c", f"({REFRESH}) & read")

    wait_until(lambda: issuer.refreshes)
    jail.communicate("\n")

    assert issuer.refresh in host_file(issuer)
    assert "scope" not in internet.requests[0].json()
    assert (
        not list(HOME.glob(".claude*.lock"))
        and len(list((HOME / ".claude").iterdir())) == 1
    )


def test_a_refresh_waits_for_the_agents_own_lock(world, internet):
    issuer = log_in(world, internet)
    lock = world.directory(".claude.lock")
    jail = world.start(LAUNCHER, "-p", "claude", "bash", "-c", REFRESH)

    wait_until((HOME / ".claude/.oauth_refresh.lock").exists)
    assert issuer.refreshes == 0
    lock.rmdir()

    assert json.loads(jail.communicate()[0])["expires_in"] > 3000
    assert issuer.refreshes == 1


def test_a_login_made_inside_is_kept_and_never_reaches_the_host(world, internet, model):
    issuer = log_in(world, internet, "codex")

    world.jail("codex", "login", "--with-api-key", input="dummy-from-login\n")
    result = world.jail(*CODEX.command("Hello."))

    assert model.prompts[-1].headers["Authorization"] == "Bearer dummy-from-login"
    assert f"to use the host's, remove {STATE}" in result.stderr
    assert "dummy-from-login" not in host_file(issuer)
    assert issuer.refresh in host_file(issuer)


def test_hiding_the_file_keeps_the_login_out(world, internet):
    log_in(world, internet)
    listing = "ls -A ~/.claude"

    assert ".credentials.json" not in world.output(
        "-p claude --hide ~/.claude/.credentials.json", listing
    )
    assert ".credentials.json" in world.output("-p claude", listing)
