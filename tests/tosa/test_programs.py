"""Whole programs, from the call's checks to the file that is written."""

import re
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models.architectures import ARCHITECTURES
from ops import cases
from ops.test_cases import CASES
from ops.test_int4 import rounded
from oracle import assert_close
from torch.utils import _pytree as pytree

import stridewise as sw
from tosa.test_reader import Graph
from tosa.trial import ops, validate

REFUSED = {
    "case_f64_keeps_its_precision": (sw.NarrowingError, "float_tensors"),
    "case_promotion_with_scalars": (sw.NarrowingError, "float_tensors"),
    "case_fp8_e4m3_rounds_to_nearest_even": (sw.UnsupportedError, "bits of float8_e4m3fn"),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__.removeprefix("case_"))
def test_case_matches_eager_or_is_refused(check, case) -> None:
    (function, arguments), (_, eager_arguments) = case(), case()
    if refusal := REFUSED.get(case.__name__):
        with pytest.raises(refusal[0], match=refusal[1]):
            sw.compile(function, arguments, target="tosa", strict=True)
        return
    compiled = sw.compile(function, arguments, target="tosa", strict=True)
    rtol, atol = cases.TOLERANCES.get(case.__name__, (None, None))

    validate(compiled)
    actual, expected = compiled(*arguments), function(*eager_arguments)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    torch.testing.assert_close(arguments, eager_arguments, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["bert", "resnet", "llama"])
def test_model_matches_eager_with_no_emulation(check, name) -> None:
    model, inputs = ARCHITECTURES[name].build(), ARCHITECTURES[name].inputs(2, 7)
    inputs |= {"use_cache": False} if name == "llama" else {}
    compiled = sw.compile(model, kwargs=inputs, target="tosa", strict=True)

    validate(compiled)
    with torch.no_grad():
        torch.testing.assert_close(compiled(**inputs), model(**inputs), rtol=0, atol=1e-4)
    assert {x.action for x in compiled.report.narrowing} <= {"proved", "guarded"}


def test_64_bit_integers_are_exact(check) -> None:
    def model(keys, counts, stamps):
        mixed = (keys ^ keys >> 31) * 6364136223846793005 + 1442695040888963407
        return mixed, mixed % 1000003, counts.cumsum(0), stamps.diff(), stamps.diff() // 1000

    keys = torch.tensor([0, -1, 123456789, 2**31, 2**32 + 5, 2**63 - 1, -(2**63)])
    counts = torch.randint(2**29, 2**31 - 1, (40,), dtype=torch.int32)
    stamps = 1_700_000_000 * 10**9 + torch.randint(0, 10**11, (20,)).cumsum(0)
    compiled = check(model, keys, counts, stamps)
    assert "emulated" in {x.action for x in compiled.report.narrowing}


def test_the_reference_model_reports_an_overflow(tosa_tools) -> None:
    """So a call that returns shows that there was none."""
    graph, x = Graph(), np.array([2**31 - 1], "i4")
    graph.op("add", [x, x])
    with pytest.raises(sw.Error, match="UNPREDICTABLE"):
        graph.reference()


def test_only_an_addition_that_may_overflow_is_guarded(check) -> None:
    x = torch.tensor([2**31 - 1, -(2**31), 7], dtype=torch.int32)
    assert "bitwise_xor" in ops(check(lambda x: x + x, x))
    made = ops(check(lambda x: ((x >> 8) + (x & 255)).sum(dtype=torch.int32), x))
    assert made["reduce_sum"] == 1 and "bitwise_xor" not in made


def test_the_graph_names_its_inputs_in_the_order_of_the_arguments() -> None:
    def model(scale, ids, keys):
        return keys * 3, F.embedding(ids, torch.eye(4)) * scale

    args = torch.randn(1), torch.tensor([0, 3]), torch.tensor([1, 2, 3])
    source = sw.compile(model, args, target="tosa").source()
    names = re.findall(r'stridewise.name = "(.*?)"', source)
    assert names == ["scale", "ids", "keys.low", "keys.high"]


def test_bad_data_raises_what_it_raises_on_the_cpu(check) -> None:
    def model(table, ids, divisor):
        return F.embedding(ids // divisor, table)

    table, ids, one = (
        torch.randn(5, 2),
        torch.tensor([0, 4], dtype=torch.int32),
        torch.ones(2).int(),
    )
    compiled = check(model, table, ids, one)
    with pytest.raises(IndexError, match="found 5, but the valid range is 0 to 4"):
        compiled(table, ids + 1, one)
    with pytest.raises(ZeroDivisionError):
        compiled(table, ids, one - 1)


def test_results_that_are_empty_constant_repeated_or_an_argument(check) -> None:
    def model(x, nothing, unused):
        y = x + 1
        return y, y.clone(), x.clone(), torch.ones(2), nothing * 2, torch.cat([nothing, x])

    check(model, torch.randn(3), torch.randn(0), torch.randn(2))
    check(lambda nothing: nothing + 1, torch.randn(0, 2))
    check(lambda: torch.arange(4.0))
    check(lambda unused, x: x + 1, torch.arange(3), torch.randn(3))


def test_a_recurrent_layer_is_unrolled_into_one_graph(check) -> None:
    compiled = check(torch.nn.RNN(2, 3, bidirectional=True), torch.randn(3, 2, 2))
    assert not any(part.regions for part in compiled.executable.parts)


def test_each_side_of_a_branch_is_a_graph(check) -> None:
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,)) + 1

    compiled = check(model, torch.ones(3))
    assert_close(compiled(-torch.ones(3)), model(-torch.ones(3)))


@pytest.mark.parametrize(("weights", "name"), [("float8_e4m3fn", "f8E4M3FN"), ("int8", "i8")])
def test_narrow_weights_stay_narrow(check, weights, name) -> None:
    model, x = torch.nn.Linear(128, 64, bias=False), torch.randn(3, 128)
    compiled = sw.compile(model, (x,), target="tosa", weights=weights)

    validate(compiled)
    assert f"tensor<128x64x{name}>" in compiled.source().replace("64x128x", "128x64x")
    assert compiled.report.weight_bytes < model.weight.nbytes / 3
    assert_close(compiled(x), sw.compile(model, (x,), weights=weights)(x))


def test_four_bit_weights_stay_packed(check) -> None:
    model, x = torch.nn.Linear(128, 64, bias=False), torch.randn(3, 128)
    compiled = sw.compile(model, (x,), target="tosa", weights="int4")

    validate(compiled)
    assert compiled.report.weight_bytes < model.weight.nbytes / 6
    assert_close(compiled(x), rounded(model)(x))


def test_a_graph_reads_back_and_compiles_for_the_cpu(tool) -> None:
    def model(x, w, ids):
        return (
            F.max_pool2d(F.conv2d(x, w, padding=1).relu(), 3, 2).flatten(2)[:, ids % 4].softmax(-1)
        )

    args = (
        torch.randn(1, 3, 7, 7),
        torch.randn(4, 3, 3, 3),
        torch.tensor([7, -2], dtype=torch.int32),
    )
    source = sw.compile(model, args, target="tosa").source()
    short = subprocess.run([tool("mlir-opt-22")], input=source, text=True, stdout=subprocess.PIPE)
    for text in (source, short.stdout):
        linalg = str(sw.parse(text))
        assert not re.search(r'= "?tosa\.', linalg)
        assert_close(pytree.tree_leaves(sw.compile(sw.parse(linalg))(*args))[0], model(*args))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.sort().values, r"express sort at .*test_programs\.py:\d+.*no sort"),
        (lambda x: x.view(torch.int32), r"express view at .*bits of float32"),
        (lambda x: x.to(torch.float8_e4m3fnuz), r"express to at .*no float8_e4m3fnuz"),
        (lambda x: (x[:, None] * x).exp().sum(), r"express mul at .*over 2 GiB"),
    ],
)
def test_what_tosa_cannot_express_is_named(model, message) -> None:
    with pytest.raises(sw.UnsupportedError, match=message):
        sw.compile(model, (torch.randn(30000),), target="tosa")


def test_sizes_must_be_static() -> None:
    shapes = [{0: torch.export.Dim("batch", max=64)}]
    with pytest.raises(sw.UnsupportedError, match="only static sizes"):
        sw.compile(lambda x: x + 1, (torch.randn(3),), target="tosa", dynamic_shapes=shapes)
    with pytest.raises(sw.UnsupportedError, match=r"no TOSA version '0\.80'"):
        sw.compile(lambda x: x + 1, (torch.randn(3),), target="tosa:0.80")


def test_only_calling_needs_the_tools(monkeypatch, tmp_path) -> None:
    monkeypatch.setenv("PATH", str(tmp_path))
    compiled = sw.compile(torch.exp, (x := torch.randn(3),), target="tosa")
    assert "tosa.exp" in compiled.source()
    with pytest.raises(
        sw.Error, match=r"tosa_reference_model, which is not on the PATH.*tosa-tools"
    ):
        compiled(x)

    for name in ("tosa_reference_model", "tosa-translate"):
        (tmp_path / name).write_text("#!/bin/sh\necho broken install >&2\nexit 3\n")
        (tmp_path / name).chmod(0o755)
    with pytest.raises(sw.Error, match="tosa-translate failed with status 3:\nbroken install"):
        compiled(x)


def test_a_tosa_file_holds_the_graph_and_its_weights(tool, check, tmp_path) -> None:
    model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    compiled = sw.compile(model, (x,), target="tosa")
    expected = model(x).detach()
    model.weight.data.zero_()

    compiled.save(tmp_path / "model.tosa")
    compiled.save(tmp_path / "model.sw")

    command = [tool("tosa-translate"), "--deserialize", "model.tosa", "-o", "model.mlir"]
    subprocess.run(command, cwd=tmp_path, check=True)
    text = (tmp_path / "model.mlir").read_text()
    assert 'tosa.fbs_version = "1.0.0"' in text
    assert_close(sw.interpret(sw.parse(text), x), expected)
    assert_close(sw.load(tmp_path / "model.sw")(x), expected)
    with pytest.raises(sw.ParseError, match="tosa-translate --deserialize"):
        sw.parse((tmp_path / "model.tosa").read_bytes())


def test_a_saved_model_keeps_its_64_bit_interface_and_guards(check, tmp_path) -> None:
    def model(ids, keys):
        return F.embedding(ids, torch.eye(4)), keys * keys % 1000003

    ids, keys = torch.tensor([0, 3]), torch.tensor([100000, 2**40])
    check(model, ids, keys).save(tmp_path / "model.sw")
    loaded = sw.load(tmp_path / "model.sw")
    assert '"tosa.gather"' in loaded.source()
    assert_close(loaded(ids, keys), model(ids, keys))
    with pytest.raises(IndexError, match=str(2**32)):
        loaded(ids + torch.tensor([2**32, 0]), keys)


def test_a_model_that_is_not_one_graph_has_no_tosa_file(tmp_path) -> None:
    with pytest.raises(sw.UnsupportedError, match=r'one TOSA graph.*target="tosa"'):
        sw.compile(torch.exp, (torch.randn(3),)).save(tmp_path / "model.tosa")
    assert not [*tmp_path.iterdir()]
