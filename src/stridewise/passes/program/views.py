"""Copies that only transpose or broadcast become views, in whichever form they were written."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.coords import Chain, Var
from stridewise.ir.builder import Builder
from stridewise.ir.program import Operation, Program, Structured, Value
from stridewise.ir.rebuild import rebuild
from stridewise.ir.scalar import Arg
from stridewise.support.debug_hooks import compiler_pass


@compiler_pass
def copies_to_views(program: Program) -> Program:
    return rebuild(program, _as_view)


def _as_view(b: Builder, op: Operation) -> Sequence[Value] | None:
    match op:
        case Structured((x,), (result,), maps=(tuple(at),), body=(Arg(),), accumulates=False):
            kept = [
                loop for loop, n in zip(at, x.shape) if isinstance(loop, Var) and loop.extent == n
            ]
            (order,) = op.result_maps
            if len(set(kept).intersection(order)) + at.count(0) == len(at):
                chain = Chain(x.shape)
                for dim in reversed(range(len(at))):
                    chain = chain.const_dim(dim, 0) if at[dim] == 0 else chain
                chain = chain.pass_through([kept.index(v) for v in order if v in kept])
                for dim, loop in enumerate(order):
                    chain = chain if loop in kept else chain.add_dim(dim, result.shape[dim])
                return [b.view(x, chain)]
    return None
