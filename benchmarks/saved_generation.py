"""Generate from saved files: T5 against CTranslate2, and SmolLM2 against llama.cpp, in int8."""

from __future__ import annotations

import argparse
import compileall
import functools
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from rich.console import Console

import stridewise as sw
from benchmarks import duel, llama_cpp, samples
from benchmarks.flows.flow import seconds
from benchmarks.generation import MODEL, NEW_TOKENS, bandwidth_meter, by_turns
from benchmarks.kept import exported, kept
from benchmarks.report import new_table

T5 = "google-t5/t5-small"
PARTS = "texts", "translation", "decoding", "start", "command"
BATCH = 8
QUESTION = [{"role": "user", "content": "What is a compiler?"}]
FOUR_BEAMS = {"num_beams": 4, "early_stopping": True}
"""CTranslate2 also stops once four texts have ended."""

WITHOUT_TORCH = """
import json, sys
sys.modules.update(torch=None, transformers=None)
import stridewise
model = stridewise.load(sys.argv[1], threads=int(sys.argv[2]))
prompts, how = json.loads(sys.argv[3])
texts = []
for prompt in prompts:
    method = model.generate if isinstance(prompt, str) else model.chat
    first = next(stream := method(prompt, stream=True, **how))
    print(flush=True)
    texts.append(first + "".join(stream))
peak = next(int(x.split()[1]) << 10 for x in open("/proc/self/status") if x.startswith("VmHWM"))
print(json.dumps([texts, peak, stream.usage.prompt_tokens + stream.usage.new_tokens]))
"""


class Process(NamedTuple):
    """What a new process did with a file."""

    texts: list[str]
    peak_bytes: int
    tokens: int
    """Those of the last text, with its prompt."""
    first_token_seconds: float


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--llama-bench", metavar="PROGRAM", default=shutil.which("llama-bench"))


def sentences() -> list[str]:
    found = [x for x in samples.corpus(200) if 12 <= len(x.split()) <= 30]
    return [f"translate English to German: {x}" for x in found[:BATCH]]


def in_new_process(path: Path, threads: int, prompts: Sequence[Any], **how: Any) -> Process:
    command = sys.executable, "-c", WITHOUT_TORCH, path, str(threads), json.dumps([prompts, how])
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        waited = time.perf_counter() - began
        return Process(*json.load(child.stdout), waited)


def eager_texts(name: str, prompts: Sequence[Any], **how: Any) -> list[str]:
    kind = transformers.AutoModelForSeq2SeqLM if name == T5 else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True)
    texts = []
    for prompt in prompts:
        inputs = (tokenizer if isinstance(prompt, str) else chat)(prompt, return_tensors="pt")
        start = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
        tokens = model.generate(**inputs, **how)[0, start:]
        texts.append(tokenizer.decode(tokens, skip_special_tokens=True))
    return texts


def check_texts(console: Console, threads: int) -> bool:
    cases = (MODEL, ["A compiler is", QUESTION], {}), (T5, sentences()[:4], FOUR_BEAMS)
    verdicts = []
    for name, prompts, search in cases:
        how = {"max_new_tokens": NEW_TOKENS, **search}
        found = in_new_process(exported(name, "generate", "f32"), threads, prompts, **how)
        verdicts.append(found.texts == eager_texts(name, prompts, **how))
        verdict = "equals" if verdicts[-1] else "DIFFERS from"
        console.print(f"{name} in f32, without torch: the text {verdict} that of transformers.")
    return all(verdicts)


class CTranslate2:
    """From texts to texts, with the same tokenizer."""

    def __init__(self, threads: int) -> None:
        import ctranslate2

        converter = ctranslate2.converters.TransformersConverter(T5)
        path = kept("t5-ct2-int8", lambda x: converter.convert(str(x), quantization="int8"))
        self._model = ctranslate2.Translator(str(path), compute_type="int8", intra_threads=threads)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(T5).backend_tokenizer

    def generate(self, texts: Sequence[str], num_beams: int = 1, **_: Any) -> list[str]:
        tokenizer = self._tokenizer
        sources = [tokenizer.encode(x).tokens for x in texts]
        results = self._model.translate_batch(sources, beam_size=num_beams)
        return [tokenizer.decode([*map(tokenizer.token_to_id, x.hypotheses[0])]) for x in results]


def race_translation(console: Console, threads: int, rounds: int) -> None:
    """Times are for each character that is written, since the two sides' texts differ a little."""
    sides = sw.load(exported(T5, "generate", "int8"), threads=threads), CTranslate2(threads)
    searches, texts = {"greedy": {}, "four beams": FOUR_BEAMS}, sentences()

    def meter(search: str, size: int, side: Any) -> float:
        batches = [texts[i : i + size] for i in range(0, len(texts), size)]
        began = time.perf_counter()
        written = [text for x in batches for text in side.generate(x, **searches[search])]
        return (time.perf_counter() - began) / sum(map(len, written))

    cases = [(search, size) for search in searches for size in (1, BATCH)]
    keys = [(*case, side) for case in cases for side in sides]
    found = by_turns({key: functools.partial(meter, *key) for key in keys}, rounds)
    table = new_table("T5-small: ms for 100 characters", "", ["stridewise", "CTranslate2", "lead"])
    for search, size in cases:
        ours, theirs = (1e5 * found[search, size, side] for side in sides)
        row = f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x"
        table.add_row(f"{search}, batches of {size}", *row)
    console.print(table)


def decoding_rate(model: Any, count: int) -> float:
    """Tokens a second for `count` texts together, less the time of their first tokens."""
    texts = [" ".join(x.split()[:12]) for x in samples.texts("test")[:count]]

    def taken(tokens: int) -> float:
        return seconds(lambda: model.generate(texts, eos_token_id=None, max_new_tokens=tokens))

    taken(1)  # This warms up, as llama-bench does.
    return count * NEW_TOKENS / (taken(1 + NEW_TOKENS) - taken(1))


def write_gguf(path: Path) -> None:
    eager = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    llama_cpp.write_q8(eager, path)


def race_decoding(console: Console, threads: int, rounds: int, llama_bench: str | None) -> None:
    model = sw.load(exported(MODEL, "generate", "int8"), threads=threads)
    meters: dict[Any, Callable[[], float]] = {"memory": bandwidth_meter()}
    meters |= {size: functools.partial(decoding_rate, model, size) for size in (1, BATCH)}
    if llama_bench:
        how = llama_bench, kept("smollm2-q8.gguf", write_gguf), threads, NEW_TOKENS
        meters["llama.cpp"] = functools.partial(llama_cpp.decoding_rate, *how)
    found, weights = by_turns(meters, rounds), model.report["step"].weight_bytes
    console.print(
        f"SmolLM2 decodes {found[1]:.0f} tokens/s. Each reads {weights / 1e6:.0f} MB, which is "
        f"{found[1] * weights / found['memory']:.0%} of memory's {found['memory'] / 1e9:.1f} GB/s."
    )
    if peer := found.get("llama.cpp"):
        console.print(
            f"That is {found[1] / peer:.2f}x llama.cpp's {peer:.0f} tokens/s in Q8_0. "
            f"All of the bandwidth would give {found['memory'] / weights / peer:.2f}x."
        )
    else:
        console.print("llama.cpp was not raced: that needs llama-bench.")
    rate = found[BATCH]
    console.print(f"A batch of {BATCH} gives {rate:.0f} tokens/s, {rate / found[1]:.1f}x as many.")


def measure_start(console: Console, threads: int, rounds: int) -> None:
    path, how = exported(MODEL, "generate", "int8"), {"max_new_tokens": NEW_TOKENS}
    runs = [in_new_process(path, threads, [QUESTION], **how) for _ in range(rounds)]
    waited = statistics.median(x.first_token_seconds for x in runs)
    config = transformers.AutoConfig.from_pretrained(MODEL)
    keys = runs[0].tokens * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    needed = sw.load(path).report["step"].weight_bytes + 2 * keys * torch.float32.itemsize
    peak = max(x.peak_bytes for x in runs)
    console.print(f"A new process gives a chat's first token in {waited:.2f} s.")
    rest = peak - needed
    console.print(f"It peaks at {peak / 1e6:.0f} MB: weights, cache and {rest / 1e6:.0f} MB more.")


def measure_command(console: Console, threads: int, rounds: int) -> None:
    """The first run exports the model. Each later one asks the hub whether it has changed."""
    words = "generate", MODEL, QUESTION[0]["content"], "-n", "8", "--threads", str(threads)

    def first_token_seconds() -> float:
        command, began = (sys.executable, "-m", "stridewise.cli", *words), time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
            has_text, waited = child.stdout.read(1), time.perf_counter() - began
            _, errors = child.communicate()
        if child.returncode or not has_text:
            sys.exit(errors.decode())
        return waited

    _, *later = (first_token_seconds() for _ in range(1 + rounds))
    waited = statistics.median(later)
    console.print(
        f"`stridewise generate NAME`, run again, prints a token in {waited:.2f} s, in f32."
    )


def main() -> int:
    """Returns 1 if a file in f32 does not give the text of transformers."""
    console, arguments = duel.start_with(__doc__, configure)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    threads, rounds, parts = arguments.threads, arguments.rounds, arguments.parts
    is_same = "texts" not in parts or check_texts(console, threads)
    if "translation" in parts:
        race_translation(console, threads, rounds)
    if "decoding" in parts:
        race_decoding(console, threads, rounds, arguments.llama_bench)
    compileall.compile_dir(Path(sw.__file__).parent, quiet=1)  # As installing a wheel does.
    if "start" in parts:
        measure_start(console, threads, rounds)
    if "command" in parts:
        measure_command(console, threads, rounds)
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
