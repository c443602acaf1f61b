"""Upstream proxies that speak TLS or SOCKS, and lead to the mock whatever they are asked for."""

import select
import socket
import ssl
import struct
from ipaddress import ip_address

from .server import Internet


def _carry(client: socket.socket, port: int):
    with socket.create_connection(("127.0.0.1", port)) as server:
        sources = [client, server]
        while True:
            source = select.select(sources, [], [])[0][0]
            if data := source.recv(65536):
                (server if source is client else client).sendall(data)
            elif source is server:
                return
            else:
                sources.remove(client)
                server.shutdown(socket.SHUT_WR)


def serve_tls_proxy(internet: Internet, port: int, name: str) -> list[str]:
    """Has a certificate for `name`. Returns the list of the requests that it got."""
    heard = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    internet.authority.issue_cert(name).configure_cert(context)

    def serve(plain: socket.socket):
        with context.wrap_socket(plain, server_side=True) as client:
            heard.append(request := client.recv(65536).decode())
            method, target = request.split()[:2]
            if method != "CONNECT":
                client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nproxied")
                return
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            _carry(client, int(target.rpartition(":")[2]))

    internet.serve(port, serve)
    return heard


def serve_socks(internet: Internet, port: int, login: list[bytes]) -> list[str]:
    """Wants this user and password, if any. Returns the list of what it connected to."""
    heard = []

    def serve(client: socket.socket):
        def take(count: int) -> bytes:
            return client.recv(count, socket.MSG_WAITALL)

        def counted() -> bytes:
            return take(take(1)[0])

        assert take(1) == b"\5"
        method = 2 if login else 0
        client.sendall(bytes([5, method if method in counted() else 255]))
        if login:
            is_known = take(1) == b"\1" and [counted(), counted()] == login
            client.sendall(bytes([1, not is_known]))
            if not is_known:
                return
        kind = take(4)[3]
        host = counted().decode() if kind == 3 else ip_address(take(4 * kind))
        (wanted,) = struct.unpack(">H", take(2))
        heard.append(f"{host}:{wanted}")
        client.sendall(b"\5\0\0\1" + bytes(6))
        _carry(client, wanted)

    internet.serve(port, serve)
    return heard
