"""The `embed` task: a vector for each text, as `SentenceTransformer.encode` gives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.runtime.cpu.cores import quota_cores
from stridewise.runtime.tensors import outside_dynamo
from stridewise.saving import Module
from stridewise.tasks.preprocessor import Preprocessor
from stridewise.tasks.task import Task
from stridewise.tasks.text import checked_text

BATCH_TOKENS = 512
"""Enough to pay for reading the weights, and few enough that the activations stay in the caches."""

_CHUNK_TEXTS, _CHUNK_CHARACTERS = 4096, 1 << 20
_SMALLEST_NORM = 1e-12  # That of `torch.nn.functional.normalize`.


class Embedder(Task):
    """Its entry points take `input_ids`, rows of one length with no padding, and `prompt_length`.

    Models branch on sizes of 1, so a build may leave those out. Then `single_token` takes rows of
    one token, and a lone row is repeated up to `min_rows`.
    """

    name = "embed"
    known = Preprocessor.SETTINGS | {"tokenizer", "dimension", "truncate_dim", "min_rows"}

    def __init__(
        self, module: Module, settings: Mapping[str, Any], assets: Mapping[str, bytes]
    ) -> None:
        super().__init__(module, settings, assets)
        self._preprocessor = Preprocessor(settings, assets["tokenizer"])
        self._forward = module.forward
        self._single_token = module.entries.get("single_token", module.forward)
        self._min_rows, self._width = int(settings["min_rows"]), int(settings["dimension"])
        self.dimension: int = min(settings["truncate_dim"] or self._width, self._width)
        """The length of a vector."""

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> Array:
        """A float32 array with a row for each text, or a single vector for a single string.

        Args:
            texts: A text, or any iterable of them. Those past the model's length are truncated.
            prompt_name: One of the model's prompts, to put before each text.
            prompt: A prompt of the caller's own. With neither, the model's default prompt is used.
            normalize_embeddings: Scale each vector to length 1, if the model does not.
            truncate_dim: Keep only this many leading components, before that.
        """
        chunks = self.chunks(
            [texts] if isinstance(texts, str) else texts,
            prompt_name=prompt_name,
            prompt=prompt,
            normalize_embeddings=normalize_embeddings,
            truncate_dim=truncate_dim,
        )
        vectors = np.concatenate([*chunks])
        return vectors[0] if isinstance(texts, str) else vectors

    def chunks(
        self,
        texts: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> Iterator[Array]:
        """The rows of `embed` in order, as one or more arrays, reading `texts` only as needed."""
        prefix = self._preprocessor.prompt(prompt_name, prompt)
        prompt_length = np.array([self._preprocessor.prompt_length(prefix)], np.int64)
        if normalize_embeddings not in (True, False):
            raise InputError(f"normalize_embeddings must be a bool, not {normalize_embeddings!r}.")
        width = self.dimension if truncate_dim is None else truncate_dim
        if isinstance(width, bool) or not isinstance(width, int | np.integer):
            raise InputError(f"truncate_dim must be an int, not {type(width).__name__}.")
        if not 1 <= width <= self._width:
            raise InputError(f"truncate_dim must be from 1 to {self._width}, not {width}.")
        for start, chunk in _chunked(texts):
            rows = self._preprocessor.tokens(chunk, prefix)
            if [] in rows:
                raise InputError(
                    f"Text {start + rows.index([])}, counting from 0, has no tokens. This model's "
                    "tokenizer adds none to an empty text, so leave it out or give a prompt."
                )
            vectors = np.ascontiguousarray(self._vectors(rows, prompt_length)[:, :width])
            if normalize_embeddings:
                vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(_SMALLEST_NORM)
            yield vectors

    def _vectors(self, rows: Sequence[Sequence[int]], prompt_length: Array) -> Array:
        vectors = np.empty((len(rows), self._width), np.float32)
        batches, threads = _batches([*map(len, rows)]), min(self.threads, quota_cores())

        def run(batch: list[int], threads: int = 1) -> None:
            filled = batch + batch[-1:] * (self._min_rows - len(batch))
            ids = np.array([rows[i] for i in filled], np.int64)
            entry = self._single_token if ids.shape[1] == 1 else self._forward
            call = outside_dynamo(entry.caller.__call__)
            vectors[batch] = call((ids, prompt_length), {}, threads)[: len(batch)]

        # With a batch of its own, a core waits for no other and keeps the activations in its cache.
        # One that is too long for that, beside the rest of the work, is shared by all the cores.
        tokens = sum(map(len, rows))
        while batches and (threads == 1 or 2 * threads * _tokens(batches[0], rows) > tokens):
            tokens -= _tokens(batches[0], rows)
            run(batches.pop(0), threads)
        if batches:
            with ThreadPoolExecutor(threads, "stridewise-embed") as pool:
                list(pool.map(run, batches))
        return vectors


def _tokens(batch: list[int], rows: Sequence[Sequence[int]]) -> int:
    return len(batch) * len(rows[batch[0]])


def _batches(lengths: Sequence[int]) -> list[list[int]]:
    """Positions of equal length, so that nothing is padded. The most tokens come first."""
    groups = defaultdict(list)
    for position, length in enumerate(lengths):
        groups[length].append(position)
    batches = []
    for length, group in groups.items():
        count = -(-len(group) // max(BATCH_TOKENS // length, 1))
        batches += [group[i::count] for i in range(count)]
    return sorted(batches, key=lambda batch: -len(batch) * lengths[batch[0]])


def _chunked(texts: Any) -> Iterator[tuple[int, list[str]]]:
    """At least one list of checked texts, each with the position of its first."""
    is_misread = isinstance(texts, str | bytes | Mapping | Set) or getattr(texts, "ndim", 1) != 1
    if is_misread or not (isinstance(texts, Iterable) or hasattr(texts, "__getitem__")):
        raise InputError(f"texts must be strings in an order, not a {type(texts).__name__}.")
    chunk: list[str] = []
    start = size = 0
    for position, text in enumerate(texts):
        if len(chunk) == _CHUNK_TEXTS or size > _CHUNK_CHARACTERS:
            yield start, chunk
            chunk, start, size = [], position, 0
        chunk.append(checked_text(text, f"Text {position}"))
        size += len(text)
    yield start, chunk
