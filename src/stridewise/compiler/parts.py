"""An executable from the pieces that `passes.partition` cuts a program into."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from stridewise.ir.program import Assert, Call, Cond, Loop, Program, Value
from stridewise.passes.program.partition import Piece, partition
from stridewise.runtime.executable import Choice, Executable, Fallback, Part, Repeat
from stridewise.signature import Input, Signature
from stridewise.support.debug_hooks import record
from stridewise.targets.cpu.target import CpuTarget
from stridewise.targets.target import Target


def compile_in_parts(
    program: Program,
    target: Target,
    compile_whole: Callable[[Program, Target, str], Part],
    prefix: str = "",
) -> Executable:
    """`compile_whole` gets each piece that is a program, and a prefix for its functions' names."""

    def part(piece: Piece, name: str, positions: dict[Value, int]) -> Part:
        record(piece)
        read = piece.inputs if isinstance(piece, Program) else piece.operands
        operands = tuple(positions[x] for x in read)
        if isinstance(piece, Call):
            results = tuple(Input(piece.name, x.dtype, x.shape) for x in piece.results)
            return Part(Fallback(piece.name, piece.function, results), operands=operands)
        if isinstance(piece, Cond):
            branches = tuple(
                compile_in_parts(x, target, compile_whole, name + side)
                for x, side in zip(piece.branches, ("then_", "else_"))
            )
            return Part(Choice(branches), operands=operands)
        if isinstance(piece, Loop):
            body, state = _with_state_in_rows(piece)
            inner = target.for_loop(sum(body.weights[op.name].nbytes for op in body.constants))
            repeat = Repeat(
                compile_in_parts(body, inner, compile_whole, name + "loop_"),
                state,
                _types(piece.split(piece.operands)[1]),
                _types(piece.results),
                piece.reverse,
            )
            return Part(repeat, operands=operands)
        runs_on_target = _runs_on(target, piece)
        built = compile_whole(piece, target if runs_on_target else CpuTarget.named("cpu"), name)
        record(built)
        source = built.source if runs_on_target else ""  # A model's source is in one language.
        return replace(built, source=source, operands=operands)

    tensors, pieces, parts = list(program.inputs), partition(program), []
    if target.has_workgroups:  # A script of CPU parts gives every result memory of its own.
        pieces = [_with_writes(x, pieces[i + 1 :], program) for i, x in enumerate(pieces)]
    for piece, label in zip(pieces, _labels(pieces, target)):
        parts.append(part(piece, prefix + label, {x: i for i, x in enumerate(tensors)}))
        tensors += piece.results
    return Executable(len(program.inputs), tuple(parts), _returned(program.results, tensors))


def _with_writes(piece: Piece, later: Sequence[Piece], whole: Program) -> Piece:
    """`piece` with those writes of `whole` that it may make straight into the inputs."""
    if piece is whole or not isinstance(piece, Program) or _is_for_the_host(piece):
        return piece
    operations = [op for x in later for op in (x.operations if isinstance(x, Program) else [x])]
    if any(op.cuts_program or isinstance(op, Assert) for op in operations):
        return piece  # A call that fails later must leave the inputs as they were.
    read_later = {x for part in later if isinstance(part, Program) for x in part.inputs}
    inputs, writes = list(piece.inputs), []
    in_place: list[tuple[int, str]] = []
    for result, position in whole.signature.writes:
        new, home = whole.results[result], whole.inputs[position]
        if new in piece.results and whole.results.count(new) == 1 and home not in read_later:
            inputs += [home] * (home not in inputs)
            writes.append((piece.results.index(new), inputs.index(home)))
            in_place += ((writes[-1][1], x) for i, x in whole.signature.in_place if i == position)
    signature = Signature.plain([x.name for x in inputs], len(piece.results))
    signature = replace(signature, writes=tuple(writes), in_place=tuple(in_place), is_partial=True)
    return replace(piece, inputs=tuple(inputs), signature=signature)


def _types(values: Sequence[Value]) -> tuple[Input, ...]:
    return tuple(Input(x.name, x.dtype, x.shape) for x in values)


def _with_state_in_rows(loop: Loop) -> tuple[Program, tuple[int, ...]]:
    """The body, and which of its results is each tensor of the next state.

    State that is also stacked is made only once, in its row. The rest may be updated in place.
    """
    body = loop.body
    state, rows = body.results[: loop.carried], body.results[loop.carried :]
    own = [i for i, x in enumerate(state) if x not in rows]
    places = (own.index(i) if i in own else len(own) + rows.index(x) for i, x in enumerate(state))
    signature = replace(body.signature, writes=tuple(enumerate(own)))
    results = (*(state[i] for i in own), *rows)
    return replace(body, results=results, signature=signature), tuple(places)


def _is_for_the_host(piece: Piece) -> bool:
    return isinstance(piece, Program) and any(op.on_host for op in piece.operations)


def _runs_on(target: Target, piece: Piece) -> bool:
    return target.has_64_bits or not _is_for_the_host(piece)


def _labels(pieces: Sequence[Piece], target: Target) -> Iterator[str]:
    """A prefix for the names of each piece's functions. The first on the target has none."""
    first = next((piece for piece in pieces if _runs_on(target, piece)), None)
    for i, piece in enumerate(pieces):
        if _is_for_the_host(piece):
            yield f"host{i}_"
        else:
            yield "" if piece is first else f"part{i}_"


def _returned(results: Sequence[Value], tensors: Sequence[Value]) -> tuple[int, ...]:
    """A tensor that is returned twice is made twice, so that no two results share memory."""
    made: dict[Value, list[int]] = {}
    for i, tensor in enumerate(tensors):
        made.setdefault(tensor, []).append(i)
    from_last = [made[x].pop() if len(made[x]) > 1 else made[x][0] for x in reversed(results)]
    return tuple(reversed(from_last))
