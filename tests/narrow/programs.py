"""Random integer programs, with values around 2^31, 2^32 and 2^63, checked against eager."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

import stridewise as sw
from stridewise.dtypes import BY_NAME, f32, i64
from stridewise.ir.builder import Builder
from stridewise.ir.program import Call, Cond, Value
from stridewise.ir.scalar import walk
from stridewise.ir.verifier import verify
from stridewise.mlir.program import Program
from stridewise.narrowing.passes import narrow
from stridewise.narrowing.policies import read_promises
from stridewise.passes.program.fold import fold_constants
from stridewise.signature import Signature

SHAPE = (3, 5)
CONSTANTS = 32
"""How many each step chooses from."""
LEAST, GREATEST = -(2**63), 2**63 - 1


def number(rng: random.Random) -> int:
    centre = rng.choice([0, 0, 0, 2**15, 2**16, 2**31, 2**31, 2**32, 2**32, 2**63, None])
    if centre is None:
        centre = rng.getrandbits(rng.randint(1, 63))
    return max(LEAST, min(GREATEST, rng.choice([1, -1]) * centre + rng.randint(-3, 3)))


def _divisor(x, y):
    """Eager itself crashes on the least i64 over -1."""
    return torch.where((y == 0) | ((y == -1) & (x == LEAST)), 3, y)


def _constant_divisor(c):
    return 7 if c in (0, -1) else c


def _places(y):
    return y & 3


# Each gives an i64 of `SHAPE`, from tensors x and y, a constant c and a dimension d.
STEPS: dict[str, Callable] = {
    "add": lambda x, y: x + y,
    "add constant": lambda x, c: x + c,
    "subtract": lambda x, y: x - y,
    "subtract from": lambda x, c: c - x,
    "multiply": lambda x, y: x * y,
    "multiply by constant": lambda x, c: x * c,
    "square": lambda x: x**2,
    "negate": lambda x: -x,
    "abs": lambda x: x.abs(),
    "sign": lambda x: x.sign(),
    "floor divide": lambda x, y: x // _divisor(x, y),
    "divide by constant": lambda x, c: x // _constant_divisor(c),
    "truncating divide": lambda x, y: torch.div(x, _divisor(x, y), rounding_mode="trunc"),
    "remainder": lambda x, y: x % _divisor(x, y),
    "remainder by constant": lambda x, c: x % _constant_divisor(c),
    "fmod": lambda x, c: x.fmod(_constant_divisor(c)),
    "shift left": lambda x, y: x << (y & 63),
    "shift right": lambda x, y: x >> (y & 63),
    "shift left by constant": lambda x, c: x << c % 67,
    "shift right by constant": lambda x, c: x >> c % 67,
    "shift by anything": lambda x, y, d: x << y if d else x >> y,
    "and": lambda x, y: x & y,
    "mask": lambda x, c: x & c,
    "or": lambda x, y: x | y,
    "xor": lambda x, y: x ^ y,
    "not": lambda x: ~x,
    "compare": lambda x, y, d: (x < y if d else x >= y).long() + 2 * (x == y),
    "compare with constant": lambda x, c, d: (x <= c if d else x > c).long() + 2 * (x != c),
    "where": lambda x, y, c: torch.where(x < c, x, y),
    "fill": lambda x, y, c: x.masked_fill(y > 0, c),
    "clamp": lambda x, c: x.clamp(min(c, 5), max(c, 5)),
    "extremum": lambda x, y, d: torch.minimum(x, y) if d else torch.maximum(x, y),
    "cast": lambda x, c: x.to([torch.int32, torch.int16, torch.uint8, torch.bool][c % 4]).long(),
    "through float": lambda x: (x.float() / 4).long(),
    "positions": lambda x, c: x + torch.arange(SHAPE[1]) * (c // 8),
    "table": lambda x, c: torch.tensor([c, 1, -(c // 2), 7])[_places(x)],
    "sum": lambda x, d: x.sum(d, keepdim=True).expand(SHAPE),
    "product": lambda x, d: x.prod(d, keepdim=True).expand(SHAPE),
    "amax": lambda x, c, d: (x.amax if c % 2 else x.amin)(d, keepdim=True).expand(SHAPE),
    "argmax": lambda x, c, d: (x.argmax if c % 2 else x.argmin)(d, keepdim=True).expand(SHAPE),
    "matmul": lambda x, y: (x @ y.T)[:, :1].expand(SHAPE),
    "cumsum": lambda x, d: x.cumsum(d),
    "cumprod": lambda x, d: x.cumprod(d),
    "cummax": lambda x, c, d: (x.cummax if c % 2 else x.cummin)(d)[c // 2 % 2],
    "sort": lambda x, c, d: x.sort(dim=d, descending=c % 2 == 0, stable=True)[c // 2 % 2],
    "pad": lambda x, c: torch.nn.functional.pad(x[:, 1:], (0, 1), value=c >> 11),
    "roll": lambda x, d: x.roll(1, d),
    "gather": lambda x, y: x.gather(1, _places(y)),
    "checked gather": lambda x, y: x.gather(1, y),
    "checked index": lambda x, y, c: x[0][y[:, :1] + c % 3].expand(SHAPE),
    "scatter": lambda x, y: x.scatter(1, _places(y[:, :1]), y),
    "scatter add": lambda x, y: x.scatter_add(1, _places(y), y),
    "scatter reduce": lambda x, y, c: x.scatter_reduce(
        1, _places(y), y, ["amax", "amin", "prod"][c % 3]
    ),
}


class Step(NamedTuple):
    name: str
    settings: tuple[tuple[str, int], ...]

    @staticmethod
    def drawn(name: str, rng: random.Random) -> Step:
        constant = number(random.Random(f"{name} {rng.randrange(CONSTANTS)}"))
        settings = [("c", constant), ("d", rng.randrange(2))]
        wanted = inspect.signature(STEPS[name]).parameters
        return Step(name, tuple(x for x in settings if x[0] in wanted))

    def __call__(self, x, y):
        function = STEPS[self.name]
        given = {"x": x, "y": y, **dict(self.settings)}
        return function(*(given[name] for name in inspect.signature(function).parameters))


@functools.cache
def _captured(step: Step) -> Program:
    """Tracing costs more than all the rest, so programs are joined from steps traced once."""
    examples = (torch.zeros(SHAPE, dtype=torch.int64) for _ in range(2))
    return sw.capture(lambda x, y: step(x, y), tuple(examples))


@dataclass
class Case:
    """A program of two arguments, and calls of it. Some of those may fail in eager."""

    steps: list[tuple[Step, int, int]]
    """Each with the positions of its operands, among the arguments and the steps before it."""
    ranges: dict[str, tuple[int, int]]
    calls: list[tuple[torch.Tensor, ...]]

    def _results(self, values, run, to_float):
        for step, first, second in self.steps:
            values.append(run(step, values[first], values[second]))
        used = {0, 1}.union(*(operands for _, *operands in self.steps))
        return (*(x for i, x in enumerate(values) if i not in used), to_float(values[-2]))

    def eager(self, a, b):
        return self._results([a.long(), b.long()], Step.__call__, torch.Tensor.float)

    def program(self) -> Program:
        types = (BY_NAME[str(x.dtype).removeprefix("torch.")] for x in self.calls[0])
        inputs, b = tuple(map(Value, types, [SHAPE] * 2, "ab")), Builder()

        def inlined(step, x, y):
            piece = _captured(step)
            values = dict(zip(piece.inputs, (x, y)))
            b.weights |= piece.weights
            for op in piece.operations:
                values |= {x: Value(x.dtype, x.shape) for x in op.results}
                b.add(replace(op.reading(values), results=tuple(map(values.get, op.results))))
            return values[piece.results[0]]

        results = self._results([b.cast(x, i64) for x in inputs], inlined, lambda x: b.cast(x, f32))
        return Program(
            inputs, tuple(b.operations), results, Signature.plain("ab", len(results)), b.weights
        )


def make_case(seed: int) -> Case:
    rng = random.Random(seed)
    steps = []
    for count in range(2, rng.randint(4, 7)):
        name = rng.choice(list(STEPS))
        step = Step.drawn(name, rng)
        first = rng.choice([count - 1, rng.randrange(count)])
        steps.append((step, first, rng.randrange(count)))
    dtypes = rng.choices([torch.int64] * 5 + [torch.int32, torch.int8], k=2)
    ranges = {
        name: tuple(sorted([number(rng), rng.choice([0, number(rng)])]))
        for name, dtype in zip("ab", dtypes)
        if dtype == torch.int64 and rng.random() < 0.4
    }

    def argument(name, dtype, is_small):
        info = torch.iinfo(dtype)
        low, high = ranges.get(name, (info.min, info.max))
        drawn = (rng.randrange(3) if is_small else number(rng) for _ in range(SHAPE[0] * SHAPE[1]))
        return torch.tensor([max(low, min(high, x)) for x in drawn], dtype=dtype).view(SHAPE)

    sizes = [(False, False), (rng.random() < 0.3, True)]  # Small values pass as indices.
    return Case(steps, ranges, [tuple(map(argument, "ab", dtypes, x)) for x in sizes])


def assert_is_narrow(program: Program) -> None:
    for op in verify(program).operations:
        if op.operands and not op.on_host and not isinstance(op, Call | Cond):
            typed = (*op.operands, *op.results, *walk(*getattr(op, "body", ())))
            assert all(x.dtype.bits < 64 for x in typed), f"{op.origin} is still 64-bit"


def check(case: Case, target: str | None = None) -> None:
    """Without a target, the narrowed program is only interpreted, which is much quicker."""
    program = case.program()
    if target:
        run = sw.compile(program, target=target, narrow=sw.Narrow(), ranges=case.ranges)
    else:
        narrowed, _ = narrow(fold_constants(program), sw.Narrow(), read_promises(case.ranges))
        assert_is_narrow(narrowed)
        run = functools.partial(sw.interpret, narrowed)
    for arguments in case.calls:
        expected = found = "an index error"
        with contextlib.suppress(IndexError, RuntimeError):
            expected = [x.tolist() for x in case.eager(*arguments)]
        with contextlib.suppress(IndexError):
            found = [x.tolist() for x in run(*arguments)]
        assert found == expected, f"{case.steps} with {case.ranges} on {arguments}"
