"""One trial of the fuzzer."""

from typing import Any

import torch
from oracle import TARGETS, TOLERANCE, run

import stridewise as sw
from fuzz.graphs import random_graph, varies

_ROUNDING_MARGIN = 8
"""How many times eager's own rounding error is allowed, where a graph amplifies it."""


def trial(seed: int) -> None:
    """Raise an error, with the graph's source in a note, unless it compiles to eager's answers."""
    is_dynamic, target = seed % 3 == 0, TARGETS[seed % len(TARGETS)]
    graph, outputs = random_graph(seed, is_dynamic)
    source = graph.source(outputs)

    def function(dtype: torch.dtype) -> Any:
        scope = {name: _cast(x, dtype) for name, x in graph.worlds[0].items()}
        exec(source, scope)
        return scope["model"]

    cases = [[world[x.name] for x in graph.inputs] for world in graph.worlds]
    shapes = [
        {dim: torch.export.Dim.AUTO for dim, size in enumerate(x.shape) if varies(size)}
        for x in graph.inputs
    ]
    model, precise = function(torch.float32), function(torch.float64)
    try:
        compiled = sw.compile(model, cases[0], dynamic_shapes=shapes, target=target, strict=True)
        for args in cases if is_dynamic else cases[:1]:
            try:
                results = run(compiled, *args)
            except sw.InputError:
                if args is cases[0]:
                    raise
                continue  # Tracing may narrow the sizes: refusing those is right.
            truths = precise(*(_cast(x, torch.float64) for x in args))
            for result, eager, truth in zip(results, model(*args), truths, strict=True):
                margin = TOLERANCE * max(truth.abs().max().item(), 1)
                margin += _ROUNDING_MARGIN * (eager - truth).abs().max().item()
                assert result.dtype == eager.dtype
                torch.testing.assert_close(result.double(), truth, rtol=0, atol=margin)
    except Exception as error:
        error.add_note(f"Seed {seed}, for {target}:\n{source}")
        raise


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x
