"""DNS, HTTP and HTTPS for every name, with a record of what was asked. It knows no provider's API."""

import json
import re
import socket
import socketserver
import ssl
import struct
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from email.message import Message
from functools import cache
from http.server import BaseHTTPRequestHandler
from ipaddress import ip_address

import trustme
import zstandard


@dataclass
class Request:
    host: str
    method: str
    path: str
    headers: Message
    body: bytes
    # The body's, which is not kept if it is huge.
    size: int

    def json(self):
        return json.loads(self.body)

    def mentions(self, text: str) -> bool:
        """Whether the body, which is JSON, has `text` within a string."""
        return json.dumps(text, ensure_ascii=False)[1:-1].encode() in self.body


@dataclass
class Reply:
    # Anything but bytes is sent piece by piece.
    body: bytes | Iterable[bytes] = b""
    status: int = 200
    content_type: str = "text/plain"
    headers: dict[str, str] = field(default_factory=dict)
    # Takes over the connection after the headers.
    then: Callable | None = None

    @classmethod
    def json(cls, value, status=200):
        return cls(json.dumps(value).encode(), status, "application/json")

    @classmethod
    def events(cls, events, end=""):
        """Server-sent events. One that has a `type` is named after it."""
        text = ""
        for event in events:
            text += f"event: {event['type']}\n" if "type" in event else ""
            text += f"data: {json.dumps(event)}\n\n"
        return cls((text + end).encode(), content_type="text/event-stream")


class Internet:
    """Serves at `address` until the process ends. What no route takes gets a 404."""

    def __init__(self, address: str):
        self.authority = trustme.CA()
        self.reset()
        self._address = address
        self._context = cache(self._new_context)
        for server in (
            socketserver.UDPServer((address, 53), _Dns),
            _TlsServer(("::", 443), _Http),
            _Server(("::", 80), _Http),
        ):
            self._start(server)

    def _start(self, server):
        server.internet = self
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return server

    def serve(self, port: int, handle: Callable[[socket.socket], None] | None = None):
        """Serves plain TCP, or else HTTP, on a port of every address until the next reset."""
        handler = (lambda connection, *_: handle(connection)) if handle else _Http
        self._extra.append(self._start(_Server(("::", port), handler)))

    def reset(self):
        for server in getattr(self, "_extra", []):
            server.shutdown()
            server.server_close()
        self._extra = []
        # Names that resolve to something else than the usual address.
        self.addresses: dict[str, list[str]] = {}
        # Names whose server shows the certificate of another.
        self.impostors: set[str] = set()
        self.lookups: set[str] = set()
        self.requests: list[Request] = []
        self._routes = []

    def route(self, pattern: str, handler: Callable[[Request], Reply]):
        """Handles requests whose "METHOD host/path" matches `pattern`. The latest route wins."""
        self._routes.insert(0, (re.compile(pattern), handler))

    def _answer(self, request: Request) -> Reply:
        self.requests.append(request)
        line = f"{request.method} {request.host}{request.path.partition('?')[0]}"
        for pattern, handler in self._routes:
            if pattern.fullmatch(line):
                return handler(request)
        return Reply.json({"error": {"message": "not found"}}, 404)

    def _new_context(self, name: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.authority.issue_cert(name).configure_cert(context)
        return context


class _Dns(socketserver.BaseRequestHandler):
    def handle(self):
        query, channel = self.request
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        internet, name = self.server.internet, ".".join(labels).lower()
        internet.lookups.add(name)
        question = query[12 : at + 5]
        (kind,) = struct.unpack(">H", question[-4:-2])
        known = map(ip_address, internet.addresses.get(name, [internet._address]))
        found = [one.packed for one in known if kind == {4: 1, 6: 28}[one.version]]
        reply = query[:2] + struct.pack(">5H", 0x8180, 1, len(found), 0, 0) + question
        for address in found:
            reply += struct.pack(">3HIH", 0xC00C, kind, 1, 0, len(address)) + address
        channel.sendto(reply, self.client_address)


class _Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 4096

    def handle_error(self, request, client_address):
        # Clients hang up whenever they like.
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _TlsServer(_Server):
    def finish_request(self, request, client_address):
        def choose_certificate(connection, name, _context):
            name = "another.example" if name in self.internet.impostors else name
            connection.context = self.internet._context(name or self.internet._address)

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = choose_certificate
        with context.wrap_socket(request, server_side=True) as connection:
            super().finish_request(connection, client_address)


class _Http(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        body, size = b"", 0
        for piece in self.pieces():
            size += len(piece)
            body += piece if size < 1 << 22 else b""
        if self.headers["Content-Encoding"] == "zstd":
            body = zstandard.ZstdDecompressor().decompressobj().decompress(body)
        request = Request(
            self.headers["Host"], self.command, self.path, self.headers, body, size
        )
        reply = self.server.internet._answer(request)
        self.send_response(reply.status)
        whole = isinstance(reply.body, bytes)
        framing = (
            {"Content-Length": len(reply.body)}
            if whole
            else {"Transfer-Encoding": "chunked"}
        )
        for header in {
            "Content-Type": reply.content_type,
            **framing,
            **reply.headers,
        }.items():
            self.send_header(*header)
        self.end_headers()
        if reply.then:
            reply.then(self.rfile, self.wfile)
            self.close_connection = True
        elif not whole:
            for piece in reply.body:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            self.wfile.write(b"0\r\n\r\n")
        elif self.command != "HEAD":
            self.wfile.write(reply.body)

    do_DELETE = do_GET = do_HEAD = do_PATCH = do_POST = do_PUT = do_TRACE = serve

    def pieces(self):
        if self.headers["Transfer-Encoding"] == "chunked":
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        left = int(self.headers.get("Content-Length", 0))
        while left and (piece := self.rfile.read(min(left, 1 << 20))):
            left -= len(piece)
            yield piece

    def log_message(self, *_arguments):
        pass
