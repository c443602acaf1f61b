"""Jailed Jupyter kernels, driven by Jupyter's own libraries."""

import json
from textwrap import dedent

import pytest
from mocks import Reply
from served import processes
from world import HOME, INSTALLED, PATIENCE, SYSTEM_PATH, wait_until

BIN = INSTALLED / "fronts/bin"
JUPYTER = HOME / ".local/share/jupyter"
TWIN = "python3-sandboxed"
CHANNELS = ("shell", "iopub", "stdin", "control", "hb")
PORTS = {f"{name}_port": port for port, name in enumerate(CHANNELS, 5000)}

# Starts kernels as a Jupyter server does, with their files side by side.
DRIVER = f"""
import os, uuid
from jupyter_client import KernelManager

def start(name="{TWIN}", **settings):
    file = "{JUPYTER}/runtime/kernel-" + str(uuid.uuid4()) + ".json"
    manager = KernelManager(kernel_name=name, connection_file=file, **settings)
    manager.start_kernel()
    return manager, connect(manager)

def connect(manager):
    client = manager.client()
    client.start_channels()
    client.wait_for_ready({PATIENCE})
    return client

def value(client, expression):
    reply = client.execute("import glob, os", user_expressions={{"it": expression}}, reply=True, timeout={PATIENCE})
    found = reply["content"]["user_expressions"]["it"]
    return eval(found["data"]["text/plain"]) if found["status"] == "ok" else found["ename"]
"""


@pytest.fixture(autouse=True)
def jupyter(world):
    world.environment["PATH"] = f"{BIN}:{world.environment['PATH']}"
    world.directory(JUPYTER / "runtime")


def twin_command(name: str, file) -> list[str]:
    spec = json.loads((JUPYTER / f"kernels/{name}-sandboxed/kernel.json").read_text())
    return [word.replace("{connection_file}", str(file)) for word in spec["argv"]]


def drive(world, script: str) -> str:
    return world.host(BIN / "python", "-c", DRIVER + dedent(script)).stdout.strip()


def test_a_notebook_runs_within_the_walls(world, internet):
    internet.route("GET .*", lambda _: Reply(b"hello"))
    world.write(".ssh/id_ed25519", "key")
    world.jail("kernels", "install", "--allow", "lab.example")
    script = """
        import nbclient, nbformat.v4 as v4
        cells = [
            "import os, urllib.request as web; open('result', 'w').write('kept')",
            "os.listdir(os.path.expanduser('~/.ssh'))",
            "web.urlopen('https://lab.example').read()",
            "web.urlopen('https://other.example').read()",
        ]
        for name in ("python3-sandboxed", "python3"):
            book = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in cells])
            nbclient.NotebookClient(book, kernel_name=name, allow_errors=True, startup_timeout=240).execute()
            outputs = [cell.outputs[-1] for cell in book.cells]
            print(*(output.get("ename") or output.data["text/plain"] for output in outputs))
    """
    assert drive(world, script).splitlines() == [
        "4 FileNotFoundError b'hello' URLError",
        "4 ['id_ed25519'] b'hello' b'hello'",
    ]
    assert [start["label"] for start in world.events("start")] == [f"kernel:{TWIN}"]


@pytest.mark.parametrize(
    ("transport", "network"),
    [("tcp", "allowlist"), ("tcp", "none"), ("ipc", "allowlist")],
)
def test_a_kernel_is_interrupted_restarted_and_shut_down(world, transport, network):
    world.jail("kernels", "install", "python3", "--network", network)
    other = world.write(JUPYTER / "runtime/kernel-other.json", "{}")
    script = f"""
        manager, client = start(transport="{transport}")
        assert value(client, "os.readlink('/proc/self/ns/net')") != os.readlink("/proc/self/ns/net")
        assert value(client, "os.stat('{other}')") == "FileNotFoundError"

        busy = client.execute("kept = 1\\nprint('busy', flush=True)\\nwhile True: pass", stop_on_error=False)
        while client.get_iopub_msg(timeout={PATIENCE})["msg_type"] != "stream": pass
        manager.interrupt_kernel()
        while (reply := client.get_shell_msg(timeout={PATIENCE}))["parent_header"]["msg_id"] != busy: pass
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert value(client, "kept") == 1

        manager.shutdown_wait_time = {PATIENCE}
        for now in (True, False):
            client.stop_channels()
            manager.restart_kernel(now=now)
            client = connect(manager)
            assert value(client, "kept") == "NameError"
        manager.shutdown_kernel()
    """
    drive(world, script)
    assert [end["status"] for end in world.events("end")] == [0, 0]
    assert list(other.parent.iterdir()) == [other]


def test_a_kernel_ends_with_jupyter(world):
    world.jail("kernels", "install")
    file = drive(world, "print(start()[0].connection_file, flush=True); os._exit(0)")
    wait_until(lambda: not processes(file))


def test_in_the_home_a_kernel_gets_a_lasting_project(world):
    world.jail("kernels", "install")
    world.write("diary", "private")
    world.project = HOME
    script = """
        for expected in ([], ["data"]):
            manager, client = start()
            assert value(client, "os.listdir()") == expected
            assert value(client, "os.stat(os.path.expanduser('~/diary'))") == "FileNotFoundError"
            value(client, "open('data', 'w').close()")
            manager.shutdown_kernel(now=True)
    """
    drive(world, script)
    assert (HOME / ".local/share/agent-sandbox/notebooks/data").exists()


def test_what_a_spec_says_acts_only_inside(world):
    spec = {
        "argv": [
            str(BIN / "python"),
            "{resource_dir}/start.py",
            "-f",
            "{connection_file}",
        ],
        "env": {
            "MINE": "${LANG} ${GH_TOKEN}",
            "XDG_STATE_HOME": str(HOME / "elsewhere"),
        },
        "metadata": {"kernel_provisioner": {"provisioner_name": "missing"}},
        "interrupt_mode": "message",
    }
    world.write(JUPYTER / "kernels/lab/kernel.json", json.dumps(spec))
    world.write(
        JUPYTER / "kernels/lab/start.py",
        "from ipykernel import kernelapp; kernelapp.launch_new_instance()",
    )
    world.write("data/table", "rows")
    world.environment["GH_TOKEN"] = "dummy-token"
    world.jail("kernels", "install", "lab", "--read", "../data")
    world.enter_project("deeper/other")
    script = """
        manager, client = start("lab-sandboxed")
        print(manager.kernel_spec.interrupt_mode, value(client, "os.environ['MINE']"))
        print(value(client, "open(os.path.expanduser('~/data/table')).read()"))
        manager.shutdown_kernel(now=True)
    """
    assert drive(world, script) == "message C.UTF-8 ${GH_TOKEN}\nrows"
    assert not (HOME / "elsewhere").exists()


def test_a_kernel_works_from_an_environment_that_is_not_active(world):
    world.jail("kernels", "install")
    world.environment["PATH"] = SYSTEM_PATH
    script = "manager, client = start(); print(value(client, '6 * 7')); manager.shutdown_kernel(now=True)"
    assert drive(world, script) == "42"


def test_only_sockets_are_moved_out_to_jupyter(world):
    program = """if True:
        import json, os, socket, sys
        prefix = json.load(open(sys.argv[1]))["ip"]
        os.symlink("/dev/null", prefix + "-5000")
        socket.socket(socket.AF_UNIX).bind(prefix + "-5001")
        sys.stdin.read()
    """
    spec = {"argv": ["python3", "-c", program, "{connection_file}"]}
    world.write(JUPYTER / "kernels/odd/kernel.json", json.dumps(spec))
    world.jail("kernels", "install", "odd")
    content = {"ip": str(HOME / "ipc"), "transport": "ipc", **PORTS}
    world.start(*twin_command("odd", world.write("kernel.json", json.dumps(content))))
    wait_until((HOME / "ipc-5001").is_socket)
    assert not (HOME / "ipc-5000").is_symlink()
    assert not (HOME / "ipc.d/-5000").is_symlink()


def test_a_connection_file_that_cannot_be_served_is_refused(world):
    world.jail("kernels", "install")
    for path, content, remedy in [
        ("project/kernel.json", {"ip": "127.0.0.1", **PORTS}, "JUPYTER_RUNTIME_DIR"),
        (
            "kernel.json",
            {"ip": "kernel-ipc", "transport": "ipc", **PORTS},
            "outside the project",
        ),
        ("kernel.json", {"ip": "192.0.2.1", **PORTS}, "loopback"),
        ("kernel.json", {"ip": "127.0.0.1"}, "five ports"),
    ]:
        file = world.write(path, json.dumps(content))
        assert remedy in world.refusal(*twin_command("python3", file)[1:])


def test_twins_are_listed_and_removed(world):
    assert "did you mean `python3`" in world.refusal("kernels", "install", "pyton3")
    assert "512M" in world.refusal("kernels", "install", "--memory", "lots")
    world.jail("kernels", "install", "--memory", "4G", "--nested")
    assert "jailed already" in world.refusal("kernels", "install", TWIN)
    assert TWIN in world.host("jupyter", "kernelspec", "list").stdout
    assert "--memory=4G --nested\n" in world.jail("kernels", "list").stdout
    world.jail("kernels", "remove", TWIN)
    assert TWIN not in world.jail("kernels", "list").stdout

    foreign = world.write(JUPYTER / f"kernels/{TWIN}/kernel.json", '{"argv": ["x"]}')
    assert "another kernel" in world.refusal("kernels", "install")
    assert "no jailed kernel" in world.refusal("kernels", "remove")
    assert foreign.exists()
