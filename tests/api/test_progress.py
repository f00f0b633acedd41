"""A slow compile shows its stages on a terminal, and nowhere else."""

import contextlib
import io
import logging
import sys
import threading

import pytest
import torch

import stridewise as sw
from stridewise.support import progress
from stridewise.support.debug_hooks import log


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_begun = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        self.has_begun.set()
        return super().write(text)


@pytest.fixture(autouse=True)
def every_compile_is_slow(monkeypatch):
    monkeypatch.setattr(progress, "_LONG_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("STRIDEWISE_PROGRESS", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def test_a_terminal_shows_the_stages_and_the_users_log_and_output_do_not(caplog, capsys):
    def model(x):
        assert terminal.has_begun.wait(30)
        print("from the model")
        return x + 1

    with contextlib.redirect_stderr(terminal := Terminal()):
        sw.compile(model, (torch.ones(2),))
        assert sys.stderr is terminal
    assert all(x in terminal.getvalue() for x in ("tracing", "checking against eager"))
    assert terminal.getvalue().endswith("\x1b[2K")  # That erases a line.
    assert "from the model" in capsys.readouterr().out
    assert not [x for x in caplog.records if x.name == "stridewise"]


@pytest.mark.parametrize("case", ["a pipe", "quick", "turned off", "another listener"])
def test_nothing_is_shown_otherwise(case, monkeypatch, caplog):
    stream, stages = io.StringIO() if case == "a pipe" else Terminal(), []
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("STRIDEWISE_PROGRESS", "0" if case == "turned off" else "1")
    monkeypatch.setattr(progress, "_LONG_SECONDS", 60 if case == "quick" else 0)
    caplog.set_level(logging.INFO, "stridewise")
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stderr(stream))
        if case == "another listener":
            stack.enter_context(progress.listening(stages.append))
        with progress.shown_if_slow():
            log.info("compiling for %s", "cpu")
            threading.Event().wait(0.05)
    assert stream.getvalue() == "" and caplog.messages == ["compiling for cpu"]
    assert stages == caplog.messages * (case == "another listener")
