"""`generate` gives eager's tokens from one compiled decoder, however it is asked for them."""

import copy
import functools
import gc
import pickle
import weakref
from typing import Any

import pytest
import torch
import transformers
from oracle import assert_close

import stridewise as sw
from stridewise import hf

CONTEXT = 80
_COMMON = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_ROTARY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.3,  # The default makes every next token the same one.
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**_COMMON, **_ROTARY, tie_word_embeddings=True),
    "qwen2": transformers.Qwen2Config(
        **_COMMON, **_ROTARY, use_sliding_window=True, sliding_window=12, max_window_layers=1
    ),
    "gpt2": transformers.GPT2Config(
        **_COMMON, n_embd=64, n_layer=2, n_head=4, n_positions=CONTEXT, initializer_range=0.3
    ),
}


def eager_model(name: str) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval()
    model.generation_config.eos_token_id = None
    return model


@functools.cache
def twins(name: str) -> tuple[Any, Any]:
    return hf.accelerate(eager_model(name), strict=True), eager_model(name)


def prompt(batch: int, length: int) -> torch.Tensor:
    return torch.randint(3, 96, (batch, length), generator=torch.Generator().manual_seed(length))


def assert_same_tokens(name: str, *args: Any, **kwargs: Any) -> None:
    results = []
    for model in twins(name):
        torch.manual_seed(1)
        results.append(model.generate(*args, **kwargs))
    assert results[0].tolist() == results[1].tolist()
    assert len(twins(name)[0].forward.builds) == 1


@pytest.mark.parametrize("name", CONFIGS)
def test_one_build_serves_every_prompt_and_padded_batch(name: str) -> None:
    for batch, length, new in [(1, 7, 40), (1, 1, 3), (2, 33, 5), (5, 2, 2)]:
        assert_same_tokens(name, prompt(batch, length), max_new_tokens=new)
    mask = (torch.arange(9) >= torch.tensor([[0], [4], [8]])).long()
    assert_same_tokens(name, prompt(3, 9) * mask, attention_mask=mask, max_new_tokens=30)


@pytest.mark.parametrize(
    "how",
    [
        {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 3, "repetition_penalty": 1.3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"prompt_lookup_num_tokens": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
    ],
    ids=lambda how: "-".join(how),
)
def test_ways_of_generating(how: dict[str, Any]) -> None:
    assert_same_tokens("llama", prompt(1, 5).repeat(1, 2), max_new_tokens=12, **how)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_an_assistant_drafts_tokens(name: str) -> None:
    assistant = twins("gpt2")[0]
    assert_same_tokens(name, prompt(1, 9), max_new_tokens=20, assistant_model=assistant)


def test_a_streamer_gets_each_token() -> None:
    class Streamer(list):
        put = list.append

        def end(self) -> None:
            self.append(None)

    seen = Streamer()
    tokens = twins("llama")[0].generate(prompt(1, 4), max_new_tokens=6, streamer=seen)

    assert torch.cat([x.flatten() for x in seen[:-1]]).tolist() == tokens[0].tolist()
    assert len(seen) == 8 and seen[-1] is None


def test_pytorch_has_its_threads_in_the_model_and_afterwards() -> None:
    model, before, seen = hf.accelerate(eager_model("llama")), torch.get_num_threads(), set()

    def stop(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        seen.add(("loop", torch.get_num_threads()))
        raise KeyboardInterrupt

    model.lm_head.register_forward_hook(lambda *_: seen.add(("model", torch.get_num_threads())))
    torch.set_num_threads(3)
    try:
        with pytest.warns(match="forward hooks"), pytest.raises(KeyboardInterrupt):
            model.generate(prompt(1, 4), max_new_tokens=2, logits_processor=[stop])
        assert seen == {("loop", 1), ("model", 3)} and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_a_conversation_goes_on_from_a_cache_or_a_copy_of_it() -> None:
    def converse(model: Any) -> list[Any]:
        first = model.generate(prompt(1, 6), max_new_tokens=4, return_dict_in_generate=True)
        caches = copy.deepcopy(first.cache), first.cache
        longer = (torch.cat([first.sequences, prompt(1, n)], 1) for n in (3, 30))
        return [
            model.generate(x, cache=cache, max_new_tokens=5).tolist()
            for x, cache in zip(longer, caches)
        ]

    assert converse(twins("llama")[0]) == converse(twins("llama")[1])


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_a_cache_passes_between_compiled_and_eager_steps(name: str) -> None:
    fast, eager = twins(name)
    ids, cache, logits = prompt(2, 20), None, []
    for model, piece in zip((eager, fast, eager, fast), ids.split([3, 11, 5, 1], 1)):
        step = model(piece, cache=cache)
        cache = step.cache
        logits.append(step.logits)

    assert_close(torch.cat(logits, 1), eager(ids).logits)


@pytest.mark.filterwarnings("ignore:PyTorch will run")
@pytest.mark.parametrize(
    ("kind", "settings", "call"),
    [
        ("Llama", {}, {"position_ids": torch.arange(6)[None] % 3, "use_cache": False}),
        ("Llama", {"is_causal": False}, {}),
        ("Roberta", {"is_decoder": True}, {"use_cache": False}),
    ],
    ids=["packed texts", "attention both ways", "positions of its own"],
)
@torch.no_grad()
def test_calls_that_mean_more_than_the_next_tokens(kind: str, settings: Any, call: Any) -> None:
    sizes = _COMMON | _ROTARY | {"num_hidden_layers": 1}
    config = getattr(transformers, f"{kind}Config")(**sizes, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    expected = model(prompt(1, 6), **call).logits

    hf.accelerate(model, ranges={"input_ids": (3, 95), "attention_mask": (0, 1)})

    assert_close(model(prompt(1, 6), **call).logits, expected)
    with pytest.raises(sw.InputError, match="'input_ids' is outside the range"):
        model(prompt(1, 6) * 0, **call)


@pytest.mark.parametrize(
    "call", [{"is_causal": False}, {"position_ids": torch.arange(6)[None] / 2}]
)
@torch.no_grad()
def test_arguments_that_a_step_would_ignore_or_round_are_not_given_to_it(call: Any) -> None:
    fast, cache = twins("llama")[0], transformers.DynamicCache()
    fast(prompt(1, 6), cache=copy.deepcopy(cache), output_attentions=False)
    with pytest.raises(sw.UnsupportedError, match="cannot run compiled"):
        fast(prompt(1, 6), cache=cache, **call)


def test_a_model_in_bfloat16_is_stored_as_it_is() -> None:
    model = eager_model("qwen2").bfloat16()
    head = model.lm_head.weight.detach()
    hf.accelerate(model, weights="bfloat16")
    assert torch.equal(model.lm_head.weight_codes, head)


@torch.no_grad()
def test_the_cache_is_updated_in_place() -> None:
    model = twins("llama")[0]
    cache = model(prompt(1, 5)).cache
    (pool,) = cache.pooled.pools

    cache.batch_repeat_interleave(3)
    model(prompt(3, 1), cache=cache)

    assert cache.pooled.pools[0] is pool
    assert len({slot for row in cache.pooled.rows for slot in row.slots[0]}) == 5 + 3
    assert cache.layers[1].keys.shape == (3, 2, 6, 16)
    kernels = model.forward.builds[0].report.kernels
    assert {x.kind for x in kernels if "index_select" in "".join(x.ops)} <= {"attention", "reduce"}
    assert all("in place" in x.schedule for x in kernels if x.kind == "scatter")


def test_rotary_positions_go_past_the_context() -> None:
    assert_same_tokens("llama", prompt(1, CONTEXT - 2), max_new_tokens=40)


def test_learned_positions_end_at_the_context() -> None:
    assert_same_tokens("gpt2", prompt(1, CONTEXT - 2), max_new_tokens=3)
    with pytest.raises(IndexError):
        twins("gpt2")[1].generate(prompt(1, CONTEXT - 2), max_new_tokens=4)
    with pytest.raises(IndexError, match=f"context is {CONTEXT}.*max_new_tokens") as caught:
        twins("gpt2")[0].generate(prompt(1, CONTEXT - 2), max_new_tokens=4)
    assert isinstance(caught.value, sw.InputError)


@torch.no_grad()
def test_bad_calls_leave_the_cache_as_it_was() -> None:
    fast, eager = twins("llama")
    cache = fast(prompt(2, 5)).cache
    with pytest.raises(IndexError):
        fast(torch.tensor([[5], [96]]), cache=cache)
    with pytest.raises(sw.InputError, match="attention_mask has shape"):
        fast(prompt(2, 1), attention_mask=torch.ones(2, 1), cache=cache)
    with pytest.raises(sw.InputError, match="holds 2 texts, but there are 3"):
        fast(prompt(3, 1), cache=cache)

    expected = eager(torch.cat([prompt(2, 5), prompt(2, 1)], 1)).logits[:, -1:]
    assert_close(fast(prompt(2, 1), cache=cache).logits, expected)


@pytest.mark.parametrize(
    ("name", "weights"),
    [pytest.param("llama", "float8_e4m3fn", marks=pytest.mark.slow), ("gpt2", "int8")],
)
@torch.no_grad()
def test_narrow_weights_replace_the_originals(name: str, weights: str) -> None:
    model, ids = eager_model(name), prompt(2, 6)
    wide = sum(x.nbytes for x in model.parameters())
    originals = [weakref.ref(x) for x in model.parameters() if x.dim() == 2]

    tokens = hf.accelerate(model, weights=weights, strict=True).generate(ids, max_new_tokens=9)
    gc.collect()

    assert not any(x() is not None for x in originals)
    # PyTorch widens the same codes.
    logits = type(model).forward(model, tokens[:, :-1]).logits
    assert tokens[:, 6:].tolist() == logits[:, 5:].argmax(-1).tolist()
    assert_close(model(tokens[:, :-1]).logits, logits)
    assert model.forward.builds[0].report.weight_bytes < 0.4 * wide


def test_a_copy_with_other_weights_is_compiled_again() -> None:
    model = twins("llama")[0]
    before = model.generate(prompt(1, 4), max_new_tokens=6)
    fast, eager = pickle.loads(pickle.dumps(model)), eager_model("llama")
    for twin in (fast, eager):
        twin.model.norm.weight.data = -twin.model.norm.weight.data

    after = fast.generate(prompt(1, 4), max_new_tokens=6)

    assert after.tolist() == eager.generate(prompt(1, 4), max_new_tokens=6).tolist()
    assert after.tolist() != before.tolist()
