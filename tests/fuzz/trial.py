"""One trial of the fuzzer: a random model, and a sequence of calls to it and to eager twins."""

import contextlib
import functools
import random
import textwrap
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from oracle import TARGETS, TOLERANCE, every_thread_working, run
from torch.export import Dim

import stridewise as sw
from fuzz.calls import Call, random_calls
from fuzz.graphs import RULES, Graph, random_graph, varies
from fuzz.rules import EFFECTS, PURE

_ROUNDING_MARGIN = 8
"""How many times eager's own rounding error is allowed, where a graph amplifies it."""
_OPTIONS = {"strict": True, "check": False}
"""The compiler's own check would turn a wrong answer into a refusal."""

Model = Callable[..., Sequence[torch.Tensor]]


def trial(seed: int, targets: Sequence[str] = TARGETS) -> Counter[str]:
    """Raise an error, with the model's source in a note, unless it compiles to eager's answers.

    Returns how many calls agreed with eager, and how many were refused; or that the model is
    one that PyTorch itself cannot trace.
    """
    rng = random.Random(seed)
    trains, target = seed % 7 == 0, targets[seed % len(targets)]
    is_dynamic, has_effects, is_strided = (rng.random() < share for share in (0.4, 0.4, 0.4))
    rules = RULES if trains else RULES | PURE | (EFFECTS if has_effects else {})
    graph, outputs = random_graph(seed, is_dynamic, rules)
    source = graph.source(outputs)
    try:
        twins = _Twins(graph, source)
        if trains:
            return twins.train(target, is_dynamic)
        calls = list(random_calls(graph, rng, is_strided))
        if not twins.compile(calls[0], target, names_sizes=rng.random() < 0.5):
            return Counter(untraced=1)
        # Tracing may narrow the sizes, and refusing the others is right.
        return Counter(
            twins.call(
                call, may_refuse=is_dynamic and call is not calls[0], repeats=not has_effects
            )
            for call in calls
        )
    except Exception as error:
        error.add_note(f"Seed {seed}, for {target}{', with gradients' * trains}:\n{source}")
        raise


class _Twins:
    """A model three times over: to compile, to run in eager, and to run in f64."""

    def __init__(self, graph: Graph, source: str) -> None:
        self.graph = graph
        types = torch.float32, torch.float32, torch.float64
        self.ours, self.eager, self.precise = (_module(graph, source, dtype) for dtype in types)

    def compile(self, call: Call, target: str, names_sizes: bool) -> bool:
        """Returns False for a model that is rightly refused: PyTorch cannot trace it, it writes
        through `unfold`, or it gives a buffer a size that is symbolic but equal in every world.
        """
        named: dict[Any, Any] = {}

        def declared(dim_for: Callable[[Any], Any]) -> Any:
            shapes = tuple(
                {dim: dim_for(size) for dim, size in enumerate(x.shape) if varies(size)}
                for x in self.graph.inputs
            )
            return shapes if any(shapes) else None

        args = tuple(call.made(torch.float32)[0])
        build = functools.partial(sw.compile, self.ours, args, target=target, **_OPTIONS)
        # Only a named size may be 0, but tracing refuses one whose range it would narrow.
        with contextlib.suppress(sw.UnsupportedError):
            if names_sizes:
                shapes = declared(lambda size: named.setdefault(size, Dim(f"n{len(named)}")))
                self.compiled = build(dynamic_shapes=shapes)
                return True
        shapes = declared(lambda _: Dim.AUTO)
        try:
            self.compiled = build(dynamic_shapes=shapes)
        except sw.UnsupportedError as error:
            is_limit = "as unfold" in str(error) or (shapes and "dtype stay" in str(error))
            if is_limit or _fails_in_the_solver(self.eager, args, shapes):
                return False
            raise
        return True

    def call(self, call: Call, may_refuse: bool, repeats: bool) -> str:
        """Compares the results, the arguments' memory and the buffers."""

        def compiled(*args: torch.Tensor) -> Any:
            if repeats and call.is_plain:
                return run(self.compiled, *args)
            with every_thread_working():
                return self.compiled(*args)

        def outcome(function: Model, model: torch.nn.Module, dtype: torch.dtype) -> list[Any]:
            args, storages = call.made(dtype)
            return [*function(*args), *storages, *model.buffers()]

        try:
            results = outcome(compiled, self.ours, torch.float32)
            expected = outcome(self.eager, self.eager, torch.float32)
            _compare(results, expected, outcome(self.precise, self.precise, torch.float64))
        except Exception as error:
            if may_refuse and isinstance(error, sw.InputError):
                self.ours.load_state_dict(self.eager.state_dict())
                return "refused"
            if "Supports only ChannelsLast3d" in str(error):  # Eager's pools fail on some strides.
                self.ours.load_state_dict(self.precise.state_dict())
                self.eager.load_state_dict(self.precise.state_dict())
                return "skipped"
            error.add_note(f"Called with:\n{call}")
            raise
        return "agreed"

    def train(self, target: str, is_dynamic: bool) -> Counter[str]:
        torch.compiler.reset()
        options = {"target": target, **_OPTIONS}
        ours = torch.compile(self.ours, backend="stridewise", dynamic=is_dynamic, options=options)
        args = [self.graph.worlds[0][x.name] for x in self.graph.inputs]
        wide = [_cast(x, torch.float64) for x in args]
        _compare(*map(_with_gradients, (ours, self.eager, self.precise), (args, args, wide)))
        return Counter(agreed=1)


def _fails_in_the_solver(model: torch.nn.Module, args: Any, shapes: Any) -> bool:
    """PyTorch's solver for the ranges of sizes fails an assertion of its own on a few guards."""
    try:
        torch.export.export(
            model, args, dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True
        )
    except Exception as error:
        return any(frame.name == "solve" for frame in traceback.extract_tb(error.__traceback__))
    return False


def _module(graph: Graph, source: str, dtype: torch.dtype) -> torch.nn.Module:
    scope = {name: _cast(x, dtype) for name, x in graph.worlds[0].items()}
    forward = textwrap.indent(source.replace("def model(", "def forward(self, "), "    ")
    exec(f"class Model(torch.nn.Module):\n{forward}", scope)
    module = scope["Model"]()
    for name, buffer in graph.state.named_buffers():
        module.register_buffer(name, torch.arange(buffer.numel()).cos().view_as(buffer).to(dtype))
    return module


def _with_gradients(model: Model, args: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    args = tuple(x.detach().requires_grad_(x.is_floating_point()) for x in args)
    results = model(*args)
    loss = sum((y * torch.arange(y.numel()).cos().view(y.shape)).sum() for y in results)
    leaves = [x for x in args if x.requires_grad]
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [y.detach() for y in (*results, *gradients)]


def _compare(*outcomes: Sequence[torch.Tensor]) -> None:
    """Ours, eager's and eager's in f64."""

    def largest(x: torch.Tensor) -> float:
        return x.nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0

    for result, expected, truth in zip(*outcomes, strict=True):
        margin = TOLERANCE * max(largest(truth), 1) + _ROUNDING_MARGIN * largest(expected - truth)
        assert result.dtype == expected.dtype
        torch.testing.assert_close(
            result.double(), truth.double(), rtol=0, atol=margin, equal_nan=True
        )


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x
