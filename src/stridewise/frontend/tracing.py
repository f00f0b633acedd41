"""Exports a model without changing it, and finds out what the graph alone would not show.

`torch.export` would swap a module's weights for fakes, and other threads would see that. So it gets
an empty module that holds the same tensors, and `FakeWeightMode` hands their fakes to the ops. If
the first call may depend on Python state, its arguments' layout or autograd's mode, more calls are
traced in the same graph and compared with it. The export then restarts, to get a clean graph.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import logging
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from stridewise.dtypes import Array
from stridewise.errors import PromotionError, UnsupportedError
from stridewise.frontend import trees
from stridewise.frontend.eager_layout import check_strides, layout_dependence
from stridewise.frontend.exported import Interface, import_exported
from stridewise.frontend.origins import record_innermost_lines
from stridewise.frontend.promotion import PromotionErrorMode
from stridewise.frontend.replay import Replays
from stridewise.frontend.size_guards import branches_taken, layouts_stay, traced_sizes
from stridewise.frontend.state import python_objects, runs
from stridewise.frontend.state.arguments import (
    ArgumentContainers,
    check_dimensions,
    depends_on_identity,
    depends_on_order,
    examples,
    tensors_in,
    with_tensors,
)
from stridewise.frontend.state.autograd import GRAD_MODES, in_mode, mode_question
from stridewise.frontend.state.buffers import Buffers
from stridewise.frontend.state.entry_points import EntryPoint, partial_writes
from stridewise.frontend.state.fake_weights import LAYOUT_QUERIES, FakeWeightMode, seeding_refused
from stridewise.frontend.state.runs import Run, ValueNumbering
from stridewise.frontend.state.snapshot import Snapshot, is_traced
from stridewise.frontend.threads import tracing, tracing_alone
from stridewise.ir.program import Program
from stridewise.runtime.tensors import torch_framework
from stridewise.signature import (
    AutogradGuard,
    GradMode,
    IdenticalPairs,
    LayoutDependence,
    StorageView,
)
from stridewise.torch_private import FAKE_TENSOR_LOGGER
from stridewise.torch_private.export import (
    DataDependentOutputException,
    dynamo_config,
    lazy_graph_modules,
)
from stridewise.torch_private.scan import scan_operands


class Layout(NamedTuple):
    """How the arguments alias each other, for a model that depends on it."""

    views: tuple[StorageView, ...] = ()
    """The arguments to trace as views of `storages`."""
    storages: Sequence[Array] = ()
    identical: IdenticalPairs = ()


class _Retrace(BaseException):
    """Abandons the graph that is being traced, and restarts the export."""


class Trace:
    """A model exported with its results as a flat list, and the structure that they came in."""

    def __init__(
        self,
        model: Any,
        arguments: Any,
        dynamic_shapes: Any,
        entry: EntryPoint | None,
        layout: Layout | None = None,
    ) -> None:
        """A `layout` is given when an earlier trace has found out what the model depends on."""
        self._model, self._entry, self._layout = model, entry, layout or Layout()
        self._declared = entry.declared() if entry else {}
        self._partial_writes: dict[int, str] = {}
        self._is_studied, self._probes_arguments = False, layout is None
        self.depends_on_order = self.depends_on_identity = False
        self._autograd: AutogradGuard | None = None
        self._idle: set[str] = set()
        """The layout queries whose answers do not affect the graph."""
        function = model.forward if isinstance(model, torch.nn.Module) else model
        self._signature = _signature_of(function)
        self._names = _positional_names(self._signature, len(arguments[0]))
        with tracing:
            self._snapshot = Snapshot(model)
            self._buffers = Buffers(self._snapshot.reach, self._declared)
            self._classes = self._snapshot.reach.tensor_classes
            args, kwargs = examples(arguments, self._snapshot.reach.tensors, self._classes)
            check_dimensions(dynamic_shapes, dict(zip(self._names, args)) | kwargs)
            while not self._export(args, kwargs, dynamic_shapes):
                continue
        queries = {k: x for k, x in self._mode.queries.items() if k not in self._idle}
        asked = {x for storages in queries.values() for x in storages}
        check_strides(self.exported.graph, asked)
        branches = [*self._branches, *layouts_stay(self.exported.graph, asked)]
        self._sizes = traced_sizes(self.exported, dynamic_shapes, branches)
        dependence = layout_dependence(self.exported, self._mode.made_contiguous)
        self.dependence: LayoutDependence = max([dependence, *(LAYOUT_QUERIES[x] for x in queries)])

    def program(self, copy_weights: bool) -> Program:
        interface = self._interface._replace(in_place=self._partial_writes)
        program = import_exported(self.exported, interface, self._sizes, copy_weights)
        signature = replace(program.signature, classes=self._classes, autograd=self._autograd)
        if self._entry:
            signature = self._entry.with_state(signature, self._declared, self._partial_writes)
        return replace(program, signature=signature)

    def _export(self, args: Any, kwargs: Any, dynamic_shapes: Any) -> bool:
        """Try to export, and return False if the attempt must be repeated."""

        def forward(*args: Any, **kwargs: Any) -> list[Any]:
            return self._forward(args, kwargs)

        # `dynamic_shapes` goes by the model's own parameter names.
        forward.__signature__ = self._signature  # type: ignore[attr-defined]
        self._shell = self._buffers.shell()
        self._shell.forward = forward
        self._storages = [f"storage{i}" for i in range(len(self._layout.storages))]
        for name, array in zip(self._storages, self._layout.storages):
            self._shell.register_buffer(name, torch.empty_like(torch_framework().from_array(array)))
        # With symbolic sizes, the fake tensor cache costs more to fill than it saves.
        caching = dynamo_config.patch(fake_tensor_cache_enabled=not dynamic_shapes)
        try:
            with (
                tracing_alone(),
                torch.no_grad(),
                caching,
                lazy_graph_modules(),
                _refusals_unlogged(),
                _explained_failures(self._snapshot.reach.code),
                seeding_refused(),
                branches_taken() as self._branches,
            ):
                self.exported = torch.export.export(
                    self._shell,
                    args,
                    kwargs,
                    dynamic_shapes=dynamic_shapes,
                    strict=False,
                    # A range may have holes, such as the sizes that a view cannot split.
                    prefer_deferred_runtime_asserts_over_guards=True,
                )
        except BaseException as error:
            self._snapshot.undo()
            if isinstance(error, _Retrace):
                return False
            raise
        self._snapshot.restore(is_leftover=is_traced)
        return True

    def _forward(self, args: Any, kwargs: Any) -> list[Any]:
        record_innermost_lines()
        self._name_modules()
        self._replays = Replays()
        given = tensors_in((args, kwargs))
        for position, number, offset, strides in self._layout.views:
            storage = self._shell.get_buffer(self._storages[number])
            given[position] = storage.as_strided(given[position].shape, strides, offset)
        for position, earlier in self._layout.identical:
            given[position] = given[earlier]
        pristine = with_tensors((args, kwargs), given)
        try:
            first, outputs = self._run(*with_tensors(pristine, given))
        finally:  # Also after an error, which may come from reading a real tensor that was written.
            if self._buffers.note_writes(self._shell, [*runs.tracer().graph.nodes]):
                raise _Retrace
        if self._entry:
            self._entry.refuse_python_state(self._snapshot.changes())
            self._partial_writes = partial_writes(first.nodes, self._buffers.fakes(self._shell))
        if not self._is_studied:
            self._is_studied = True
            self._study(first, pristine)
            if self._has_run_again:
                raise _Retrace
        return outputs

    def _name_modules(self) -> None:
        """Let the tracer give each op the path of its module, though the shell holds none."""
        paths = runs.tracer().submodule_paths
        for module, name in self._snapshot.reach.modules.items():
            paths[module] = ".".join(filter(None, (paths[self._shell], "model", name)))

    def _run(self, args: Any, kwargs: Any, lies: bool = False) -> tuple[Run, list[Any]]:
        graph, given = runs.tracer().graph, tensors_in((args, kwargs))
        start, inputs = len(graph.nodes), [*map(runs.node_of, given)]
        containers = ArgumentContainers(dict(zip(self._names, args)) | kwargs)
        pairs = self._buffers.fakes(self._shell)
        self._mode = FakeWeightMode(pairs, given, self._snapshot.reach.name_of, self._replays, lies)
        with PromotionErrorMode(), self._mode, scan_operands(self._mode.faked):
            result = self._model(*args, **kwargs)
        assigned = self._buffers.take_assignments(self._shell, self._mode.replaced)
        traced = [*assigned.values()]
        edits = tuple(containers.edits(traced))
        returns = trees.from_value(result, traced)
        outputs = self._mode.replaced(traced)
        self._interface = Interface(
            self._names,
            returns,
            edits,
            self._storages,
            tuple(assigned),
            self._buffers.state,
            self._buffers.name_of,
            self._declared,
        )
        structure = repr([[*assigned], [*map(trees.outline, (returns, *(x.tree for x in edits)))]])
        nodes = [*itertools.islice(graph.nodes, start, None)]
        self._buffers.check_apart(self._shell, assigned, nodes)
        return Run(nodes, inputs, [*map(runs.node_of, outputs)], structure), outputs

    def _study(self, first: Run, arguments: Any) -> None:
        """Refuse Python state, and find out what else matters besides the arguments' values."""
        tensor_question = self._mode.tensor_question
        self._has_run_again, asks_contiguous = False, "is_contiguous" in self._mode.queries

        def run(rearrange: Callable[[Any], Any] = lambda x: x, lies: bool = False) -> Run:
            self._has_run_again = True
            fresh = with_tensors(arguments, [x.clone() for x in tensors_in(arguments)])
            args, kwargs = rearrange(fresh)
            return self._run(args, kwargs, lies)[0]

        snapshot, live = self._snapshot, self._buffers.live_storages(self._shell)
        python_objects.refuse_state(self._model, snapshot, first, run, live)

        def differs(
            rearrange: Callable[[Any], Any],
            before: Sequence[int],
            after: Sequence[int],
            lies: bool = False,
        ) -> bool:
            snapshot.undo()
            try:
                other = run(rearrange, lies)
            except Exception:
                return True
            numbering = ValueNumbering()
            return bool(numbering.of(first, before) != numbering.of(other, after))

        positions = range(len(first.inputs))
        if asks_contiguous and not differs(lambda x: x, positions, positions, lies=True):
            self._idle.add("is_contiguous")
        if self._probes_arguments:
            self.depends_on_order = depends_on_order(arguments, self._signature.parameters, differs)
            self.depends_on_identity = snapshot.reach.compares_identities and depends_on_identity(
                arguments, differs
            )
        if question := mode_question(snapshot.reach) or tensor_question:
            modes = [GradMode.current()]
            for mode in (x for x in GRAD_MODES if x != modes[0]):
                with in_mode(mode):
                    if not differs(lambda x: x, positions, positions):
                        modes.append(mode)
                        tensor_question = tensor_question or self._mode.tensor_question
            flags = tuple(x.requires_grad for x in tensors_in(arguments))
            self._autograd = AutogradGuard(question, (*modes,), flags if tensor_question else None)


@contextlib.contextmanager
def _explained_failures(code: Collection[CodeType]) -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, PromotionError):
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [f" at {x.f_code.co_filename}:{line}" for x, line in frames if x.f_code in code]
        cause = str(error)
        if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
            cause = (
                "Python needs a value that depends on a tensor's data. Use torch.where or "
                "torch.cond, or compile with torch.compile, which splits the model there. An "
                "index with no dimensions is read by Python too: give it one, as in n.view(1)."
            )
        where = "".join(lines[-1:])
        raise UnsupportedError(f"torch.export could not trace the model{where}: {cause}") from error


@contextlib.contextmanager
def _refusals_unlogged() -> Iterator[None]:
    """Drop the traceback that PyTorch logs for a failing fake op, since it raises the error too."""

    def has_no_traceback(entry: logging.LogRecord) -> bool:
        return not entry.exc_info

    logger = logging.getLogger(FAKE_TENSOR_LOGGER)
    logger.addFilter(has_no_traceback)
    try:
        yield
    finally:
        logger.removeFilter(has_no_traceback)


def _signature_of(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # A builtin has none.
        return inspect.signature(lambda *args, **kwargs: None)


def _positional_names(signature: inspect.Signature, given: int) -> list[str]:
    names: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{name}[{i}]" for i in range(given - len(names))]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(name)
    return names
