"""Hugging Face models, pipelines and sentence encoders that run compiled after one line."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import transformers

from stridewise.compiler.settings import ROUNDING_OPTIONS, Settings
from stridewise.errors import InputError
from stridewise.frontend.threads import tracing
from stridewise.hf.checkpoint_checks import refuse_foreign_codes
from stridewise.hf.checkpoints import keep_savable, read_for_rounding
from stridewise.hf.exporters import export
from stridewise.hf.forward import accelerate_forward, compiled_forward
from stridewise.hf.generation import accelerate_generation
from stridewise.hf.reporting import BuildReport, ModelReport
from stridewise.hf.rounding import KeptWide, round_matrices
from stridewise.hf.rounding_cost import RoundingCost
from stridewise.hf.weight_guards import mark_weights
from stridewise.runtime.allocation import release_free_memory
from stridewise.support.progress import shown_if_slow
from stridewise.weights.formats import find_compute
from stridewise.weights.wide import read_patterns, resolved

__all__ = ["accelerate", "export", "load", "report"]

_Model = TypeVar("_Model")
_REPLACED = "forward", "generate", "save_pretrained"


def accelerate(model: _Model, weights: Any = None, **options: Any) -> _Model:
    """Change `model` in place so that it runs compiled, and return it.

    Args:
        model: A `transformers` model or pipeline, or a module that holds such models, as a
            `SentenceTransformer` does. It is compiled at its first call, once for all sizes.
        weights: The storage type of its matrices, as for `stridewise.compile`. The originals
            are dropped, and the model then computes in f32.
        options: The other keyword options of `stridewise.compile`. `compute` drops them too.
            `calibration` holds arguments for the model, and `keep_wide` the names of its modules.
    """
    # Bad options are refused now, and not at the first call.
    settings = Settings.of({**options, "weights": weights})
    settings.warn_of_idle_options()
    root, parts = _pretrained_models(model)
    for part in parts:
        refuse_foreign_codes(part, will_round=any(settings.storage))
    options = {name: x for name, x in options.items() if name not in ROUNDING_OPTIONS}

    def install(kept_wide: KeptWide, cost: RoundingCost | None = None) -> None:
        for part in parts:
            # Under `compute`, each build stores the matrices that no module has.
            own = (
                {"weights": weights, "keep_wide": kept_wide[part]}
                if find_compute(settings.compute)
                else {}
            )
            mark_weights(part)
            keep_savable(part)
            accelerate_forward(part, cost, **options, **own)
            accelerate_generation(part)

    if any(settings.storage):
        with shown_if_slow(), _methods_restored_on_failure(parts):
            install(*round_matrices(root, parts, settings, install))
        release_free_memory()
    else:
        resolved(read_patterns(settings.keep_wide), root.named_modules(remove_duplicate=False))
        install({})
    return model


def load(name_or_path: str | os.PathLike[str], **options: Any) -> Any:
    """Load a checkpoint by its Hugging Face name or folder, and `accelerate` it with `options`.

    The model computes in f32. Matrices in int8, int4 or FP8 keep their codes, whatever `weights`
    says, and by default its other matrices keep their type too.
    """
    settings = Settings.of(options)
    model, exact_type = read_for_rounding(name_or_path, options)
    if settings.weights is None and not any(settings.storage):
        options["weights"] = exact_type
    return accelerate(model, **options)


def report(model: Any) -> ModelReport:
    """What `model` has built, what it ran in PyTorch, and why it last compiled again.

    `model` is what `accelerate` returned. `str()` of the result is a table.
    """
    root, parts = _pretrained_models(model)
    paths = {x: f" ({path})" if path else "" for path, x in root.named_modules()}
    forwards = {type(x).__name__ + paths[x]: compiled_forward(x) for x in parts}
    caches = {name: x.build_cache for name, x in forwards.items() if x}
    if not caches:
        raise InputError(f"This {type(model).__name__} is not accelerated. Call accelerate first.")
    with tracing:
        builds = [
            BuildReport.of(name, build.compiled, cache.origins[build])
            for name, cache in caches.items()
            for build in cache.builds
        ]
        return ModelReport.of(builds, {name: x.history for name, x in caches.items()})


@contextlib.contextmanager
def _methods_restored_on_failure(parts: Sequence[torch.nn.Module]) -> Iterator[None]:
    """To meet `max_error`, rounding accelerates the models on trial."""
    methods = [{name: x for name, x in vars(part).items() if name in _REPLACED} for part in parts]
    options = {x: x.options for x in map(compiled_forward, parts) if x}
    try:
        yield
    except BaseException:
        for part, own in zip(parts, methods):
            for name in _REPLACED:
                vars(part).pop(name, None)
            vars(part).update(own)
        for forward, earlier in options.items():
            forward.reset(earlier)
        raise


def _pretrained_models(holder: Any) -> tuple[torch.nn.Module, list[transformers.PreTrainedModel]]:
    """The outermost module, and all models in it: an encoder or a tower may be called alone."""
    root = holder if isinstance(holder, torch.nn.Module) else getattr(holder, "model", None)
    if isinstance(root, torch.nn.Module) and (
        models := [x for x in root.modules() if isinstance(x, transformers.PreTrainedModel)]
    ):
        return root, models
    raise InputError(
        "Expected a transformers model, a pipeline or a SentenceTransformer, not "
        f"{type(holder).__name__}. Use stridewise.compile for other models."
    )
