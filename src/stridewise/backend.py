"""The `torch.compile` backend, which PyTorch finds through the package's entry point."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from stridewise import api
from stridewise.calibration.graphs import Whole, make_comparable
from stridewise.compiler.settings import ROUNDING_OPTIONS, Settings
from stridewise.errors import InputError, UnsupportedError
from stridewise.frontend.interpolation import decompose_interpolations
from stridewise.frontend.modes import without_vendor_ops
from stridewise.frontend.torch_compile.aot import Run, activations, import_graph
from stridewise.frontend.torch_compile.attention import attend
from stridewise.frontend.torch_compile.dropout import DROPOUT
from stridewise.frontend.torch_compile.dynamo import (
    lost_backward,
    ranges_by_node,
    rebound_arguments,
)
from stridewise.frontend.torch_compile.freezing import Frozen, note_writes
from stridewise.frontend.torch_compile.joint import partition
from stridewise.frontend.torch_compile.optimizers import keep_rates_variable, rewrite_updates
from stridewise.frontend.torch_compile.overlap import apart, assumed_offsets, overlaps
from stridewise.frontend.torch_compile.tangents import (
    UnusedResults,
    differentiable_results,
    inner_results,
    refuse_partial_gradients,
)
from stridewise.runtime.tensors import is_on_gpu
from stridewise.torch_private.compile import (
    PlainTensorMeta,
    SkipFrame,
    TracingContext,
    aot_autograd,
    aot_config,
    boxed,
    inductor_config,
    keeping_scalar_tensors,
    traced_as,
)
from stridewise.verification.first_call import checked_at_first_call

_AS_IN_EAGER = {
    # Otherwise the gradient of a result whose elements overlap is copied into overlapping memory.
    "guess_tangent_strides_as_outputs": False,
    # Otherwise the gradients of a region with autocast off are cast like those around it.
    "backward_pass_autocast": "off",
}
_ON_THE_CPU: dict[Any, Any] = {
    **DROPOUT,
    torch.ops.aten.scaled_dot_product_attention.default: attend,
}


class _NeedsEager(Exception):
    """The compiled graph does not suit a call's arguments. It is raised before any write."""


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `mode` is accepted and has no effect."""
    keep_rates_variable()
    placeholders = module.graph.find_nodes(op="placeholder")
    gpu = "amdgpu" if torch.version.hip else "cuda"
    target = gpu if any(map(is_on_gpu, examples)) else "cpu"
    compiler = _Compiler(placeholders, {"target": target, **(options or {})})
    if name := lost_backward(module.graph):
        compiler.decline(f"torch.compile drops the backward of {name} under torch.func")
        raise SkipFrame
    if rebound := rebound_arguments(module.graph):
        compiler.decline("the model assigns to a tensor's .data, which copy_() would avoid")
        return _in_eager(module, rebound)
    decompose_interpolations(module)
    rewrite_updates(module)
    trace = aot_autograd(
        fw_compiler=compiler.forward,
        bw_compiler=compiler.backward,
        inference_compiler=compiler.inference,
        partition_fn=compiler.partition,
    )
    # Without `fallback_random`, an unused random op is dropped, which changes later numbers.
    keeping_draws = inductor_config.patch(fallback_random=True)
    own_ops = traced_as(_ON_THE_CPU if compiler.can_draw else {})
    with (
        aot_config.patch(_AS_IN_EAGER),
        keeping_draws,
        keeping_scalar_tensors(),
        own_ops,
        without_vendor_ops(examples),
    ):
        compiled = trace(module, apart(examples, placeholders))

    inner = inner_results(module, compiler.differentiable)

    def call(*arguments: Any) -> Any:
        try:
            results = compiler.watched(compiled(*arguments))
            refuse_partial_gradients(results, inner)
            return results
        except _NeedsEager as reason:
            message = f"Stridewise leaves this call to PyTorch: {reason}. Pass a copy instead."
            warnings.warn(message, stacklevel=3)
        return module(*arguments)

    return call


def _in_eager(module: GraphModule, written: Sequence[int]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        note_writes(arguments[i] for i in written)
        return module(*arguments)

    return call


class _Compiler:
    """Compiles the forward, backward and inference graphs that AOTAutograd makes of one graph."""

    def __init__(self, placeholders: Sequence[Node], options: Mapping[str, Any]) -> None:
        settings = Settings.of(options, others=["freeze"])
        self._freezes = options.get("freeze", False)
        if any(settings.storage) and not self._freezes:
            option = "compute" if settings.weights is None else "weights"
            raise InputError(
                f'The option "{option}" needs a snapshot of the weights: add "freeze": True.'
            )
        settings.warn_of_idle_options()
        make_comparable(settings.calibration)
        # These are about the whole model's weights, so only graphs that freeze some get them.
        self._rounding = {name: getattr(settings, name) for name in ROUNDING_OPTIONS}
        self._settings = settings._replace(ranges=None, **ROUNDING_OPTIONS)
        self._ranges = ranges_by_node(settings.ranges or {}, placeholders)
        self._names = [node.name for node in placeholders]
        is_exact = settings.narrow is None and not any(settings.storage)
        self.can_draw = settings.target.partition(":")[0] == "cpu" and is_exact
        """Whether kernels can draw masks. Narrowing and calibration do not know of them."""
        self._channels_last: set[str] = set()
        self.differentiable: list[int] = []
        self._unused = UnusedResults()

    def decline(self, reason: str) -> None:
        """Warn that PyTorch must run the graph, or raise if the settings are strict."""
        if self._settings.strict:
            raise UnsupportedError(
                f'This cannot be compiled: {reason}. Pass "strict": False to run it in PyTorch.'
            )
        warnings.warn(f"Stridewise leaves this code to PyTorch: {reason}.", stacklevel=1)

    def partition(self, joint: GraphModule, inputs: Any, **options: Any) -> Any:
        self.differentiable = [*differentiable_results(joint.graph).values()]
        return partition(joint, inputs, **options)

    def watched(self, results: Any) -> Any:
        """`results`, with a hook that tells the backward graph which of them got no gradient."""
        if len(self.differentiable) > 1:
            self._unused.watch(results, self.differentiable)
        return results

    def forward(self, graph: GraphModule, _: Any) -> Run:
        if any(self._settings.storage):
            warnings.warn(
                'The options "weights" and "compute" have no effect on a call that records '
                "gradients. Call the model under torch.no_grad().",
                stacklevel=1,
            )
        _metadata().bw_donated_idxs = []  # Saved tensors stay intact, so `retain_graph` may vary.
        self._channels_last = activations(graph.graph, _metadata().num_forward)
        return _guarded(graph, self._checked(graph, _metadata().num_forward, {}, {}))

    def backward(self, graph: GraphModule, examples: Sequence[Any]) -> Run:
        def compile_variant(variant: GraphModule) -> Run:
            imported = import_graph(variant, channels_last=self._channels_last, is_backward=True)
            return imported.adapt(api.compile(imported.program, **self._settings._asdict()))

        _add_guards(graph, examples)
        return boxed(self._unused.skipping(graph, compile_variant))

    def inference(self, graph: GraphModule, examples: Sequence[Any]) -> Run:
        compile_with = functools.partial(self._checked, graph, _metadata().num_forward, _updates())
        if not self._freezes:
            return _guarded(graph, compile_with({}))
        _add_guards(graph, examples)
        weights = _positions(_metadata().static_input_indices) - _written()
        return _guarded(graph, Frozen(compile_with, weights))

    def _checked(
        self,
        graph: GraphModule,
        visible: int,
        updates: Mapping[int, int],
        frozen: Mapping[int, torch.Tensor],
    ) -> Run:
        placeholders, settings = graph.graph.find_nodes(op="placeholder"), self._settings
        is_plain = len(placeholders) == len(self._names)
        names = self._names if is_plain else [node.name for node in placeholders]
        if whole := Whole(placeholders, frozen) if frozen and any(settings.storage) else None:
            names = [whole.names.get(i, name) for i, name in enumerate(names)]
            settings = whole.own(settings._replace(**self._rounding))
        imported = import_graph(graph, names, frozen, self._channels_last, updates=updates)
        program = whole.renamed(imported.program) if whole else imported.program
        # A range may be for another graph of the model, where this one has a float of that name.
        taken = {x.name for x in program.inputs if x.dtype.is_integer}
        ranges = {name: ends for name, ends in self._ranges.items() if name in taken}
        compiled = api.compile(program, **settings._replace(ranges=ranges)._asdict())
        settings = self._settings._replace(ranges=ranges)
        run = imported.adapt(compiled)
        return checked_at_first_call(run, compiled, graph, frozen, updates, visible, settings)


def _add_guards(graph: GraphModule, examples: Sequence[Any]) -> None:
    """Import a graph that is compiled later. That adds guards, which Dynamo takes only now."""
    if any(isinstance(x, torch.SymInt) for x in examples):
        import_graph(graph)


def _guarded(graph: GraphModule, run: Run) -> Run:
    """`run`, with guards on the aliasing and storage offsets of the arguments, if they matter."""
    written, offsets = _written(), assumed_offsets(graph.graph)

    def call(arguments: list[Any]) -> list[Any]:
        note_writes(arguments[i] for i in written)
        if overlaps(arguments, written):
            raise _NeedsEager("the model writes to an argument that shares memory with another")
        if any(arguments[i].storage_offset() != offset for i, offset in offsets.items()):
            raise _NeedsEager("as_strided reads an argument that has another storage offset now")
        return run(arguments)

    return boxed(call if written or offsets else run)


def _metadata() -> Any:
    return TracingContext.get().fw_metadata


def _written() -> set[int]:
    inputs = enumerate(_metadata().input_info)
    return _positions([i for i, x in inputs if x.mutates_data or x.mutates_metadata])


def _updates() -> dict[int, int]:
    """Maps the results that are the new contents of arguments to those arguments' positions."""
    metadata = _metadata()
    if metadata.tokens or not all(type(x) is PlainTensorMeta for x in metadata.subclass_inp_meta):
        return {}  # The positions in the graph are then not those in the metadata.
    written = enumerate(metadata.mutated_inp_runtime_indices)
    return {result: i for result, i in written if not metadata.input_info[i].mutates_metadata}


def _positions(inputs: Sequence[int]) -> set[int]:
    """The positions of these inputs in the graph, which takes its effect tokens first."""
    return {len(_metadata().tokens) + i for i in inputs}
