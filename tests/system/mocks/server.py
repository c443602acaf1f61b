"""DNS and HTTPS for every name, with a record of what was asked. It knows no provider's API."""

import json
import re
import socketserver
import ssl
import struct
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message
from functools import cache
from http.server import BaseHTTPRequestHandler
from ipaddress import IPv4Address

import trustme


@dataclass
class Request:
    host: str
    method: str
    path: str
    headers: Message
    body: bytes

    def json(self):
        return json.loads(self.body)

    def mentions(self, text: str) -> bool:
        """Whether the body, which is JSON, has `text` within a string."""
        return json.dumps(text, ensure_ascii=False)[1:-1].encode() in self.body


@dataclass
class Reply:
    body: bytes = b""
    status: int = 200
    content_type: str = "text/plain"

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
        self._address = IPv4Address(address)
        self._context = cache(self._new_context)
        for server in (
            socketserver.UDPServer((address, 53), _Dns),
            _TlsServer((address, 443), _Http),
        ):
            server.internet = self
            threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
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
        self.server.internet.lookups.add(".".join(labels).lower())
        question = query[12 : at + 5]
        wants_ipv4 = question[-4:-2] == b"\0\1"
        reply = query[:2] + struct.pack(">5H", 0x8180, 1, wants_ipv4, 0, 0) + question
        if wants_ipv4:
            reply += (
                struct.pack(">3HIH", 0xC00C, 1, 1, 0, 4)
                + self.server.internet._address.packed
            )
        channel.sendto(reply, self.client_address)


class _TlsServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def finish_request(self, request, client_address):
        def choose_certificate(connection, name, _context):
            connection.context = self.internet._context(name)

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = choose_certificate
        with context.wrap_socket(request, server_side=True) as connection:
            super().finish_request(connection, client_address)

    def handle_error(self, request, client_address):
        # Agents hang up whenever they like.
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _Http(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        request = Request(
            self.headers["Host"], self.command, self.path, self.headers, self.body()
        )
        reply = self.server.internet._answer(request)
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_DELETE = do_GET = do_HEAD = do_PATCH = do_POST = do_PUT = serve

    def body(self) -> bytes:
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_arguments):
        pass
