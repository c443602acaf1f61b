"""Package managers with stock settings, and the addresses that they then use.

No test names a registry's host. Each asks the real tool, outside any jail, and serves that host.
"""

import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from mocks import Reply
from mocks.services import serve_registries
from world import INSTALLED

MANAGERS = INSTALLED / "managers"
PYTHON = INSTALLED / "python"
# Where a mock index says that its files are.
FILES = "files.example"


def use_stock_settings(world):
    """Takes this machine's own mirrors away until the test ends."""
    for path in map(Path, ("/etc/pip.conf", "/etc/npmrc", "/etc/uv/uv.toml")):
        if path.exists():
            world.callback(path.write_bytes, path.read_bytes())
            path.write_text("")


def on_path(world, *directories):
    world.environment["PATH"] = ":".join(
        [*map(str, directories), world.environment["PATH"]]
    )


def only_tools(world, *programs):
    """Leaves these as the only package managers on PATH, as each other takes time to ask."""
    directory = world.directory("tools/bin")
    basics = "sh bash env sed grep cat ls mkdir touch setpriv timeout git curl sleep"
    for program in [*programs, *(f"/usr/bin/{name}" for name in basics.split())]:
        world.link(directory / Path(program).name, program)
    world.environment["PATH"] = str(directory)


def rust_programs() -> Path:
    sysroot = subprocess.check_output(["rustc", "--print", "sysroot"], text=True)
    return Path(sysroot.strip())


def host_in(text: str) -> str:
    return urlsplit(re.search(r"https://[^\s`\"',)]+", text)[0]).hostname


def serve_stock_index(world, internet) -> str:
    """Serves the index that uv uses, with its files on another host. Returns the index's host."""
    index = host_in(
        re.search(r"default: <?https://\S+", world.host("uv", "help", "sync").stdout)[0]
    )
    serve_registries(internet, FILES)
    for name in ("walrus", "pip"):
        link = f'<a href="https://{FILES}/{name}-1.0-py3-none-any.whl">{name}</a>'
        page = Reply(link.encode(), content_type="text/html")
        internet.route(f"GET {index}/simple/{name}/", lambda _, page=page: page)
    world.write(
        "project/pyproject.toml",
        '[project]\nname = "a"\nversion = "1"\ndependencies = ["walrus"]\n',
    )
    world.environment["UV_PYTHON"] = str(PYTHON / "bin/python3")
    return index
