"""From an `ExportedProgram` to a program with the same arguments, results and writes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from stridewise.coords import Chain, Expr, Map, product
from stridewise.errors import UnsupportedError
from stridewise.frontend import modes, trees
from stridewise.frontend.eager_layout import is_reinterpreted, view_chain
from stridewise.frontend.importer import Importer
from stridewise.frontend.mutation import functionalized
from stridewise.frontend.origins import origin_of
from stridewise.frontend.size_guards import check_before_the_call
from stridewise.frontend.sizes import Sizes
from stridewise.ir.program import Program, Value, View
from stridewise.ir.scalar import Node
from stridewise.runtime.tensors import footprint
from stridewise.signature import Edit, Fixed, Item, Leaf, Signature, Size, State, Tree
from stridewise.torch_private import is_mutating


class Interface(NamedTuple):
    """What the flat graph does not record about the model's arguments, results and state."""

    names: Sequence[str]
    """The names of the positional arguments."""
    returns: Tree | None = None
    edits: Sequence[Edit] = ()
    storages: Sequence[str] = ()
    """The names of the buffers that stand for the storages of aliased or strided arguments."""
    assigned: Sequence[str] = ()
    """The buffers whose new values are the graph's first outputs."""
    state: Mapping[str, State] = {}
    """Where the model keeps its parameters and buffers."""
    name_of: Callable[[torch.Tensor], str] = lambda _: ""
    """The model's name for a small parameter or buffer, which export lifts without one."""
    declared: Collection[int] = ()
    """The ids of the buffers that are inputs even if the model only reads them."""
    in_place: Collection[int] = ()
    """The ids of those of them that are written only in part, and must not be copied."""


def weights_read(exported: ExportedProgram) -> Iterator[torch.Tensor]:
    tensors = {**exported.constants, **exported.state_dict}
    for node, spec in _placeholders(exported).items():
        if node.users and isinstance(weight := tensors.get(spec.target), torch.Tensor):
            yield weight


def user_tensors(exported: ExportedProgram) -> list[torch.Tensor]:
    nodes = (n for n, spec in _placeholders(exported).items() if spec.kind is InputKind.USER_INPUT)
    return [x for node in nodes if isinstance(x := node.meta.get("val"), torch.Tensor)]


def import_exported(
    original: ExportedProgram, interface: Interface, sizes: Sizes, copy_weights: bool
) -> Program:
    """The inputs are the caller's tensors, the buffers that are written, and then the storages."""
    exported = functionalized(original)
    if exported is not original:
        check_before_the_call(exported, sizes)
    importer, order, storages = Importer(sizes), interface.names, interface.storages
    positional, keywords = (exported.call_spec.in_spec.child(i) for i in (0, 1))
    names = [*order, *(f"arg{i}" for i in range(len(order), positional.num_children))]
    specs = {name: positional.child(i) for i, name in zip(range(positional.num_children), names)}
    specs |= {name: keywords.child(i) for i, name in enumerate(keywords.context)}
    leaf_names = itertools.chain.from_iterable(itertools.starmap(trees.leaf_names, specs.items()))

    bound: dict[str, Any] = {}  # By the names that the graph's signature uses.
    leaves = iter([*_bind_arguments(exported, importer, leaf_names, bound)])
    parameters = {name: trees.from_spec(spec, leaves) for name, spec in specs.items()}
    shared = dict(bound)
    state = _bind_weights(exported, importer, interface, copy_weights, bound)
    shared |= {name: bound[name] for name in storages}
    arguments = [bound.get(_key(spec)) for spec in exported.graph_signature.input_specs]
    with modes.importing():
        outputs = importer.run(exported.graph_module, arguments)

    results: list[Value] = []
    returned: list[Tree] = []
    writes = []
    for output, spec in zip(outputs, exported.graph_signature.output_specs, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            returned.append(_returned(output, importer, results))
        else:
            writes.append((len(results), importer.inputs.index(bound[str(spec.target)])))
            results.append(output)
    aliases = [
        (leaf.position, importer.inputs.index(shared[alias[0]]), alias[1])
        for leaf, node in zip(returned, _user_outputs(original), strict=True)
        if type(leaf) is Leaf and (alias := _alias(original, node, sizes)) and alias[0] in shared
    ]

    assignments = [
        (leaf.position, importer.inputs.index(bound[name]))
        for name, leaf in zip(interface.assigned, returned)
        if isinstance(leaf, Leaf)
    ]

    leading = list(itertools.takewhile(parameters.__contains__, names))
    call = Signature(
        parameters=tuple((x, parameters[x]) for x in dict.fromkeys([*leading, *parameters])),
        positional=len(leading),
        returns=trees.with_leaves(interface.returns, returned)
        if interface.returns
        else trees.from_spec(exported.call_spec.out_spec, iter(returned)),
        writes=tuple(writes),
        aliases=tuple(aliases),
        state=tuple(state),
        conditions=sizes.conditions(),
        is_from_torch=True,
        assignments=tuple(assignments),
        edits=tuple(x._replace(tree=trees.with_leaves(x.tree, returned)) for x in interface.edits),
    )
    return importer.program(results, call)


def _placeholders(exported: ExportedProgram) -> dict[torch.fx.Node, Any]:
    nodes = exported.graph.find_nodes(op="placeholder")
    return dict(zip(nodes, exported.graph_signature.input_specs))


def _user_outputs(exported: ExportedProgram) -> list[Any]:
    nodes: Any = exported.graph.output_node().args[0]
    specs = exported.graph_signature.output_specs
    return [node for node, spec in zip(nodes, specs) if spec.kind is OutputKind.USER_OUTPUT]


def _key(spec: Any) -> str:
    return str(spec.target or spec.arg.name)


def _bind_arguments(
    exported: ExportedProgram, importer: Importer, names: Iterator[str], bound: dict[str, Any]
) -> Iterator[Tree]:
    for node, spec in _placeholders(exported).items():
        if spec.kind is not InputKind.USER_INPUT:
            continue
        key, name, example = _key(spec), next(names), node.meta.get("val")
        if isinstance(example, torch.Tensor):
            bound[key] = importer.input(example, name)
            yield Leaf(len(importer.inputs) - 1)
        elif isinstance(example, torch.SymInt):
            bound[key] = importer.sizes.size(example)
            yield Size(bound[key])
        else:
            bound[key] = getattr(spec.arg, "value", example)
            yield Fixed(bound[key])


def _bind_weights(
    exported: ExportedProgram,
    importer: Importer,
    interface: Interface,
    copy: bool,
    bound: dict[str, Any],
) -> list[State]:
    """Make constants of the weights. Those that are state become inputs, and are returned."""
    tensors = {**exported.constants, **exported.state_dict}
    written = {spec.target for spec in exported.graph_signature.output_specs}
    declared = {key for key, x in interface.state.items() if id(x.tensor) in interface.declared}
    targets = [footprint(tensor) for name, tensor in tensors.items() if name in written | declared]
    state = []
    tied: dict[Any, Value] = {}
    for node, spec in _placeholders(exported).items():
        if spec.kind is InputKind.USER_INPUT or (key := _key(spec)) in interface.storages:
            continue
        weight = tensors.get(key)
        if not isinstance(weight, torch.Tensor):
            places = ", ".join(str(origin_of(x)) for x in node.users)
            raise UnsupportedError(
                f"The model passes an object that is no tensor, such as a generator or packed "
                f"weights, to {places}. Compute that part outside, and pass its result in."
            )
        is_named = key in interface.state or "lifted_tensor" not in key
        found = interface.state.get(key) or State.holding(key if is_named else "a constant", weight)
        if key in written or key in interface.assigned or (key in declared and node.users):
            bound[key] = importer.input(weight, found.name)
            state.append(found)
            if id(found.tensor) in interface.in_place:
                importer.builder.in_place.add(bound[key])
        elif node.users:
            importer.type_of(weight, found.name)  # Only a dense tensor has an address.
            identity = weight.data_ptr(), weight.dtype, weight.shape, weight.stride()
            if identity not in tied:
                name = found.name if is_named else interface.name_of(weight)
                tied[identity] = importer.weight(weight, name, copy)
            bound[key] = tied[identity]
            if any(np.shares_memory(footprint(weight), target) for target in targets):
                raise UnsupportedError(
                    f"'{interface.name_of(weight) or found.name}' shares memory with a buffer that "
                    "the model writes to. Keep one of them, and take the other as a view of it in "
                    "forward."
                )
    bound |= {x: importer.input(exported.state_dict[x], x) for x in interface.storages}
    return state


def _returned(output: Any, importer: Importer, results: list[Value]) -> Tree:
    """The tree for one output of the graph. A value that kernels compute is added to `results`."""
    if isinstance(output, Node):
        results.append(importer.builder.tensor(output, output.dtype))
        return Item(len(results) - 1)
    if isinstance(output, Value):
        results.append(output)
        return Leaf(len(results) - 1)
    return Size(output) if isinstance(output, Expr) else Fixed(output)


@modes.importing()
def _alias(exported: ExportedProgram, node: Any, sizes: Sizes) -> tuple[str, Chain] | None:
    """The placeholder that `node` is a view of, if it is one, and the chain that leads there."""
    root, *steps = view_chain(node)
    if root.op != "placeholder":
        return None
    key = _key(_placeholders(exported)[root])
    if is_reinterpreted(node):
        return key, _in_memory(root.meta["val"], node.meta["val"], sizes)
    importer = Importer(sizes)
    source = importer.input(root.meta["val"], root.name)
    known: dict[torch.fx.Node, Any] = {root: source}
    for parent, step in zip([root, *steps], steps):
        for other in (x for x in step.all_input_nodes if x is not parent):
            example = other.meta["val"]
            is_tensor = isinstance(example, torch.Tensor)
            known[other] = importer.type_of(example) if is_tensor else sizes.size(example)
        is_write = is_mutating(step.target)
        known[step] = known[parent] if is_write else importer.call(step, known)
    views = {op.results[0]: op for op in importer.builder.operations if isinstance(op, View)}
    value = known[node]
    maps: list[Map] = []
    while value in views:
        maps[:0], (value,) = views[value].chain.maps, views[value].operands
    return (key, Chain(source.shape, tuple(maps))) if value is source else None


def _in_memory(source: torch.Tensor, view: torch.Tensor, sizes: Sizes) -> Chain:
    """`view` within the memory of a contiguous `source`, counted in its own elements."""
    count = product(sizes.shape(source)) * source.itemsize // view.itemsize
    start = (
        sizes.size(view.storage_offset())
        - sizes.size(source.storage_offset()) * source.itemsize // view.itemsize
    )
    strides = [*map(sizes.size, view.stride())]
    return Chain((count,)).slice(0, start, count).embed(0, sizes.shape(view), strides)
