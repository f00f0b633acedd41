"""Headless Chromium as a WebGPU device, with the standard's default limits.

It stands in for `runtime.gpu.adapter.Device`. A page asks the test's own server for batches of
commands, and posts back what each produced.
"""

import base64
import contextlib
import itertools
import json
import os
import queue
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stridewise.runtime.gpu.shaders import BINDING_BYTES, MOST_BINDINGS, Shader, module

PAGE = Path(__file__).with_name("page.html").read_bytes()
FLAGS = [
    *("--headless", "--enable-unsafe-webgpu", "--no-first-run", "--disable-gpu-watchdog"),
    *("--disable-sync", "--disable-quic", "--disable-background-networking"),
    "--disable-component-update",
]
PATIENCE = 300


class Buffer(NamedTuple):
    number: int
    size: int


class Browser:
    name, most_bindings, most_bytes = "Chromium", MOST_BINDINGS, BINDING_BYTES
    cuts_loops_short = False
    held = contextlib.nullcontext

    def __init__(self) -> None:
        self.batches: queue.Queue[list[Any] | None] = queue.Queue()
        self.replies: queue.Queue[dict[str, Any]] = queue.Queue()
        self._commands: list[Any] = []
        self._numbers = itertools.count()

    def _order(self, command: str, *arguments: Any) -> int:
        self._commands.append([number := next(self._numbers), command, arguments])
        return number

    def buffer(self, size: int, usage: str = "STORAGE") -> Buffer:
        size = max(-(-size // 16), 1) * 16
        return Buffer(self._order("buffer", size, usage), size)

    def release(self, buffer: Buffer) -> None:
        """The page keeps all that it has made."""

    def write(self, buffer: Buffer, data: np.ndarray) -> None:
        words = data.tobytes() + bytes(-data.size % 4)
        self._order("write", buffer.number, base64.b64encode(words).decode())

    def pipeline(self, shader: Shader) -> int:
        return self._order("pipeline", module([shader]), [x.is_written for x in shader.bindings])

    def bind(self, pipeline: int, buffers: Sequence[Buffer]) -> int:
        return self._order("bind", pipeline, [x.number for x in buffers])

    def run(self, dispatches: Sequence[Any], results: Sequence[tuple[Buffer, np.ndarray]]) -> None:
        self._order("run", dispatches, [x.number for x, _ in results])
        batch, self._commands = self._commands, []
        self.batches.put(batch)
        reply = self.replies.get(timeout=PATIENCE)
        assert "error" not in reply, reply["error"]
        for (_, data), text in zip(results, reply["results"], strict=True):
            data[:] = np.frombuffer(base64.b64decode(text), np.uint8, data.size)


@contextlib.contextmanager
def chromium(program: str, profile: Path) -> Iterator[Browser]:
    browser = Browser()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.answer("text/html", PAGE)

        def do_POST(self) -> None:
            if reply := json.loads(self.rfile.read(int(self.headers["Content-Length"]))):
                browser.replies.put(reply)
            if batch := browser.batches.get():
                self.answer("application/json", json.dumps(batch).encode())

        def answer(self, kind: str, body: bytes) -> None:
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [program, *FLAGS, f"--user-data-dir={profile}"]
        command += ["--no-sandbox"] * (os.getuid() == 0)  # Root cannot start it otherwise.
        process = subprocess.Popen(
            [*command, f"http://127.0.0.1:{server.server_port}/"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            yield browser
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            browser.batches.put(None)
            server.shutdown()
