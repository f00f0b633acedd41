"""`sw.verify` finds faults that are planted in each stage of the compiler, and invents none."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import stridewise as sw
from stridewise.frontend.ops import RULES
from stridewise.ir.program import Origin
from stridewise.passes.stages import fuse
from stridewise.verification.comparison import compare


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(64, 96), torch.nn.Linear(96, 64)

    def forward(self, x):
        early = torch.tanh(x)
        wide = self.up(early)
        wide = F.gelu(wide)
        late = torch.sigmoid(self.down(wide))
        return {"y": F.layer_norm(late + x, [64]), "best": late.argmax(-1)}


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return f"{__file__}:{start + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.fixture
def x():
    return torch.randn(5, 64)


def test_a_right_model_agrees_in_every_op(x):
    result = sw.verify(Block(), (x,))

    assert result.ok and result and result.op is None
    names = ["tanh", "linear", "gelu", "linear", "sigmoid", "add", "layer_norm", "argmax"]
    assert [op.op for op in result.ops] == names
    assert 0 < result.error < 1e-5
    assert str(result).startswith("All 8 ops agree.")


@pytest.mark.parametrize("wrong", [RULES["tanh"], lambda b, x: x], ids=["tanh", "identity"])
def test_a_wrong_rule_is_named_with_its_line(wrong, x, monkeypatch):
    monkeypatch.setitem(RULES, "sigmoid", wrong)

    result = sw.verify(Block(), (x,))

    assert not result.ok and not result
    assert (result.op, result.cause) == ("sigmoid", "op")
    assert result.line == line_of(Block.forward, "sigmoid")
    assert result.error > 0.1
    assert "late = torch.sigmoid(self.down(wide))" in str(result)
    assert [op.op for op in result.ops if not op.ok] == ["sigmoid"]  # Later ops are not blamed.


def test_a_fault_that_the_output_hides_is_found(x, monkeypatch):
    monkeypatch.setitem(RULES, "sigmoid", RULES["tanh"])

    result = sw.verify(lambda x: torch.sigmoid(x).argmax(-1), (x,))

    assert result.output.ok and result.op == "sigmoid"


def test_a_fault_that_only_fusion_shows_is_found(x, monkeypatch):
    right = fuse.inlined

    def wrong(consumer, producer):
        fused = right(consumer, producer)
        is_hit = {"linear", "gelu"} <= {origin.op for origin in fused.origins}
        return replace(fused, value=fused.value * 1.01) if is_hit else fused

    monkeypatch.setattr(fuse, "inlined", wrong)

    result = sw.verify(Block(), (x,))

    assert all(op.ok for op in result.ops)
    assert (result.op, result.cause) == ("gelu", "fusion")
    assert result.line == line_of(Block.forward, "gelu")
    assert 0.009 < result.error < 0.031
    assert "linear, gelu: 5 x 96 x 64" in str(result)


@pytest.mark.parametrize("weights", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_weights_diverge_at_the_first_product_and_nowhere_else(weights, x):
    model = Block()

    result = sw.verify(model, (x,), weights=weights)

    assert (result.op, result.line) == ("linear", line_of(Block.forward, "self.up"))
    assert [op.module for op in result.ops if not op.ok] == ["up", "down"]
    assert "linear (up) at" in str(result)
    assert 0.005 < result.error < 0.15 and weights in str(result)
    assert sw.verify(lambda x: model(x)["y"], (x,), weights=weights, tolerance=0.15).ok


def test_a_model_that_changes_when_traced_is_found_out(x):
    def model(x):
        y = x.exp().flatten()
        y = y * (2 if torch.compiler.is_compiling() else 3)
        return y + 1

    result = sw.verify(model, (x,))

    assert (result.op, result.line, result.cause) == ("mul", line_of(model, "y *"), "tracing")


def test_rounding_that_a_model_amplifies_is_told_from_a_fault(x):
    def model(x):
        y = torch.tanh(x) * 1e6
        return torch.sin(y)

    result = sw.verify(model, (x,))

    assert (result.op, result.cause) == ("sin", "accumulation")


def test_a_sum_that_cancels_is_no_divergence(x):
    assert sw.verify(lambda x: x + F.layer_norm(x, [64]).mean(-1, keepdim=True), (x,)).ok


def test_buffers_arguments_and_the_random_state_are_left_alone(x):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(64)
            self.register_buffer("total", torch.zeros(64))

        def forward(self, x):
            self.total = self.total + x.sum(0)
            return F.dropout(self.norm(x.mul_(2)))

    model = Counter()
    tensors = [x, *model.buffers()]
    before = [t.clone() for t in (*tensors, torch.get_rng_state())]

    with pytest.warns(UserWarning, match="PyTorch will run") as warned:
        result = sw.verify(model, (x,))

    assert result.ok, result
    assert len(warned) == 1
    assert all(a is b for a, b in zip(tensors[1:], model.buffers()))
    assert all(map(torch.equal, before, (*tensors, torch.get_rng_state())))


def test_sizes_branches_views_and_writes_to_empty_tensors_agree(x):
    def model(x, n, *, scale):
        out = torch.empty(x.shape[0], 70)
        out[:, :64], out[:, 64:] = x, n
        a, b = out.expand(2, -1, -1).chunk(2, -1)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (a * b * scale,)), x.shape[0]

    dynamic = {"x": {0: torch.export.Dim("n", min=2)}, "n": torch.export.Dim.DYNAMIC, "scale": None}
    result = sw.verify(model, (x.numpy(), 3), {"scale": 0.5}, dynamic_shapes=dynamic)

    assert result.ok, result
    assert "cond" in [op.op for op in result.ops]


def test_a_program_is_held_to_the_interpreter(x, monkeypatch):
    program = sw.capture(Block(), (x,))
    assert sw.verify(program, (x.numpy(),)).ok

    monkeypatch.setattr(fuse, "inlined", lambda a, b, right=fuse.inlined: right(a, _doubled(b)))
    assert not sw.verify(program, (x.numpy(),)).ok


def _doubled(stage):
    return replace(stage, value=stage.value * 2) if stage.value.dtype.is_float else stage


LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([1.0, np.nan, np.inf], [1.0, np.nan, np.inf], 0),
        ([1.0, 4.5], [1.0, 4.0], 0.125),
        ([1.0, np.nan], [1.0, 2.0], np.inf),
        ([1.0, 2.0], [1.0, np.nan], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([1.0], [0.0], np.inf),
        ([1.5, LOWEST], [1.0, LOWEST], 0.5),
        ([1.0], [1.0, 1.0], np.inf),
        ([], [], 0),
    ],
)
def test_the_error_is_a_fraction_of_the_largest_element(found, expected, error):
    assert compare(Origin(), np.float32(found), np.float32(expected), None).error == error


def test_integers_must_be_equal_whatever_the_tolerance():
    assert not compare(Origin(), np.int64([2**62 + 1]), np.int64([2**62]), 0.5).ok


@pytest.mark.parametrize("tolerance", [-1, "1e-3", float("nan")])
def test_a_bad_tolerance_is_refused(tolerance, x):
    with pytest.raises(sw.InputError, match="tolerance"):
        sw.verify(torch.relu, (x,), tolerance=tolerance)
