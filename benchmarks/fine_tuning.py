"""A step of fine-tuning DistilBERT, with dropout and AdamW: its time, its memory and its losses.

Each engine has a process of its own, so that its greatest resident size is its own.
"""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from rich.console import Console

from benchmarks.contender import Contender
from benchmarks.engines import Settings, environment
from benchmarks.race import TOLERANCE
from benchmarks.report import new_table
from benchmarks.worker import Start, latencies, peak_bytes

MODEL = "distilbert/distilbert-base-uncased"
BATCH, LENGTH, LAYERS = 8, 128, 6
CHECKED_STEPS = 5
ENGINES = ("eager", "eager-fused", "inductor", "stridewise")
"""The second has PyTorch's `fused=True` AdamW. Inductor draws other masks, so its losses differ."""


class Job(NamedTuple):
    engine: str
    layers: int


def trainer(job: Job) -> Callable[[], float]:
    """A function that takes a step on a new batch, with a falling rate, and returns the loss."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, n_layers=job.layers, problem_type="single_label_classification"
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=job.engine == "eager-fused")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    update = optimizer.step
    if not job.engine.startswith("eager"):
        options = {"strict": True} if job.engine == "stridewise" else None
        model = torch.compile(model, backend=job.engine, fullgraph=True, options=options)
        update = torch.compile(update, backend=job.engine, options=options)

    def step() -> float:
        ids, labels = torch.randint(1000, 30000, (BATCH, LENGTH)), torch.randint(2, (BATCH,))
        mask = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (BATCH, 1))
        loss = model(input_ids=ids, attention_mask=mask.long(), labels=labels).loss
        loss.backward()
        update()
        scheduler.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def serve(runner: Connection) -> None:
    """A worker, as in `worker.py`. Its outputs are the first losses."""
    step, began = trainer(runner.recv()), time.perf_counter()
    losses = [step()]
    elapsed = time.perf_counter() - began
    losses += [step() for _ in range(CHECKED_STEPS - 1)]
    runner.send(Start(elapsed, peak_bytes(), [np.array(losses)], None, None))
    while True:
        runner.send(latencies(step, seconds=runner.recv()))


def race(console: Console, engines: Sequence[str], layers: int, rounds: int) -> bool:
    """Print the table. Returns whether Stridewise's losses follow eager's."""
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        variables = environment(Settings(torch.get_num_threads(), False, scratch, scratch))
        contenders, starts = {}, {}
        for engine in dict.fromkeys(("eager", *engines)):
            console.print(f"starting {engine}")
            contenders[engine] = Contender(variables, scratch / f"{engine}.log", __name__)
            cleanup.callback(contenders[engine].close)
            starts[engine] = contenders[engine].start(Job(engine, layers))
        samples: dict[str, list[float]] = {engine: [] for engine in contenders}
        for number in range(rounds):
            for engine in reversed(contenders) if number % 2 else contenders:
                samples[engine] += contenders[engine].latencies(0)

    title = f"Fine-tuning DistilBERT: {layers} layers, {BATCH} x {LENGTH} tokens"
    table = new_table(title, "engine", ["ms", "speed", "peak MB", "first step, s", "error"])
    times = {engine: 1e3 * statistics.median(taken) for engine, taken in samples.items()}
    errors = {
        engine: np.abs(start.outputs[0] / starts["eager"].outputs[0] - 1).max()
        for engine, start in starts.items()
    }
    for engine, start in starts.items():
        speed = f"{times[engine]:.0f}", f"{times['eager'] / times[engine]:.2f}x"
        costs = f"{start.peak_bytes / 1e6:.0f}", f"{start.first_call_seconds:.1f}"
        error = "other masks" if engine == "inductor" else f"{errors[engine]:.1e}"
        table.add_row(engine, *speed, *costs, error)
    console.print(table)
    return bool(errors.get("stridewise", 0) <= TOLERANCE)
