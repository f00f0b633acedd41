"""Products such as `stack[choices] @ x` read the chosen matrices where they lie, with no copy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from stridewise import coords
from stridewise.coords import Index, Var
from stridewise.dtypes import i64
from stridewise.ir.builder import Builder
from stridewise.ir.program import Operation, Program, Structured, Value, View
from stridewise.ir.rebuild import rebuild
from stridewise.ir.scalar import Apply, Arg, Extract, Node, Op, as_index, index_value, rewrite, walk
from stridewise.support.debug_hooks import compiler_pass

Makers = Mapping[Value, Operation]


@compiler_pass
def route_products(program: Program) -> Program:
    """Move each gather of whole matrices from a stack of weights into the products that read it."""
    if not any(map(_gathers_from_a_stack, program.every_operation())):
        return program
    makers: dict[Value, Operation] = {}
    static: set[Value] = set()

    def rule(b: Builder, op: Operation) -> Sequence[Value] | None:
        makers.update(dict.fromkeys(op.results, op))
        if static.issuperset(op.operands) and not op.cuts_program:
            static.update(op.results)
        if isinstance(op, Structured) and is_product(op) and len(op.inputs) == 2:
            for factor in (1, 0):
                routed = _routed(op, factor, makers)
                if routed and routed.operands[factor] in static and static.isdisjoint(op.inputs):
                    return b.add(routed)
        return None

    return rebuild(program, rule)


def _gathers_from_a_stack(op: Operation) -> bool:
    maps = op.maps if isinstance(op, Structured) else ()
    return any(at is None and len(x.shape) >= 3 for at, x in zip(maps, op.operands))


def is_product(op: Operation) -> bool:
    match op.reduction(0) if isinstance(op, Structured) and op.reduced else None:
        case Op.ADD, Apply(_, Op.MUL, (a, b)):
            return a is not b
    return False


def _routed(op: Structured, factor: int, makers: Makers) -> Structured | None:
    """`op` with a stack in the place of a factor that is gathered from it, and then the choices."""
    x, at = op.operands[factor], op.maps[factor]
    while at is not None and isinstance(view := makers.get(x), View):
        (x,), (at, checks) = view.operands, view.chain.apply(at)
        if checks:
            return None
    match makers.get(x):
        case Structured(
            (choices, stack), maps=(tuple(chosen_at), None), body=(Extract() as read,)
        ) as gather:
            if at is None or len(stack.shape) < 3 or not choices.size or len(op.results) > 1:
                return None
        case _:
            return None
    loops = dict(zip(gather.result_maps[0], at))

    def in_loops(indices: Sequence[Index]) -> list[Index]:
        return [coords.substitute(index, loops) for index in indices]

    direct = [index for index in map(as_index, read.children) if index is not None]
    rows, own = _loops(op, in_loops(chosen_at)), _loops(op, in_loops(direct))
    is_gather = read.children.count(Arg(i64, 0)) == 1 == len(stack.shape) - len(direct)
    if not is_gather or rows & op.reduced or not op.reduced < own:
        return None
    choice = Extract(i64, 2, tuple(map(index_value, in_loops(chosen_at))))
    place = [as_index(node) for node in read.children]
    position = (choice if x is None else index_value(coords.substitute(x, loops)) for x in place)
    element = Extract(stack.dtype, factor, tuple(position))

    def moved(node: Node) -> Node | None:
        if isinstance(node, Arg) and node.position in (factor, 2):
            return element if node.position == factor else Arg(node.dtype, 3)
        return None

    operands, maps = [*op.inputs, choices, op.operands[2]], [*op.maps[:2], None, op.maps[2]]
    operands[factor], maps[factor] = stack, None
    return op.as_generic(
        operands=tuple(operands), maps=tuple(maps), body=(rewrite(op.body[0], moved),)
    )


def _loops(op: Structured, indices: Sequence[Index]) -> set[Var]:
    return {v for index in indices for v in coords.variables(index)}.intersection(op.loops)


def stacks(op: Structured) -> Iterator[tuple[Value, tuple[Index | None, ...]]]:
    """Each operand that `op` reads at a position that is data, with its other coordinates."""
    for node in walk(*op.body):
        if isinstance(node, Extract) and None in (at := tuple(map(as_index, node.children))):
            yield op.operands[node.position], at


def routers(program: Program) -> set[Operation]:
    """The products that have a column for each matrix of a stack, and that choose among them."""
    makers = {x: op for op in program.every_operation() for x in op.results}
    found: set[Operation] = set()
    for routed in program.every_operation():
        if not (isinstance(routed, Structured) and is_product(routed)):
            continue
        for stack, at in stacks(routed):
            pending = [x for x in routed.inputs if not x.dtype.is_float]
            seen = set(pending)
            for op in filter(None, map(makers.get, pending)):
                if not is_product(op):
                    pending += set(op.operands) - seen
                    seen.update(op.operands)
                elif op.results[0].shape[-1:] == (stack.shape[at.index(None)],):
                    found.add(op)
    return found
