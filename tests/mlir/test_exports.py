"""What torch-mlir really exports, against what eager computed."""

from pathlib import Path

import numpy as np
import pytest

import stridewise as sw
from mlir.upstream import FORMS, assert_close, assert_round_trips, linalg_ops

HERE = Path(__file__).parent
MODELS = sorted(HERE.glob("corpus/*.mlir"))
FILES = [*MODELS, *sorted(HERE.glob("exports/*.mlir"))]


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def load(path: Path) -> tuple[str, list, tuple]:
    arrays = np.load(path.with_suffix(".npz"))
    inputs, outputs = ([x for name, x in arrays.items() if name[0] == side] for side in "io")
    return path.read_text(), inputs, tuple(outputs)


@each(FILES)
def test_compiles_and_matches_eager(path):
    text, inputs, outputs = load(path)
    assert_close(sw.compile(sw.parse(text), strict=True)(*inputs), outputs, 1e-4)


@each(MODELS)
def test_compiles_to_the_same_kernels_once_upstream_has_generalized_it(path, upstream):
    text, inputs, outputs = load(path)
    generic = sw.compile(sw.parse(upstream.opt(text, "--linalg-generalize-named-ops")))
    assert_close(generic(*inputs), outputs, 1e-4)
    named = sw.compile(sw.parse(text))
    assert [k.kind for k in generic.report.kernels] == [k.kind for k in named.report.kernels]


@pytest.mark.parametrize(
    "option",
    [
        "--linalg-fuse-elementwise-ops",
        "--linalg-fold-unit-extent-dims",
        "--linalg-block-pack-matmul=block-factors=8,8,8",
    ],
)
@pytest.mark.parametrize("name", ["mlp", "llama"])
def test_what_upstream_passes_make_of_it_compiles(name, option, upstream):
    text, inputs, outputs = load(HERE / f"corpus/{name}.mlir")
    reworked = sw.parse(upstream.opt(text, option, "--canonicalize"))
    assert_close(sw.compile(reworked)(*inputs), outputs, 1e-4)


@each(FILES)
def test_each_form_verifies_upstream_and_gives_the_same_results(path, upstream):
    text, inputs, outputs = load(path)
    program = sw.parse(text)
    assert_round_trips(program)
    for form in FORMS:
        morphed = assert_round_trips(sw.morph(program, to=form))
        reprinted = upstream.opt(morphed, "--mlir-print-op-generic", "--mlir-print-debuginfo")
        assert_close(sw.interpret(sw.parse(reprinted), *inputs), outputs, 1e-4)


@each(FILES)
def test_upstream_runs_what_is_printed(path, upstream):
    text, inputs, outputs = load(path)
    assert_close(upstream.run(sw.morph(sw.parse(text), to="named"), inputs, outputs), outputs, 1e-4)


@each(MODELS)
def test_specializing_recovers_every_matmul_and_convolution(path, upstream):
    text = path.read_text()
    for generic in (
        sw.morph(sw.parse(text), to="generic"),
        upstream.opt(text, "--linalg-generalize-named-ops"),
    ):
        assert set(linalg_ops(generic)) == {"generic"}
        recovered = linalg_ops(sw.morph(sw.parse(str(generic)), to="named"))
        for name in (
            "matmul",
            "batch_matmul",
            "conv_2d_nchw_fchw",
            "pooling_nchw_max",
            "transpose",
        ):
            assert recovered[name] == linalg_ops(text)[name]


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_attention_is_found_in_an_export(name):
    text = (HERE / f"corpus/{name}.mlir").read_text()
    kinds = [kernel.kind for kernel in sw.compile(sw.parse(text)).report.kernels]
    assert kinds.count("attention") == 2


@pytest.mark.parametrize("batch", [0, 1, 2, 37])
def test_one_compile_serves_every_dynamic_size(batch):
    text, (x,), (y,) = load(HERE / "corpus/mlp.mlir")
    rows = np.arange(batch) % len(x)
    assert_close(sw.compile(sw.parse(text))(x[rows]), y[rows], 1e-4)


@pytest.mark.parametrize("token", [-1, 10**6])
def test_a_token_out_of_range_names_the_argument(token):
    text, (ids, mask), _ = load(HERE / "corpus/llama.mlir")
    ids[0, 3] = token
    with pytest.raises(IndexError, match=f"'arg0'.*found {token}"):
        sw.compile(sw.parse(text))(ids, mask)
