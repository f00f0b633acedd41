"""Capturing one step of a causal language model, for every batch size and length."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.export import Dim

from stridewise import api
from stridewise.coords import variables
from stridewise.frontend.state.runs import node_of, tracer
from stridewise.hf.forward_capture import attention_for_any_length
from stridewise.hf.key_values import BLOCK_SIZE, Geometry, TracedCache
from stridewise.hf.spare_capacity import ignores_spare_capacity
from stridewise.ir.program import Program


class DecodeStep(NamedTuple):
    """A program from ids, positions, mask, cache positions, kept rows and the cache, to logits."""

    program: Program
    reads_spare: bool
    """Whether the mask spans the cache's capacity. Otherwise it spans only the tokens so far."""


def capture_step(model: Any, forward: Callable[..., Any], geometry: Geometry) -> DecodeStep:
    # Other kinds of attention add the mask to the scores, so they cannot ignore spare capacity.
    if model.config.get_text_config()._attn_implementation == "sdpa":
        program, ignores_spare = _capture(model, forward, geometry, reads_spare=True)
        if ignores_spare:
            return DecodeStep(program, reads_spare=True)
    return DecodeStep(_capture(model, forward, geometry, reads_spare=False)[0], reads_spare=False)


def _capture(
    model: Any, forward: Callable[..., Any], geometry: Geometry, reads_spare: bool
) -> tuple[Program, bool]:
    """The step, and whether it reads the spare capacity with no effect on its results."""
    keeps_few = "logits_to_keep" in inspect.signature(model.forward).parameters

    def step(
        input_ids: Any, position_ids: Any, visible: Any, cache_positions: Any, last: Any, state: Any
    ) -> Any:
        graph, inputs = tracer().graph, (node_of(visible), node_of(state))
        start = len(graph.nodes)
        cache = TracedCache(state, cache_positions, None if reads_spare else visible.shape[1])
        logits = forward(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=visible,
            cache=cache,
            use_cache=True,
            return_dict=True,
            **({"logits_to_keep": last} if keeps_few else {}),
        ).logits
        ignores_spare = reads_spare and ignores_spare_capacity([*graph.nodes][start:], *inputs)
        return logits if keeps_few else logits[:, last], cache.tensor, ignores_spare

    batch, count, kept = Dim("batch"), Dim("tokens"), Dim("kept")
    capacity = BLOCK_SIZE * Dim("blocks")
    length, example_length = (capacity, 3 * BLOCK_SIZE) if reads_spare else (Dim.DYNAMIC, 7)
    tokens = torch.zeros(2, 5, dtype=torch.long)
    examples = [
        (tokens, {0: batch, 1: count}),
        (tokens, {0: batch, 1: count}),
        (torch.ones(2, example_length, dtype=torch.bool), {0: batch, 1: length}),
        (torch.arange(5), {0: count}),
        (torch.arange(4), {0: kept}),
        (geometry.zeros(2, 3 * BLOCK_SIZE), {2: batch, 4: capacity}),
    ]
    wrapper = torch.nn.Module()
    wrapper.model, wrapper.forward = model, step
    args, shapes = zip(*examples)
    with attention_for_any_length(), torch.inference_mode(False):
        program = api.traced(wrapper, args, None, shapes, copy_weights=False)
    returns: Any = program.signature.returns
    logits, new_cache, verdict = returns.children
    # A Python branch on the number of keys leaves only a guard, and nothing in the graph.
    blocks = variables(program.parameters[len(args) - 1].shape[-2])
    branches = any(blocks & variables(x) for x, _ in program.signature.conditions)
    # The new cache overwrites the old. Declaring that here saves the functionalization trace.
    writes = (*program.signature.writes, (new_cache.position, len(args) - 1))
    # Without the guard, strided ids are copied. A variant captured for them would lack this write.
    signature = replace(program.signature, returns=logits, writes=writes, guard=None)
    return replace(program, signature=signature), verdict.value and not branches
