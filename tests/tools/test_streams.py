"""The commands, when a standard stream is closed, full, unread, or no real terminal."""

import io
import json
import os
import subprocess
import sys

import pytest
from api.test_hosts import DOUBLE
from rich.console import Console

from stridewise.cli import progress
from stridewise.support.debug_hooks import log

linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs a shell and /dev/full")

EVERY_COMMAND_IS_SLOW = """
import sys
from stridewise.cli import main, progress
progress._LONG_SECONDS = 0
sys.exit(main())
"""


def compile_command(folder, redirections, model="m.mlir", stderr=subprocess.PIPE):
    (folder / "m.mlir").write_text(DOUBLE)
    words = [sys.executable, "-c", EVERY_COMMAND_IS_SLOW, "compile", model, "--json"]
    shell = ["sh", "-c", f'unset PYTHONUNBUFFERED; exec "$@" {redirections}', "sh", *words]
    return subprocess.run(shell, cwd=folder, stdout=subprocess.PIPE, stderr=stderr, text=True)


@linux
def test_results_outlive_the_reader_of_the_progress(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as unread:
        done = compile_command(tmp_path, "", stderr=unread)
    assert (done.returncode, json.loads(done.stdout)["kernels"]) == (0, 1)


@linux
@pytest.mark.parametrize("redirections", ["2>&-", "2>/dev/full"])
def test_an_error_is_still_one_object(tmp_path, redirections):
    done = compile_command(tmp_path, redirections, "missing.mlir")
    assert done.returncode == 1 and "missing.mlir" in json.loads(done.stdout)["error"]


@linux
def test_a_command_needs_no_streams(tmp_path):
    assert compile_command(tmp_path, "<&- >&- 2>&-").returncode == 0
    assert (tmp_path / "m.sw").exists()


@linux
def test_results_that_cannot_be_written_are_an_error(tmp_path):
    done = compile_command(tmp_path, ">/dev/full")
    assert done.returncode == 1 and done.stderr.endswith("No space left on device\n")


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("kind", "settings", "is_redrawn"),
    [
        (Terminal, {"TERM": "xterm"}, True),
        (Terminal, {"TERM": "dumb"}, False),
        (io.TextIOWrapper, {"TERM": "xterm", "FORCE_COLOR": "1"}, False),
    ],
)
def test_only_a_real_terminal_is_redrawn_and_in_its_own_encoding(kind, settings, is_redrawn):
    stream = kind(io.BytesIO(), "ascii", write_through=True)
    with progress.stages_shown(Console(file=stream, _environ=settings)):
        log.info("tracing")
    assert bool(stream.buffer.getvalue()) == is_redrawn
