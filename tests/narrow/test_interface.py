"""The options, and narrowing together with the rest: branches, writes, files, tools and models."""

import re
import subprocess

import numpy as np
import pytest
import torch
import transformers
from oracle import TARGETS, assert_close

import stridewise as sw
from narrow.trial import SAFE, actions, longs, narrowed, only
from stridewise.cli import main
from stridewise.narrowing.passes import narrow
from stridewise.passes.program.fold import fold_constants


def product(x):
    return x * x % 1000003


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"narrow": "safe"}, "must be a stridewise.Narrow"),
        ({"narrow": only(sizes="safe"), "target": "tosa"}, 'scalar_floats cannot be "keep"'),
        ({"narrow": sw.Narrow(sizes="keep"), "target": "webgpu"}, 'sizes cannot be "keep"'),
        ({"ranges": [0, 1]}, "must map argument names"),
        ({"ranges": {"x": (2, 1)}}, "the least first"),
        ({"ranges": {"x": (0, 1.5)}}, "two integers"),
        ({"ranges": {"y": (0, 1)}}, "'y', which is not .* Those are: 'x'"),
        ({"ranges": {"x": (2**63, 2**64)}}, "never from"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sw.Error, match=message):
        sw.compile(product, (longs(1),), **options)


def test_a_bad_policy_is_refused():
    with pytest.raises(sw.InputError, match=r"int_tensors must be .*, not 'fast'"):
        sw.Narrow(int_tensors="fast")


def test_results_belong_to_the_caller():
    x = longs(2**40, 3)
    compiled = narrowed(lambda x: (y := x + 1, y, x.clone(), torch.tensor([2**50, 1])), x)
    assert len({y.data_ptr() for y in (x, *compiled(x))}) == 5


def test_writes_to_arguments_are_kept_and_wait_for_guards():
    def function(counts, cache, at):
        counts += 2**33
        cache[at] = 1.0

    counts, cache = longs(1, 2), torch.zeros(3)
    compiled = sw.compile(function, (counts, cache, longs(0)), narrow=SAFE)
    compiled(counts, cache, longs(2))
    with pytest.raises(IndexError):
        compiled(counts, cache, longs(2**32))
    assert (counts.tolist(), cache.tolist()) == ([2**33 + 1, 2**33 + 2], [0, 0, 1])


def test_branches_are_narrowed():
    def function(x):
        return torch.cond(x.sum() > 0, product, lambda x: x * 3 - 1, (x,)) + 1

    compiled = narrowed(function, longs(100000, 2**40))
    assert_close(compiled(longs(-(2**40), 5)), function(longs(-(2**40), 5)))
    assert "emulated" not in actions(narrowed(function, longs(1, 2), ranges={"x": (-99, 99)}))


def test_a_saved_model_keeps_its_guards(tmp_path):
    compiled = narrowed(product, longs(5), ranges={"x": (0, 100)})
    compiled.save(tmp_path / "model.sw")
    for target in (None, "cpu:haswell")[: len(TARGETS)]:  # The second compiles it again.
        loaded = sw.load(tmp_path / "model.sw", target=target)
        for entry, original in zip(loaded.report.narrowing, compiled.report.narrowing, strict=True):
            assert entry.cells[:-1] == original.cells[:-1]
            assert entry.op == original.op
            assert original.line.endswith(entry.line)  # A file holds no folders.
        with pytest.raises(sw.InputError, match="found 101"):
            loaded(longs(101))


def test_the_backend_takes_the_options(builds):
    options = {"narrow": SAFE, "ranges": {"x": (0, 40000)}}
    fast = torch.compile(product, backend="stridewise", options=options)
    assert_close(fast(longs(40000)), product(longs(40000)))
    assert actions(builds[0]) == {"proved", "guarded"}
    with pytest.raises(sw.InputError, match="found 40001"):
        fast(longs(40001))


def test_the_backend_holds_no_other_tensor_to_a_range():
    def model(weight, IDS, ids):
        ids = weight * (IDS - ids)
        torch._dynamo.graph_break()
        return ids + 1

    weight = torch.ones(2, requires_grad=True)
    fast = torch.compile(model, backend="stridewise", options={"ranges": {"ids": (0, 9)}})
    fast(weight, longs(13, 15), longs(3, 4)).sum().backward()
    assert weight.grad.tolist() == [10, 11]


def test_verify_names_the_op_that_force_breaks():
    def function(x, y):
        return product(x + 1), (y.double() * y.double()).float()

    args = longs(100000), torch.randn(3)
    assert sw.verify(function, args, narrow=SAFE).ok
    result = sw.verify(function, args, narrow=sw.Narrow(int_tensors="force"))
    assert not result.ok
    assert result.first.op == "mul"


def test_opt_prints_mlir_with_no_64_bit_arithmetic(tmp_path, capsys, tool):
    def function(x):
        y = product(x)
        return y.sum(), y.cumsum(0), x.prod(), x.amax(), x.sort().indices, y[y & 1], (x + 1).float()

    x, path = longs(100000, 2**62, -5), tmp_path / "model.mlir"
    path.write_text(str(sw.capture(function, (x,))))
    assert main(["opt", "--narrow", str(path)]) == 0
    text = capsys.readouterr().out
    subprocess.run([tool("mlir-opt-22")], input=text, text=True, check=True, capture_output=True)
    assert not re.search(r"arith\.(add|sub|mul|div|rem)\w+ .*: i64", text)
    for found, expected in zip(sw.interpret(sw.parse(text), x.numpy()), function(x), strict=True):
        assert np.array_equal(found, expected)


def test_opt_reports_what_it_forces_and_refuses(tmp_path, capsys):
    path = tmp_path / "model.mlir"
    path.write_text(str(sw.capture(lambda x: x + 1e8, (torch.ones(2).double(),))))
    assert main(["opt", str(path), "--narrow"]) == 1
    assert "needs float64" in capsys.readouterr().err
    assert main(["opt", str(path), "--narrow", "float_tensors=force"]) == 0
    text, report = capsys.readouterr()
    assert re.search(r"arith\.addf .*: f32", text)
    assert "forced" in report


@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_language_models_need_no_emulation(family):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes
    )
    model = transformers.AutoModel.from_config(config).eval()
    ids, mask = torch.randint(50, (2, 6)), longs([1] * 6, [1] * 4 + [0] * 2)
    program = fold_constants(sw.capture(model, (ids,), {"attention_mask": mask}))

    program, report = narrow(program, SAFE)

    assert {entry.action for entry in report} == {"proved", "guarded"}
    found = sw.interpret(program, ids, attention_mask=mask).last_hidden_state
    assert_close(found, model(ids, attention_mask=mask).last_hidden_state.detach())
