"""Compiling a model's steps for the generation engine."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.export import Dim
from transformers import masking_utils

from stridewise import api
from stridewise.calibration.inputs import read_calls
from stridewise.calibration.models import round_model
from stridewise.compiler.settings import Settings, build
from stridewise.errors import InputError, UnsupportedError
from stridewise.generation.engine import Engine
from stridewise.generation.layout import CacheLayout, Layout
from stridewise.hf import step_checks
from stridewise.hf.captures import Captures
from stridewise.hf.complex_pairs import traced_in_pairs
from stridewise.hf.forward import uncompiled
from stridewise.hf.forward_capture import attention_for_any_length, options_for, takes
from stridewise.hf.step_functions import Source, StepFunctions
from stridewise.hf.witness import watched
from stridewise.ir.program import Program
from stridewise.runtime.report import Checked
from stridewise.runtime.tensors import to_array
from stridewise.saving import Compiled, Module
from stridewise.signature import Branch
from stridewise.support.collector import collector_paused
from stridewise.support.contexts import setting
from stridewise.targets.families import find_target
from stridewise.verification.sandbox import Sandbox
from stridewise.weights import wide

_ROWS, _TOKENS, _KEPT, _WIDTH, _SLOTS = 2, 3, 4, 7, 11
"""The sizes of the examples. They differ, so that tracing takes no two for the same."""
_ENTRIES = 4099
"""The length of a stream in the examples: more than sparse attention chooses from it."""


class _Input(NamedTuple):
    name: str
    example: torch.Tensor
    symbols: Mapping[int, Any]


def compile_engine(model: Any, **options: Any) -> Engine:
    """The engine for a decoder or an encoder-decoder, with the options of `stridewise.compile`."""
    settings = Settings.of(options)
    settings.for_passes()  # Bad options are refused before the slow traces.
    settings.warn_of_idle_options()
    name = type(model).__name__
    if not getattr(model, "can_generate", bool)():
        raise InputError(f"{name} does not generate text.")
    if any(x.training for x in model.modules()):
        raise InputError(f"{name} is in training mode. Call eval() on it first.")
    patterns = wide.read_patterns(settings.keep_wide)
    patterns = wide.resolved(patterns, model.named_modules(remove_duplicate=False))
    settings = settings._replace(
        keep_wide=wide.Resolved(f"model.{x}".rstrip(".") for x in patterns),
        calibration=read_calls(settings.calibration, model, None),
    )
    try:
        with setting(uncompiled, True):
            sources = step_checks.example_sources(model) if model.config.is_encoder_decoder else []
            source = _source(model, sources[0]) if sources else None
            functions = StepFunctions(model, model, source, settings.target)
            script = step_checks.RaggedRows(functions, sources, settings)
            return compile_steps(functions, script, settings, sources[0] if sources else None)
    except UnsupportedError as error:
        raise type(error)(f"{name} cannot generate compiled: {error}") from error


@torch.no_grad()
def _source(model: Any, example: torch.Tensor) -> Source:
    with Sandbox(model, ()).undone():  # A short text makes some encoders change their attention.
        result = model.get_encoder()(**{model.main_input_name: example[None]}, return_dict=True)
    mask = None if example.is_floating_point() else torch.ones_like(example[None])
    return Source.of(result, mask)._replace(fields={})


def compile_steps(
    functions: StepFunctions,
    script: step_checks.Script,
    settings: Settings,
    source: torch.Tensor | None = None,
) -> Engine:
    """An engine that has run `script` as the model does. It can encode if `source` is given."""
    example = functions.source
    how = type(script).__name__, functions.layout, functions.takes_positions, functions.extras
    captures = Captures(functions.model, *how, example and (example.kind, example.hidden.shape[2:]))
    verdict: tuple[Layout, Checked] | None = captures.verdict(settings)
    with collector_paused():
        if verdict:
            layout = verdict[0]
            step = _step_program(functions, captures, 1 if layout.takes_one_token else _TOKENS)
        else:
            layout = functions.layout._replace(takes_padding=step_checks.takes_padding(functions))
            step, layout = _capture_step(functions, captures, layout)
        programs = {"step": step}
        if example:
            hidden = _Input("hidden", example.repeated(_ROWS).hidden, _leading(2))
            programs["project"] = _trace(functions, captures, functions.project, [hidden])
        if source is not None:
            layout = layout._replace(source_dtype=to_array(source).dtype.name)
            free = 1 if source.is_floating_point() else 2
            given = _Input(
                functions.model.main_input_name, torch.stack([source] * _ROWS), _leading(free)
            )
            programs["encode"] = _trace(functions, captures, functions.encode, [given])
        rounding = round_model(programs, settings, read_calls(settings.calibration, None))
        entries = {}
        for name, program in programs.items():
            own = Settings.of(options_for(settings._asdict(), [x.name for x in program.inputs]))
            entries[name] = Compiled(build(program, own, rounding), settings.threads)
    engine = Engine(Module(entries), layout.to_json())
    if not verdict:
        verdict = layout, step_checks.check_engine(engine, functions, script, settings)
        # A check that could not run may succeed next time, and a GPU or its driver may change.
        is_for_gpu = find_target(settings.target).has_workgroups
        if not settings.check or (verdict[1].error is not None and not is_for_gpu):
            captures.keep_verdict(verdict, settings)
    for entry in entries.values():
        entry.checked = verdict[1]
    return engine


def _capture_step(
    functions: StepFunctions, captures: Captures, layout: Layout
) -> tuple[Program, Layout]:
    """A step for any number of tokens, or else for one, which any text can be fed through."""
    if not layout.takes_one_token:
        with suppress(UnsupportedError):
            program = _step_program(functions, captures, _TOKENS)
            sizes = (1, 1), (1, _WIDTH), (_TOKENS, _TOKENS)
            if all(_takes(program, _step_inputs(functions, *x)) for x in sizes):
                return program, layout
    program = _step_program(functions, captures, 1)
    return program, _with_least_entries(functions, program, layout._replace(takes_one_token=True))


def _with_least_entries(functions: StepFunctions, step: Program, layout: Layout) -> Layout:
    """Streams start so long that a model which pads short ones never takes that branch."""
    if not any(x.group for x in layout.cache.states):
        return layout
    lengths = (1 << i for i in range(_ENTRIES.bit_length()))
    fitting = (n for n in lengths if _takes(step, _step_inputs(functions, 1, _WIDTH, n)))
    least = next(fitting, _ENTRIES)
    states = (
        x._replace(shape=(least, *x.shape[1:])) if x.group else x for x in layout.cache.states
    )
    return layout._replace(cache=layout.cache._replace(states=tuple(states)))


def _takes(program: Program, inputs: Sequence[_Input]) -> bool:
    return takes(program, (x.example for x in inputs))


def _step_program(functions: StepFunctions, captures: Captures, count: int) -> Program:
    inputs = _step_inputs(functions, count, _WIDTH)
    program = _trace(functions, captures, functions.step, inputs)
    returns: Any = program.signature.returns
    pools = [i for i, x in enumerate(inputs) if x.name.startswith("pool")]
    states = [i for i, x in enumerate(inputs) if x.name.startswith("state")]
    # The new pools overwrite the old. Declaring that here saves the functionalization trace.
    homes = dict(enumerate(pools, len(returns.children) - len(pools)))
    if functions.layout.writes_states:
        homes |= enumerate(states, 1)
    results = tuple(x for i, x in enumerate(returns.children) if i not in homes)
    writes = [(returns.children[i].position, home) for i, home in homes.items()]
    signature = replace(
        program.signature,
        returns=Branch(tuple, (*range(len(results)),), results),
        writes=(*program.signature.writes, *writes),
    )
    return replace(program, signature=signature)


def _step_inputs(
    functions: StepFunctions, count: int, width: int, entries: int = _ENTRIES
) -> list[_Input]:
    rows, layout, prefix = Dim("rows"), functions.layout, functions.prefix
    tokens = {0: rows, 1: Dim("tokens")} if count > 1 else {0: rows}
    columns = {0: rows, 1: Dim.DYNAMIC}

    def integers(*shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.long)

    def pools(name: str, cache: CacheLayout) -> list[_Input]:
        slots = [Dim(f"{name}_slots{i}") for i in range(len(cache.windows))]
        return [
            _Input(
                f"{name}{i}",
                torch.zeros(x.planes, x.heads, _SLOTS, x.features, dtype=getattr(torch, x.dtype)),
                {2: slots[x.table]},
            )
            for i, x in enumerate(cache.pools)
        ]

    widths = [max(width - 1, count) if x else width for x in layout.cache.windows]
    inputs = [
        _Input(f"{prefix}input_ids", integers(_ROWS, count), tokens),
        _Input(f"{prefix}position_ids", integers(_ROWS, count), tokens),
        _Input("mask", integers(_ROWS, width), columns),
        _Input("kept", integers(_KEPT), {0: Dim("kept")})
        if count > 1
        else _Input("kept", integers(1), {}),
        *(_Input(f"table{i}", integers(_ROWS, n), columns) for i, n in enumerate(widths)),
        *(_Input(f"slots{i}", integers(_ROWS, count), tokens) for i in range(len(widths))),
        *pools("pool", layout.cache),
    ]
    for i, (dtype, shape, group) in enumerate(layout.cache.states):
        shape = (entries, *shape[1:]) if group else shape
        state = torch.zeros(_ROWS, *shape, dtype=getattr(torch, dtype))
        inputs.append(_Input(f"state{i}", state, columns if group else {0: rows}))
    if functions.source and layout.cross:
        source = functions.source.repeated(_ROWS)
        inputs.append(_Input("source_table", integers(*source.hidden.shape[:2]), columns))
        inputs += pools("source_pool", layout.cross)
        inputs += (_Input(f"source{i}", x, _leading(x.dim())) for i, x in enumerate(source.extras))
    return inputs


def _leading(count: int) -> dict[int, Any]:
    return dict.fromkeys(range(count), Dim.AUTO)


@contextmanager
def _masks_always_made() -> Iterator[None]:
    """Asking whether a mask could be left out, or needs padding, would add a guard on its width."""

    def padded_blocks(blocks: Any, mask: Any, length: Any, offset: Any) -> torch.Tensor:
        return torch.nn.functional.pad(blocks, (0, length + offset - blocks.shape[-1]), value=-1)

    masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    original = masks["sdpa"]
    masks["sdpa"] = lambda *args, **how: original(*args, **how | {"allow_is_causal_skip": False})
    try:
        with mock.patch.object(masking_utils, "maybe_pad_block_sequence_ids", padded_blocks):
            yield
    finally:
        del masks["sdpa"]
        if masks["sdpa"] is not original:
            masks["sdpa"] = original


def _trace(
    functions: StepFunctions,
    captures: Captures,
    function: Callable[..., Any],
    inputs: Sequence[_Input],
) -> Program:
    def forward(*tensors: torch.Tensor) -> Any:
        with watched():
            return traced_in_pairs(function, *tensors)

    parameters = [
        inspect.Parameter(x.name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in inputs
    ]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper = torch.nn.Module()
    wrapper.model, wrapper.forward = functions.model, forward
    _, examples, symbols = zip(*inputs)

    def trace() -> Program:
        with attention_for_any_length(), _masks_always_made(), torch.inference_mode(False):
            program = api.traced(wrapper, examples, None, symbols, copy_weights=False)
        # The engine passes separate, contiguous arrays.
        return replace(program, signature=replace(program.signature, guard=None))

    kind = function.__name__, [(x.name, x.example.dtype, x.example.shape) for x in inputs]
    return captures.find(trace, kind) or captures.make(trace, kind)
