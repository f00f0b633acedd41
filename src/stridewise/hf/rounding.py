"""Rounding a model's own matrices, and measuring what that costs while the originals are there."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import nn

from stridewise.calibration.eager import eager_runs
from stridewise.calibration.inputs import Call, read_calls
from stridewise.calibration.probe import Probe, Results, seeded
from stridewise.calibration.rounder import round_layers
from stridewise.calibration.search import Expected
from stridewise.compiler.rounding import Rounding
from stridewise.compiler.settings import Settings
from stridewise.errors import InputError
from stridewise.hf.forward import uncompiled
from stridewise.hf.loans import settle_loans
from stridewise.hf.rounding_cost import RoundingCost
from stridewise.hf.stored_layers import StoredLayers, f32_converter
from stridewise.runtime.report import MeasuredOn
from stridewise.support.contexts import setting
from stridewise.support.debug_hooks import log
from stridewise.torch_private import pytree
from stridewise.verification import examples
from stridewise.verification.arrays import Arguments, named_arrays
from stridewise.verification.sandbox import Sandbox
from stridewise.weights import wide

_MEASURED_CALLS = 4
_MADE_UP_LENGTH = 16

KeptWide = Mapping[nn.Module, wide.Resolved]
"""The `keep_wide` of each model's builds."""


def round_matrices(
    root: nn.Module,
    parts: Sequence[nn.Module],
    settings: Settings,
    accelerate: Callable[[KeptWide], None],
) -> tuple[KeptWide, RoundingCost]:
    """Store the matrices of `parts`, the models in `root`. To meet `max_error`, it tries builds."""
    modules = dict(root.named_modules(remove_duplicate=False))
    patterns = wide.resolved(wide.read_patterns(settings.keep_wide), modules.items())
    inner = {x for part in parts for x in part.modules() if x is not part}
    outermost = [x for x in parts if x not in inner]
    calls = [_call(root, outermost, x.arguments) for x in read_calls(settings.calibration, root)]
    to_f32 = f32_converter(outermost)
    before = {name: x.data for name, x in _tensors(root).items() if x.dtype is not torch.float32}
    if calls:  # They are arguments for the model as it will be.
        to_f32()
    stored = StoredLayers(outermost, modules, settings.storage)
    measured = (calls[:_MEASURED_CALLS] or _made_up(outermost)) if settings.check else []

    @functools.cache
    def originals() -> Expected | None:
        log.info("measuring what rounding costs")
        stored.store_exactly()
        to_f32()
        with contextlib.suppress(InputError):  # The model may not take what was made up.
            return Expected(_results(measured), len(measured)) if measured else None
        return None

    def store(rounding: Rounding) -> KeptWide:
        if any(x.error for x in rounding.report.layers):
            originals()
        stored.store(rounding.layers)
        to_f32()
        return _kept_wide(rounding, modules, parts)

    def build(rounding: Rounding) -> Iterator[Results]:
        accelerate(store(rounding))
        return (_compiled_results(root, call, number) for number, call in enumerate(calls))

    with _undone_on_failure(root, stored, before), _in_eval_mode(root):
        runs = [setting(uncompiled, True)(x) for x in eager_runs(calls, stored.layers)]
        inputs: MeasuredOn = "calibration" if calls else "weights"
        rounding = round_layers(stored.layers, patterns, settings, runs, inputs, build)
        kept, error = store(rounding), None
        if not any(x.error for x in rounding.report.layers):
            error = 0.0
        elif expected := originals():
            with contextlib.suppress(InputError):
                error = expected.error(_results(measured))
    settle_loans()
    return kept, RoundingCost(
        rounding.report, error, "calibration inputs" if calls else "made-up inputs"
    )


def _kept_wide(
    rounding: Rounding, modules: Mapping[str, nn.Module], parts: Sequence[nn.Module]
) -> KeptWide:
    rows = (x for x in rounding.report.layers if x.is_wide)
    patterns = (
        *rounding.keep_wide,
        *wide.exactly(name for x in rows for name in (x.module, *x.tied)),
    )
    kept = {x for name, x in modules.items() if wide.covers(patterns, name)}

    def within(part: nn.Module) -> wide.Resolved:
        named = part.named_modules(prefix="model", remove_duplicate=False)  # As a build holds it.
        return wide.exactly(name for name, x in named if x in kept)

    return {part: within(part) for part in parts}


def _call(root: nn.Module, outermost: Sequence[nn.Module], arguments: Arguments) -> Call:
    """A tokenizer's output is for the model inside a holder that takes other arguments."""
    try:
        inspect.signature(root.forward).bind(*arguments.args, **arguments.kwargs)
    except TypeError:
        root = outermost[0] if len(outermost) == 1 else root
    return Call(functools.partial(_floats_of, root), arguments)


def _floats_of(model: nn.Module, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """The model's results, without its cache."""
    results = model(*args, **kwargs)
    results = dict(results) if isinstance(results, Mapping) else results
    leaves = pytree.tree_leaves(results, lambda x: isinstance(x, transformers.Cache))
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()]


def _made_up(models: Sequence[Any]) -> list[Call]:
    """Random tokens or pixels, for the models that need nothing else."""
    generator, calls = torch.Generator().manual_seed(0), []
    for model in models:
        config, name = model.config, model.main_input_name
        if name == "input_ids" and (words := getattr(config.get_text_config(), "vocab_size", 0)):
            names = [name, "decoder_input_ids"][: 1 + bool(config.is_encoder_decoder)]
            ids = torch.randint(words, (2, _MADE_UP_LENGTH), generator=generator)
            tensors = dict.fromkeys(names, ids)
        elif name == "pixel_values":
            side = getattr(config, "image_size", None) or 224
            sides = (side, side) if isinstance(side, int) else side
            shape = 1, getattr(config, "num_channels", 3), *sides
            tensors = {name: torch.randn(shape, generator=generator)}
        else:
            return []
        calls.append(Call(functools.partial(_floats_of, model), Arguments((), tensors)))
    return calls


def _results(calls: Sequence[Call]) -> list[Results]:
    """What PyTorch gives."""
    with setting(uncompiled, True), warnings.catch_warnings(action="ignore"):
        return [run(Probe()) for run in eager_runs(calls, ())]


def _compiled_results(root: nn.Module, call: Call, number: int) -> Results:
    args, kwargs = examples.copied(call.arguments)
    # What warns now will warn again at the user's own call.
    quietly = warnings.catch_warnings(action="ignore")
    with Sandbox(root, ()).undone(), torch.no_grad(), seeded(number), quietly:
        return named_arrays(call.model(*args, **kwargs))


@contextlib.contextmanager
def _undone_on_failure(
    root: nn.Module, stored: StoredLayers, before: Mapping[str, torch.Tensor]
) -> Iterator[None]:
    """Give `root` back its matrices, and the tensors that it had `before` it was made f32."""
    try:
        yield
    except BaseException:
        stored.store(dict.fromkeys(x.key for x in stored.layers))
        for name, x in _tensors(root).items():
            if name in before and x.dtype is not before[name].dtype:
                x.data = before[name]
        raise


def _tensors(root: nn.Module) -> dict[str, torch.Tensor]:
    kinds = root.named_parameters, root.named_buffers
    return {name: x for named in kinds for name, x in named(remove_duplicate=False)}


@contextlib.contextmanager
def _in_eval_mode(root: nn.Module) -> Iterator[None]:
    """A model runs compiled only in that mode."""
    training = [x for x in root.modules() if x.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
