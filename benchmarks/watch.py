"""Time an accelerated model's check for changes, as a share of the call that follows it."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks import duel
from benchmarks.report import new_table
from stridewise import hf
from stridewise.hf.build_cache import BuildCache

MINILM = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
SMOLLM2 = transformers.LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
    eos_token_id=None,
)
"""The sizes of those models. Their weights are random here, which changes no timing."""


def measure(call: Callable[[], object], rounds: int) -> list[str]:
    """The checks are timed inside real calls, so the caches are as cold as they are in use."""
    current, looks, calls = BuildCache.current, [0.0], []

    def timed(cache: BuildCache) -> Any:
        start = time.perf_counter()
        version = current(cache)
        looks[-1] += time.perf_counter() - start
        return version

    call()
    with mock.patch.object(BuildCache, "current", timed):
        for _ in range(5 * rounds):
            start = time.perf_counter()
            call()
            calls.append(time.perf_counter() - start)
            looks.append(0.0)
    whole, look = statistics.median(calls), statistics.median(looks[:-1])
    return [f"{1e3 * whole:.1f}", f"{1e3 * look:.2f}", f"{look / whole:.1%}"]


@torch.no_grad()
def main() -> None:
    console, rounds = duel.start(__doc__)
    table = new_table("An untouched model", "call", ["ms", "watching, ms", "share"])
    encoder = hf.accelerate(transformers.BertModel(MINILM).eval(), strict=True)
    for length in (16, 128):
        call = functools.partial(encoder, torch.randint(999, (1, length)))
        table.add_row(f"MiniLM, {length} tokens", *measure(call, rounds))
    for weights in ("float32", "int8"):
        model = hf.accelerate(transformers.LlamaForCausalLM(SMOLLM2).eval(), weights, strict=True)
        prompt = torch.randint(999, (1, 16))
        call = functools.partial(model.generate, prompt, max_new_tokens=8)
        table.add_row(f"SmolLM2 in {weights}, generate 8 tokens", *measure(call, rounds))
        call = functools.partial(model, prompt[:, :1], cache=model(prompt).cache)
        table.add_row(f"SmolLM2 in {weights}, one step by hand", *measure(call, rounds))
    console.print(table)


if __name__ == "__main__":
    main()
