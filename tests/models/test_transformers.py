"""Hugging Face models compile as they are."""

import warnings
from typing import Any

import pytest
import torch
import transformers
from marks import slow_after
from oracle import assert_close, kinds, run
from torch.export import Dim

import stridewise as sw
from models.architectures import ARCHITECTURES

NAMES = [*ARCHITECTURES]


def tensors(output: Any) -> dict[str, Any]:
    """A model's output, with its cache as plain tuples."""
    return {
        name: [tuple(layer) for layer in x] if isinstance(x, transformers.Cache) else x
        for name, x in output.items()
    }


def agrees(compiled: sw.Compiled, model: torch.nn.Module, inputs: dict[str, Any]) -> None:
    with torch.no_grad():
        actual, expected = compiled(**inputs), model(**inputs)
    assert type(actual) is type(expected)
    assert_close(tensors(actual), tensors(expected))


@pytest.mark.parametrize("name", slow_after(9, NAMES[::2] + NAMES[1::2]))
def test_an_architecture_needs_no_fallback(name: str) -> None:
    model, inputs = ARCHITECTURES[name].build(), ARCHITECTURES[name].inputs
    agrees(sw.compile(model, kwargs=inputs(2, 9), strict=True), model, inputs(2, 9))


@pytest.mark.parametrize("name", slow_after(1, ["llama", "t5"]))
def test_symbolic_batch_and_length(name: str) -> None:
    model, inputs = ARCHITECTURES[name].build(), ARCHITECTURES[name].inputs
    shapes = {key: {0: Dim.AUTO, 1: Dim.AUTO} for key in inputs(2, 9)}
    compiled = sw.compile(model, kwargs=inputs(2, 9), dynamic_shapes=shapes, strict=True)
    for sizes in ((1, 7), (3, 40)):
        agrees(compiled, model, inputs(*sizes))


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_eager_can_go_on_from_a_compiled_cache() -> None:
    model, ids = ARCHITECTURES["llama"].build(), torch.randint(99, (1, 9))
    cache = sw.compile(model, (ids[:, :-1],), strict=True)(ids[:, :-1]).past_key_values
    assert_close(model(ids[:, -1:], past_key_values=cache).logits, model(ids).logits[:, -1:])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_bert_layer_takes_at_most_eight_kernels(attention: str) -> None:
    def kernels(layers: int) -> list[str]:
        bert = ARCHITECTURES["bert"]
        model = bert.build(num_hidden_layers=layers, attn_implementation=attention)
        return kinds(sw.compile(model, kwargs=bert.inputs(2, 24), strict=True))

    one, two = kernels(1), kernels(2)
    assert len(two) - len(one) <= 8
    assert two.count("attention") == 2


def test_resnet_50_takes_at_most_sixty_kernels() -> None:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig()).eval()
    x = torch.randn(1, 3, 224, 224)
    compiled = sw.compile(model, (x,), strict=True)

    assert len(compiled.report.kernels) <= 60
    assert_close(run(compiled, x).logits, model(x).logits)


@pytest.mark.slow
def test_minilm_compiled_once_is_right_at_every_size() -> None:
    try:
        model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError:
        warnings.warn("MiniLM cannot be downloaded, so it has random weights.", stacklevel=1)
        widths = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        model = transformers.BertModel(transformers.BertConfig(**widths)).eval()
    inputs = ARCHITECTURES["bert"].inputs
    sizes = {0: Dim("batch", min=1, max=64), 1: Dim("length", min=2, max=512)}
    shapes = dict.fromkeys(inputs(2, 9), sizes)
    compiled = sw.compile(model, kwargs=inputs(2, 9), dynamic_shapes=shapes, strict=True)

    for batch, length in ((1, 7), (3, 128), (16, 33), (1, 2), (64, 3), (1, 512)):
        agrees(compiled, model, inputs(batch, length))
    static = sw.compile(model, kwargs=inputs(3, 128), strict=True)
    for kind in ("gemm", "attention"):
        assert kinds(compiled).count(kind) == kinds(static).count(kind) >= 6
    with pytest.raises(sw.InputError, match=r"'input_ids' is 513.*from 2 to 512"):
        compiled(**inputs(1, 513))
