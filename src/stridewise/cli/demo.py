"""`stridewise demo`: compile a sentence encoder, use it, and compare it with eager PyTorch."""

from __future__ import annotations

import argparse
import importlib.util
import re
import statistics
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from rich.console import Console

import stridewise as sw
from stridewise.cli.options import add_examples
from stridewise.cli.progress import stages_shown
from stridewise.dtypes import Array
from stridewise.errors import Error
from stridewise.profiling import latencies

Encoder: TypeAlias = tuple[Any, dict[str, Any]]
"""A model, and a batch of tokenized sentences as its keyword arguments."""

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How can I make my neural network run faster?"
SENTENCES = (
    "The bakery on the corner sells out of rye bread by noon.",
    "She trained all winter to run a faster marathon.",
    "Compiling a deep learning model cuts its inference time.",
    "The office network was down for most of Tuesday.",
    "Fusing operators saves trips to memory and speeds up a program.",
)

ROUNDS, SECONDS_PER_TURN = 3, 0.3
SECONDS_TO_SETTLE = 0.3
"""An idle thread pool spins for a while before it sleeps, which would slow the next contender."""


def configure(parser: argparse.ArgumentParser) -> None:
    add_examples(parser, '--query "Where can I buy bread?"')
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--query", default=QUERY, help="the sentence to rank the others against")


def run(arguments: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise Error("The demo needs two more packages: pip install torch transformers")
    console = Console(highlight=False, markup=False)
    model, inputs = _load(arguments.model, [arguments.query, *SENTENCES], console)
    model.requires_grad_(False)

    began = time.perf_counter()
    with stages_shown(console):
        compiled = sw.compile(model, kwargs=inputs)
    seconds = time.perf_counter() - began
    console.print(f"Compiled to {len(compiled.report.kernels)} kernels in {seconds:.1f} s.\n")

    ours, eager = (f(**inputs).last_hidden_state.numpy() for f in (compiled, model))
    scores = _similarities(ours, inputs["attention_mask"].numpy())
    console.print(f"Closest to: {arguments.query}", style="bold")
    for score, sentence in sorted(zip(scores, SENTENCES), reverse=True):
        console.print(f"  {score:5.2f}  {sentence}")

    with console.status("Timing"):
        our_time, eager_time = _race([lambda: compiled(**inputs), lambda: model(**inputs)])
    error = np.linalg.norm(ours - eager) / np.linalg.norm(eager)
    console.print(f"\nError against eager  {error:.1e} (relative L2)")
    console.print(f"Eager PyTorch        {eager_time * 1e3:.2f} ms")
    console.print(
        f"Stridewise           {our_time * 1e3:.2f} ms, {eager_time / our_time:.2f}x eager's speed",
        style="bold",
    )


def _load(name: str, sentences: Sequence[str], console: Console) -> Encoder:
    try:
        with console.status("Loading the model"):
            encoder = _pretrained(name, sentences)
    except OSError:
        console.print(
            f"{name} could not be downloaded, so this uses a small built-in model. "
            "It is untrained, and ranks by shared words alone.",
            style="yellow",
        )
        return _built_in(sentences)
    console.print(f"Compiling {name}", style="bold")
    return encoder


def _pretrained(name: str, sentences: Sequence[str]) -> Encoder:
    """Raises `OSError` if the model is not cached and cannot be downloaded."""
    import torch  # These take seconds, which --help should not.
    import transformers

    from stridewise.cli.pretrained import silence_transformers
    from stridewise.hf.checkpoints import reading_for_others

    silence_transformers()
    with reading_for_others():
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model.eval(), dict(tokenizer(list(sentences), padding=True, return_tensors="pt"))


def _built_in(sentences: Sequence[str]) -> Encoder:
    """A small untrained BERT over hashed words: it finds shared words, but knows no meanings."""
    import torch
    import transformers

    config = transformers.BertConfig(
        vocab_size=4096,
        hidden_size=256,
        num_hidden_layers=2,
        num_attention_heads=8,
        intermediate_size=1024,
    )
    torch.manual_seed(0)
    model = transformers.BertModel(config)

    def tokenize(sentence: str) -> torch.Tensor:
        hashes = (zlib.crc32(word.encode()) for word in re.findall(r"\w+", sentence.lower()))
        return torch.tensor([1 + code % (config.vocab_size - 1) for code in hashes])  # 0 pads.

    ids = torch.nn.utils.rnn.pad_sequence([*map(tokenize, sentences)], batch_first=True)
    return model.eval(), {"input_ids": ids, "attention_mask": (ids != 0).long()}


def _similarities(states: Array, mask: Array) -> list[float]:
    """The cosine between the first sentence's mean token and each other sentence's."""
    pooled = (states * mask[..., None]).sum(axis=1)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    return [float(row @ pooled[0]) for row in pooled[1:]]


def _race(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The median seconds of each call, measured in alternating turns."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, taken in zip(calls, samples):
            time.sleep(SECONDS_TO_SETTLE)
            taken += latencies(call, SECONDS_PER_TURN)
    return [statistics.median(taken) for taken in samples]
