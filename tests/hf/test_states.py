"""Each kind of state gives the model's own logits, and keeps no more than it needs.

Most steps here run in PyTorch, which spares a build for each kind. `make families` compiles them.
"""

import copy
import functools
from unittest import mock

import pytest
import torch
import transformers
from families import models
from oracle import assert_close

import stridewise as sw
from stridewise import hf
from stridewise.hf import pooled_cache
from stridewise.hf.adapter import Adapter
from stridewise.hf.complex_pairs import traced_in_pairs
from stridewise.hf.step_checks import eager_engine, takes_padding
from stridewise.hf.step_functions import StepFunctions

KINDS = {
    "window": "mistral",
    "latent": "minicpm3",
    "state space": "mamba",
    "convolution and attention": "lfm2",
    "streams": "qwen4_text",
}
TOLERANCE = 1e-4


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@functools.cache
def stepped(kind):
    model = models.build(f"causal/{KINDS[kind]}")
    functions = StepFunctions(model, model, None)
    layout = functions.layout._replace(takes_padding=takes_padding(functions))
    return model, Adapter(functions, eager_engine(functions, layout))


def last_logits(model, texts):
    return torch.cat([model(torch.tensor([x]), use_cache=False).logits[:, -1] for x in texts])


@pytest.mark.parametrize("kind", KINDS)
def test_rows_of_their_own_lengths_branch_and_go_on(kind):
    model, adapter = stepped(kind)
    long, short = models.tokens(1, 9)[0].tolist(), models.tokens(1, 2)[0].tolist()
    rows = adapter.engine.start(2)
    assert_close(
        torch.tensor(rows.extend([long, short])), last_logits(model, [long, short]), TOLERANCE
    )

    rows.select([1, 0, 0])
    found = rows.extend([[7, 8], [9], [10]])

    texts = [*short, 7, 8], [*long, 9], [*long, 10]
    assert_close(torch.tensor(found), last_logits(model, texts), TOLERANCE)


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_of_the_cache_passes_to_eager_and_back(kind):
    model, adapter = stepped(kind)
    ids, cache, logits = models.tokens(2, 10), adapter.functions.new_cache(), []
    logits.append(adapter(ids[:, :7], None, None, 1, cache, None).logits)
    cache = copy.deepcopy(cache)
    logits.append(model(ids[:, 7:8], cache=cache).logits)
    logits.append(adapter(ids[:, 8:9], None, None, 1, cache, None).logits)
    logits.append(model(ids[:, 9:], cache=cache).logits)
    assert_close(torch.cat(logits, 1), model(ids, use_cache=False).logits[:, 6:], TOLERANCE)


def test_a_step_has_a_bounded_number_of_tokens(monkeypatch):
    model, adapter = stepped("window")
    texts, step = models.tokens(5, 4).tolist(), mock.Mock(wraps=adapter.engine.module.step)
    monkeypatch.setattr("stridewise.generation.engine._STEP_TOKENS", 9)
    monkeypatch.setattr(adapter.engine.module, "step", step)

    found = adapter.engine.start(5).extend(texts)

    assert_close(torch.tensor(found), last_logits(model, texts), TOLERANCE)
    assert [x.args[0].shape for x in step.call_args_list] == [(2, 4), (2, 4), (1, 4)]


def test_a_window_keeps_only_its_window():
    model, adapter = stepped("window")
    text, cache, sizes = models.tokens(1, 600), adapter.functions.new_cache(), []
    for piece in text.split(20, 1):
        logits = adapter(piece, None, None, 1, cache, None).logits
        sizes.append(sum(x.numpy().nbytes for x in cache.pooled.pools))
    assert sizes[-1] == sizes[5]
    assert_close(logits, model(text).logits[:, -1:], TOLERANCE)


def test_latent_attention_keeps_only_its_latents():
    model, adapter = stepped("latent")
    config, pools = model.config, adapter.engine.form.cache.pools
    numbers = sum(x.planes * x.heads * x.features for x in pools)
    assert numbers == config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)


def test_a_state_space_model_keeps_nothing_for_each_token():
    layout = stepped("state space")[1].engine.form.cache
    assert layout.states and not layout.pools and not any(x.group for x in layout.states)


@pytest.mark.parametrize(
    ("kind", "is_served"), [("state space", False), ("convolution and attention", True)]
)
def test_several_more_tokens_are_left_to_a_model_that_forgets_its_state(kind, is_served):
    adapter, ids = stepped(kind)[1], models.tokens(1, 3)
    adapter(ids, None, None, 1, cache := adapter.functions.new_cache(), None)
    assert adapter.serves(ids, None, 1, cache) == is_served


def test_a_model_whose_prompts_have_their_own_formulas_is_found_out():
    """Zamba 2 limits its time steps only in a call with several tokens."""
    model = models.build("causal/zamba2")
    functions = StepFunctions(model, model, None)
    assert not functions.ignores_cuts((4,), (1, 1, 1, 1))
    for layer in (x for x in model.modules() if hasattr(x, "time_step_limit")):
        layer.time_step_limit = 0.0, torch.inf
    assert functions.ignores_cuts((4,), (1, 1, 1, 1))


@pytest.mark.parametrize(("kind", "counts"), [("lfm2", True), ("bamba", False)])
def test_a_model_that_starts_its_positions_again_in_each_call_is_found_out(kind, counts):
    model = models.build(f"causal/{kind}")
    assert StepFunctions(model, model, None).counts_from_zero == counts


def test_other_fields_of_the_output_come_with_the_logits():
    model, ids = models.build("causal/moshi"), models.tokens(2, 5)
    functions = StepFunctions(model, model, None)
    functions.extras = ["last_hidden_state"]
    adapter = Adapter(functions, eager_engine(functions, functions.layout))
    found, expected = adapter(ids, None, None, 0, functions.new_cache(), None), model(ids)
    assert [*found] == [*expected]
    assert_close(found.last_hidden_state, expected.last_hidden_state, TOLERANCE)


def test_a_hybrid_compiles_and_its_beams_stay_in_the_pools():
    eager = models.build("causal/lfm2")
    fast = hf.accelerate(copy.deepcopy(eager), strict=True)
    how = models.arguments("causal/", eager, 2, 6) | {"max_new_tokens": 8, "num_beams": 2}
    assert torch.equal(fast.generate(**how), eager.generate(**how))
    with mock.patch.object(pooled_cache, "_fill", side_effect=AssertionError):
        fast.generate(**how)


@functools.cache
def translators():
    eager = models.build("seq2seq/t5", num_layers=1, num_decoder_layers=1)
    fast = hf.accelerate(copy.deepcopy(eager), strict=True)
    # The build that a source of one token makes must serve the longer ones too.
    fast.generate(**models.arguments("seq2seq/", eager, 1, 1), max_new_tokens=1)
    return fast, eager


@pytest.mark.parametrize("beams", [1, 3])
def test_an_encoder_decoder_computes_its_cross_attention_keys_once(beams):
    fast, eager = translators()
    how = models.arguments("seq2seq/", eager, 2, 9) | {"max_new_tokens": 8, "num_beams": beams}
    how |= {"output_logits": True, "return_dict_in_generate": True}
    assert_close(fast.generate(**how).logits, eager.generate(**how).logits, TOLERANCE)

    module = fast.forward.__wrapped__.build_cache.builds[0].detail.engine.module
    run = sw.Compiled.__call__
    with mock.patch.object(sw.Compiled, "__call__", autospec=True, side_effect=run) as calls:
        fast.generate(**how)
    builds = [x.args[0] for x in calls.call_args_list]
    assert (builds.count(module.project), builds.count(module.step)) == (1, 8)


def test_the_cache_of_an_encoder_decoder_is_cropped_and_passed_to_eager():
    fast, eager = translators()
    given = models.arguments("seq2seq/", eager, 2, 9)
    first = fast.generate(**given, max_new_tokens=6, return_dict_in_generate=True)
    ids, cache = first.sequences, first.cache
    cache.crop(-2)

    found = eager(**given, decoder_input_ids=ids[:, 4:], cache=copy.deepcopy(cache)).logits

    assert_close(found, eager(**given, decoder_input_ids=ids).logits[:, 4:], TOLERANCE)


def test_a_failed_step_does_not_leave_its_source_in_the_cache():
    fast, eager = translators()
    cache = transformers.EncoderDecoderCache(*(transformers.DynamicCache() for _ in range(2)))
    ids, mask = models.tokens(2, 3), torch.ones(2, 9, dtype=torch.long)
    first, second = (
        {"encoder_outputs": eager.encoder(x), "attention_mask": mask}
        for x in models.tokens(4, 9).split(2)
    )
    with pytest.raises(IndexError):
        fast(**first, decoder_input_ids=ids + eager.config.vocab_size, cache=cache)

    found = fast(**second, decoder_input_ids=ids, cache=cache).logits

    assert_close(found, eager(**second, decoder_input_ids=ids).logits, TOLERANCE)


def test_complex_rotations_compile_as_real_arithmetic():
    def rotate(x, angles):
        turns = (torch.polar(torch.ones_like(angles), angles) * 0.5)[None].to(x.device)
        return torch.view_as_real(torch.view_as_complex(x) * turns)

    given = torch.randn(3, 4, 2), torch.randn(4)
    fast = sw.compile(lambda x, angles: traced_in_pairs(rotate, x, angles), given, strict=True)
    assert_close(fast(*given), rotate(*given))
