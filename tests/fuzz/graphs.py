"""Random tensor programs, written as Python source so that a failure can be read and replayed.

A graph is grown one line at a time, and evaluated as it grows in several worlds, which differ in
their symbolic sizes. A line is kept only if eager accepts it in all of them.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 33, 49, 64, 70)
MOST_ELEMENTS = 60_000
WORLDS = 3

Size = tuple[int, ...]
"""One dimension's size in each world."""


class Tensor(NamedTuple):
    name: str
    shape: tuple[Size, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return self.name


def fixed(size: int) -> Size:
    return (size,) * WORLDS


def varies(size: Size) -> bool:
    return len(set(size)) > 1


class Graph:
    def __init__(self, seed: int, is_dynamic: bool) -> None:
        self.random, self._is_dynamic = random.Random(seed), is_dynamic
        self._generator = torch.Generator().manual_seed(seed)
        self.worlds: list[dict[str, Any]] = [{"torch": torch, "F": F} for _ in range(WORLDS)]
        self.inputs: list[Tensor] = []
        self.weights: list[Tensor] = []
        self.values: list[Tensor] = []
        self.lines: list[str] = []
        self.state = torch.nn.Module()
        """Holds the buffers. The source knows it as `self`."""
        for world in self.worlds:
            world["self"] = self.state

    def size(self) -> Size:
        """The first world is the one traced, where a symbol's size must not be 1."""
        if self._is_dynamic and self.random.random() < 0.4:
            return self.random.choice(SIZES[3:]), *self.random.sample(SIZES, WORLDS - 1)
        return fixed(self.random.choice(SIZES))

    def dim(self, x: Tensor) -> int:
        return self.random.randrange(x.rank)

    def leaf(self, *shape: Size, below: Size | None = None, weight: float = 0.5) -> Tensor:
        """A new input or weight: floats, or indices `below` a size."""
        is_weight = not any(map(varies, shape)) and self.random.random() < weight
        x = Tensor(f"{'w' if is_weight else 'x'}{len(self.inputs) + len(self.weights)}", shape)
        for i, world in enumerate(self.worlds):
            sizes = [size[i] for size in shape]
            if torch.Size(sizes).numel() > 10 * MOST_ELEMENTS:
                raise ValueError("too large")
            if is_weight and i:
                world[x.name] = self.worlds[0][x.name]
            elif below:
                limit = min(below) if is_weight else below[i]
                world[x.name] = torch.randint(limit, sizes, generator=self._generator)
            else:
                world[x.name] = torch.randn(sizes, generator=self._generator)
        (self.weights if is_weight else self.inputs).append(x)
        return x

    def like(self, *shape: Size) -> Tensor:
        """A tensor of `shape`: one computed earlier, if there is one."""
        earlier = [x for x in self.values if x.shape == shape]
        if earlier and self.random.random() < 0.7:
            return self.random.choice(earlier)
        return self.leaf(*shape)

    def grow(self, rule: Callable[[Graph, Tensor], str]) -> None:
        marks = len(self.inputs), len(self.weights)
        source = self.random.choice(self.values[-2:] * 4 + self.values)
        try:
            expression = rule(self, source)
            for world in self.worlds:
                exec(f"result = {expression}", world)
            results = [world.pop("result") for world in self.worlds]
            if len({y.dim() for y in results}) > 1 or results[0].dim() > 5:
                raise ValueError("bad rank")
            if not all(0 < y.numel() <= MOST_ELEMENTS and y.abs().max() < 1e4 for y in results):
                raise ValueError("bad size or magnitude")
        except (ValueError, IndexError, RuntimeError):
            del self.inputs[marks[0] :], self.weights[marks[1] :]
            return
        y = Tensor(f"t{len(self.lines)}", tuple(zip(*(result.shape for result in results))))
        for world, result in zip(self.worlds, results):
            world[y.name] = result
        self.values.append(y)
        self.lines.append(f"{y} = {expression}  # {list(results[0].shape)}")

    def source(self, outputs: Sequence[Tensor]) -> str:
        leaves = [
            f"# {x}: {[size if varies(size) else size[0] for size in x.shape]}"
            for x in self.inputs + self.weights
        ]
        body = [*leaves, *self.lines, f"return [{', '.join(map(str, outputs))}]"]
        return "\n    ".join([f"def model({', '.join(map(str, self.inputs))}):", *body])


def permute(g: Graph, x: Tensor) -> str:
    return f"{x}.permute({g.random.sample(range(x.rank), x.rank)})"


def reshape(g: Graph, x: Tensor) -> str:
    dim, part = g.dim(x), g.random.choice((2, 3, 4, 5, 8))
    return g.random.choice(
        [
            f"{x}.flatten({dim}, {g.random.randrange(dim, x.rank)})",
            f"{x}.unflatten({dim}, (-1, {part}))",
            f"{x}.unflatten({dim}, ({part}, -1))",
            f"{x}.reshape(-1, {part})",
            f"{x}.reshape({x}.shape[::-1])",
            f"{x}.unsqueeze({dim})",
        ]
    )


def window(g: Graph, x: Tensor) -> str:
    dim, pick = g.dim(x), g.random.choice
    start, end = pick(["", 1, 2, -3, 5]), pick(["", "", -1, 4, 20])
    return pick(
        [
            f"{x}[{':, ' * dim}{start}:{end}:{pick([1, 1, 2, 3])}]",
            f"{x}[{':, ' * dim}{start}:{end}]",
            f"{x}.select({dim}, {pick([0, 1, -1])})",
            f"{x}.unfold({dim}, {pick([2, 3, 5])}, {pick([1, 2, 3])})",
            f"{x}.chunk({pick([2, 3])}, {dim})[{pick([0, 1])}]",
        ]
    )


def rearrange(g: Graph, x: Tensor) -> str:
    dim, pick = g.dim(x), g.random.choice
    return pick(
        [
            f"{x}.flip({dim})",
            f"{x}.roll({pick([1, -2, 5])}, {dim})",
            f"{x}.repeat({[pick([1, 1, 2, 3]) for _ in x.shape]})",
            f"{x}.repeat_interleave({pick([2, 3])}, {dim})",
            f"{x}.expand({pick([2, 5])}, *{x}.shape)",
            f"{x}.{pick(['tril', 'triu'])}({pick([-1, 0, 2])})",
        ]
    )


def pad(g: Graph, x: Tensor) -> str:
    widths = [g.random.choice([0, 0, 1, 2, 3, -1]) for _ in range(2 * g.dim(x) + 2)]
    return f"F.pad({x}, {widths}, value={g.random.choice([0.0, 0.0, 1.5])})"


def cat(g: Graph, x: Tensor) -> str:
    dim = g.dim(x)
    if g.random.random() < 0.3:
        return f"torch.stack([{x}, {g.like(*x.shape)}], {dim})"
    shapes = [(*x.shape[:dim], g.random.choice([g.size(), x.shape[dim]]), *x.shape[dim + 1 :])]
    pieces = [x, *(g.like(*shape) for shape in shapes * g.random.choice([1, 1, 2]))]
    g.random.shuffle(pieces)
    return f"torch.cat([{', '.join(map(str, pieces))}], {dim})"


def gather(g: Graph, x: Tensor) -> str:
    dim = g.dim(x)
    if g.random.random() < 0.5:
        return f"{x}.index_select({dim}, {g.leaf(g.size(), below=x.shape[dim])})"
    index = g.leaf(*x.shape[:dim], g.size(), *x.shape[dim + 1 :], below=x.shape[dim])
    return f"{x}.gather({dim}, {index})"


def unary(g: Graph, x: Tensor) -> str:
    functions = "{}.relu(); {}.tanh(); {}.sigmoid(); F.gelu({}); {}.tanh().exp(); {}.cos(); -{}"
    return g.random.choice([*functions.split("; "), "{} * 0.5 + 1", "{}.abs()"]).format(x)


def binary(g: Graph, x: Tensor) -> str:
    shape = [g.random.choice([size, size, size, fixed(1)]) for size in x.shape]
    y = g.like(*shape[g.random.choice([0, 0, g.random.randint(0, x.rank)]) :])
    forms = ["{} + {}", "{} * {}", "{1} - {0}", "torch.maximum({}, {})", "{} / ({}.abs() + 1)"]
    return g.random.choice(forms).format(x, y)


def reduction(g: Graph, x: Tensor) -> str:
    dims = g.random.sample(range(x.rank), g.random.choice([1, 1, 2, 3]))
    name = g.random.choice(["sum", "mean", "amax", "amin", "logsumexp"])
    return f"{x}.{name}({dims}, keepdim={g.random.random() < 0.5})"


def row_operation(g: Graph, x: Tensor) -> str:
    dim = g.dim(x)
    return g.random.choice(
        [
            f"{x}.softmax({dim})",
            f"{x}.log_softmax({dim})",
            f"{x}.cumsum({dim})",
            f"{x} - {x}.amax({dim}, keepdim=True)",
            f"F.layer_norm({x}, {x}.shape[{dim}:], eps=0.1)",
        ]
    )


def matmul(g: Graph, x: Tensor) -> str:
    *batch, rows, depth = x.shape
    batch = g.random.choice([[], batch, [g.random.choice([size, fixed(1)]) for size in batch]])
    match g.random.randrange(5):
        case 0:
            return f"{x} @ {g.like(*batch, depth, g.size())} / 4"
        case 1:
            return f"{g.like(*batch, g.size(), rows)} @ {x} / 4"
        case 2:
            return f"{x} @ {g.like(*x.shape)}.mT / 4"
        case 3:
            return f"{x} @ {g.like(depth)}"
    width = g.size()
    return f"F.linear({x}, {g.leaf(width, depth, weight=0.8)}, {g.leaf(width)})"


def attention(g: Graph, x: Tensor) -> str:
    *batch, rows, depth = x.shape
    keys = g.random.choice([rows, g.size()])
    key, value = g.like(*batch, keys, depth), g.like(*batch, keys, g.size())
    match g.random.randrange(3):
        case 0:
            return f"({x}.tanh() @ {key}.tanh().mT).softmax(-1) @ {value}"
        case 1:
            option = f"attn_mask={g.leaf(rows, keys)} > 0"
        case _:
            option = f"is_causal={g.random.random() < 0.5}"
    return f"F.scaled_dot_product_attention({x}.tanh(), {key}.tanh(), {value}, {option})"


def convolution(g: Graph, x: Tensor) -> str:
    _, channels, _, *more = x.shape
    count, pick = 1 + len(more), g.random.choice
    groups = pick([1, 1, 2, 3, channels[0]])
    if varies(channels) or channels[0] % groups:
        raise ValueError("the channels do not split")
    filters, taps = pick([1, 2, 5, 17]), [fixed(pick([1, 2, 3, 3, 4])) for _ in range(count)]
    stride, padding, dilation = (
        [pick(options) for _ in range(count)] for options in ([1, 1, 2, 3], [0, 1, 2], [1, 1, 2])
    )
    settings = f"stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
    if g.random.random() < 0.25:
        weight = g.leaf(channels, fixed(filters), *taps, weight=0.7)
        return f"F.conv_transpose{count}d({x}, {weight}, {settings}) / 4"
    weight = g.leaf(fixed(groups * filters), fixed(channels[0] // groups), *taps, weight=0.7)
    return f"F.conv{count}d({x}, {weight}, {settings}) / 4"


def pool(g: Graph, x: Tensor) -> str:
    count, pick = g.random.choice([x.rank - 1, x.rank - 2]), g.random.choice
    if not 1 <= count <= 3:
        raise ValueError("no such pool")
    settings = f"{pick([2, 3])}, {pick([1, 2, 3])}, {pick([0, 1])}, ceil_mode={pick([True, False])}"
    return f"F.{pick(['max', 'avg'])}_pool{count}d({x}, {settings})"


RULES = {
    **{permute: 3, reshape: 3, window: 3, rearrange: 2, pad: 2, cat: 2, gather: 1},
    **{unary: 2, binary: 3, reduction: 2, row_operation: 2},
    **{matmul: 3, attention: 1, convolution: 4, pool: 1},
}
"""With how often each is tried."""


def random_graph(
    seed: int, is_dynamic: bool, rules: Mapping[Callable[[Graph, Tensor], str], int] = RULES
) -> tuple[Graph, list[Tensor]]:
    """A graph, and the values that it returns."""
    g = Graph(seed, is_dynamic)
    while not g.values:
        shape = [g.size() for _ in range(g.random.choice([1, 2, 2, 3, 3, 3, 4, 4, 4, 5]))]
        if all(torch.Size(sizes).numel() <= MOST_ELEMENTS // 4 for sizes in zip(*shape)):
            g.values.append(g.leaf(*shape, weight=0))
    length = g.random.randint(2, 9)
    while len(g.lines) < length:
        g.grow(g.random.choices(list(rules), list(rules.values()))[0])
    unread = [x for x in g.values if sum(f"{x}" in line for line in g.lines) == 1]
    extra = g.random.sample(g.values, g.random.choice([0, 0, 1]))
    return g, [x for x in g.values[1:] if x in unread] + extra
