"""The compiled decoder gives each step eager's logits, however a model places and hides tokens."""

import pytest
import torch
from families import configs, models
from oracle import assert_close

from stridewise import hf
from stridewise.frontend.ops import RULES


def logits_of_each_step(model, length, new):
    given = models.arguments("causal/", model, 2, length)
    how = {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(**given, max_new_tokens=new, **how).logits


def twins(kind, strict=True, **changes):
    eager, fast = (models.build(f"causal/{kind}", **changes) for _ in range(2))
    return hf.accelerate(fast, strict=strict), eager


def assert_same_steps(pair, length, new):
    assert_close(*(logits_of_each_step(model, length, new) for model in pair), 1e-4)


@torch.no_grad()
def test_a_model_that_places_tokens_by_the_number_of_keys():
    pair = fast, eager = twins("gpt_neo")
    assert_same_steps(pair, 7, 30)
    assert_same_steps(pair, 4, 2)
    assert_close(fast(models.tokens(1, 1)).logits, eager(models.tokens(1, 1)).logits)
    (build,) = fast.forward.builds
    assert 0 < build.report.error < 1e-5


@torch.no_grad()
def test_an_added_mask_gives_padding_the_logits_that_it_has_in_eager():
    fast, eager = twins("llama", attn_implementation="eager", num_hidden_layers=1)
    given = models.arguments("causal/", eager, 3, 8)
    assert_close(fast(**given).logits, eager(**given).logits)


def test_a_window_that_only_the_cache_enforces():
    assert_same_steps(twins("llama", sliding_window=5, num_hidden_layers=1), 9, 6)


@torch.no_grad()
def test_sizes_stay_the_same_for_many_steps():
    fast, _ = twins("qwen2")
    cache = fast(models.tokens(1, 4)).cache
    sizes = set()
    for _ in range(20):
        fast(models.tokens(1, 1), cache=cache)
        sizes.add(tuple(fast.forward.builds[0].caller.latest_sizes.values()))
    assert len(sizes) == 1


_ROPES = {
    "longrope": {
        "factor": 2.0,
        "original_max_position_embeddings": 10,
        "short_factor": [1.0] * 4,
        "long_factor": [3.0] * 4,
    },
    "dynamic": {"factor": 4.0},
}


@pytest.mark.filterwarnings("ignore:.*(PyTorch will run|cannot generate compiled)")
@pytest.mark.parametrize("scaling", _ROPES)
def test_scaled_rotary_positions_past_the_context_and_back(scaling):
    rope = {"rope_type": scaling, "rope_theta": 100.0, **_ROPES[scaling]}
    sizes = {"max_position_embeddings": 12, "num_hidden_layers": 1}
    pair = twins("llama", strict=scaling != "dynamic", rope_parameters=rope, **sizes)
    builds = set()
    for length, new in [(7, 14), (16, 2), (5, 2)]:
        assert_same_steps(pair, length, new)
        builds.update(pair[0].forward.builds)
    assert len(builds) == (scaling != "dynamic")


def test_a_table_of_positions_that_grows_in_eager():
    pair = twins("xglm", strict=False, num_layers=1)
    with pytest.warns(match="a text of this length"):
        assert_same_steps(pair, configs.CONTEXT - 1, 5)


def test_a_wrong_decoder_is_not_used(monkeypatch):
    monkeypatch.setitem(RULES, "sin", RULES["cos"])
    pair = twins("llama", strict=False, num_hidden_layers=1)
    with pytest.warns() as caught:
        assert_same_steps(pair, 7, 3)
    assert "disagrees with eager" in str(caught[0].message) and "sin" in str(caught[0].message)
