"""The rules of the stage form and of the nest form, which share their loops and most nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from stridewise.coords import Index, Symbol, Var, atoms, product, variables
from stridewise.coords.loops import extents, loop_variables
from stridewise.dtypes import boolean
from stridewise.errors import VerificationError
from stridewise.ir.nests import NEST_NODES, Launch, Load, Nest, Nests
from stridewise.ir.program import Value
from stridewise.ir.scalar import INDEX_TYPES, Node, walk
from stridewise.ir.stages import (
    STAGE_NODES,
    Aggregate,
    Banded,
    Carried,
    Drawn,
    Element,
    Fold,
    Graph,
    InclusiveScan,
    Lookup,
    Ordered,
    Reduce,
    Rounded,
    Scattered,
    Stage,
    Stores,
    Weight,
    find,
    is_map,
)
from stridewise.ir.verifier import (
    require,
    shapes_agree,
    verify_combiner,
    verify_in_bounds,
    verify_scalar,
)


def verify_graph(graph: Graph) -> None:
    for number, stage in enumerate(graph.stages):
        with _located(f"Stage {number}"):
            _verify_stage(stage)
    _verify_dataflow(graph, [(stage.written, stage.reads) for stage in graph.stages])


def verify_nests(nests: Nests) -> None:
    for number, launch in enumerate(nests.launches):
        with _located(f"Launch {number}"):
            _verify_launch(launch)
    _verify_dataflow(nests, [(x.begun, x.tensors[len(x.begun) :]) for x in nests.launches])


@contextlib.contextmanager
def _located(place: str) -> Iterator[None]:
    try:
        yield
    except VerificationError as error:
        raise VerificationError(f"{place}: {error}.") from None


def _verify_dataflow(
    form: Graph | Nests, steps: Iterable[tuple[Sequence[Value], Sequence[Value]]]
) -> None:
    """Each of `steps` has the tensors that it writes, and those that it reads."""
    defined = set(form.inputs)
    in_place = defined.intersection(form.outputs) if isinstance(form, Nests) else set()
    for number, (written, read) in enumerate(steps):
        with _located(f"Step {number}"):
            computed = (x for x in read if not isinstance(x, Weight))
            require(defined.issuperset(computed), "it reads a tensor that is not yet written")
            for x in written:
                is_new = x not in defined and not isinstance(x, Weight)
                require(is_new or x in in_place, "it writes a tensor that is already written")
        defined.update(written)
    needed = (x for x in (*form.outputs, *form.error_slots) if x.size != 0)
    require(defined.issuperset(needed), "An output or an error slot is never written.")


def _verify_stage(stage: Stage) -> None:
    require(len(stage.at) == len(stage.tensor.shape), "the result has the wrong rank")
    require(stage.value.dtype == stage.tensor.dtype, "the value has the wrong type")
    written = extents(stage.axes)
    if isinstance(stage.value, Rounded):
        written = (*written[:-1], stage.value.row_length)
    covers = shapes_agree((product(written),), (stage.tensor.size,))
    require(covers or isinstance(stage.value, Stores), "the axes do not cover the result")
    _verify_loops(stage.axes, stage.at, stage.value, STAGE_NODES)


def _verify_launch(launch: Launch) -> None:
    nest = launch.nest
    _verify_nest(nest)
    same = [x.dtype for x in launch.tensors] == [x.dtype for x in nest.buffers]
    require(same, "tensors and buffers differ")
    tensors = dict(zip(nest.buffers, launch.tensors))
    constants = (x for buffer, x in tensors.items() if buffer.is_constant)
    require(all(isinstance(x, Weight) for x in constants), "a constant buffer must be a weight")
    unchecked = [(x.buffer, x.offset) for x in find(Load, nest.value) if not x.checks]
    for buffer, offset in ((nest.buffers[0], nest.offset), *unchecked):
        # Intervals are exact only where the offset has no quotient, remainder or minimum.
        if all(isinstance(atom, Var) for atom in atoms(offset)):
            verify_in_bounds(launch.starts.get(buffer, 0) + offset, tensors[buffer].size)


def _verify_nest(nest: Nest) -> None:
    require(len({x.name for x in nest.buffers}) == len(nest.buffers), "two buffers share a name")
    require(nest.value.dtype == nest.buffers[0].dtype, "the value has the wrong type")
    read = {x.buffer for x in find(Load, nest.value)}
    require(read.issubset(nest.buffers), "it loads from a buffer that is not its own")
    for own in (x for x in find(Load, nest.value) if x.buffer == nest.buffers[0]):
        updates = is_map(nest.value) and own.offset == nest.offset
        may_read = updates or isinstance(nest.value, Scattered | Stores)
        require(may_read, "only a scatter may read its result at other places")
    _verify_loops(nest.axes, (nest.offset,), nest.value, NEST_NODES)


def _verify_loops(
    axes: Sequence[Var], at: Sequence[Index], value: Node, allowed: tuple[type[Node], ...]
) -> None:
    """The rules of `for axes: result[at] = value`."""
    require(len(set(axes)) == len(axes), "an axis is repeated")
    placed = frozenset[Var]().union(*map(loop_variables, at))
    require(all(v in placed or v.extent == 1 for v in axes), "an axis does not move the result")
    free = value.variables.union(*map(variables, at))
    unbound = sorted(v.name for v in free.difference(axes) if not isinstance(v, Symbol))
    require(not unbound, f"no loop binds {', '.join(unbound)}")
    for node in walk(value):
        verify_scalar(node, allowed)
        require(set(axes).isdisjoint(node.binds), "an inner loop hides an axis")
        _verify_node(node, value)


def _verify_node(node: Node, root: Node) -> None:
    if isinstance(node, Ordered):
        is_mask = isinstance(node, Drawn) and isinstance(root, Banded)
        require(node is root or is_mask, "an ordered node must be the root")
        has_loops = find(Aggregate, node) and not isinstance(node, Rounded | Stores)
        require(not has_loops, "an ordered node cannot hold an aggregate")
    match node:
        case Element(dtype, tensor, at):
            require(dtype == tensor.dtype, "a read has the wrong type")
            require(len(at) == len(tensor.shape), "a read has the wrong rank")
        case Load(dtype, buffer):
            require(dtype == buffer.dtype, "a read has the wrong type")
        case Lookup(dtype, _, position, body):
            require(position.dtype in INDEX_TYPES, "a position must be i32 or i64")
            require(dtype == body.dtype, "a lookup cannot change the type")
        case Reduce(dtype, _, combiner, term) | InclusiveScan(dtype, _, combiner, term):
            verify_combiner(combiner, dtype)
            require(dtype == term.dtype, "a reduction cannot change the type")
        case Scattered(dtype, along, _, _, base, update, lands, positions):
            require(dtype == base.dtype == update.dtype, "a scatter cannot change the type")
            require(lands.dtype == boolean, "a condition must be bool")
            require(len(positions) == len(along), "a scatter needs a position for each axis")
        case Fold(_, _, initial, updates):
            same = [x.dtype for x in initial] == [x.dtype for x in updates]
            require(same, "each accumulator needs an update of its type")
        case Stores(_, _, targets, values):
            same = [x.dtype for x in targets] == [x.dtype for x in values]
            require(same, "each target needs a value of its type")
            require(all(isinstance(x, Element | Load) for x in targets), "a target is no place")
        case Carried(dtype, position):
            initial = root.initial if isinstance(root, Fold) else ()
            exists = position < len(initial) and initial[position].dtype == dtype
            require(exists, f"no fold has an accumulator {position} of {dtype}")
