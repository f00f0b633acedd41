"""Finding out in eager what a model's steps allow, and comparing an engine with the model."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from stridewise.compiler.settings import Settings
from stridewise.dtypes import Array
from stridewise.errors import UnsupportedError
from stridewise.generation.cache import Cache
from stridewise.generation.engine import Engine, source_arguments
from stridewise.generation.layout import Layout
from stridewise.hf.step_functions import Source, StepFunctions
from stridewise.runtime.report import Checked
from stridewise.runtime.tensors import to_array, torch_framework
from stridewise.verification.arrays import Arguments
from stridewise.verification.check import compare_calls, why_task_is_unchecked
from stridewise.verification.comparison import relative_l2

_MOST_PADDING = 1 << 14
"""Some models scale attention by a token's column, but only once there are thousands."""
_SOURCE_LENGTHS = (9, 5)

Logits = Mapping[str, torch.Tensor]


class Script(Protocol):
    """Some steps that an engine and the model can both take."""

    @property
    def arguments(self) -> Sequence[torch.Tensor]: ...

    def by_engine(self, engine: Engine, *arguments: Any) -> Logits: ...

    def by_model(self, layout: Layout, *arguments: Any) -> Logits: ...


class RaggedRows:
    """Two rows of unequal length, which the model sees apart, whole, and with no cache."""

    _PIECES = ((7, 3), (1, 1), (2, 3), (1, 1))

    def __init__(
        self, functions: StepFunctions, sources: Sequence[torch.Tensor], settings: Settings
    ) -> None:
        self._functions = functions
        texts = (example_ids(functions, settings, sum(x)) for x in zip(*self._PIECES))
        self.arguments = [*texts, *sources]

    def by_engine(self, engine: Engine, *arguments: Any) -> Logits:
        texts, sources = arguments[:2], [*map(to_array, arguments[2:])]
        rows, logits = engine.start(sources or len(texts)), {}
        for number, counts in enumerate(self._PIECES, start=1):
            tokens = [x[at : at + n].tolist() for x, at, n in zip(texts, rows.lengths, counts)]
            logits[f"step {number}"] = torch.from_numpy(rows.extend(tokens))
        return logits

    def by_model(self, layout: Layout, *arguments: Any) -> Logits:
        functions, rows = self._functions, []
        for i, ends in enumerate(np.cumsum(self._PIECES, 0).T):
            ids, source = arguments[i][None], None
            if functions.source:
                source = Source(
                    functions.source.output, functions.encode(arguments[2 + i][None]), {}, None
                )
            positions = torch.arange(ids.shape[1])[None]
            logits = functions.own_step(ids, torch.ones_like(ids), positions, None, source).logits
            rows.append(logits[0, (ends - 1).tolist()].float())
        return {f"step {i}": x for i, x in enumerate(torch.stack(rows, 1), start=1)}


def example_ids(functions: StepFunctions, settings: Settings, *shape: int) -> torch.Tensor:
    last = functions.layout.vocabulary - 1
    low, high = (settings.ranges or {}).get(f"{functions.prefix}input_ids", (0, last))
    low, generator = max(low, 0), torch.Generator().manual_seed(sum(shape))
    return torch.randint(low, max(low, min(high, last)) + 1, shape, generator=generator)


def example_sources(model: Any) -> list[torch.Tensor]:
    """Two inputs for the encoder: texts, or log-mel features of the length that it must have."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids":
        words = model.get_encoder().get_input_embeddings().num_embeddings
        return [torch.randint(words, (n,), generator=generator) for n in _SOURCE_LENGTHS]
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = 2, config.num_mel_bins, 2 * config.max_source_positions
        return [*torch.randn(shape, generator=generator).to(model.dtype)]
    raise UnsupportedError(f"its config does not give the shape of its {model.main_input_name}.")


def takes_padding(functions: StepFunctions) -> bool:
    """Whether a token's logits stay the same with any number of masked columns to its left."""
    layout = functions.layout
    engine, cache = eager_engine(functions, layout), Cache(layout.cache, 1)
    sources: list[Any] = []

    def step(position: int, padding: int) -> dict[str, Array]:
        mask = (np.arange(padding + position + 1) >= padding).astype(np.int64)[None]
        ids, positions = np.array([[(5 + position) % layout.vocabulary]]), np.array([[position]])
        return {"": engine.step(cache, [0], ids, positions, mask, np.array([0]), sources)[0]}

    with functions.leaving_no_trace(), contextlib.suppress(Exception):
        if functions.source and layout.cross:
            cross = Cache(layout.cross, 1)
            engine.project(cross, [0], to_array(functions.source.hidden))
            sources += *source_arguments(cross, [0]), *map(to_array, functions.source.extras)
        step(0, 0)
        row, expected = cache.rows[0], step(1, 0)
        padding = min(layout.context or _MOST_PADDING, _MOST_PADDING) - 3
        while padding > 0:
            cache.rows = [row]
            with contextlib.suppress(Exception):  # A table of its own may end sooner.
                return relative_l2(step(1, padding), expected) <= functions.tolerance
            padding //= 8
    return False


def _check_faithful(functions: StepFunctions, layout: Layout, script: Script) -> None:
    """Raise unless the steps, run in eager, are the model's.

    The check of a build cannot tell that if its options allow other results, or turn it off.
    """
    with functions.leaving_no_trace():
        try:
            expected = script.by_model(layout, *script.arguments)
        except Exception as error:
            raise UnsupportedError(f"eager fails on a short batch: {error}") from error
    with functions.leaving_no_trace():
        try:
            found = script.by_engine(eager_engine(functions, layout), *script.arguments)
        except Exception as error:
            raise UnsupportedError(
                f"it needs more of its cache than a step has: {error}"
            ) from error
    ours, theirs = ({name: to_array(x) for name, x in each.items()} for each in (found, expected))
    if not relative_l2(ours, theirs) <= 10 * functions.tolerance:
        raise UnsupportedError("its logits depend on more than its cache and its new tokens.")


def check_engine(
    engine: Engine, functions: StepFunctions, script: Script, settings: Settings
) -> Checked:
    """Raise an `UnsupportedError` for steps that are not the model's, or a `MismatchError`."""
    layout, checked = engine.form, Checked()
    try:
        checked = _compare(engine, functions, script, settings)
    finally:  # If the build agrees with the model, its steps do too.
        if checked.error is None or not checked.error <= 10 * functions.tolerance:
            _check_faithful(functions, layout, script)
    if layout.cache.states and not functions.ignores_cuts((4,), (1, 1, 1, 1)):
        raise UnsupportedError("its code computes a prompt by other formulas than a single token.")
    return checked


def _compare(
    engine: Engine, functions: StepFunctions, script: Script, settings: Settings
) -> Checked:
    if reason := why_task_is_unchecked(settings, functions.model):
        return Checked(unchecked=reason)
    fast, eager = torch.nn.Module(), torch.nn.Module()
    fast.forward = lambda *arguments: script.by_engine(engine, *arguments)
    eager.forward = lambda *arguments: script.by_model(engine.form, *arguments)
    eager.model = functions.model
    return compare_calls(fast, eager, [Arguments(tuple(script.arguments), {})], settings)


def eager_engine(functions: StepFunctions, layout: Layout) -> Engine:
    """An engine whose entry points run in PyTorch."""

    def on_arrays(function: Callable[..., Any], arrays: Sequence[Array]) -> Any:
        return function(*(torch_framework().from_array(np.asarray(x)) for x in arrays))

    def step(*arrays: Any) -> list[Array]:
        results = [*map(to_array, on_arrays(functions.step, arrays))]
        first, count = 4 + 2 * len(layout.cache.windows), len(results) - len(layout.cache.pools)
        for pool, new in zip(arrays[first:], results[count:]):
            pool.numpy()[...] = new
        return results[:count]

    module: Any = types.SimpleNamespace(
        step=step,
        project=lambda *x: [*map(to_array, on_arrays(functions.project, x))],
        encode=lambda *x: to_array(on_arrays(functions.encode, x)),
    )
    return Engine(module, layout._replace(writes_states=False).to_json())
