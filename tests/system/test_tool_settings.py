"""Package and version managers keep the user's settings and downloads, less their secrets."""

from pathlib import Path

import pytest
import trustme
from mocks.services import serve_git, serve_registries
from package_managers import MANAGERS, PYTHON, on_path, use_stock_settings
from world import AUTHORITY, HOME

MIRROR = "mirror.example"


@pytest.fixture(autouse=True)
def stock(world, internet):
    use_stock_settings(world)
    serve_registries(internet, MIRROR)


def assert_same_inside(world, script: str, expected: str):
    assert world.host("bash", "-ec", script).stdout.strip() == expected
    assert world.output("", script) == expected


@pytest.fixture
def company(world) -> Path:
    """The mirror's authority is in one file of the home, and in no variable or other list."""
    system = Path("/etc/ssl/certs/ca-certificates.crt")
    world.callback(system.write_bytes, system.read_bytes())
    system.write_bytes(trustme.CA().cert_pem.bytes())
    world.environment = {
        name: value
        for name, value in world.environment.items()
        if value != str(AUTHORITY)
    }
    return world.write("certificates/company.pem", AUTHORITY.read_text())


@pytest.mark.parametrize("options", ["", f"--secret NPM_TOKEN={MIRROR}"])
def test_npms_cafile(world, company, options):
    world.environment["NPM_TOKEN"] = "npm_" + "R3al" * 9
    world.write("certificates/other", "")
    world.write(
        ".npmrc",
        f"registry=https://{MIRROR}/\nfetch-retries=0\ncafile=~/certificates/company.pem\n",
    )
    script = "npm view walrus version; ls ~/certificates"
    assert world.output(f"-p node {options}", script).split() == ["1.0.0", company.name]


def test_pips_cert(world, company):
    on_path(world, PYTHON / "bin")
    settings = f"[global]\nindex-url = https://{MIRROR}/simple\ncert = {company}\n"
    world.write(".config/pip/pip.conf", settings)
    world.jail("pip", "download", "--retries=0", "walrus")


def test_a_file_of_authorities_that_holds_a_key_stays_outside(world, company):
    world.write(".npmrc", f"cafile={company}\n")
    world.jail("cat", company)
    with company.open("ab") as file:
        file.write(trustme.CA().private_key_pem.bytes())
    assert "PRIVATE" not in world.jail("cat", company, check=False).stdout


def test_mises_shims_run_the_version_that_is_chosen(world):
    world.place(".local/bin/mise", MANAGERS / "bin/mise")
    for version in ("20.0.0", "21.0.0"):
        node = f".local/share/mise/installs/node/{version}/bin/node"
        world.write(node, f"#!/bin/sh\necho {version}\n", mode=0o755)
    world.write(
        ".config/mise/config.toml",
        '[tools]\nnode = "20.0.0"\n[env]\nAPI_TOKEN = "hunter2-canary"\n',
    )
    world.write("project/part/mise.toml", '[tools]\nnode = "21.0.0"\n[env]\nA = "1"\n')
    world.environment["MISE_OFFLINE"] = "1"
    world.host(HOME / ".local/bin/mise", "trust", "part/mise.toml")
    world.host(HOME / ".local/bin/mise", "reshim")
    on_path(world, HOME / ".local/share/mise/shims")

    assert_same_inside(world, "node; cd part; node", "20.0.0\n21.0.0")
    assert "canary" not in world.output("", "cat ~/.config/mise/config.toml")


def test_mavens_mirror_is_kept_and_its_logins_are_not(world, internet):
    on_path(world, MANAGERS / "bin")
    world.write(
        ".m2/settings.xml",
        f"""<?xml version="1.0"?>
        <settings xmlns="http://schema.example/SETTINGS/1.0.0">
          <servers><server><id>lab</id><password>canary</password></server></servers>
          <mirrors><!-- canary --><mirror><id>lab</id><mirrorOf>*</mirrorOf>
            <url><![CDATA[http://me:canary@{MIRROR}/maven]]></url></mirror></mirrors>
          <profiles><profile><id>a</id><properties><login>canary</login></properties></profile></profiles>
        </settings>""",
    )

    world.jail("--allow", "@packages", "mvn", "-B", "a:a:1:a", check=False)

    assert internet.requests[0].path == "/maven/a/a/1/a-1.pom"
    assert world.events("start")[-1]["policy"]["allow"] == [MIRROR]
    assert not world.leaks("canary")


def test_poetry_finds_its_environment(world):
    on_path(world, MANAGERS / "bin")
    world.write(
        "project/pyproject.toml",
        f"""[project]\nname = "a"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["walrus"]
        [tool.poetry]\npackage-mode = false
        [[tool.poetry.source]]\nname = "lab"\nurl = "https://{MIRROR}/simple"\n""",
    )
    world.environment["POETRY_KEYRING_ENABLED"] = "false"
    world.host("poetry", "install")

    assert world.output("", "poetry run python -m walrus") == "tusks"


def test_pre_commit_runs_the_hosts_hooks_and_fetches_more(world, internet):
    on_path(world, MANAGERS / "bin")
    serve_git(internet, "forge.example", world.directory("forge"))
    entries = []
    for name in ("one", "two"):
        hook = f"- {{id: {name}, name: {name}, entry: 'true', language: system, always_run: true}}"
        world.write(f"forge/{name}.git/.pre-commit-hooks.yaml", hook)
        script = "git init -q; git add .; git commit -qm hook; git tag v1.0"
        world.host("sh", "-ec", f"cd ~/forge/{name}.git; {script}")
        url = f"https://forge.example/{name}.git"
        entries.append(f"- {{repo: '{url}', rev: v1.0, hooks: [{{id: {name}}}]}}\n")
    script = "git add .; pre-commit run --all-files | grep -c Passed"

    world.write("project/.pre-commit-config.yaml", "repos:\n" + entries[0])
    assert_same_inside(world, script, "1")

    world.write("project/.pre-commit-config.yaml", "repos:\n" + "".join(entries))
    assert world.output("--allow forge.example", script) == "2"
    assert len(list(HOME.glob(".cache/pre-commit/repo*"))) == 1


def test_what_pixi_installed_globally_runs(world):
    index = '{"name": "walrus", "version": "1", "build": "0", "build_number": 0, "subdir": "noarch"}'
    world.write("package/info/index.json", index)
    world.write("package/info/files", "bin/walrus\n")
    world.write("package/bin/walrus", "#!/bin/sh\necho tusks\n", mode=0o755)
    archive = "walrus-1-0.tar.bz2"
    world.write(
        "channel/noarch/repodata.json", f'{{"packages": {{"{archive}": {index}}}}}'
    )
    pack = f"cd ~/package; {PYTHON}/bin/python3 -m tarfile -c ~/channel/noarch/{archive} info bin"
    world.host("sh", "-ec", pack)
    channel = f"file://{HOME}/channel"
    world.host(
        MANAGERS / "bin/pixi", "global", "install", "--channel", channel, "walrus"
    )
    on_path(world, HOME / ".pixi/bin")

    assert_same_inside(world, "walrus", "tusks")
