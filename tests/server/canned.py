"""A server of canned replies for the page, which it fetches from a real server.

Everything is under a path prefix, as it would be behind a proxy.
"""

import json
import threading
import urllib.request
from collections.abc import Iterable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

PREFIX = "/behind/a/proxy/"
DONE = b"data: [DONE]\n\n"

# The bytes of a stream, and events that it waits for on the way; or a status and a body.
Reply = Iterable[bytes | threading.Event] | tuple[int, str]


def event(data: object) -> bytes:
    return f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def delta(**fields: str) -> bytes:
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": None}]})


def saying(text: str) -> list[bytes]:
    return [delta(content=text[at : at + 3]) for at in range(0, len(text), 3)] + [DONE]


class Canned(ThreadingHTTPServer):
    def __init__(self, real_url: str) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.real_url = real_url
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}"
        # Each one's capabilities.
        self.models = {"first": {"chat": True}, "embedder": {"chat": False}, "second": {"chat": True}}
        self.routes: list[str] = []
        self.replies: list[Reply] = []
        self.requests: list[Any] = []


class Handler(BaseHTTPRequestHandler):
    server: Canned

    def do_GET(self) -> None:
        if self.path == f"{PREFIX}v1/models":
            models = [{"id": name, "capabilities": can} for name, can in self.server.models.items()]
            self.answer(200, {"Content-Type": "application/json"}, [json.dumps({"data": models}).encode()])
        elif self.path.startswith(PREFIX):
            with urllib.request.urlopen(f"{self.server.real_url}/{self.path.removeprefix(PREFIX)}") as real:
                self.answer(200, dict(real.headers), [real.read()])
        else:
            self.send_error(404)

    def do_POST(self) -> None:
        assert self.path.startswith(PREFIX)
        self.server.routes.append(self.path.removeprefix(PREFIX))
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        reply = self.server.replies.pop(0)
        if isinstance(reply, tuple):
            self.answer(reply[0], {}, [reply[1].encode()])
        else:
            self.answer(200, {"Content-Type": "text/event-stream"}, reply)

    def answer(self, status: int, headers: dict[str, str], body: Iterable[bytes | threading.Event]) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            for part in body:
                if isinstance(part, bytes):
                    self.wfile.write(part)
                else:
                    part.wait(60)
