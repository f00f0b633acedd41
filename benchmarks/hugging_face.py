"""Time a SentenceTransformer and a pipeline from text to result, before and after `accelerate`."""

from __future__ import annotations

import copy
import functools
import pydoc_data.topics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import transformers
from sentence_transformers import SentenceTransformer

from benchmarks import duel
from benchmarks.race import TOLERANCE, relative_error
from benchmarks.report import new_table
from benchmarks.workloads import MINILM
from stridewise import hf

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = " ".join(pydoc_data.topics.topics["objects"].split()).split(". ")[1:17]
"""Sentences of many lengths, from Python's language reference."""


class Use(NamedTuple):
    load: Callable[[], Any]
    run: Callable[[Any, int], np.ndarray]
    """Runs the model on the sentences, in batches of the given size."""


def embeddings(encoder: Any, batch_size: int) -> np.ndarray:
    return encoder.encode(SENTENCES, batch_size=batch_size)


def scores(classify: Any, batch_size: int) -> np.ndarray:
    return np.array([x["score"] for x in classify(SENTENCES, batch_size=batch_size)])


USES = {
    "MiniLM encode": Use(lambda: SentenceTransformer(MINILM, device="cpu"), embeddings),
    "DistilBERT pipeline": Use(
        lambda: transformers.pipeline("sentiment-analysis", CLASSIFIER, device="cpu"), scores
    ),
}


def main() -> int:
    """Returns 1 if an answer is wrong."""
    console, rounds = duel.start(__doc__)
    transformers.logging.disable_progress_bar()
    columns = ["batch", "eager ms", "compiled ms", "speed-up", "error"]
    table, errors = new_table(f"{len(SENTENCES)} sentences", "use", columns), []
    for name, use in USES.items():
        eager = use.load()
        fast = hf.accelerate(copy.deepcopy(eager), strict=True)
        for batch_size in (1, len(SENTENCES)):
            calls = [functools.partial(use.run, model, batch_size) for model in (eager, fast)]
            errors.append(relative_error([calls[1]()], [calls[0]()]))
            before, after = duel.median_milliseconds(calls, rounds)
            cells = f"{before:.0f}", f"{after:.0f}", f"{before / after:.2f}x", f"{errors[-1]:.1e}"
            table.add_row(name, str(batch_size), *cells)
    console.print(table)
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
