"""A checkpoint in 16 bits is rounded and checked with no f32 copy, and gives what f32 would."""

import copy

import pytest
import torch
import transformers
from oracle import assert_close, assert_same_bits
from torch import nn

import stridewise as sw
from stridewise import hf
from stridewise.hf import loans, slabs
from stridewise.hf.checkpoints import read_model
from stridewise.hf.stored_layers import StoredLayers
from stridewise.verification.sandbox import Sandbox
from stridewise.weights.formats import Storage

IDS = torch.tensor([[3, 1, 39, 1]])


@pytest.fixture
def in_slabs(monkeypatch):
    """Every matrix counts as large, and widening one whole is an error."""
    monkeypatch.setattr(slabs, "_FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(slabs, "_SLAB", 3 * 32)
    monkeypatch.setattr(loans.Loan, "__init__", None)


def saved(folder, dtype=torch.bfloat16):
    """Gemma scales its embeddings by a buffer, which a model in 16 bits would round."""
    config = transformers.GemmaConfig(
        vocab_size=40, hidden_size=32, intermediate_size=64, num_hidden_layers=1, head_dim=8
    )
    transformers.GemmaForCausalLM(config).to(dtype).save_pretrained(folder)
    return transformers.GemmaForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_load_gives_the_codes_and_the_error_that_f32_does(tmp_path, in_slabs):
    expected = hf.accelerate(saved(tmp_path), weights="int4")
    found = hf.load(tmp_path, weights="int4")
    for tensors in (nn.Module.named_buffers, nn.Module.named_parameters):
        assert_same_bits(dict(tensors(found)), dict(tensors(expected)))
    ours, theirs = (x.forward.__wrapped__.cost for x in (found, expected))
    assert ours.report == theirs.report and ours.error == pytest.approx(theirs.error, rel=1e-3)


def test_a_table_that_takes_its_type_from_a_matrix_is_not_rounded(tmp_path):
    config = transformers.Swinv2Config(image_size=32, embed_dim=16, depths=[1], num_heads=[1])
    transformers.Swinv2Model(config).bfloat16().save_pretrained(tmp_path)
    found = dict(read_model(tmp_path, {"weights": "int8"})[0].named_buffers())
    expected = dict(read_model(tmp_path)[0].named_buffers())
    assert any(name.endswith("relative_coords_table") for name in expected)
    assert_same_bits({name: found[name] for name in expected}, expected)


def test_a_compile_rounds_the_matrices_that_stay_in_the_file(tmp_path, in_slabs):
    wide, (mapped, _) = saved(tmp_path), read_model(tmp_path, {"weights": "int4"})
    assert mapped.lm_head.weight_codes.dtype is torch.bfloat16
    assert all(x.dim() == 1 and x.dtype is torch.float32 for x in mapped.parameters())

    def compiled(model):
        layers = nn.Sequential(model.model.embed_tokens, model.model.layers[0].mlp, model.lm_head)
        return sw.compile(layers, (IDS,), weights="int4")

    found, expected = compiled(mapped), compiled(wide)
    assert_same_bits(found(IDS), expected(IDS))
    assert found.report.weight_bytes == expected.report.weight_bytes
    assert found.report.error == pytest.approx(expected.report.error, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "is_kept"),
    [
        ({"compute": "int8"}, True),
        ({"weights": "float16"}, True),
        ({"weights": "bfloat16"}, False),
        ({"weights": "int8", "calibration": [(IDS,)]}, False),
        ({}, False),
    ],
)
def test_which_options_leave_a_checkpoint_in_its_file(tmp_path, options, is_kept):
    wide, (found, _) = saved(tmp_path, torch.float16), read_model(tmp_path, options)
    assert hasattr(found.lm_head, "weight_codes") == is_kept
    assert_same_bits(found(IDS).logits.detach(), wide(IDS).logits.detach())


@pytest.mark.parametrize(
    "storage", [("int4", None), ("float8_e4m3fn", None), ("float16", None), (None, "int8")]
)
def test_slabs_give_what_the_whole_matrix_does(storage, in_slabs):
    model = nn.Sequential(nn.Embedding(40, 32), *(nn.Linear(32, 32) for _ in range(2)))
    wide = copy.deepcopy(model)
    stored = StoredLayers([model], dict(model.named_modules()), Storage.of(*storage))
    stored.store({x.key: (x.format, x.format.quantize(x.data, x.k_dims)) for x in stored.layers})
    for layer, plain in zip(model, wide):
        plain.weight.data = layer.dequantized()
    with Sandbox(model, ()).undone(), torch.no_grad():
        assert_close(model(IDS), wide(IDS))


def test_other_ops_read_the_whole_matrix(tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "_FEWEST_WEIGHTS", 1)
    wide, (found, _) = saved(tmp_path), read_model(tmp_path, {"weights": "int8"})
    with Sandbox(found, ()).undone():
        matrix, expected = found.lm_head.weight, wide.lm_head.weight.detach()
        assert (matrix.shape, matrix.dtype) == (expected.shape, torch.float32)
        assert_same_bits(
            torch.cat([matrix.T[:2], 2 * matrix.T]), torch.cat([expected.T[:2], 2 * expected.T])
        )
        assert found.get_input_embeddings()(IDS[:0]).shape == (0, 4, 32)
