"""The runner's handle on a worker process, which runs only while it is being asked something."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.worker import Start

_WORKER = """
import importlib, sys
from multiprocessing.connection import Connection
importlib.import_module(sys.argv[1]).serve(Connection(int(sys.argv[2])))
"""


class EngineError(Exception):
    """A worker died. The message is the end of what it printed."""


class Contender:
    """Idle thread pools spin, so between its turns a worker is stopped, with its children."""

    def __init__(
        self, environment: Mapping[str, str], log: Path, server: str = "benchmarks.worker"
    ) -> None:
        """`server` is the module whose `serve` the worker runs."""
        self._log = log
        self._connection, far_end = multiprocessing.Pipe()
        with far_end, log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _WORKER, server, str(far_end.fileno())],
                cwd=Path(__file__).parent.parent,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[far_end.fileno()],
                process_group=0,
            )

    def start(self, job: object) -> Start:
        return self._ask(job)

    def latencies(self, seconds: float) -> list[float]:
        return self._ask(seconds)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._connection.close()

    def _ask(self, question: object) -> Any:
        self._signal(signal.SIGCONT)
        try:
            self._connection.send(question)
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            ending = self._log.read_text(errors="replace").splitlines()[-20:]
            raise EngineError("\n".join([*ending, f"Exit status {self._process.wait()}"])) from None
        self._signal(signal.SIGSTOP)
        return answer

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
