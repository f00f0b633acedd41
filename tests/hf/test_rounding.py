"""An accelerated model's matrices are calibrated, kept wide and reported on by their own names."""

import copy
import pickle

import pytest
import torch
import transformers
from families import models

import stridewise as sw
from hf.test_forward import Tiny
from stridewise import hf


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    config.initializer_range = 0.1
    return transformers.BertForMaskedLM(config).eval()


def texts(count):
    """Few distinct tokens, so that the layers' inputs lie near a few directions."""
    ids = (torch.randint(8, (2 + i % 3, 8 + i % 4)) for i in range(count))
    return (transformers.BatchEncoding({"input_ids": x}) for x in ids)


def error(forward, original, calls):
    found, expected = (
        torch.cat([f(**call).logits.flatten() for call in calls]) for f in (forward, original)
    )
    return float((found - expected).norm() / expected.norm())


def test_calibration_gains_and_the_report_owns_up_to_the_rounding():
    original, calls = bert(), [*texts(2)]
    plain = hf.accelerate(copy.deepcopy(original), weights="int4")
    fast = hf.accelerate(copy.deepcopy(original), weights="int4", calibration=texts(12))
    fast = pickle.loads(pickle.dumps(fast))
    before, after = error(plain.forward.eager, original, calls), error(fast, original, calls)
    assert after < 0.6 * before
    assert plain.forward.cost.error == pytest.approx(before, rel=0.35)
    (build,) = fast.forward.builds
    assert build.report.error == pytest.approx(after, rel=0.35)
    assert "from rounding the weights, on calibration inputs" in str(build.report)
    rows = {row.module: row.measured_on for row in build.report.layers}
    assert rows["bert.encoder.layer.0.output.dense"] == "calibration"
    assert rows["bert.embeddings.position_embeddings"] == "weights"


def test_max_error_holds_for_the_compiled_model_and_names_are_the_holders():
    original, calls = bert(), [*texts(3)]
    holder = torch.nn.ModuleDict({"inner": copy.deepcopy(original)})
    with pytest.raises(sw.InputError, match=r"Did you mean '\*.cls'"):
        hf.accelerate(holder, compute="int8", keep_wide="cls")
    options = {"keep_wide": "inner.cls.*.decoder", "calibration": calls, "max_error": 0.007}
    fast = hf.accelerate(holder, compute="int8", **options)["inner"]
    measured, report = error(fast, original, calls), fast.forward.builds[0].report
    assert report.calibration_error == pytest.approx(measured, rel=0.01)
    assert measured < 0.007
    assert "inner.bert.embeddings.word_embeddings" in report.wide
    assert 1 < sum(row.is_wide for row in report.layers) < len(report.layers)
    for name in report.wide:
        own = original.get_submodule(name.removeprefix("inner."))
        assert torch.equal(holder.get_submodule(name).weight, own.weight)


def test_an_unmet_max_error_leaves_the_model_alone():
    model, calls = Tiny(), [(torch.randint(9, (2, 5)),)]
    model.table = torch.nn.Embedding(9, 64)
    model.head = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.Softmax(-1))
    unmet = {"weights": "int8", "calibration": calls, "max_error": 1e-12}
    with pytest.raises(sw.InputError, match="cannot be met"):
        hf.accelerate(model.eval(), **unmet)
    assert not vars(model).keys() & {"forward", "generate", "save_pretrained"}

    hf.accelerate(model, threads=1)
    with pytest.raises(sw.InputError, match="cannot be met"):
        hf.accelerate(model, **unmet)
    assert model.forward.options == {"threads": 1}


def test_bad_calibration_leaves_the_model_alone():
    model = models.build("causal/gpt2").bfloat16()
    with pytest.raises(sw.InputError, match="cannot run item 0 of calibration"):
        hf.accelerate(model, weights="int8", calibration=[{"input_ids": torch.ones(2, 3)}])
    assert "forward" not in vars(model)
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16}
    assert not any(hasattr(x, "weight_codes") for x in model.modules())
