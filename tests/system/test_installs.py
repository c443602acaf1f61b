"""What is installed in a jail lands in its home and is found there, beside what the host has."""

import pytest
from mocks import Reply
from mocks.services import serve_registries
from package_managers import (
    MANAGERS,
    PYTHON,
    on_path,
    rust_programs,
    use_stock_settings,
)
from world import HOME, INSTALLED

MIRROR = "mirror.example"


@pytest.fixture(autouse=True)
def usual_host(world, internet):
    """Has a mirror, and an older `walrus` of its own in `~/.local/bin`."""
    use_stock_settings(world)
    serve_registries(internet, MIRROR)
    world.write(".npmrc", f"registry=https://{MIRROR}/\naudit=false\n")
    index = f"https://{MIRROR}/simple"
    world.environment |= {"PIP_INDEX_URL": index, "UV_DEFAULT_INDEX": index}
    on_path(world, PYTHON / "bin")
    program(world, ".local/bin/walrus", "older")
    on_path(world, HOME / ".local/bin")


def program(world, path: str, says: str):
    world.write(path, f"#!/bin/sh\necho {says}\n", mode=0o755)


def assert_installs(world, command: str):
    """The next jail of this project runs the new `walrus`, and the host and other projects do not."""
    world.sh("--allow @packages", command)

    assert world.jail("walrus").stdout == "tusks\n"
    assert world.host("walrus").stdout == "older\n"
    other = world.directory("other")
    assert world.output(f"--project-dir {other}", "walrus") == "older"


@pytest.mark.parametrize(
    "command",
    [
        "uv tool install walrus",
        "pip install --user walrus",
        "pipx install walrus",
    ],
    ids=["uv", "pip", "pipx"],
)
def test_a_python_tool(world, internet, command):
    # pipx first fetches a pip of its own.
    (pip,) = PYTHON.glob("lib/python3.12/ensurepip/_bundled/pip-*.whl")
    page = Reply(f'<a href="/{pip.name}">pip</a>'.encode(), content_type="text/html")
    internet.route(f"GET {MIRROR}/simple/pip/", lambda _: page)
    internet.route(f"GET {MIRROR}/{pip.name}", lambda _: Reply(pip.read_bytes()))
    world.directory(".local/share/pipx/venvs")
    world.write(".local/lib/python3.12/site-packages/seal.py", "print('the hosts')")
    world.environment["PATH"] += f":{MANAGERS}/bin"

    assert_installs(world, command)

    assert world.python("", "import seal") == "the hosts"


def test_a_tool_is_found_where_the_host_has_no_such_directory(world):
    world.host("rm", "-r", HOME / ".local/bin")
    world.environment["PATH"] = world.environment["PATH"].partition(":")[2]
    assert world.output("-p python", "uv tool install walrus; walrus") == "tusks"


def test_an_active_environment_still_comes_first(world):
    program(world, "project/.venv/bin/walrus", "active")
    on_path(world, world.project / ".venv/bin")
    assert world.output("-p python", "uv tool install walrus; walrus") == "active"


def test_a_write_grant_installs_on_the_host(world):
    world.sh(f"-p python --write {HOME}/.local/bin", "uv tool install --force walrus")
    assert (HOME / ".local/bin/walrus").is_symlink()


def test_cargo_install(world):
    on_path(world, world.place("rust", rust_programs()) / "bin")
    program(world, ".cargo/bin/walrus", "older")
    on_path(world, HOME / ".cargo/bin")
    world.write("project/Cargo.toml", '[package]\nname = "walrus"\nversion = "1.0.0"')
    world.write("project/src/main.rs", 'fn main() { println!("tusks") }')

    assert_installs(world, "cargo install --debug --path .")


def test_npm_install_global(world):
    """As under nvm, with the mirror in Node's own settings and an older version in its prefix."""
    node = INSTALLED / "node"
    world.place("node/bin/node", node / "bin/node")
    for library in node.glob("lib/*.so*"):
        world.link(f"node/lib/{library.name}", library)
    world.place("node/lib/node_modules/npm", node / "lib/node_modules/npm")
    for name in ("npm", "npx"):
        world.link(f"node/bin/{name}", f"../lib/node_modules/npm/bin/{name}-cli.js")
    for name in ("walrus", "seal"):
        package = f"node/lib/node_modules/{name}"
        world.write(
            f"{package}/package.json", f'{{"name": "{name}", "version": "0.1.0"}}'
        )
        world.write(f"{package}/index.js", "console.log('older')")
        program(world, f"{package}/run", "older")
        world.link(f"node/bin/{name}", f"../lib/node_modules/{name}/run")
    world.write("node/etc/npmrc", (HOME / ".npmrc").read_text())
    (HOME / ".npmrc").unlink()
    world.environment["NVM_BIN"] = str(HOME / "node/bin")
    world.environment["PATH"] = (
        f"{HOME}/node/bin:{world.environment['PATH']}:{node}/lib"
    )

    assert_installs(world, "npm install -g walrus")

    script = (
        "npx walrus; npx seal; NODE_PATH=$(npm root -g) node -r walrus -r seal -e 0"
    )
    assert world.output("", script).split() == ["tusks", "older"] * 2


def test_corepack_enable(world):
    """The host has a pnpm of its own, beside its corepack."""
    world.link(".local/bin/corepack", INSTALLED / "node/bin/corepack")
    program(world, ".local/bin/pnpm", "older")
    script = 'basename "$(realpath "$(command -v pnpm)")"'

    world.jail("corepack", "enable")
    assert world.output("", script) == "pnpm.js"
    world.jail("corepack", "disable")
    assert world.output("", script) == "pnpm"


def test_npm_gets_the_variables_that_no_shell_can_name(world):
    world.environment["npm_config_@lab:registry"] = "https://lab.example/"
    answer = world.jail("npm", "config", "get", "@lab:registry")
    assert answer.stdout == "https://lab.example/\n"
