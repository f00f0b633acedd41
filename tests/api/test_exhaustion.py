"""Too little memory, Ctrl-C and killed processes: each says so, and leaves everything usable."""

import contextlib
import itertools
import os
import signal
import sys
import tracemalloc
from unittest import mock

import pytest
import torch
from oracle import assert_close, assert_same_bits
from torch import randn
from torch.export import Dim
from torch.nn import functional

import stridewise as sw
from stridewise.ir import interpret
from stridewise.passes.program.fold import fold_constants
from stridewise.runtime.cpu import pool, runner
from stridewise.runtime.llvm import codegen

TOO_LARGE = {
    "result": lambda x, k: x.expand(k, k, k) + 1,
    "intermediate": lambda x, k: (x.expand(k, k, k) + 1).cumsum(0).cumsum(1)[-1, -1, -1],
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_tensor_too_large_is_a_memory_error(name: str) -> None:
    model, x = TOO_LARGE[name], torch.ones(1)
    program = sw.capture(model, (x, 3), dynamic_shapes=[None, Dim.DYNAMIC])
    compiled = sw.compile(program)
    for k, given in itertools.product((2**17, 2**20, 2**21, 2**30), (x, x.numpy())):
        with pytest.raises(MemoryError):
            compiled(given, k)
        with pytest.raises(MemoryError):
            sw.interpret(program, given, k)
    assert_same_bits(compiled(x, 5), model(x, 5))


@contextlib.contextmanager
def interrupted(after: int):
    """Raises KeyboardInterrupt where a signal can: as the `after`th call starts or returns."""
    events = itertools.count()

    def profile(frame, event, argument) -> None:
        is_ours = frame.f_code.co_filename in (pool.__file__, runner.__file__)
        is_starting = frame.f_code.co_name == "start"
        if (is_ours or is_starting) and event != "c_call" and next(events) == after:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_ctrl_c_anywhere_in_a_call_leaves_the_pool_usable(monkeypatch) -> None:
    x = randn(1 << 18)
    compiled = sw.compile(torch.neg, (x,), threads=2)
    monkeypatch.setattr(runner, "quota_cores", lambda: 2)
    compiled.executable.parts[0].run._prepared.clear()
    compiled(x)
    for after in itertools.count():
        team = pool.Pool()
        monkeypatch.setattr(runner, "shared_pool", lambda team=team: team)
        with contextlib.suppress(KeyboardInterrupt), interrupted(after):
            compiled(x)
            break
        ticket = team._words[0]  # It grows with each phase that a team runs.
        assert_same_bits(compiled(x), -x)
        assert team._words[0] > ticket and team._size == 2
    assert after > 5


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "SIGKILL.*memory"), (signal.SIGTERM, "by SIGTERM")]
)
def test_a_killed_worker_says_so(monkeypatch, tmp_path, number: int, words: str) -> None:
    def doomed() -> codegen._Worker:
        worker = codegen._Worker(sys.executable)
        os.kill(worker._process.pid, number)
        return worker

    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    x = randn(5)
    with mock.patch.object(codegen, "_take_worker", doomed), pytest.raises(sw.Error, match=words):
        sw.compile(torch.exp, (x,))
    assert_close(sw.compile(torch.exp, (x,))(x), x.exp())


def many_steps(w):
    for _ in range(12):
        w = (w * 1.5).T.contiguous().flatten().view(w.shape)
    return w


FOLDED = {
    "sigmoid": lambda w: w.sigmoid() * w,
    "many steps": many_steps,
    "normalized": lambda w: w / w.norm(),
    "softmax": lambda w: w.softmax(0),
    "layer norm": lambda w: functional.layer_norm(w, w.shape[1:]),
    "low rank": lambda w: w + w[:, :8] @ w[:8],
    "scan": lambda w: w.cumsum(0),
    "rolled": lambda w: w.roll(3, 0) * 2,
    "repeated": lambda w: w[:512].repeat(2, 1) * 2,
    "gathered": lambda w: w[torch.arange(1024) * 7 % 1024],
}


@pytest.mark.parametrize("name", FOLDED)
def test_folding_takes_memory_near_the_size_of_the_constant(name: str) -> None:
    weight, x = randn(1024, 1024), randn(2, 1024)
    program = sw.capture(lambda x: x @ FOLDED[name](weight), (x,))
    tracemalloc.start()
    try:
        folded = fold_constants(program)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * weight.nbytes
    # In f32, eager's sum of a million squares is off by an amount that depends on the chip.
    assert_close(sw.interpret(folded, x), x @ FOLDED[name](weight.double()).float())


@pytest.mark.parametrize("block", [1, 7, 50])
def test_the_interpreter_agrees_at_any_size_of_block(monkeypatch, block: int) -> None:
    def model(x, w):
        y = functional.conv2d(x, w, padding=1)
        return y.amax((0, 2)), y.argmax(1), y.cumsum(2), y.sort(1, True)[1], y.var(), y[0] @ y[1].mT

    args = randn(2, 2, 3, 5), randn(3, 2, 2, 2)
    program = sw.capture(model, args)
    monkeypatch.setattr(interpret, "_BLOCK", block)
    assert_close(sw.interpret(program, *args), model(*args))
