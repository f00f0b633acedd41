"""Compiled steps for `generate`. The loop is that of `transformers`: only `forward` is replaced."""

from __future__ import annotations

import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers.utils import ModelOutput

from stridewise.errors import SizeError, UnsupportedError
from stridewise.frontend.threads import tracing
from stridewise.generation.engine import ContextError
from stridewise.hf import openmp
from stridewise.hf.adapter import Adapter, compile_adapter
from stridewise.hf.build_cache import Build, Declined, ModelVersion
from stridewise.hf.cache_places import has_states
from stridewise.hf.forward import CompiledForward, has_global_hooks
from stridewise.hf.pooled_cache import PooledCache
from stridewise.hf.step_functions import Source
from stridewise.saving import Compiled
from stridewise.support.contexts import setting
from stridewise.support.forking import cached_property
from stridewise.torch_private import forward_hook_dicts

_MASK = "attention_mask"
_PER_TOKEN = "input_ids", _MASK, "position_ids"
_CACHES = PooledCache, transformers.DynamicCache, transformers.EncoderDecoderCache
_RENAMED = {"past_key_values": "cache"}
"""The old name of the argument, which `transformers` accepts until 5.40."""
_CALLBACKS = transformers.TextStreamer, transformers.LogitsProcessor, transformers.StoppingCriteria
_INERT = (
    *(type(None), int, float, str, torch.Tensor),
    *(transformers.GenerationConfig, transformers.Cache, transformers.PreTrainedTokenizerBase),
)

_undisturbed = contextvars.ContextVar[dict[Any, ModelVersion] | None]("undisturbed", default=None)
"""Set in a `generate` that runs no user code, where one check of the guards serves all steps."""


def is_decoder(model: Any) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder


def accelerate_generation(model: Any) -> None:
    """Wrap the model's compiled `forward` in a `CachedForward`, if it generates with a cache."""
    if not isinstance(model.forward, CompiledForward) or not model.can_generate():
        return
    ids = "input_ids" if is_decoder(model) else "decoder_input_ids"
    if inspect.signature(model.forward).parameters.keys() >= {ids, "cache"}:
        model.forward = CachedForward(model)
        model.generate = _Generate(model.generate)


def _caches_by_default(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "use_cache", True))


def _may_be_packed(given: Mapping[str, Any]) -> bool:
    """Whether a row may pack several texts: with no mask or cache, a position jump starts one."""
    if "attention_mask" in given or "position_ids" not in given:
        return False
    return bool((given["position_ids"].diff() != 1).any())


class _Step(NamedTuple):
    ids: torch.Tensor
    mask: torch.Tensor | None
    positions: torch.Tensor | None
    kept: int
    cache: Any
    source: Source | None


class _Generate:
    def __init__(self, generate: Callable[..., Any]) -> None:
        self.__doc__ = generate.__doc__
        if inspect.ismethod(generate):  # Unpickling a method looks it up by name, and finds `self`.
            generate = functools.partial(generate.__func__, generate.__self__)
        self.__wrapped__ = generate

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_stock = getattr(self.__wrapped__, "func", None) is transformers.GenerationMixin.generate
        is_closed = is_stock and "custom_generate" not in kwargs
        is_closed = is_closed and all(map(_is_inert, (*args, *kwargs.values())))
        with setting(_undisturbed, {} if is_closed else None), openmp.one_thread():
            return self.__wrapped__(*args, **kwargs)


def _is_inert(argument: Any) -> bool:
    """Whether an argument of `generate` brings no code that could change the model."""
    if isinstance(argument, list):
        return all(map(_is_inert, argument))
    if isinstance(argument, _CALLBACKS):
        is_known = type(argument).__module__.startswith(("transformers.", "stridewise."))
        return is_known and all(map(_is_inert, filter(callable, vars(argument).values())))
    return isinstance(argument, _INERT)


class CachedForward:
    """Runs an `Adapter` for calls that need only logits and a cache, and passes the others on."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.__wrapped__: CompiledForward = model.forward

    @property
    def __code__(self) -> Any:
        return self.__wrapped__.__code__

    @property
    def builds(self) -> list[Compiled]:
        """What has been compiled for the model as it is now."""
        return self.__wrapped__.builds

    @cached_property
    def _prefix(self) -> str:
        return "decoder_" if self._model.config.is_encoder_decoder else ""

    @cached_property
    def _needs_a_cache(self) -> bool:
        """Whether a call with no cache is better compiled as it stands than as a step."""
        layers = transformers.DynamicCache(config=self._model.config).layers
        return (
            any(map(has_states, layers)) or "position_ids" not in inspect.signature(self).parameters
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with openmp.every_thread():
            return self._step(args, kwargs)

    def _step(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        given = {_RENAMED.get(name, name): x for name, x in kwargs.items() if not _is_absent(x)}
        if len(args) == 1 and "input_ids" not in given:
            given["input_ids"] = args[0]
        elif args:
            return self.__wrapped__(*args, **kwargs)
        step = self._as_step(given)
        adapter = step and self._current(step.source)
        if not (step and adapter and _fits(step, adapter)):
            return self.__wrapped__(*args, **kwargs)
        cache = adapter.functions.new_cache() if step.cache is None else step.cache
        try:
            result = adapter(*step._replace(cache=cache))
        except SizeError as error:
            return self._in_pytorch(error, args, kwargs)
        if step.cache is None and not given.get("use_cache", _caches_by_default(self._model)):
            return type(result)(**{name: x for name, x in result.items() if name != "cache"})
        return result

    def _in_pytorch(self, error: SizeError, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Run in eager a step that fails the size guards. Some models then grow their tables."""
        try:
            result = self.__wrapped__.fall_back(*args, **kwargs)
        except (IndexError, RuntimeError) as failure:
            if isinstance(error, ContextError):
                raise error from failure
            raise
        self._decline("its code takes another branch for a text of this length.")
        return result

    def _as_step(self, given: Mapping[str, Any]) -> _Step | None:
        """The call as a step, unless it asks for more."""
        if torch.compiler.is_dynamo_compiling() or self.__wrapped__.is_traced():
            return None
        flags, source = dict(given), None
        ids, mask, positions = (flags.pop(self._prefix + x, None) for x in _PER_TOKEN)
        cache, kept = flags.pop("cache", None), flags.pop("logits_to_keep", 0)
        tensors = [x for x in (ids, mask, positions) if x is not None]
        flags.pop("use_cache", None)
        if self._prefix:
            encoded, source_mask = flags.pop("encoder_outputs", None), flags.pop(_MASK, None)
            if not (isinstance(encoded, ModelOutput) and "last_hidden_state" in encoded):
                return None
            if "hidden_states" in encoded or "attentions" in encoded:  # The result would have them.
                return None
            source = Source.of(encoded, source_mask)
        is_served = (
            ids is not None
            and flags.pop("return_dict", True) is True
            and all(x is False and self._is_off_by_default(name) for name, x in flags.items())
            and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
            and type(kept) is int
            and all(type(x) is torch.Tensor and x.dim() == 2 and x.is_cpu for x in tensors)
            and ids.numel() > 0
            and not any(x is not None and x.is_floating_point() for x in (ids, positions))
            and (source is None or source.hidden.is_cpu)
            and (cache is not None or not (source or self._needs_a_cache or _may_be_packed(given)))
            and (cache is None or type(cache) in _CACHES)
        )
        return _Step(ids, mask, positions, kept, cache, source) if is_served else None

    def _is_off_by_default(self, flag: str) -> bool:
        """Whether passing False leaves the logits as they are. With `is_causal` it does not."""
        if flag.startswith(("output_", "return_")):
            return True
        parameter = inspect.signature(self).parameters.get(flag)
        return parameter is not None and parameter.default is False

    def _current(self, source: Source | None) -> Adapter | None:
        """The adapter for the model's current state, compiled if need be, or None if that fails."""
        build_cache, seen = self.__wrapped__.build_cache, _undisturbed.get()
        kind = Adapter, source and source.kind
        if seen and (version := seen.get(self)) and (adapter := _adapter_of(version, kind)):
            build_cache.count_call(version)
            return adapter
        with tracing:
            version = build_cache.current()
            if version.obstacle or has_global_hooks():
                return None
            adapter = _adapter_of(version, kind) or self._compile(version, kind, source)
        model = self._model
        is_wrapped = model.forward is not self or any(forward_hook_dicts(model))
        if seen is not None and not is_wrapped:
            seen[self] = version
        return adapter

    def _compile(self, version: ModelVersion, kind: Any, source: Source | None) -> Adapter | None:
        forward = self.__wrapped__
        if failure := version.failures.get(kind):
            forward.refuse_if_strict(failure)
            forward.count_in_pytorch("generate", failure)
            return None

        def make() -> Build:
            adapter = compile_adapter(self._model, forward.eager, source, forward.options)
            return Build(kind, forward.completed(adapter.engine.module.step), adapter)

        try:
            forward.build_cache.build(version, make, "generate", "it began to generate.")
        except UnsupportedError as error:
            version.failures[kind] = str(error)
            self._decline(str(error))
        except Declined as declined:
            self._decline(str(declined))
        return _adapter_of(version, kind)

    def _decline(self, reason: str) -> None:
        message = f"{type(self._model).__name__} cannot generate compiled: {reason}"
        if self.__wrapped__.options.get("strict"):
            raise UnsupportedError(message) from None
        self.__wrapped__.count_in_pytorch("generate", reason)
        warnings.warn(message, stacklevel=3)


def _is_absent(argument: Any) -> bool:
    return argument is None or (type(argument) is dict and not argument)


def _fits(step: _Step, adapter: Adapter) -> bool:
    functions, guard = adapter.functions, adapter.engine.module.step.signature.autograd
    if guard and guard.objection(()):
        return False
    if step.positions is not None and not functions.takes_positions:
        return False
    if step.positions is None and functions.takes_positions and not functions.counts_from_zero:
        return False
    if step.cache is None:
        return not adapter.engine.form.takes_one_token
    return adapter.serves(step.ids, step.mask, step.kept, step.cache)


def _adapter_of(version: ModelVersion, kind: Any) -> Adapter | None:
    return next((x.detail for x in version.builds if x.kind == kind), None)
