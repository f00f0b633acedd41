"""Seeded random programs, built straight in the IR so that they reach what no frontend emits."""

import random
from dataclasses import replace

import numpy as np

from stridewise.coords import Chain, Symbol, evaluate
from stridewise.dtypes import boolean, f32, f64, i8, i32, i64, u8, u32
from stridewise.ir.builder import Builder
from stridewise.ir.named import KINDS, letter
from stridewise.ir.program import Assert, Cond, Scan, Scatter, Sort, Value
from stridewise.ir.scalar import COMBINERS, Op, apply, const, select
from stridewise.ir.verifier import verify
from stridewise.mlir.program import Program
from stridewise.signature import Signature

DTYPES = [f32, f32, f64, i8, i32, i64, u8, u32, boolean]
EXACT = [Op.NEG, Op.ABS, Op.FLOOR, Op.ADD, Op.SUB, Op.MUL, Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR]
"""With small integers in floats, these round nowhere, so that results can be compared exactly."""
INTEGER_ONLY = [Op.DIV, Op.REM, Op.SHL, Op.SHR]


def random_program(seed: int) -> tuple[Program, list[np.ndarray]]:
    rng, b = random.Random(seed), Builder()
    batch = Symbol("batch", 2, 9) if seed % 3 == 0 else 3
    shapes = [(batch, *rng.choices([1, 2, 4, 6], k=rng.randint(0, 2))) for _ in range(2)]
    inputs = [Value(rng.choice(DTYPES), shape, name) for name, shape in zip("xy", shapes)]
    values = list(inputs)
    for _ in range(rng.randint(2, 6)):
        step = rng.choice([_view, _view, _map, _map, _named, _contract, _reduce, _other])
        values.append(step(rng, b, rng.choice(values[-3:])))
    results = tuple(values[-2:])
    program = Program(tuple(inputs), (), results, Signature.plain(["x", "y"], 2))
    sizes = {batch: rng.randint(2, 5)}
    arrays = [_data(rng, [evaluate(n, sizes) for n in x.shape], x.dtype) for x in inputs]
    return verify(program.with_operations(b.operations, b.weights)), arrays


def _data(rng, shape, dtype):
    return np.random.default_rng(rng.getrandbits(32)).integers(-4, 5, shape).astype(dtype.numpy)


def _like(rng, b, x, dtype):
    """Another tensor that broadcasts to `x`."""
    shape = [n if isinstance(n, int) and rng.random() < 0.7 else 1 for n in x.shape]
    return b.constant(_data(rng, shape[rng.randint(0, len(shape)) :], dtype))


def _view(rng, b, x):
    chain = Chain(x.shape)
    for _ in range(rng.randint(1, 4)):
        rank = len(chain.shape)
        if rank == 0 or (rank < 4 and rng.random() < 0.15):
            chain = chain.add_dim(rng.randint(0, rank), rng.randint(1, 3))
            continue
        dim = rng.randrange(rank)
        size = chain.shape[dim]
        match rng.randrange(9):
            case 0:
                chain = chain.pass_through(rng.sample(range(rank), rank))
            case 1:
                chain = chain.pad(dim, rng.randint(-(size != 1), 2), rng.randint(1, 2))
            case 2:
                chain = chain.slice(dim, rng.randint(0, size != 1), size)
            case 3 if rank < 4:
                chain = chain.embed(dim, (2, 3), (rng.randint(-1, 2), rng.randint(0, 2)))
            case 4:
                chain = chain.embed(dim, ((size + 1) // 2,), (2,))
            case 5 if rank < 4:
                chain = chain.unmerge(dim, (2, size // 2) if size % 2 == 0 else (size, 1))
            case 6 if dim + 1 < rank:
                chain = chain.merge(dim, 2)
            case 7:
                chain = chain.broadcast(dim, size + rng.randint(1, 3))
            case 8:
                chain = chain.const_dim(dim, size - 1)
    return b.view(x, chain, rng.randint(0, 3))


def _expression(rng, leaves, dtype, depth):
    if depth == 0 or rng.random() < 0.1:
        leaf = rng.choice([*leaves, *leaves, const(rng.randint(-2, 3), dtype)])
        # Floats out of an integer's range have no defined cast, and wide integers round.
        if leaf.dtype.is_float != dtype.is_float:
            leaf = apply(Op.MIN, apply(Op.MAX, leaf, 0), 9)
        return leaf.to(dtype)

    def operand(wanted=dtype):
        return _expression(rng, leaves, wanted, depth - 1)

    if rng.random() < 0.25:
        compared = rng.choice(DTYPES)
        test = apply(rng.choice([Op.EQ, Op.NE, Op.LT, Op.LE]), operand(compared), operand(compared))
        return select(test, operand(), operand())
    op = rng.choice([op for op in EXACT + INTEGER_ONLY * dtype.is_integer if op.takes(dtype)])
    return apply(op, *(operand() for _ in range(op.arity)))


def _map(rng, b, x):
    def body(position, a, c, table):
        gathered = table(*(_expression(rng, [a, *position], i64, 1) for _ in x.shape))
        return _expression(rng, [a, c, gathered, *position], rng.choice(DTYPES), 2)

    return b.generate(x.shape, body, [x, _like(rng, b, x, rng.choice(DTYPES))], [x])


def _named(rng, b, x):
    exact = ["abs", "negf", "square", "add", "sub", "mul", "max", "min"]
    kind = rng.choice([kind for kind in exact if letter(x.dtype) in KINDS[kind].kinds] + ["copy"])
    if kind == "copy":
        return b.cast(
            x, rng.choice([f64, boolean] if x.dtype.is_float else [i8, i64, u32, boolean])
        )
    other = b.expand(_like(rng, b, x, x.dtype), x.shape)
    return b.named(kind, [x, other][: KINDS[kind].inputs], x.dtype, x.shape)


def _contract(rng, b, x):
    if not x.shape or not isinstance(x.shape[-1], int):
        return x
    rows, flipped = [f"r{i}" for i in range(len(x.shape) - 1)], rng.random() < 0.5
    weights = b.constant(_data(rng, (3, x.shape[-1])[:: 1 - 2 * flipped], x.dtype))
    pattern = f"{' '.join(rows)} k, {'k n' if flipped else 'n k'} -> {' '.join(rows)} n"
    return b.contract(pattern, x, weights, (*x.shape[:-1], 3))


def _combiner(rng, dtype):
    usable = (op for op in COMBINERS if op.takes(dtype) and not (op is Op.MUL and dtype.is_float))
    return rng.choice(sorted(usable, key=lambda op: op.name))


def _reduce(rng, b, x):
    over = [dim for dim in range(len(x.shape)) if rng.random() < 0.5]
    return b.reduce(_combiner(rng, x.dtype), x, over, keep=rng.random() < 0.5)


def _other(rng, b, x):
    result, dim = (Value(x.dtype, x.shape),), rng.randrange(max(len(x.shape), 1))
    match rng.randrange(5):
        case 0 if x.shape:
            return b.add(Scan((x,), result, _combiner(rng, x.dtype), dim))[0]
        case 1 if x.shape:
            return b.add(Sort((x,), (Value(i64, x.shape),), dim, rng.random() < 0.5))[0]
        case 2:
            parts = [b.constant(_data(rng, (2, 3), t)) for t in [x.dtype] + [i64] * len(x.shape)]
            combiner = rng.choice([None, _combiner(rng, x.dtype)])
            return b.add(Scatter((x, *parts), result, combiner))[0]
        case 3:
            condition = b.reduce(Op.XOR, b.cast(x, boolean), range(len(x.shape)), keep=False)
            return b.add(Cond((condition, x), result, (_branch(rng, x), _branch(rng, x))))[0]
    small = b.map(lambda e: e.ne(0).to(u8), x)
    b.add(Assert((small,), (), 0, 2, 'a "quoted" message\n'))
    return x


def _branch(rng, like):
    b, x = Builder(), replace(like, name="x")
    result = b.map(lambda e: _expression(rng, [e], x.dtype, 2), x)
    return Program((x,), (), (result,), Signature.plain(["x"], 1)).with_operations(
        b.operations, b.weights
    )
