#!/usr/bin/env python3
"""Writes a release's fixtures: sudo tests/release/make.py BINARY DIRECTORY

The binary runs as an ordinary user in new namespaces, with no network, the host name `node`, and
the same layout below /mnt as the tests in tests/jail have.
"""

import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

USER = 54321
JAIL = "/mnt/launcher/agent-sandbox"
STATE = Path("/mnt/home/.local/state/agent-sandbox")
AS_USER = {
    "user": USER,
    "group": USER,
    "extra_groups": [],
    "cwd": "/mnt/project",
    "text": True,
    "env": {"HOME": "/mnt/home", "PATH": "/mnt/tools/bin:/usr/bin:/bin", "JAIL": JAIL},
}

USER_FILES = {
    "home/.config/agent-sandbox/config.toml": """\
version = 1
files.hide = ["/mnt/data/closed"]
env.block = ["LAB_*"]
network.allow = ["api.lab.test"]
network.deny = ["*.closed.test"]
limits.tmp = "64M"
secrets.API_KEY = { hosts = "api.lab.test", file = "~/key" }
""",
    "home/key": "dummy-key-that-stays-outside\n",
    "home/.claude/settings.json": '{"theme": "dark"}\n',
    "home/.local/share/jupyter/kernels/lab/kernel.json": json.dumps(
        {
            "argv": ["sh", "/mnt/project/kernel", "{connection_file}"],
            "display_name": "Lab",
            "language": "sh",
            "env": {"FROM_SPEC": "set"},
        }
    ),
    "project/.agent-sandbox.toml": 'files.read = ["/mnt/data"]\n',
    "project/job": "#!/bin/sh\n. ./work\n",
    "data/open/file": "open\n",
    "data/closed/file": "closed\n",
    "extra/file": "extra\n",
    # These stand in for Slurm, and print what the broker gives it.
    "tools/bin/sbatch": "#!/bin/sh\ncat\n",
    "tools/bin/srun": "#!/bin/sh\nprintenv AGENT_SANDBOX_PAYLOAD_0\n",
}

CALL = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "tools/call",
    "params": {"name": "execute", "arguments": {"language": "bash", "code": "true"}},
}

# Scripts that print JSON. The test runs the same ones, in this order, in the restored world.
JSON_SCRIPTS = [
    "$JAIL doctor --json || true",
    "$JAIL explain --json",
    "$JAIL explain --json --path /mnt/data/closed || true",
    "$JAIL explain --json --host api.lab.test",
    "$JAIL explain --json --var LAB_X || true",
    "$JAIL jails list --json",
    "$JAIL --report new.json sh -c 'getent hosts other.test; true'; cat new.json",
    *(
        f"""$JAIL jails log --json | grep -m1 '"event":"{event}"'"""
        for event in ("start", "refused", "end")
    ),
    # The input stays open until the answer is there.
    (
        f"(echo '{json.dumps(CALL)}'; for _ in $(seq 300); do"
        " [ -s answer ] || sleep 0.1; done)"
        " | $JAIL api mcp >answer; cat answer"
    ),
]


def run(script: str, check=True) -> str:
    command = ["sh", "-ec", script]
    return subprocess.run(
        command, stdout=subprocess.PIPE, check=check, **AS_USER
    ).stdout


def make_world(binary: bytes):
    subprocess.run(
        "mount -t tmpfs -o mode=755 world /mnt && mount -t tmpfs tmp /tmp"
        " && hostname node && ip link set lo up",
        shell=True,
        check=True,
    )
    files = {name: text.encode() for name, text in USER_FILES.items()}
    for name, content in {**files, "launcher/agent-sandbox": binary}.items():
        path = Path("/mnt", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o755 if content.startswith((b"#!", b"\x7fELF")) else 0o644)
    subprocess.run(["chown", "-R", f"{USER}:{USER}", "/mnt"], check=True)


def kill_a_run():
    script = "echo from-killed-run >.envrc; echo ready; exec sleep 600"
    command = [JAIL, "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **AS_USER) as jail:
        assert jail.stdout.readline() == "ready\n"
        jail.kill()
        jail.stdout.read()


def snapshot() -> list[dict]:
    """Every file of the world. git would lose their modes and the empty directories."""
    entries = []
    for path in sorted(Path("/mnt").rglob("*")):
        name = path.relative_to("/mnt")
        if name.parts[0] in ("launcher", "tools") or path.parent == STATE / "bin":
            continue
        entry = {"path": str(name), "mode": f"{stat.S_IMODE(path.lstat().st_mode):o}"}
        if path.is_symlink():
            entry["link"] = os.readlink(path)
        elif path.is_file():
            try:
                entry["text"] = path.read_bytes().decode()
            except UnicodeDecodeError:
                entry["bytes"] = list(path.read_bytes())
        entries.append(entry)
    return entries


def options(command: str = "") -> dict[str, list[str]]:
    """The options of a command, and of each subcommand below it."""
    text = run(f"$JAIL {command} -h")
    pairs = re.findall(r"^ {2,6}(?:(-\w), )?(--[\w-]+)", text, re.MULTILINE)
    found = {command: [name for pair in pairs for name in pair if name]}
    listed = re.search(r"^(?:Subc|C)ommands:\n((?: .*\n)+)", text, re.MULTILINE)
    for name in re.findall(r"^  (\w+)", listed[1] if listed else "", re.MULTILINE):
        if name != "help":
            found |= options(f"{command} {name}".strip())
    return found


def config_keys(schema: dict, node, path: str = "") -> set[str]:
    """Each key as `.table.key`, and each word that a key takes as `.table.key=word`."""
    if not isinstance(node, dict) or node.get("$ref") == "#":
        return set()
    found = {f"{path}={word}" for word in node.get("enum", [])}
    found |= {f"{path}={node['const']}"} if "const" in node else set()
    below = [
        (f"{path}.{key}", inner) for key, inner in node.get("properties", {}).items()
    ]
    found |= {key for key, _ in below}
    below.append((f"{path}.*", node.get("additionalProperties")))
    same = [node.get("items"), *node.get("anyOf", []), *node.get("oneOf", [])]
    if "$ref" in node:
        same.append(schema["$defs"][node["$ref"].rpartition("/")[2]])
    for key, inner in below + [(path, inner) for inner in same]:
        found |= config_keys(schema, inner, key)
    return found


def fields(value, path: str = "") -> set[str]:
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    if isinstance(value, dict):
        own = {f"{path}.{key}": inner for key, inner in value.items()}
        return set(own).union(*(fields(inner, key) for key, inner in own.items()))
    return set()


def interface() -> dict:
    schema = json.loads(run("$JAIL config schema"))
    keys = config_keys(schema, schema)
    listing = run("$JAIL profiles")
    printed = {script: json.loads(run(script)) for script in JSON_SCRIPTS}
    return {
        "options": options(),
        # The keys of [agent], other than `state`, may change.
        "config": sorted(
            key for key in keys if not re.match(r"\.agent\.(?!state)", key)
        ),
        "profiles": re.findall(r"^ *([a-z][\w-]*)  ", listing, re.MULTILINE),
        "presets": re.findall(r"^ *(@[\w-]+)", listing, re.MULTILINE),
        "json": {script: sorted(fields(value)) for script, value in printed.items()},
    }


def main(binary: Path, out: Path):
    make_world(binary.read_bytes())
    out.mkdir(exist_ok=True)
    run("$JAIL config trust --yes")
    run("$JAIL sh -c 'echo kept >~/note'")
    run("$JAIL -p claude sh -c 'echo remembered >~/.claude/memory'")
    run("$JAIL kernels install lab --read /mnt/extra")
    submit = "GIVEN=by-the-job $JAIL -p claude --learn --publish 8000"
    (out / "job").write_text(run(f"{submit} sbatch -o out job one 'two words'"))
    (out / "step").write_text(run(f"{submit} srun job one 'two words'"))
    script = "getent hosts other.test; echo moved >.envrc; exit 3"
    run(f"$JAIL --report /mnt/report.json sh -c '{script}'", check=False)
    Path("/mnt/report.json").rename("/mnt/home/report.json")
    kill_a_run()
    lines = ",\n".join(json.dumps(entry) for entry in snapshot())
    (out / "files.json").write_text(f"[\n{lines}\n]\n")
    (out / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")


if __name__ == "__main__":
    if os.getpid() != 1:
        namespaces = ["--pid", "--fork", "--mount-proc", "--net", "--uts"]
        os.execvp("unshare", ["unshare", *namespaces, sys.executable, *sys.argv])
    os.umask(0o022)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
