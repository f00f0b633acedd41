"""A file tells nothing of the machine that wrote it, or of weights that the model never reads."""

import json
import pickle
import random
import re
import runpy

import numpy as np
import pytest
import torch
from oracle import agrees, assert_close
from torch import nn, randn
from torch.export import Dim

import stridewise as sw
from saving.test_weights import random_packing
from stridewise.ir import interpret
from stridewise.ir.builder import Builder
from stridewise.ir.program import Program
from stridewise.passes.program.trim import trim_weights
from stridewise.saving import container
from stridewise.saving.places import without_folders
from stridewise.signature import Signature

SECRET = 12352.0  # bfloat16 holds it exactly.
IDS = torch.tensor([0, 3, 2])

# What a model takes of a weight of 300 x 16, and how it uses that.
SLICES = {
    "rows": (lambda w: w[5:9], lambda x, w: x @ w.T),
    "columns": (lambda w: w[:, 4:7], lambda x, w: x[:, :3] @ w.T),
    "every other row": (lambda w: w[1::2], lambda x, w: x @ w.T),
    "both ends": (lambda w: torch.cat([w[:3], w[-3:]]), lambda x, w: x @ w.T),
    "one row": (lambda w: w[7], lambda x, w: x * w),
    "transposed": (lambda w: w.T[:, 100:104], lambda x, w: x @ w),
    "chunk": (lambda w: w.chunk(3)[1], lambda x, w: x @ w.T),
    "diagonal": (lambda w: w.diagonal(), lambda x, w: x + w),
    "flat": (lambda w: w.flatten()[21:69].view(3, 16), lambda x, w: x * w),
    "padded again": (lambda w: nn.functional.pad(w[2:5], (0, 0, 2, 2)), lambda x, w: x @ w.T),
    "expanded first": (lambda w: w.expand(3, 300, 16)[:, :200], lambda x, w: x[:, None] * w),
    "table": (lambda w: w[10:14], lambda x, w: nn.functional.embedding(x.argmax(1) % 4, w)),
    "filter": (lambda w: w[:9].view(16, 1, 9), lambda x, w: nn.functional.conv1d(x[:, None], w)),
    "nothing": (lambda w: w[:0], lambda x, w: torch.cat([x, w])),
}


def with_secrets(take, dtype=torch.float32) -> torch.Tensor:
    """Autograd tells which elements `take` reads. The others become `SECRET`."""
    weight = randn(300, 16, requires_grad=True)
    take(weight).sum().backward()
    return weight.detach().where(weight.grad != 0, SECRET).to(dtype)


def holds_secrets(content: bytes, dtype=torch.float32) -> bool:
    data = container.read(np.frombuffer(content, np.uint8), "").data
    return bool(data.size) and SECRET in torch.tensor(data).view(dtype)


@pytest.mark.parametrize("name", SLICES)
def test_what_is_sliced_off_is_not_saved(path, name: str) -> None:
    take, use = SLICES[name]
    weight, x = with_secrets(take), randn(3, 16)

    def model(x):
        return use(x, take(weight))

    sw.compile(model, (x,)).save(path)
    assert not holds_secrets(path.read_bytes())
    agrees(sw.load(path), model, x)


def test_a_slice_takes_only_its_own_room(reloaded, path) -> None:
    weight, x = randn(5000, 64), randn(3, 64)
    for loaded in reloaded(sw.compile(lambda x: x @ weight[100:132].T, (x,))):
        assert_close(loaded(x), x @ weight[100:132].T)
        assert loaded.report.weight_bytes < 2 * weight[100:132].nbytes
    assert path.stat().st_size < weight.nbytes / 20


@pytest.mark.parametrize("take", [lambda w, n: w[:n], lambda w, n: w[::3][:n], lambda w, n: w[-n:]])
def test_what_lies_beyond_the_largest_size_is_not_saved(path, take) -> None:
    weight = with_secrets(lambda w: take(w, 8))

    def model(x):
        return x + take(weight, x.shape[0])

    sw.compile(model, (randn(3, 16),), dynamic_shapes=[{0: Dim("n", min=2, max=8)}]).save(path)
    assert not holds_secrets(path.read_bytes())
    for n in (2, 5, 8):
        agrees(sw.load(path), model, randn(n, 16))


def test_a_slice_of_a_widened_weight(path) -> None:
    weight, x = with_secrets(lambda w: w[4:40], torch.bfloat16), randn(3, 16)

    def model(x):
        return x @ (weight.float() * 2)[4:40].T

    sw.compile(model, (x,)).save(path)
    assert not holds_secrets(path.read_bytes(), torch.bfloat16)
    agrees(sw.load(path), model, x)


def test_slices_in_branches(path) -> None:
    weight, x = with_secrets(lambda w: w[:8]), randn(3, 16).abs()

    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x @ weight[:4].T, lambda x: x @ weight[4:8].T, [x])

    sw.compile(model, (x,)).save(path)
    assert not holds_secrets(path.read_bytes())
    assert_close([*map(sw.load(path), (x, -x))], [x @ weight[:4].T, -x @ weight[4:8].T])


def test_what_is_sliced_off_does_not_coarsen_narrow_weights() -> None:
    weight, x = randn(300, 128).index_fill(1, torch.tensor(100), SECRET), randn(3, 96)
    compiled = sw.compile(lambda x: x @ weight[:, :96].T, (x,), weights="int8")
    assert_close(compiled(x), x @ weight[:, :96].T, 0.03)
    assert compiled.report.weight_bytes < weight[:, :96].nbytes / 2


def test_a_weight_that_is_also_read_whole_is_kept(path) -> None:
    weight, x = with_secrets(lambda w: w[:4]), randn(3, 16)

    def model(x):
        return x @ weight[:4].T, x @ weight.T

    sw.compile(model, (x,)).save(path)
    assert holds_secrets(path.read_bytes())
    agrees(sw.load(path), model, x)


def test_random_views_keep_exactly_what_they_show() -> None:
    for seed in range(300):
        draw, b = random.Random(seed), Builder()
        weight = np.arange(1, draw.choice([7, 13, 25]), dtype=np.int32)
        chains = [random_packing(draw, weight.size).chain for _ in range(draw.randint(1, 2))]
        x = b.map(lambda x: -x, b.constant(weight))
        results = tuple(b.view(x, chain) for chain in chains)
        program = Program(
            (), tuple(b.operations), results, Signature.plain([], len(results)), b.weights
        )
        trimmed = trim_weights(program)

        expected = interpret.run(program, [], {})
        np.testing.assert_equal(interpret.run(trimmed, [], {}), expected)
        (kept,) = trimmed.weights.values()
        assert {0, *kept.flat} == {0, *(-n for shown in expected for n in shown.flat)}, seed


SOURCE = """
import torch

def model(x, at):
    torch._check(x.shape[0] % 2 == 0)
    y = x[at] // at.sum()
    return y if x.shape[0] > 2 else -y
"""


def test_no_folder_is_saved(tmp_path, path) -> None:
    package = tmp_path / "private folder" / "package"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "net.py").write_text(SOURCE)
    model = runpy.run_path(str(package / "net.py"))["model"]
    shapes = [{0: Dim.AUTO}, None]
    compiled = sw.compile(model, (randn(6), IDS), dynamic_shapes=shapes, narrow=sw.Narrow())
    assert "private folder" in str(compiled.report)

    for saved in (compiled, pickle.loads(pickle.dumps(compiled))):
        saved.save(path)
        data, *documents = container.read(np.fromfile(path, np.uint8), "")
        text = json.dumps(documents) + data.tobytes().decode("latin-1")
        assert '"package/net.py:6"' in text
        assert not re.findall(rf"private folder|{tmp_path.name}|site-packages", text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/a b/net.py:3", "net.py:3"),
        (r"C:\Users\a\net.py:3", "net.py:3"),
        ("n / 2 > 1 at /a/x.py:3 and (/b/y.py:40)", "n / 2 > 1 at x.py:3 and (y.py:40)"),
        ('File "/a/x.py", line 3', 'File "x.py", line 3'),
        ("models/net.py:3", "models/net.py:3"),
        ("line 7", "line 7"),
    ],
)
def test_folders_are_found_in_any_text(text: str, expected: str) -> None:
    assert without_folders(text) == expected
