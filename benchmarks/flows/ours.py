"""Stridewise, from the same text."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import stridewise as sw
from benchmarks.flows.flow import FlowError, Ready, seconds
from benchmarks.flows.programs import Program


@contextmanager
def ours(program: Program, fast_algorithms: bool) -> Iterator[Ready]:
    options = {"threads": 1, "strict": True, "fast_algorithms": fast_algorithms}
    # The other compilers start a process and have no cache, so this one is timed that way too.
    script = f"import sys, stridewise as sw; sw.compile(sw.parse(sys.stdin.read()), **{options})"
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", script],
            input=program.text,
            capture_output=True,
            text=True,
            env=os.environ | {"STRIDEWISE_CACHE_DIR": cache},
        )
        compile_seconds = time.perf_counter() - began
    if done.returncode:
        raise FlowError(done.stderr[-2000:])
    kernel = sw.compile(sw.parse(program.text), **options)
    output = kernel(*program.inputs)
    yield Ready(compile_seconds, output, lambda: seconds(lambda: kernel(*program.inputs)))
