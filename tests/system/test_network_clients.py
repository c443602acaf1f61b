"""Real clients, none of which is told of a proxy, reach allowed hosts and fail at once on others."""

import subprocess

import pytest
from mocks import Reply
from mocks.services import serve_git, serve_registries
from world import AUTHORITY, HOME, INSTALLED, wait_until

CLIENTS = {
    "curl": "env -i /usr/bin/curl -sS https://HOST/",
    "node": "node -e 'fetch(\"https://HOST/\").then(r => r.text()).then(console.log)'",
    "python": "python3 -c 'from urllib.request import *; print(urlopen(\"https://HOST/\").read())'",
    "java": "java -Djavax.net.ssl.trustStore=store -Djavax.net.ssl.trustStorePassword=secret Get.java https://HOST/",
}
JAVA = """
class Get {
    public static void main(String[] words) throws Exception {
        java.net.URI.create(words[0]).toURL().openStream().transferTo(System.out);
    }
}
"""


def assert_only_the_allowed_works(
    world, internet, script, expected, rule="good.example"
):
    options = f"--allow {rule}"
    assert expected in world.output(options, script.replace("HOST", "good.example"))
    refused = world.sh(options, script.replace("HOST", "bad.example"), check=False)
    assert refused.returncode != 0
    assert "--allow bad.example" in refused.stderr
    assert "bad.example" not in internet.lookups


@pytest.mark.parametrize("client", CLIENTS)
def test_a_web_client(world, internet, client):
    internet.route("GET .*", lambda _: Reply(b"hello"))
    if client == "java":
        world.write("project/Get.java", JAVA)
        world.host(
            "keytool",
            "-importcert",
            "-noprompt",
            "-file",
            AUTHORITY,
            "-keystore",
            "store",
            "-storepass",
            "secret",
        )
    assert_only_the_allowed_works(world, internet, CLIENTS[client], "hello")


@pytest.fixture
def remote(world):
    world.host("git", "commit", "--allow-empty", "-m", "Start")
    world.host("git", "clone", "--bare", ".", HOME / "served/one.git")
    return HOME / "served"


def test_git_over_https(world, internet, remote):
    serve_git(internet, "good.example", remote)
    assert_only_the_allowed_works(
        world, internet, "git ls-remote https://HOST/one.git", "HEAD"
    )


def test_git_over_ssh(world, internet, remote):
    for key in ("../host_key", "key"):
        world.host("ssh-keygen", "-t", "ed25519", "-N", "", "-f", key)
    settings = [
        f"HostKey={HOME}/host_key",
        f"AuthorizedKeysFile={world.project}/key.pub",
        "StrictModes=no",
    ]
    server = [
        INSTALLED / "clients/bin/sshd",
        "-i",
        "-f",
        "/dev/null",
        *(f"-o{setting}" for setting in settings),
    ]
    internet.serve(
        22,
        lambda client: subprocess.run(
            [*world.as_user, *server], stdin=client, stdout=client, check=False
        ),
    )
    script = f"GIT_SSH_COMMAND='ssh -i key -o StrictHostKeyChecking=no' git ls-remote tester@HOST:{remote}/one.git"
    assert_only_the_allowed_works(world, internet, script, "HEAD", "good.example:22")


def test_psql(world, internet):
    data, programs = HOME / "database", INSTALLED / "clients/bin"
    world.host(programs / "initdb", "--no-sync", "--auth=trust", data)
    (data / "pg_hba.conf").write_text("host all all all trust\n")
    server = world.start(programs / "postgres", "-D", data, "-h", "0.0.0.0", "-k", "")
    world.callback(server.wait)
    world.callback(server.terminate)
    wait_until(
        lambda: (
            world.host(
                programs / "pg_isready", "-h", "localhost", check=False
            ).returncode
            == 0
        )
    )
    script = f"{programs}/psql -h HOST -tc 'select 6 * 7' postgres"
    assert_only_the_allowed_works(world, internet, script, "42", "good.example:5432")


def test_pip_and_npm_follow_the_users_settings_and_never_the_projects(world, internet):
    serve_registries(internet, "mirror.example")
    world.write(
        ".config/pip/pip.conf",
        "[global]\nindex-url = https://me:pip-password@mirror.example/simple\n",
    )
    world.write(
        ".npmrc",
        "registry=https://mirror.example/\n//mirror.example/:_authToken=npm-password\n",
    )
    pip = f"{INSTALLED}/python/bin/pip install --target lib walrus; PYTHONPATH=lib python3 -m walrus"

    assert world.output(f"-p python -r {INSTALLED}/python", pip).endswith("tusks")
    assert world.output("-p node", "npm install walrus; node -r walrus -e 0").endswith(
        "tusks"
    )
    assert not world.leaks("pip-password", "npm-password")

    world.write("project/.npmrc", "registry=https://bad.example/\nfetch-retries=0\n")
    assert (
        "--allow bad.example" in world.jail("npm", "view", "walrus", check=False).stderr
    )
    assert "bad.example" not in internet.lookups
