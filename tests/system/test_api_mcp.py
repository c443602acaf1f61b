"""`api mcp` with real clients, and somebody else's MCP server in a jail."""

import json
import uuid

from agents import CLAUDE
from served import SCRATCH, leftovers, processes
from world import INSTALLED, LAUNCHER, wait_until

PYTHON = INSTALLED / "fronts/bin/python"

# Takes the tool's name, the arguments of each call, and the server's command line.
CLIENT = """
import asyncio, json, os, sys
from mcp import Client, StdioServerParameters

async def main(tool, calls, command, *words):
    server = StdioServerParameters(command=command, args=list(words), env=dict(os.environ))
    async with Client(server) as client:
        assert [found.name for found in (await client.list_tools()).tools] == [tool]
        results = [await client.call_tool(tool, call) for call in json.loads(calls)]
    print(json.dumps([result.model_dump(mode="json", by_alias=True) for result in results]))

asyncio.run(main(*sys.argv[1:]))
"""

FOREIGN_SERVER = """
import os
from mcp.server import MCPServer

server = MCPServer("files")

@server.tool()
def exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))

server.run()
"""


def call(world, tool, calls, *command) -> list[dict]:
    return json.loads(
        world.host(PYTHON, "-c", CLIENT, tool, json.dumps(calls), *command).stdout
    )


def test_the_official_client_calls_the_tool(world):
    world.write(".ssh/id_ed25519", "key")
    calls = [
        {"language": "python", "code": "print(6 * 7)"},
        {"language": "bash", "code": "cat ~/.ssh/id_ed25519"},
        {"language": "bash", "code": "true", "allow_network": True},
    ]
    good, failed, refused = call(world, "execute", calls, LAUNCHER, "api", "mcp")
    assert (good["isError"], good["structuredContent"]["output"]) == (False, "42\n")
    assert failed["isError"] and "No such file" in failed["structuredContent"]["stderr"]
    assert refused["isError"] and "--allow" in refused["content"][0]["text"]


def test_claude_code_calls_the_tool(world, model):
    CLAUDE.set_up(world)
    world.host("claude", "mcp", "add", "sandbox", "--", LAUNCHER, "api", "mcp")
    model.command = "echo jailed-$SANDBOX_ACTIVE-$((6 * 7))"
    model.tool = ("mcp__sandbox__execute", {"language": "bash", "code": model.command})
    world.environment["ENABLE_TOOL_SEARCH"] = "false"
    world.host(*CLAUDE.command("Run it."))
    assert any(prompt.mentions("jailed-1-42") for prompt in model.prompts)


def test_cancelling_or_hanging_up_ends_the_jail(world):
    server = world.start(LAUNCHER, "api", "mcp")

    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

    names = [f"sleeper-{uuid.uuid4()}" for _ in "12"]
    for number, name in enumerate(names):
        arguments = {
            "language": "bash",
            "code": f"exec -a {name} sleep 100",
            "timeout": 120,
        }
        send(
            id=number,
            method="tools/call",
            params={"name": "execute", "arguments": arguments},
        )
    wait_until(lambda: all(map(processes, names)))
    send(method="notifications/cancelled", params={"requestId": 0})
    wait_until(lambda: not processes(names[0]))
    assert processes(names[1])

    print("not json", file=server.stdin, flush=True)
    send(id=2, method="resources/list")
    codes = [json.loads(server.stdout.readline())["error"]["code"] for _ in "12"]
    assert codes == [-32700, -32601]
    server.stdin.close()
    assert server.wait() == 0
    assert not (processes(names[1]) or leftovers() or list(SCRATCH.iterdir()))
    assert [end["signal"] for end in world.events("end")] == [15, 15]


def test_another_server_works_in_a_jail(world):
    world.write(".ssh/id_ed25519", "key")
    server = world.write("project/server.py", FOREIGN_SERVER)
    calls = [{"path": "server.py"}, {"path": "~/.ssh"}]
    for jail, sees_keys in (([], "true"), ([LAUNCHER, "--network", "none"], "false")):
        results = call(world, "exists", calls, *jail, PYTHON, server)
        assert [result["content"][0]["text"] for result in results] == [
            "true",
            sees_keys,
        ]
