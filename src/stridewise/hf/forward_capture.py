"""Compiling one call of a model's `forward` so that it serves other sizes too."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.export import Dim
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from stridewise import api
from stridewise.calibration.inputs import Calls
from stridewise.calibration.models import with_modules_named
from stridewise.compiler.settings import Settings
from stridewise.errors import SizeError, UnsupportedError
from stridewise.frontend.size_guards import branches_ignored
from stridewise.hf.captures import Captures
from stridewise.hf.complex_pairs import traced_in_pairs
from stridewise.hf.image_sizes import images_of_any_size
from stridewise.hf.witness import watched
from stridewise.ir.program import Program
from stridewise.saving import Compiled
from stridewise.torch_private import pytree

_GROUPED_HEADS = "TRANSFORMERS_SDPA_FORCE_GQA"
_CONSTANTS = (type(None), bool, int, float, str)


class ForwardCall:
    """The arguments of one call, as tensors by name and everything else."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._leaves: dict[str, Any] = {}
        self._structures: dict[str, pytree.TreeSpec | None] = {}
        for name, value in sorted(arguments.items()):
            if isinstance(value, (torch.Tensor, *_CONSTANTS)):
                self._leaves[name], self._structures[name] = value, None
            else:
                leaves, self._structures[name] = pytree.tree_flatten(value)
                self._leaves |= {f"{name}_{i}": x for i, x in enumerate(leaves)}
        self.tensors = {k: x for k, x in self._leaves.items() if isinstance(x, torch.Tensor)}

    def __str__(self) -> str:
        values = {name: getattr(x, "dtype", repr(x)) for name, x in self._leaves.items()}
        return ", ".join(f"{name}={x}" for name, x in values.items())

    @property
    def opaque(self) -> Any:
        """An argument that capture cannot look into, such as a key-value cache, or None."""
        others = (x for name, x in self._leaves.items() if name not in self.tensors)
        return next((x for x in others if not isinstance(x, _CONSTANTS)), None)

    @property
    def kind(self) -> Hashable:
        """Equal for calls that differ only in the sizes and the contents of their tensors."""
        leaves = (
            (name, (x.dtype, x.dim()) if name in self.tensors else repr(x))
            for name, x in self._leaves.items()
        )
        return *leaves, *map(str, filter(None, self._structures.values()))

    @property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: x.shape for name, x in self.tensors.items()}

    def arguments(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """The arguments, with other tensors."""
        leaves = iter((self._leaves | dict(tensors)).values())
        return {
            name: next(leaves)
            if spec is None
            else spec.unflatten([next(leaves) for _ in range(spec.num_leaves)])
            for name, spec in self._structures.items()
        }


def compile_call(
    model: torch.nn.Module,
    forward: Callable[..., Any],
    call: ForwardCall,
    earlier: Sequence[Mapping[str, torch.Size]],
    options: Mapping[str, Any],
) -> Compiled:
    """A function of `call`'s tensors. `earlier` has the shapes that were compiled for before.

    Batch sizes and lengths are symbols from the start. Other sizes, such as an image's, make
    faster code while they are constants, so they become symbols once they have changed.
    """

    def by_name(**tensors: torch.Tensor) -> Any:
        with watched():
            return traced_in_pairs(forward, **call.arguments(tensors))

    parameters = [inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY) for x in call.tensors]
    by_name.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper = torch.nn.Module()
    wrapper.model, wrapper.forward = model, by_name
    captures = Captures(model, "forward", call.kind)

    def compile_for(examples: Mapping[str, torch.Tensor]) -> Compiled:
        shapes = {
            name: _symbols(x.shape, call.shapes[name], [seen[name] for seen in earlier])
            for name, x in examples.items()
        }
        settings = with_modules_named(Settings.of(options_for(options, examples)), wrapper)
        return _compile(captures, (wrapper, (), examples, shapes), settings)

    # Tracing specializes on a size of 1, so try larger examples first.
    larger = {name: _without_ones(x.detach()) for name, x in call.tensors.items()}
    has_ones = any(x.shape != call.shapes[name] for name, x in larger.items())
    if has_ones and call.shapes not in earlier:
        with suppress(UnsupportedError):
            return compile_for(larger)
    return compile_for({name: x.detach().contiguous() for name, x in call.tensors.items()})


def _compile(captures: Captures, call: tuple[Any, Any, Any, Any], settings: Settings) -> Compiled:
    """`api.compile`, less the trace and the check if the cache holds them."""
    _, _, examples, symbols = call

    @contextmanager
    def patched() -> Iterator[None]:
        has_image = any(dim > 2 for dims in symbols.values() for dim in dims)
        images = images_of_any_size() if has_image else nullcontext()
        with attention_for_any_length(), images, torch.inference_mode(False):
            yield

    trace = patched()(functools.partial(api.traced, *call, copy_weights=False))
    # The first trace is kept for all sizes of its symbols. Those that it refuses get their own.
    exact = [(tuple(x.shape), [*symbols[name]]) for name, x in examples.items()]
    kind: object = [[None if i in free else n for i, n in enumerate(x)] for x, free in exact]
    program = captures.find(trace, kind)
    if program and not takes(program, examples.values()):
        program = captures.find(trace, kind := exact)
    program = program or captures.make(trace, kind)
    # A program with a guard must be able to check its variants.
    checked = None if program.signature.guard else captures.verdict(settings, kind)
    with patched():
        own = settings._replace(check=False) if checked else settings
        compiled = api.compile_traced(program, call, own, Calls())
    if checked:
        compiled.checked = checked
    elif compiled.checked.error is not None:
        captures.keep_verdict(compiled.checked, settings, kind)
    return compiled


def takes(program: Program, tensors: Iterable[torch.Tensor]) -> bool:
    """Whether these arguments pass the program's guards on sizes."""
    shapes = [tuple(x.shape) for x in (*tensors, *(x.tensor for x in program.signature.state))]
    with suppress(SizeError):
        program.signature.solve(program.parameters, shapes, ())
        return True
    return False


def options_for(options: Mapping[str, Any], arguments: Collection[str]) -> dict[str, Any]:
    """`options` with only the ranges of `arguments`. The others are for other calls or models."""
    ranges = options.get("ranges") or {}
    return {**options, "ranges": {name: ranges[name] for name in arguments if name in ranges}}


def _symbols(example: torch.Size, now: torch.Size, earlier: Sequence[torch.Size]) -> dict[int, Any]:
    dims = range(len(example))
    varied = {dim for dim in dims if any(shape[dim] != now[dim] for shape in earlier)}
    if not varied.isdisjoint(sides := dims[-2:]):  # A new height foretells a new width.
        varied.update(sides)
    varied.update(dims[: 2 if len(example) <= 3 else 1])
    return {dim: Dim.AUTO for dim in sorted(varied) if example[dim] > 1}


def _without_ones(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with a batch size of 1 expanded to 2, and a sequence length of 1 to 3."""
    least = (2, 3) if tensor.dim() == 2 else (2,)
    shape = [larger if size == 1 else size for size, larger in zip(tensor.shape, least)]
    return tensor.expand([*shape, *tensor.shape[len(shape) :]]).contiguous()


@contextmanager
def attention_for_any_length() -> Iterator[None]:
    """Patch attention so that its fast paths for a single query add no guard on the length."""
    original = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attend(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *rest: Any, **how: Any
    ) -> Any:
        is_causal = how.get("is_causal")
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        if is_causal and attention_mask is None:  # Only here does the length change the mask.
            return original(module, query, key, value, attention_mask, *rest, **how)
        with branches_ignored():
            return original(module, query, key, value, attention_mask, *rest, **how)

    was_overridden = "sdpa" in ALL_ATTENTION_FUNCTIONS._local_mapping
    ALL_ATTENTION_FUNCTIONS["sdpa"] = attend
    # Grouped-query attention traces much faster if SDPA itself repeats the keys.
    was_set = _GROUPED_HEADS in os.environ
    os.environ.setdefault(_GROUPED_HEADS, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_GROUPED_HEADS]
        if was_overridden:
            ALL_ATTENTION_FUNCTIONS["sdpa"] = original
        else:
            del ALL_ATTENTION_FUNCTIONS["sdpa"]
