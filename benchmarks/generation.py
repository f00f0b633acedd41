"""A language model with each type of weights: its size, speed and perplexity, beside its peers."""

from __future__ import annotations

import argparse
import functools
import math
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import stridewise as sw
from benchmarks import duel, llama_cpp
from benchmarks.flows.flow import seconds
from benchmarks.report import new_table
from stridewise import hf
from stridewise.weights.formats import FORMATS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS = 16, 64, 128
WINDOWS, WINDOW_TOKENS = 8, 512
STREAMED_BYTES = 1 << 30


def options(parser: argparse.ArgumentParser) -> None:
    names = [x.name for x in FORMATS]
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--weights", nargs="*", choices=names, default=names)
    parser.add_argument(
        "--llama-bench",
        nargs="*",
        metavar="PROGRAM",
        default=[x for x in [shutil.which("llama-bench")] if x],
        help="builds of llama.cpp to race (default: the one on the PATH)",
    )


def english() -> str:
    """The prose of Python's reference manual, which comes with the interpreter."""
    chapters = (topics[x] for x in ("objects", "execmodel", "exceptions", "customization", "types"))
    paragraphs = (x for chapter in chapters for x in chapter.split("\n\n"))
    return "\n\n".join(" ".join(x.split()) for x in paragraphs if x[:1].isalpha() and x[-1] == ".")


def perplexity(model: Any, text: torch.Tensor) -> float:
    losses = [
        torch.nn.functional.cross_entropy(model(window[None, :-1]).logits[0], window[1:]).item()
        for window in text[: WINDOWS * WINDOW_TOKENS].view(WINDOWS, -1)
    ]
    return math.exp(statistics.mean(losses))


class Clock(list):
    """A streamer that notes when each token comes."""

    def put(self, _: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def greedy(model: Any, prompt: torch.Tensor, clock: Clock | None = None) -> torch.Tensor:
    settings = {"do_sample": False, "eos_token_id": None, "max_new_tokens": NEW_TOKENS}
    return model.generate(
        prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **settings
    )


def decoding_rate(model: Any, prompt: torch.Tensor) -> float:
    """Tokens a second through `generate`, from the first new token to the last."""
    greedy(model, prompt, clock := Clock())
    return (len(clock) - 2) / (clock[-1] - clock[1])


def bandwidth_meter() -> Callable[[], float]:
    """Bytes a second in the faster of two sums over memory: PyTorch's and ours."""
    block = torch.ones(STREAMED_BYTES // 4 // 4096, 4096)
    ours = sw.compile(lambda x: x.sum(1), (block,))
    sums = block.sum, functools.partial(ours, block)
    return lambda: STREAMED_BYTES / min(seconds(call) for call in sums for _ in range(3))


def by_turns(meters: Mapping[Any, Callable[[], float]], rounds: int) -> dict[Any, float]:
    """Each meter's median. They take turns, so that a change in the machine reaches them all."""
    readings: dict[Any, list[float]] = {name: [] for name in meters}
    for _ in range(rounds):
        for name, meter in meters.items():
            time.sleep(duel.SETTLING_SECONDS)
            readings[name].append(meter())
    return {name: statistics.median(x) for name, x in readings.items()}


@torch.no_grad()
def main() -> int:
    """Returns 1 if greedy generation with f32 weights does not give eager's tokens."""
    console, arguments = duel.start_with(__doc__, options)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = tokenizer(english(), return_tensors="pt").input_ids[0]
    prompt, long_prompt = text[None, :PROMPT_TOKENS], text[None, :PREFILL_TOKENS]
    eager = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    models, perplexities = {}, {}
    for name in ("float32", *arguments.weights):
        with console.status(f"compiling with {name} weights"):
            models[name] = hf.load(arguments.model, weights=name, strict=True)
            perplexities[name] = perplexity(models[name], text)
    prompts = text[: 4 * WINDOW_TOKENS].view(4, 1, -1)[..., :PROMPT_TOKENS]
    is_same = all(greedy(models["float32"], x).equal(greedy(eager, x)) for x in prompts)

    meters: dict[Any, Callable[[], float]] = {"memory": bandwidth_meter()}
    for name, model in (models | {"eager": eager}).items():
        prefill = functools.partial(model, long_prompt, logits_to_keep=1)
        meters[name] = functools.partial(decoding_rate, model, prompt)
        meters[name, "prefill"] = lambda call=prefill: min(seconds(call) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        if peers := arguments.llama_bench if eager.config.model_type == "llama" else []:
            llama_cpp.write_q8(eager, path := Path(folder, "q8.gguf"))
        for program in peers:
            meters[program] = functools.partial(
                llama_cpp.tokens_per_second, program, path, arguments.threads, NEW_TOKENS
            )
        found = by_turns(meters, arguments.rounds)

    headings = ["MB", "of f32", "perplexity", "tokens/s", "x eager", "of memory", "prefill ms"]
    table = new_table(arguments.model, "weights", headings)
    sizes = {name: x.forward.builds[0].report.weight_bytes for name, x in models.items()}
    for name, size in sizes.items():
        table.add_row(
            name,
            f"{size / 1e6:.0f}",
            f"{size / sizes['float32']:.1%}",
            f"{perplexities[name]:.2f} {perplexities[name] / perplexities['float32'] - 1:+.1%}",
            f"{found[name]:.1f}",
            f"{found[name] / found['eager']:.2f}",
            f"{found[name] * size / found['memory']:.0%}",
            f"{1e3 * found[name, 'prefill']:.0f}",
        )
    console.print(table)
    console.print(f"Memory: {found['memory'] / 1e9:.1f} GB/s")
    console.print(
        f"Eager: {found['eager']:.1f} tokens/s, prefill {1e3 * found['eager', 'prefill']:.0f} ms"
    )
    for program in peers:
        console.print(f"llama.cpp, Q8_0: {found[program]:.1f} tokens/s ({program})", markup=False)
    if not peers:
        console.print("llama.cpp was not raced: that needs a Llama model, and llama-bench.")
    console.print(
        f"Greedy tokens with f32 weights {'equal' if is_same else 'DIFFER from'} eager's."
    )
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
