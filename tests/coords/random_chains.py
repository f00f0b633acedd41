"""Random chains, and what each one means, worked out with NumPy and none of the index algebra."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from random import Random

import numpy as np

from stridewise.coords import Chain, Symbol, axis, evaluate, flatten, product

INVALID = -1
MOST_ELEMENTS = 3000
N, M, Z = Symbol("n", 1, 4), Symbol("m", 2, 3), Symbol("z", 0, 2)


@dataclass(frozen=True)
class Recipe:
    """A source shape and the calls that build a chain on it: `("pad", 0, 1, 2)`, bottom first."""

    source: tuple
    steps: tuple = ()
    symbols: tuple = ()

    @cached_property
    def chain(self) -> Chain:
        chain = Chain(self.source)
        for method, *arguments in self.steps:
            chain = getattr(chain, method)(*arguments)
        return chain

    @cached_property
    def loops(self) -> tuple:
        return tuple(axis(size, f"u{i}") for i, size in enumerate(self.chain.shape))

    @cached_property
    def address(self) -> tuple:
        """The offset and the checks that the code under test derives."""
        coords, checks = self.chain.apply(self.loops)
        return flatten(coords, self.source), checks

    def instances(self) -> Iterator[tuple[dict, np.ndarray]]:
        """Each choice of symbol values, with the source offset that every element then shows."""
        for sizes in _choices(self.symbols):
            shape = concrete(self.source, sizes)
            table = np.arange(math.prod(shape)).reshape(shape)
            for method, *arguments in self.steps:
                table = _transformed(table, method, concrete(tuple(arguments), sizes))
            yield sizes, table


def concrete(value, sizes):
    if isinstance(value, tuple):
        return tuple(concrete(item, sizes) for item in value)
    return evaluate(value, sizes)


def _choices(symbols) -> list[dict]:
    ranges = (range(symbol.low, symbol.high + 1) for symbol in symbols)
    return [dict(zip(symbols, values)) for values in itertools.product(*ranges)]


def _transformed(table: np.ndarray, method: str, arguments: tuple) -> np.ndarray:
    def take(dim, positions):
        """Index one dimension, with one invalid element standing for all that lie outside it."""
        size = table.shape[dim]
        edge = np.full((*table.shape[:dim], 1, *table.shape[dim + 1 :]), INVALID)
        inside = (positions >= 0) & (positions < size)
        return np.take(np.concatenate([table, edge], dim), np.where(inside, positions, size), dim)

    shape = table.shape
    match (method, *arguments):
        case "pass_through", order:
            return table.transpose(order)
        case "pad", dim, left, right:
            return take(dim, np.arange(-left, shape[dim] + right))
        case "slice", dim, begin, end:
            return table.take(np.arange(begin, end), dim)
        case "embed", dim, sizes, coefficients:
            return take(dim, sum(c * u for c, u in zip(coefficients, np.indices(sizes))))
        case "unmerge", dim, sizes:
            return table.reshape(shape[:dim] + sizes + shape[dim + 1 :])
        case "merge", dim, count:
            end = dim + count
            return table.reshape((*shape[:dim], math.prod(shape[dim:end]), *shape[end:]))
        case "add_dim", dim, size:
            return np.expand_dims(table, dim).repeat(size, dim)
        case "broadcast", dim, size:
            return table.take(np.arange(size), dim, mode="wrap")
        case "const_dim", dim, value:
            return np.asarray(table.take(value, dim))
        case "reshape", new_shape:
            return table.reshape(new_shape)
    raise AssertionError(method)


def random_recipe(random: Random, symbolic: bool) -> Recipe:
    symbols = random.choice([(N,), (N,), (N, M), (Z,), (Z, M)]) if symbolic else ()
    source = tuple(_size(random, symbols) for _ in range(random.randint(1, 3)))
    recipe, length = Recipe(source, (), symbols), random.randint(1, 7)
    for _ in range(5 * length):
        if step := _random_step(random, recipe.chain.shape, symbols):
            longer = Recipe(source, (*recipe.steps, step), symbols)
            shapes = [concrete(longer.chain.shape, sizes) for sizes in _choices(symbols)]
            if max(map(math.prod, shapes)) <= MOST_ELEMENTS and len(shapes[0]) <= 5:
                recipe = longer
        if len(recipe.steps) == length:
            break
    return recipe


def _size(random: Random, symbols):
    if symbols and random.random() < 0.5:
        return random.choice([1, 1, 1, 2, 4]) * random.choice(symbols) + random.choice([0, 0, 0, 1])
    return random.choice([1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16])


def _factors(random: Random, size, symbols) -> list:
    factors = []
    for candidate in random.choices([1, 2, 2, 3, 4, *symbols], k=3):
        if size // candidate * candidate == size:
            factors.append(candidate)
            size //= candidate
    factors.insert(random.randint(0, len(factors)), size)
    return factors


def _random_step(random: Random, shape: tuple, symbols) -> tuple | None:
    """A step that is legal for every value of the symbols, or None if the one drawn is not."""
    if not shape or random.random() < 0.07:
        return "add_dim", random.randint(0, len(shape)), _size(random, symbols)
    dim = random.randrange(len(shape))
    size = shape[dim]
    least = min(evaluate(size, sizes) for sizes in _choices(symbols))
    kinds = "permute pad pad slice slice embed window unmerge merge merge repeat fix reshape"
    match random.choice(kinds.split()):
        case "permute":
            return "pass_through", tuple(random.sample(range(len(shape)), len(shape)))
        case "pad":
            return "pad", dim, *random.choices([0, 0, 1, 2, 3, 4, 8, *symbols], k=2)
        case "slice" if least > 0:
            begin = random.randrange(least)
            end = random.randint(begin + 1, least)
            return "slice", dim, begin, random.choice([end, end + size - least])
        case "embed":
            sizes = tuple(_size(random, symbols) for _ in range(random.randint(1, 2)))
            coefficients = random.choices([-2, -1, 0, 1, 1, 1, 2, 3, 4, *symbols], k=len(sizes))
            return "embed", dim, sizes, tuple(coefficients)
        case "window":
            taps, dilation, step = (random.randint(1, 3) for _ in range(3))
            span = (taps - 1) * dilation + 1
            if span <= least:
                return "embed", dim, (taps, (size - span) // step + 1), (dilation, step)
        case "unmerge":
            return "unmerge", dim, tuple(_factors(random, size, symbols))
        case "merge" if dim + 1 < len(shape):
            return "merge", dim, random.randint(2, len(shape) - dim)
        case "repeat" if least > 0:
            return "broadcast", dim, random.choice([_size(random, symbols), 2 * size, 3 * size])
        case "fix" if least > 0:
            return "const_dim", dim, random.choice([random.randrange(least), size - 1])
        case "reshape":
            factors = [factor for size in shape for factor in _factors(random, size, symbols)]
            if random.random() < 0.5:
                random.shuffle(factors)
            cuts = sorted(random.choices(range(len(factors) + 1), k=random.randint(0, 3)))
            runs = itertools.pairwise([0, *cuts, len(factors)])
            return "reshape", tuple(product(factors[begin:end]) for begin, end in runs)
    return None
