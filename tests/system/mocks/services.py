"""Servers that a developer's tools talk to: git, registries, and a proxy."""

import io
import json
import os
import select
import socket
import subprocess
import tarfile
import zipfile
from pathlib import Path

from .server import Internet, Reply, Request


def serve_git(internet: Internet, host: str, root: Path, login: str | None = None):
    """Git over HTTP. With `login`, only to requests that have that `Authorization`."""

    def backend(request: Request) -> Reply:
        if login and request.headers["Authorization"] != login:
            return Reply(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        path, _, query = request.path.partition("?")
        environment = {
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "tester",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": request.method,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "PATH": os.defpath,
        }
        owner = root.stat()
        as_owner = {"user": owner.st_uid, "group": owner.st_gid} if owner.st_uid else {}
        answer = subprocess.check_output(
            ["git", "http-backend"],
            input=request.body,
            env=environment,
            cwd="/",
            **as_owner,
        )
        head, body = answer.split(b"\r\n\r\n", 1)
        return Reply(
            body, headers=dict(line.split(": ") for line in head.decode().splitlines())
        )

    internet.route(rf"\w+ {host}/.*\.git/.*", backend)


def serve_registries(internet: Internet, host: str):
    """A package `walrus` for pip, below /simple, and for npm."""
    wheel, tarball = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("walrus.py", "print('tusks')\ndef main(): pass")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: walrus\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\nwalrus = walrus:main\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"walrus-1.0.dist-info/{name}", text)
    package = {"name": "walrus", "version": "1.0.0", "bin": {"walrus": "index.js"}}
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        for name, text in {
            "package.json": json.dumps(package),
            "index.js": "#!/usr/bin/env node\nconsole.log('tusks')",
        }.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    version = package | {"dist": {"tarball": f"https://{host}/walrus.tgz"}}
    for path, reply in {
        "simple/walrus/": Reply(
            b'<a href="/walrus-1.0-py3-none-any.whl">walrus</a>',
            content_type="text/html",
        ),
        "walrus-1.0-py3-none-any.whl": Reply(wheel.getvalue()),
        "walrus": Reply.json(
            {
                "name": "walrus",
                "dist-tags": {"latest": "1.0.0"},
                "versions": {"1.0.0": version},
            }
        ),
        "walrus.tgz": Reply(tarball.getvalue()),
    }.items():
        internet.route(f"GET {host}/{path}", lambda _, reply=reply: reply)


def serve_proxy(internet: Internet, port: int) -> list[str]:
    """An upstream proxy that tunnels to the mock. Returns the list of the requests that it got."""
    heard = []

    def tunnel(client: socket.socket):
        heard.append(client.recv(65536).decode())
        if not heard[-1].startswith("CONNECT"):
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nproxied")
            return
        with socket.create_connection(("127.0.0.1", 443)) as server:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                (server if source is client else client).sendall(data)

    internet.serve(port, tunnel)
    return heard
