"""The relay between two nodes beside their own network: `tests/slurm/run bench_relay.py -s`, with a release build."""

from bench_slurm import show

ROUNDS = 9
# n1 sends and n2 receives. Prints gigabytes a second, and microseconds for a round trip and a connection.
TRAFFIC = """
import socket, time
SIZE, BLOCK, TRIPS, CONNECTIONS = 2 << 30, bytearray(1 << 20), 2000, 200

def timed(work, count):
    start = time.perf_counter()
    for _ in range(count):
        work()
    return (time.perf_counter() - start) / count

if socket.gethostname() == "n2":
    server = socket.create_server(("", 8123))
    peer, left = server.accept()[0], SIZE
    while left:
        left -= peer.recv_into(BLOCK, min(left, len(BLOCK)))
    peer.send(b".")
    timed(lambda: peer.send(peer.recv(1)), TRIPS)
    timed(lambda: server.accept()[0].close(), CONNECTIONS)
else:
    address = socket.gethostbyname("n2"), 8123
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    sending = timed(lambda: ([peer.sendall(BLOCK) for _ in range(SIZE // len(BLOCK))], peer.recv(1)), 1)
    trip = timed(lambda: (peer.send(b"."), peer.recv(1)), TRIPS)
    connection = timed(lambda: socket.create_connection(address).recv(1), CONNECTIONS)
    print(SIZE / sending / 1e9, trip * 1e6, connection * 1e6)
"""
FIGURES = {"throughput": "GB/s", "round trip": "µs", "connection": "µs"}


def test_between_nodes(user):
    user.write("traffic.py", TRAFFIC)
    command = "srun -N2 python3 traffic.py"
    rounds = [
        [run(command).stdout.split() for run in (user.native, user.jailed)]
        for _ in range(ROUNDS)
    ]
    for index, (title, unit) in enumerate(FIGURES.items()):
        pairs = [[float(figures[index]) for figures in both] for both in rounds]
        show(f"{title} between nodes", pairs, unit)
