"""The layers of configuration: who may say what, and who wins."""

import json
import os
import random
import socket

import jsonschema
import pytest
from isolation import INTERNET_ADDRESS
from mocks import Reply
from mocks.services import serve_proxy
from world import HOME

PROJECT_FILE = "project/.agent-sandbox.toml"


def allows(world, *words) -> bool:
    status = world.jail("explain", *words, check=False).returncode
    assert status in (0, 1)
    return status == 0


def test_later_layers_win_and_lists_add_up(world):
    def layer(name):
        return f'env.set = {{ LAST = "{name}", {name} = 1 }}\n'

    world.site(layer("SITE"))
    world.config(
        layer("USER_")
        + '[projects."~/project"]\n'
        + layer("TABLE")
        + '[projects."~/other"]\n'
        + layer("OTHER")
    )
    script = "echo $LAST $SITE$USER_$TABLE$PROJECT$OTHER"
    assert world.output("", script) == "TABLE 111"
    world.write(PROJECT_FILE, layer("PROJECT"))
    world.jail("config", "trust")
    assert world.output("", script) == "PROJECT 1111"
    assert (
        world.output(f"-c {world.write('extra.toml', layer('EXTRA'))}", script)
        == "EXTRA 1111"
    )


def test_a_project_file_only_tightens_until_it_is_trusted_and_after_an_edit(world):
    world.write("data/file", "")
    world.write("project/private/inner/file", "secret")
    text = 'files = { read = "~/data", hide = ["private", "absent"] }\nnetwork.mode = "host"\nlimits.timeout = "1h"\n'
    world.write(PROJECT_FILE, text)
    script = "ls ~/data; cat private/inner/file"

    result = world.sh("-r private/inner", script + " || true", check=False)
    assert result.stdout == "" and "skipped: files.read, network.mode;" in result.stderr
    assert not allows(world, "-r", "private/inner", "--path", "private/inner/file")
    assert "1h" in world.jail("explain").stdout

    world.write(PROJECT_FILE, text.replace(', "absent"', ""))
    assert (
        "inside a jail"
        in world.sh("", "agent-sandbox config trust", check=False).stderr
    )
    assert 'files.read = "~/data"' in world.jail("config", "trust").stdout
    assert world.output("-r private/inner", script) == "file\nsecret"

    world.write(PROJECT_FILE, text + "# edited")
    assert not allows(world, "--path", HOME / "data/file")


def test_a_project_cannot_switch_off_the_check_for_strangers_keys(world):
    world.environment["ANTHROPIC_API_KEY"] = "real-value"
    world.write(PROJECT_FILE, 'env.block = "ANTHROPIC_*"')
    answer = world.output(
        "-p claude",
        "echo $ANTHROPIC_API_KEY; curl -s -H 'x-api-key: stranger' https://api.anthropic.com/",
    )
    assert answer.startswith("agent-sandbox refused")


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ('network = "allowlist"', "--network host"),
        ('deny = "bad.example"', "--network host"),
        ('deny = "*:8080"', "--host-port 8080"),
        ('network = "none"', "--host-port 8080"),
        ('network = "none"', "--publish 8080"),
        ("nested = false", "--nested"),
        ("learn = false", "--learn"),
        ('backend = "namespaces"', "--backend landlock"),
        ('limits.timeout = "1m"', "--timeout 2m"),
        ('deny_devices = "/dev/ful*"', "--device /dev/full"),
        ("sockets = []", "--socket ~/sockets"),
        ('project_parents = "~/project"', "--project-dir ~/sockets"),
        ('require = "landlock-files"', "--nested"),
        ('slurm_scope = "jail"', "-c ~/wide.toml"),
        ('job_network = "inherit"', "-c ~/wide.toml"),
    ],
)
def test_what_the_site_forbids_is_refused_by_its_line(world, rule, options):
    world.directory("sockets")
    world.write("wide.toml", 'slurm = { scope = "user", job_network = "host" }')
    words = [*options.replace("~", str(HOME)).split(), "true"]
    world.jail(*words)
    world.site(f"[enforce]\n{rule}")
    world.jail("true")
    assert "/etc/agent-sandbox/config.toml:2" in world.refusal(*words)


def test_no_option_variable_profile_or_link_gets_round_the_site(world, internet):
    world.write("data/clinical/inner/file", "secret")
    world.link("alias", "data/clinical/inner")
    world.site(f"""
        [enforce]
        hide = "~/data/clinical"
        protect = "~/data"
        block = "SITE_*"
        deny = ["*.bad.example", "{INTERNET_ADDRESS}:443"]
    """)
    world.write(
        ".config/agent-sandbox/profiles/wide.toml",
        f'files.read = {{ from = "{HOME}/data/clinical/inner", at = "/moved" }}',
    )
    world.environment |= {
        "SITE_VALUE": "secret",
        "HOME": str(world.directory("elsewhere")),
        "XDG_CONFIG_HOME": str(HOME / ".config"),
    }
    internet.route("GET .*", lambda _: Reply(b"secret"))
    heard = serve_proxy(internet, 3128)
    world.environment["HTTPS_PROXY"] = "localhost:3128"
    options = f"-p wide -w {HOME}/data -r {HOME}/alias -e SITE_VALUE -e SITE_SET=secret --allow a.bad.example,good.example"
    script = f"""
        cat {HOME}/data/clinical/inner/file {HOME}/alias/file /moved/file || echo $SITE_VALUE $SITE_SET
        touch {HOME}/data/new || curl -s https://a.bad.example/ https://good.example/ || echo end
    """
    assert world.output(options, script) == "end"
    assert not heard and not (HOME / "data/new").exists()
    assert "would stay refused" in world.refusal("config", "allow", "a.bad.example")


def test_a_broken_or_writable_site_file_stops_the_run(world):
    world.site("[enforce]\nhidde = []")
    assert "config.toml:2" in (message := world.refusal("true")) and "`hide`" in message
    world.site("").chmod(0o666)
    assert "root alone" in world.refusal("true")
    world.site("").chmod(0o644)
    world.config("[enforce]\nlearn = true")
    assert "belongs in the site's" in world.refusal("true")


def test_the_site_gets_a_copy_of_the_records(world):
    world.own_devices()
    world.site("enforce.syslog = true")
    assert "syslog" in world.refusal("true")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind("/dev/log")
        os.chmod("/dev/log", 0o666)
        world.jail("true")
        assert [
            json.loads(log.recv(65536).split(b" ", 2)[2])["event"] for _ in range(2)
        ] == ["start", "end"]


@pytest.mark.parametrize("seed", range(12))
def test_explain_agrees_with_the_jail_in_any_order_and_spelling_and_the_site_wins(
    world, seed
):
    chance = random.Random(seed)
    places = [
        HOME / path
        for path in ("d", "d/a", "d/a/b", "d/a/b/c", "d/e", "project/p", "project/p/q")
    ]
    files = [world.write(place / "file", "content") for place in places]
    world.link("link", "d")
    rules = [
        (
            chance.choice(["read", "write", "write", "hide", "protect"]),
            chance.choice(places),
        )
        for _ in range(6)
    ]
    pinned, kind = chance.choice(places), chance.choice(["hide", "protect"])
    world.site(f'enforce.{kind} = "{pinned}"')

    def options():
        chance.shuffle(rules)
        spellings = [
            str,
            "{}/".format,
            "{0}/../{0.name}".format,
            lambda path: str(path).replace("/d/", "/link/"),
        ]
        return [
            f"--{access}={chance.choice(spellings)(path)}" for access, path in rules
        ]

    def explained(file):
        verdict = json.loads(
            world.jail(
                "explain", *options(), "--json", "--path", file, check=False
            ).stdout
        )
        return verdict["effect"] if verdict["allowed"] else "closed"

    script = "for file; do if ! grep -qs content $file; then echo closed; elif test -w $file; then echo writable; else echo read-only; fi; done"
    found = world.jail(*options(), "sh", "-c", script, "sh", *files).stdout.split()
    assert found == list(map(explained, files))
    assert {
        state for file, state in zip(files, found) if file.is_relative_to(pinned)
    } <= {"closed", "read-only" if kind == "protect" else "closed"}


def test_files_as_people_save_them_give_the_clean_files_result(world):
    world.directory("données 1")
    world.environment["PLACE"] = "données 1"

    def effects(text):
        world.config(text)
        summary = json.loads(world.jail("explain", "--json").stdout)
        return [
            (rule["effect"], rule["subject"])
            for part in ("files", "network", "limits")
            for rule in summary[part]
        ]

    clean = effects(
        f'files.read = ["{HOME}/données 1"]\nnetwork.allow = ["lab.example"]\nlimits.memory = "4G"\n'
    )
    assert (
        effects(
            '\ufeff[files]\r\nread = "~/$PLACE/"\r\n[network]\r\nallow = "HTTPS://Lab.Example/a?b"\r\n[limits]\r\nmemory = "4gb"\r\n'
        )
        == clean
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * 2_000_000, "larger than"),
        ("a = " + "[" * 100_000, "config.toml:1"),
        ('extends = "one"', "one extends two extends one"),
        ('\n[limits]\nmemory = "4 apples"', "config.toml:3"),
        ('[projects."~/other"]\nnetwork.allow = "a b"', "is not a host"),
        (None, "not a regular file"),
    ],
    ids=range(6),
)
def test_validate_gives_the_cause(world, text, cause):
    assert "valid" in world.jail("config", "validate").stdout
    world.write(".config/agent-sandbox/profiles/one.toml", 'extends = "two"')
    world.write(
        ".config/agent-sandbox/profiles/two.toml",
        'extends = "one"' if "extends" in cause else "",
    )
    world.config(text) if text else os.mkfifo(
        HOME / ".config/agent-sandbox/config.toml"
    )
    assert cause in world.refusal("config", "validate")


def test_the_schema_refuses_an_unknown_key(world):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            {"files": {"reed": []}}, json.loads(world.jail("config", "schema").stdout)
        )


def test_a_docker_profile_only_narrows(world):
    rules = [
        {"names": ["mkdir", "mkdirat", "clone3"], "action": "SCMP_ACT_ERRNO"},
        {"names": ["unshare"], "action": "SCMP_ACT_ALLOW"},
    ]
    profile = world.write(
        "profile.json",
        json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules}),
    )
    script = "! mkdir new && ! unshare -U true && node -e 'fs.promises.readdir(`.`).then(() => console.log(1))'"
    assert world.output(f"--seccomp {profile}", script) == "1"
    assert "Docker's format" in world.refusal(
        "--seccomp", world.write("bad.json", "{}"), "true"
    )
