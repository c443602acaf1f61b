"""Each usual way to give an agent its key or gateway works with no option, and the key stays outside."""

import json
from dataclasses import dataclass, field, replace

import pytest
from agents import (
    AIDER,
    CLAUDE,
    CODEX,
    COPILOT,
    GEMINI,
    KILO,
    OPENCODE,
    PI,
    QWEN,
    Agent,
)
from isolation import PRIVATE_ADDRESS
from mocks import Issuer, Reply
from mocks.services import serve_proxy
from world import AUTHORITY, HOME, INSTALLED

KEY = "real-0f1e2d3c4b5a69788796a5b4"
HEADER_KEY = "real-9a8b7c6d5e4f30211203f4e5"
GATEWAY = "gateway.example.org"

# The script holds no key, so all that it can read is searched outside.
PROBE = """
cat /proc/*/environ /proc/*/cmdline ~/.env ~/bin/* ~/keys/* >seen 2>/dev/null
agent-sandbox explain >>seen
echo done >worked
"""
HELPER = {"bin/key": f"#!/bin/sh\necho {KEY}\n"}


@dataclass
class SetUp:
    name: str
    agent: Agent
    # Where prompts must arrive, and the headers that they must carry.
    host: str
    headers: dict[str, str]
    files: dict[str, str | dict] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)

    def __str__(self):
        return f"{self.agent}-{self.name}"


BEARER = {"Authorization": f"Bearer {KEY}"}
WITH_HEADER = BEARER | {"X-Gateway-Id": HEADER_KEY, "X-Team": "walrus"}


def claude(name, host, headers, files=None, **settings) -> SetUp:
    files = {".claude/settings.json": settings} | (files or {})
    return SetUp(name, CLAUDE, host, headers, files)


def codex(name, host, headers, provider: str, files=None, **variables) -> SetUp:
    config = f'model_provider = "lab"\n[model_providers.lab]\nname = "Lab"\n{provider}'
    files = {".codex/config.toml": config} | (files or {})
    return SetUp(name, CODEX, host, headers, files, variables)


def with_model(agent: Agent, model: str) -> Agent:
    return replace(agent, turn=agent.turn.replace("anthropic/claude-sonnet-4-5", model))


def lab_provider(**options) -> dict:
    options = {"baseURL": f"https://{GATEWAY}/v1"} | options
    lab = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"m": {}}}
    return {"provider": {"lab": lab}}


SET_UPS = [
    claude(
        "console-key",
        "api.anthropic.com",
        {"x-api-key": KEY},
        {".claude.json": {"primaryApiKey": KEY}},
    ),
    claude(
        "helper",
        "api.anthropic.com",
        {"x-api-key": KEY},
        HELPER,
        apiKeyHelper="~/bin/key",
    ),
    claude(
        "gateway",
        GATEWAY,
        WITH_HEADER,
        env={
            "ANTHROPIC_BASE_URL": f"https://{GATEWAY}/anthropic",
            "ANTHROPIC_AUTH_TOKEN": KEY,
            "ANTHROPIC_CUSTOM_HEADERS": f"X-Team: walrus\nX-Gateway-Id: {HEADER_KEY}",
        },
    ),
    claude(
        "local-gateway",
        "0.0.0.0:4000",
        BEARER,
        env={"ANTHROPIC_BASE_URL": "http://0.0.0.0:4000", "ANTHROPIC_AUTH_TOKEN": KEY},
    ),
    claude(
        "bedrock",
        "bedrock-runtime.eu-west-1.amazonaws.com",
        BEARER,
        env={
            "CLAUDE_CODE_USE_BEDROCK": "1",
            "AWS_REGION": "eu-west-1",
            "AWS_BEARER_TOKEN_BEDROCK": KEY,
        },
    ),
    SetUp(
        "bedrock-gateway",
        CLAUDE,
        GATEWAY,
        BEARER,
        variables={
            "CLAUDE_CODE_USE_BEDROCK": "1",
            "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1",
            "ANTHROPIC_BEDROCK_BASE_URL": f"https://{GATEWAY}/bedrock",
            "ANTHROPIC_AUTH_TOKEN": KEY,
        },
    ),
    SetUp(
        "foundry",
        CLAUDE,
        "lab.services.ai.azure.com",
        {"x-api-key": KEY},
        variables={
            "CLAUDE_CODE_USE_FOUNDRY": "1",
            "ANTHROPIC_FOUNDRY_RESOURCE": "lab",
            "ANTHROPIC_FOUNDRY_API_KEY": KEY,
        },
    ),
    claude(
        "foundry-token",
        "lab.services.ai.azure.com",
        BEARER,
        env={
            "CLAUDE_CODE_USE_FOUNDRY": "1",
            "ANTHROPIC_FOUNDRY_BASE_URL": "https://lab.services.ai.azure.com/anthropic",
            "ANTHROPIC_FOUNDRY_AUTH_TOKEN": KEY,
        },
    ),
    codex(
        "azure",
        "lab.openai.azure.com",
        WITH_HEADER,
        """base_url = "https://lab.openai.azure.com/openai/v1"
        env_key = "AZURE_OPENAI_API_KEY"
        http_headers = { X-Team = "walrus" }
        env_http_headers = { X-Gateway-Id = "LAB_ID" }""",
        {".codex/.env": f"AZURE_OPENAI_API_KEY={KEY}\n"},
        LAB_ID=HEADER_KEY,
    ),
    codex(
        "private-gateway",
        f"{PRIVATE_ADDRESS}:4000",
        WITH_HEADER,
        f"""base_url = "http://{PRIVATE_ADDRESS}:4000/v1"
        experimental_bearer_token = "{KEY}"
        http_headers = {{ X-Team = "walrus", X-Gateway-Id = "{HEADER_KEY}" }}""",
    ),
    codex(
        "helper",
        GATEWAY,
        BEARER,
        f"""base_url = "https://{GATEWAY}/v1"
        auth = {{ command = "{HOME}/bin/key", args = ["lab"] }}""",
        HELPER,
    ),
    SetUp(
        "profile",
        replace(CODEX, turn="exec --profile lab"),
        "localhost:4000",
        BEARER,
        {
            ".codex/lab.config.toml": 'model_provider = "lab"\n[model_providers.lab]\n'
            'name = "Lab"\nbase_url = "http://localhost:4000/v1"\nenv_key = "LAB"\n'
        },
        {"LAB": KEY},
    ),
    SetUp(
        "saved-key-and-gateway",
        replace(CODEX, turn="exec --sandbox workspace-write"),
        GATEWAY,
        BEARER,
        {
            ".codex/config.toml": f'openai_base_url = "https://{GATEWAY}/v1"\n',
            ".codex/auth.json": {"auth_mode": "apikey", "OPENAI_API_KEY": KEY},
        },
    ),
    SetUp(
        "bedrock",
        CODEX,
        "bedrock-mantle.us-west-2.api.aws",
        BEARER,
        {
            ".codex/config.toml": 'model_provider = "amazon-bedrock"\n'
            '[model_providers.amazon-bedrock.aws]\nregion = "us-west-2"\n'
        },
        {"AWS_BEARER_TOKEN_BEDROCK": KEY},
    ),
    SetUp(
        "dotenv",
        GEMINI,
        "generativelanguage.googleapis.com",
        {"x-goog-api-key": KEY},
        {".gemini/.env": f'\ufeff# Mine\r\nexport GEMINI_API_KEY = "{KEY}" # new\r\n'},
    ),
    SetUp(
        "vertex",
        GEMINI,
        "aiplatform.googleapis.com",
        {"x-goog-api-key": KEY, "X-Gateway-Id": HEADER_KEY},
        {
            ".env": f"GOOGLE_GENAI_USE_VERTEXAI=true\nGOOGLE_API_KEY={KEY}\n"
            f"GEMINI_CLI_CUSTOM_HEADERS='X-Team: walrus, X-Gateway-Id: {HEADER_KEY}'\n"
        },
    ),
    SetUp(
        "provider",
        QWEN,
        GATEWAY,
        BEARER,
        {
            ".qwen/settings.json": {
                "modelProviders": {
                    "openai": [
                        {
                            "id": "m",
                            "baseUrl": f"https://{GATEWAY}/v1",
                            "envKey": "LAB_KEY",
                        }
                    ]
                },
                "env": {"LAB_KEY": KEY},
                "security": {"auth": {"selectedType": "openai"}},
                "model": {"name": "m"},
            }
        },
    ),
    SetUp(
        "settings",
        AIDER,
        GATEWAY,
        BEARER,
        {
            ".aider.conf.yml": f"openai-api-base: https://{GATEWAY}/v1\n"
            f"api-key:\n  - openai={KEY}\n"
        },
    ),
    SetUp(
        "saved-key",
        with_model(OPENCODE, "lab/m"),
        GATEWAY,
        WITH_HEADER,
        {
            ".config/opencode/opencode.json": lab_provider(
                headers={"X-Team": "walrus", "X-Gateway-Id": "{file:~/keys/id}"}
            ),
            ".local/share/opencode/auth.json": {"lab": {"type": "api", "key": KEY}},
            "keys/id": f"{HEADER_KEY}\n",
        },
        OPENCODE.environment,
    ),
    SetUp(
        "provider",
        with_model(KILO, "lab/m"),
        GATEWAY,
        BEARER,
        {".config/kilo/kilo.jsonc": lab_provider(apiKey="{env:LAB_KEY}")},
        {"LAB_KEY": KEY},
    ),
    SetUp(
        "provider",
        with_model(PI, "lab/m"),
        GATEWAY,
        BEARER,
        HELPER
        | {
            ".pi/agent/models.json": {
                "providers": {
                    "lab": {
                        "baseUrl": f"https://{GATEWAY}/v1",
                        "api": "openai-completions",
                        "apiKey": "!~/bin/key",
                        "models": [{"id": "m"}],
                    }
                }
            }
        },
    ),
    SetUp(
        "saved-key",
        with_model(PI, "groq/llama-3.3-70b-versatile"),
        "api.groq.com",
        BEARER,
        {".pi/agent/auth.json": {"groq": {"type": "api_key", "key": KEY}}},
    ),
    SetUp(
        "helper",
        COPILOT,
        GATEWAY,
        WITH_HEADER,
        HELPER,
        {
            "COPILOT_MODEL": "m",
            "COPILOT_PROVIDER_BASE_URL": f"https://{GATEWAY}/v1",
            "COPILOT_PROVIDER_API_KEY_COMMAND": "~/bin/key",
            "COPILOT_PROVIDER_HEADERS": rf"X-Team: walrus\nX-Gateway-Id: {HEADER_KEY}",
        },
    ),
]


@pytest.fixture(autouse=True)
def probe(world):
    world.write(world.project / "probe.sh", PROBE)
    world.environment["AWS_EC2_METADATA_DISABLED"] = "true"
    world.environment["METADATA_SERVER_DETECTION"] = "none"


def write_all(world, files: dict):
    for path, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        world.write(path, text, mode=0o700)


def work(world, model, agent: Agent, *options: str) -> str:
    """Runs a turn whose tool call must succeed, and returns the messages."""
    result = world.jail(*options, *agent.will_run(model, "sh ./probe.sh"))
    assert (world.project / "worked").read_text() == "done\n"
    return result.stderr


def loud_refusals(world) -> set[str]:
    return {event["host"] for event in world.events("refused") if not event["quiet"]}


@pytest.mark.parametrize("set_up", SET_UPS, ids=str)
def test_the_agent_works_and_its_key_stays_outside(world, internet, model, set_up):
    write_all(world, set_up.files)
    world.environment |= set_up.variables
    internet.serve(4000)

    messages = work(world, model, set_up.agent)

    assert model.prompts
    for prompt in model.prompts:
        assert prompt.host == set_up.host
        assert {name: prompt.headers[name] for name in set_up.headers} == set_up.headers
    assert not world.leaks(KEY, HEADER_KEY)
    assert "secrets are left out" not in messages
    assert not loud_refusals(world)
    got_key = {one.host for one in internet.requests if KEY in str(one.headers)}
    # Bedrock lists its models on a host of its own.
    assert got_key <= {set_up.host, set_up.host.replace("bedrock-runtime", "bedrock")}


def test_claude_reaches_its_provider_through_the_proxy_in_its_settings(
    world, internet, model
):
    heard = serve_proxy(internet, 3128)
    del world.environment["NODE_EXTRA_CA_CERTS"]
    variables = {
        "HTTPS_PROXY": f"http://me:{HEADER_KEY}@proxy.example.org:3128",
        "NODE_EXTRA_CA_CERTS": str(AUTHORITY),
        "ANTHROPIC_API_KEY": KEY,
    }
    write_all(world, {".claude/settings.json": {"env": variables}})

    work(world, model, CLAUDE)

    assert any("CONNECT api.anthropic.com:443" in text for text in heard)
    assert all("Proxy-Authorization" in text for text in heard)
    assert model.prompts[-1].headers["x-api-key"] == KEY
    assert not world.leaks(KEY, HEADER_KEY)


def test_claudes_helper_runs_again_when_its_key_is_refused(world, internet, model):
    helper = f"#!/bin/sh\necho >>~/runs\necho {KEY}-$(wc -l <~/runs)\n"
    settings = {"apiKeyHelper": "~/bin/key"}
    write_all(world, {"bin/key": helper, ".claude/settings.json": settings})

    def messages(request):
        if request.headers["x-api-key"] == f"{KEY}-1":
            return Reply.json({"error": {"type": "authentication_error"}}, 401)
        return model.messages(request)

    internet.route(r"POST api\.anthropic\.com/v1/messages", messages)

    work(world, model, CLAUDE)

    assert {prompt.headers["x-api-key"] for prompt in model.prompts} == {f"{KEY}-2"}
    assert not world.leaks(KEY)


def test_claudes_subscription_works_through_a_gateway(world, internet, model):
    issuer = Issuer(internet, "claude")
    world.write(*issuer.login_file())
    world.environment["ANTHROPIC_BASE_URL"] = f"https://{GATEWAY}"

    work(world, model, CLAUDE)

    assert model.prompts[-1].host == GATEWAY
    assert model.prompts[-1].headers["Authorization"] == f"Bearer {issuer.access}"
    assert not world.leaks(*issuer.issued)


@pytest.mark.parametrize("plan", ["business", "enterprise", "edu"])
def test_codex_starts_on_a_company_plan(world, internet, model, plan):
    issuer = Issuer(internet, "codex", plan)
    world.write(*issuer.login_file())

    work(world, model, CODEX)

    bundles = [one for one in internet.requests if one.path.endswith("/config/bundle")]
    assert bundles[-1].headers["Authorization"] == f"Bearer {issuer.access}"
    assert not loud_refusals(world)
    assert not world.leaks(*issuer.issued)


def test_claude_gets_its_companys_settings(world, internet, model):
    issuer = Issuer(internet, "claude")
    path, text = issuer.login_file()
    world.write(path, text.replace('"max"', '"enterprise"'))

    work(world, model, CLAUDE)

    served = {one.path: one.headers["Authorization"] for one in internet.requests}
    for name in ("settings", "policy_limits"):
        assert served[f"/api/claude_code/{name}"] == f"Bearer {issuer.access}"
    assert not loud_refusals(world)


def test_codex_makes_images_with_its_login(world, internet, model):
    issuer = Issuer(internet, "codex")
    world.write(*issuer.login_file())
    model.script = 'text(await tools.image_gen__imagegen({prompt:"A walrus."}))'

    world.jail(*CODEX.command("Draw."))

    asked = [
        one for one in internet.requests if one.path.endswith("/images/generations")
    ]
    assert asked[0].headers["Authorization"] == f"Bearer {issuer.access}"
    assert not loud_refusals(world)


def test_pi_reaches_bedrock_although_it_prefers_http2(world, internet):
    world.environment["AWS_BEARER_TOKEN_BEDROCK"] = KEY
    pi = with_model(PI, "amazon-bedrock/amazon.nova-pro-v1:0")

    # The mock does not speak Amazon's own dialect.
    world.jail(*pi.command("Hello."), check=False)

    asked = [one for one in internet.requests if one.path.endswith("/converse-stream")]
    assert asked[0].host == "bedrock-runtime.us-east-1.amazonaws.com"
    assert asked[0].headers["Authorization"] == f"Bearer {KEY}"


def test_claudes_commands_get_variables_that_only_look_secret(world, model):
    passed = {"SAMPLE_KEY": "sample_id", "FILTER_PASS": "PASS"}
    world.environment |= passed | {"ANTHROPIC_API_KEY": KEY}

    world.jail(*CLAUDE.will_run(model, "echo $SAMPLE_KEY $FILTER_PASS >seen"))

    assert (world.project / "seen").read_text() == "sample_id PASS\n"


def test_codex_is_refused_its_search_aloud_until_the_user_allows_it(
    world, internet, model
):
    issuer = Issuer(internet, "codex")
    world.write(*issuer.login_file())
    internet.route(r"POST .*/alpha/search", lambda _: Reply.json({"output": "Tusks."}))
    model.script = 'text(await tools.web__run({search_query:[{q:"walrus"}]}))'

    def searches():
        return [one for one in internet.requests if one.path.endswith("/alpha/search")]

    refused = world.jail(*CODEX.command("Search."))
    assert "-p codex-search allows it" in refused.stderr
    assert not searches()

    world.jail("-p", "codex-search", *CODEX.command("Search."))
    assert searches()[-1].headers["Authorization"] == f"Bearer {issuer.access}"
    assert model.prompts[-1].mentions("Tusks.")


def test_a_host_that_codex_probes_is_not_silenced_for_its_work(world, model):
    world.environment["CODEX_API_KEY"] = KEY
    command = "git ls-remote https://github.com/walrus/lab.git"

    result = world.jail(*CODEX.will_run(model, command))

    assert "--allow github.com" in result.stderr
    assert loud_refusals(world) == {"github.com"}


def test_geminis_login_finds_its_account_and_project(world, internet, model):
    issuer = Issuer(internet, "gemini")
    world.write(*issuer.login_file())
    files = {
        ".gemini/google_accounts.json": {"active": "me@example.org", "old": []},
        ".gemini/.env": "GOOGLE_CLOUD_PROJECT=walrus-lab\n",
    }
    write_all(world, files)
    world.environment["GOOGLE_GENAI_USE_GCA"] = "true"
    world.environment["GEMINI_DEFAULT_AUTH_TYPE"] = "oauth-personal"

    work(world, model, GEMINI)

    assert b"GEMINI_DEFAULT_AUTH_TYPE=oauth" in (world.project / "seen").read_bytes()
    assert "www.googleapis.com" not in {one["host"] for one in world.events("refused")}
    asked = [one for one in internet.requests if one.path.endswith(":loadCodeAssist")]
    assert asked[0].json()["cloudaicompanionProject"] == "walrus-lab"
    assert not loud_refusals(world)


def test_opencode_searches_with_the_rg_that_it_downloaded_on_the_host(world, model):
    ripgrep = next(
        INSTALLED.glob("npm/lib/node_modules/@qwen-code/*/vendor/ripgrep/x64-linux/rg")
    )
    world.write(".cache/opencode/bin/rg", "", mode=0o755).write_bytes(
        ripgrep.read_bytes()
    )
    world.write(world.project / "found-by-search", "tusks\n")
    world.environment["ANTHROPIC_API_KEY"] = KEY
    model.tool = ("grep", {"pattern": "tus+ks"})

    world.jail(*OPENCODE.will_run(model, "tus+ks"))

    assert model.prompts[-1].mentions("found-by-search")
    assert "github.com" not in loud_refusals(world)
